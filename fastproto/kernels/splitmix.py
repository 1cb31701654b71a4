"""Random numbers that depend on a key and a counter alone, and so are the same on any device."""

import torch
from torch import Tensor


def random_word(key: Tensor | int, counter: Tensor) -> Tensor:
    """Return output number `counter` of SplitMix64 started at `key`, in wrapping int64."""
    word = key + (counter + 1) * (0x9E3779B97F4A7C15 - 2**64)
    word = (word ^ high_bits(word, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    word = (word ^ high_bits(word, 27)) * (0x94D049BB133111EB - 2**64)
    return word ^ high_bits(word, 31)


def high_bits(word: Tensor, shift: int) -> Tensor:
    return (word >> shift) & (2 ** (64 - shift) - 1)


def shuffle(key: Tensor, size: Tensor | int, count: int) -> Tensor:
    """Return the first `count` cards [..., count] of a Fisher-Yates shuffle of 0..size - 1.

    Step s swaps place s with place picks[s]. Following a pick back through the earlier swaps
    finds its card without holding the deck.
    """
    slots = torch.arange(count, device=key.device)
    picks = slots + (high_bits(random_word(key, slots), 32) * (size - slots) >> 32)
    cards = picks.clone()
    for step in reversed(range(count - 1)):
        later = cards[..., step + 1 :]
        later.masked_fill_(later == picks[..., step, None], step)
    return cards
