"""What `embed` needs of a pretrained model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn

from fastproto.embedding.feed import send

Batch = Mapping[str, Any]  # a network's keyword arguments, on the host


class Pretrained(ABC):
    """A network with its preprocessing, which runs on the host, and its pooling.

    Attributes:
        prompt: what its authors put before each text.
    """

    module: nn.Module
    prompt = ""

    def texts_at_once(self, batch_size: int | None) -> int:
        """Return how many texts `prepare_texts` should be given."""
        return batch_size or 32

    @abstractmethod
    def reads(self, modality: str) -> bool:
        """Return whether it takes "text", or "image"."""

    @abstractmethod
    def prepare_texts(self, texts: Sequence[str], prompt: str) -> Batch: ...

    @abstractmethod
    def prepare_images(self, images: Sequence[Image]) -> Batch: ...

    @abstractmethod
    def encode(self, batch: Batch, device: torch.device) -> Tensor:
        """Return the features [B, D] on `device`, where the module is."""

    def send_batch(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        """Return the batch on the device, with its floats in the type of the weights."""
        dtype, sent = next(self.module.parameters()).dtype, dict(batch)
        for name, value in batch.items():
            if isinstance(value, Tensor):
                moved = send(value, device)
                sent[name] = moved.to(dtype) if moved.is_floating_point() else moved
        return sent
