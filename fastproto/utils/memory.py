"""How much of a long job to take at a time."""

import torch

# Bytes on a CPU and on any other device. A GPU's are larger, as each chunk costs it launches.
_CACHED = 2**22, 2**28
_WORKING = 2**26, 2**30


def chunk_length(item_bytes: int, device: torch.device, *, cached: bool = False) -> int:
    """Return how many items of this size make a chunk, and at least one.

    A chunk bounds the working memory. A `cached` one also stays in a CPU's cache between passes.
    """
    budget = (_CACHED if cached else _WORKING)[device.type != "cpu"]
    return max(1, budget // max(1, item_bytes))
