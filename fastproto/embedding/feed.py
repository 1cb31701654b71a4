"""Getting batches of uint8 images to the device."""

import numpy as np
import torch
from torch import Tensor

from fastproto.utils.memory import chunk_length

_DEVICE_SHARE = 0.4  # of the free memory; the rest is for activations


class ImageFeed:
    """Some rows of `images`, held on a GPU if they fit, and otherwise sent a batch at a time.

    Copies to the device do not wait, so the host gathers one batch while the last is computed.
    """

    def __init__(
        self, images: Tensor, rows: np.ndarray, device: torch.device, *, reused: bool = True
    ) -> None:
        self.device, self._images, self._rows = device, images, torch.from_numpy(rows)
        self._resident: Tensor | None = None
        if reused and device.type == "cuda":
            self._resident = self._upload()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, places: Tensor) -> Tensor:
        """Return the images [B, H, W, C] at `places` [B] among this feed's rows."""
        if self._resident is not None:
            return self._resident[send(places, self.device)]
        shape, pinned = (len(places), *self._images.shape[1:]), self.device.type == "cuda"
        batch = torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=pinned)
        return send(torch.index_select(self._images, 0, self._rows[places], out=batch), self.device)

    def _upload(self) -> Tensor | None:
        image_bytes = self._images[0].numel()
        if len(self) * image_bytes > _DEVICE_SHARE * torch.cuda.mem_get_info(self.device)[0]:
            return None
        resident = self._images.new_empty((len(self), *self._images.shape[1:]), device=self.device)
        step = chunk_length(image_bytes, self._images.device)
        for part, rows in zip(resident.split(step), self._rows.split(step), strict=True):
            part.copy_(self._images[rows])
        return resident


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device, on a GPU without waiting for the work queued there."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
