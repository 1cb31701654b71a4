"""Running an encoder over images."""

import numpy as np
import torch
from torch import Tensor

from fastproto.embedding.console import progress_bar
from fastproto.embedding.encoder import Encoder, evaluating
from fastproto.embedding.feed import ImageFeed
from fastproto.embedding.hardware import autocast
from fastproto.utils.checks import require_memory, whole_number
from fastproto.utils.distributed import my_runs, sum_over_ranks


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
        batch_size = max(4, pixels // int(np.prod(encoder.size)))
    batches = torch.arange(len(feed)).split(whole_number("batch_size", batch_size))
    # Ranks take whole batches, so that the features are those of one process.
    mine = [batches[number] for number, _ in my_runs(len(batches), 1)]
    shape = len(feed), encoder.feature_width()
    require_memory(4 * shape[0] * shape[1], "the features", "extract one split at a time")
    features = torch.zeros(shape, dtype=torch.float32)
    with (
        evaluating(encoder),
        autocast(feed.device, precision),
        progress_bar("extracting", len(mine), progress) as show,
    ):
        fetched = map(feed.__getitem__, mine)
        upcoming = next(fetched, None)
        for done, places in enumerate(mine, 1):
            rows = encoder(upcoming)
            upcoming = next(fetched, None)  # gathered while a GPU works on `rows`
            features[places] = rows.to("cpu", torch.float32)
            show(done, "")
    sum_over_ranks(features)
    return features
