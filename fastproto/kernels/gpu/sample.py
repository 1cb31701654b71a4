"""The episode sampler. `Backend.sample_episodes` is its specification."""

import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.gpu.tiles import OPTIONS, ceil_div
from fastproto.kernels.operands import ClassTensors

_DECKS, _SLOTS = 32, 32


def sample_episodes(
    classes: ClassTensors, key: int, first: int, support: Tensor, query: Tensor, stream: int
) -> None:
    episodes, ways, shots = support.shape
    queries = query.shape[2]
    grid = (ceil_div(episodes * ways, _DECKS) * ceil_div(shots + queries, _SLOTS),)
    _sample[grid](
        *classes,
        support,
        query,
        key,
        first,
        1 + stream * ways,
        episodes * ways,
        len(classes.sizes),
        ways,
        shots,
        queries,
        DECKS=_DECKS,
        SLOTS=_SLOTS,
        **OPTIONS,
    )


@triton.jit(
    do_not_specialize=["key", "first", "first_word", "decks", "classes", "ways", "shots", "queries"]
)
def _sample(
    members,
    starts,
    sizes,
    support,
    query,
    key,
    first,
    first_word,
    decks,
    classes,
    ways,
    shots,
    queries,
    DECKS: tl.constexpr,
    SLOTS: tl.constexpr,
):
    # A deck is one way of one episode, and its slots are its queries, then its supports.
    blocks = tl.cdiv(shots + queries, SLOTS)
    deck = (tl.program_id(0) // blocks * DECKS + tl.arange(0, DECKS))[:, None]
    first_slot = tl.program_id(0) % blocks * SLOTS
    slot = tl.broadcast_to((first_slot + tl.arange(0, SLOTS))[None, :], (DECKS, SLOTS))
    way = deck % ways
    episode_key = random_word(key.to(tl.uint64), first.to(tl.int64) + deck // ways)

    way_slot = tl.broadcast_to(way, (DECKS, SLOTS))
    chosen = _shuffle(random_word(episode_key, way * 0), classes, way_slot, ways)
    chosen = tl.max(chosen, 1, keep_dims=True)  # every column is the same
    size = tl.load(sizes + chosen).to(tl.int32)
    steps = tl.minimum(first_slot + SLOTS, shots + queries)
    row_key = random_word(episode_key, first_word + way)
    row = tl.load(starts + chosen) + _shuffle(row_key, size, slot, steps)

    wanted = (deck < decks) & (slot < shots + queries)
    if members is not None:
        row = tl.load(members + row, wanted)
    deck = deck.to(tl.int64)
    tl.store(query + deck * queries + slot, row, wanted & (slot < queries))
    tl.store(support + deck * shots + slot - queries, row, wanted & (slot >= queries))


@triton.jit
def random_word(key, counter):
    word = key + (counter.to(tl.uint64) + 1) * 0x9E3779B97F4A7C15
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB
    return word ^ (word >> 31)


@triton.jit
def _pick(key, size, slot):
    choices = (size - slot).to(tl.uint64)
    return slot + ((random_word(key, slot) >> 32) * choices >> 32).to(tl.int32)


@triton.jit
def _shuffle(key, size, slot, steps):
    """Return the cards at `slot` [decks, SLOTS] < `steps`; `key` is [decks, 1]."""
    SLOTS: tl.constexpr = slot.shape[1]
    card = _pick(key, size, slot)
    end = steps
    while end > 0:
        begin = (end - 1) // SLOTS * SLOTS
        picks = _pick(key, size, begin + tl.arange(0, SLOTS)[None, :])
        for back in range(end - begin):
            step = end - 1 - back
            pick = tl.gather(picks, tl.zeros_like(slot) + (step - begin), 1)
            card = tl.where((step < slot) & (card == pick), step, card)
        end = begin
    return card
