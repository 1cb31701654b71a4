"""Image models that transformers runs, with the text tower of those that have one."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from fastproto.embedding.models.base import Batch, Pretrained
from fastproto.embedding.models.hub import has_file
from fastproto.embedding.models.pooling import image_features


class VisionModel(Pretrained):
    """A transformers model with its image processor."""

    module: Any

    def __init__(self, module: Any, processor: Any) -> None:
        self.module, self.processor = module, processor

    def reads(self, modality: str) -> bool:
        return modality == "image" or self._tokenizer is not None

    @cached_property
    def _tokenizer(self) -> Any:
        """The text tower's, or None if there is no such tower or it was saved without one."""
        from transformers import AutoTokenizer

        source = self.module.name_or_path
        if not hasattr(self.module, "get_text_features"):
            return None
        if not has_file(source, "tokenizer_config.json"):
            return None
        return AutoTokenizer.from_pretrained(source, trust_remote_code=False)

    def prepare_texts(self, texts: Sequence[str], prompt: str) -> Batch:
        config = self.module.config
        return self._tokenizer(
            [prompt + text for text in texts],
            # SigLIP pools the last position, so it must be padded as it was in training.
            padding="max_length" if config.model_type.startswith("siglip") else True,
            truncation=True,
            max_length=config.text_config.max_position_embeddings,
            return_tensors="pt",
        )

    def prepare_images(self, images: Sequence[Image]) -> Batch:
        return self.processor(images=list(images), return_tensors="pt")

    def encode(self, batch: Batch, device: torch.device) -> Tensor:
        inputs = self.send_batch(batch, device)
        if "pixel_values" in inputs:
            return image_features(self.module, inputs)
        return self.module.get_text_features(**inputs, return_dict=True).pooler_output


def find_processor(module: Any) -> Any | None:
    """Return the image processor that lies beside a transformers model's weights, if one does."""
    from transformers import AutoImageProcessor

    if not module.name_or_path:
        return None
    try:
        return AutoImageProcessor.from_pretrained(module.name_or_path, trust_remote_code=False)
    except OSError:
        return None
