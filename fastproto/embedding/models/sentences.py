"""Models that sentence-transformers runs."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from fastproto.embedding.feed import send
from fastproto.embedding.models.base import Batch, Pretrained

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer

_CPU_TOKENS, _GPU_TOKENS = 2**10, 2**14  # in one pass of the network
_MOST_PADDING = 32  # tokens on a CPU, which cost about what one more pass does
# E5's model cards ask for this prompt on features for classification, but its files lack it.
_E5, _E5_PROMPT = re.compile(r"(.*/)?(multilingual-)?e5-(small|base|large)(-v2)?/?"), "query: "


class SentenceEncoder(Pretrained):
    """Tokenises many texts at once, and runs the network on those of about one length together."""

    module: "SentenceTransformer"

    def __init__(self, module: "SentenceTransformer") -> None:
        self.module = module
        prompts = {name.lower(): text for name, text in module.prompts.items()}
        source = getattr(module.transformers_model, "name_or_path", "")
        self.prompt = (
            module.prompts.get(module.default_prompt_name)
            or prompts.get("classification")
            or (_E5_PROMPT if _E5.fullmatch(source) else "")
        )

    def reads(self, modality: str) -> bool:
        return self.module.supports(modality)

    def texts_at_once(self, batch_size: int | None) -> int:
        return batch_size or 1024

    def prepare_texts(self, texts: Sequence[str], prompt: str) -> Batch:
        return self.module.preprocess(list(texts), prompt=prompt or None)

    def prepare_images(self, images: Sequence[Image]) -> Batch:
        return self.module.preprocess(list(images))

    def encode(self, batch: Batch, device: torch.device) -> Tensor:
        mask = batch.get("attention_mask")  # [texts, tokens]
        tokens = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
        if mask is None or any(value.shape != mask.shape for value in tokens.values()):
            return self._forward(batch, device)
        lengths = mask.sum(1).numpy()
        order, parts = np.argsort(-lengths, kind="stable"), []
        for part in length_groups(lengths[order], device.type == "cpu"):
            rows = torch.from_numpy(order[part])
            used = mask[rows].any(0)  # the padding may be on either side
            trimmed = {name: value[rows][:, used] for name, value in tokens.items()}
            parts.append(self._forward({**batch, **trimmed}, device))
        return torch.cat(parts)[send(torch.from_numpy(order.argsort()), device)]

    def _forward(self, batch: Batch, device: torch.device) -> Tensor:
        output = self.module(self.send_batch(batch, device))
        return output["sentence_embedding"][:, : self.module.truncate_dim]


def length_groups(lengths: np.ndarray, on_cpu: bool) -> Iterator[slice]:
    """Cut token counts [n], longest first, into groups for one pass of the network each."""
    first = 0
    while first < len(lengths):
        longest = max(1, lengths[first])
        count = max(1, (_CPU_TOKENS if on_cpu else _GPU_TOKENS) // longest)
        if on_cpu:
            padding = np.cumsum(lengths[first] - lengths[first : first + count])
            count = int((padding <= _MOST_PADDING).sum())
        yield slice(first, first + count)
        first += count
