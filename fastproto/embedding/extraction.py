"""Running a network over batches: the loop that `embed`, `extract` and validation share."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fastproto.embedding.console import progress_bar
from fastproto.embedding.encoder import Encoder
from fastproto.embedding.feed import ImageFeed
from fastproto.embedding.hardware import inference
from fastproto.utils.checks import require_memory, whole_number
from fastproto.utils.distributed import rank_chunks, sum_over_ranks

Batch = TypeVar("Batch")


def encode_batches(
    order: np.ndarray,
    batch_size: int,
    prepare: Callable[[np.ndarray], Batch],
    encode: Callable[[Batch], Tensor],
    progress: bool,
) -> Tensor:
    """Return float32 features [n, D] on the CPU, visiting the rows 0..n in `order`.

    Args:
        prepare: the host's work, from some rows' indices to the network's input.
        encode: the device's work, from that to the features of those rows.
    """
    step = whole_number("batch_size", batch_size)
    batches: Sequence[np.ndarray] = np.split(order, range(step, len(order), step))
    # Ranks take whole batches, so that the features are those of one process.
    mine = [batches[number] for number, _ in rank_chunks(len(batches), 1)]

    def on_host(indices: np.ndarray) -> Batch:
        with torch.device("cpu"):  # tokenisers and image processors follow the default device
            return prepare(indices)

    prepared = map(on_host, mine or batches[:1])  # a rank with none still needs the width
    upcoming, features, done = next(prepared), None, 0
    with progress_bar("embedding", sum(map(len, mine)), progress) as show:
        for indices in mine:
            rows = encode(upcoming)
            upcoming = next(prepared, upcoming)  # while a GPU works on `rows`
            features = _allocate(len(order), rows) if features is None else features
            features[torch.from_numpy(indices)] = rows.to("cpu", torch.float32)
            show(done := done + len(indices), "")
    features = _allocate(len(order), encode(upcoming)) if features is None else features
    sum_over_ranks(features)
    return features


def _allocate(count: int, like: Tensor) -> Tensor:
    require_memory(4 * count * like.shape[1], "the features", "embed a part at a time")
    return torch.zeros(count, like.shape[1], dtype=torch.float32, device="cpu")


def encode_images(
    encoder: Encoder,
    feed: ImageFeed,
    batch_size: int | None = None,
    precision: str = "float32",
    progress: bool = False,
) -> Tensor:
    """Return the features [n, D] of a feed's images, on the CPU."""
    if batch_size is None:
        # On a CPU, few enough for the activations to stay in the cache.
        pixels = 2**16 if feed.device.type == "cpu" else 2**21
        batch_size = max(4, pixels // math.prod(encoder.size))

    def gather(indices: np.ndarray) -> Tensor:
        return feed[torch.from_numpy(indices)]

    with inference(encoder, feed.device, precision):
        return encode_batches(np.arange(len(feed)), batch_size, gather, encoder, progress)
