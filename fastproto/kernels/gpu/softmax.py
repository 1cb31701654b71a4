"""From an episode's scores to its counts, losses and doubts. Scores are |p|^2 - 2 q.p, scaled."""

import triton
import triton.language as tl

from fastproto.kernels.gpu.rescore import GROUP


@triton.jit
def start_softmax(ROWS: tl.constexpr, SHOTS: tl.constexpr):
    """Return the own score, the nearest other class's, and the others' mass relative to that."""
    zeros = tl.zeros((ROWS, SHOTS), tl.float32)
    return zeros, zeros + 1e30, zeros


@triton.jit
def add_classes(state, scores, label, ways, unit):
    """Take in scores [ROWS, WAYS * SHOTS], whose first `ways` classes exist.

    `label` counts from this tile's first class, and `unit` is a score of 1 as a distance.
    """
    own, rival, mass = state
    WAYS: tl.constexpr = scores.shape[1] // own.shape[1]
    scores = tl.reshape(scores, (own.shape[0], WAYS, own.shape[1]))
    way = tl.arange(0, WAYS)[None, :, None]
    is_own = (way < ways) & (way == label[:, None, None])
    is_other = (way < ways) & ~is_own
    nearest = tl.minimum(rival, tl.min(tl.where(is_other, scores, 1e30), 1))
    gaps = tl.where(is_other, (nearest[:, None, :] - scores) * unit, -float("inf"))
    mass = mass * tl.exp((nearest - rival) * unit) + tl.sum(tl.exp(gaps), 1)
    return own + tl.sum(tl.where(is_own, scores, 0.0), 1), nearest, mass


@triton.jit
def store_totals(state, length, present, unit, correct, loss, doubts, cells, wanted):
    """Write a tile's totals at `cells` [SHOTS], less the doubtful groups. `length` is |q|^2."""
    own, rival, mass = state
    ROWS: tl.constexpr = own.shape[0]
    odds = (own - rival) * unit + tl.log(mass)
    losses = tl.maximum(odds, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(odds)))
    doubtful = _in_doubt(own, rival, length[:, None], unit) | ~(tl.abs(odds) < 1e35)
    flags = (doubtful & present[:, None]).to(tl.int32)
    groups = tl.max(tl.reshape(flags, (ROWS // GROUP, GROUP, own.shape[1])), 1)
    bits = tl.sum(groups << tl.arange(0, ROWS // GROUP)[:, None], 0)
    deferred = (bits[None, :] >> (tl.arange(0, ROWS) // GROUP)[:, None]) & 1
    trusted = present[:, None] & (deferred == 0)
    tl.store(correct + cells, tl.sum((trusted & (own < rival)).to(tl.int32), 0), wanted)
    tl.store(loss + cells, tl.sum(tl.where(trusted, losses, 0.0), 0).to(tl.float64), wanted)
    tl.store(doubts + cells, bits, wanted)


@triton.jit
def _in_doubt(own, rival, length, unit):
    """Return where the split products cannot vouch for a decision or a loss."""
    distance = tl.abs(length + tl.maximum(own, rival))
    error = (length + distance) * 2.0**-18
    # Below this size the low parts are subnormal and have lost digits.
    decided = (tl.abs(own - rival) > error) & (length + distance > 2.0**-4)
    matters = (error * unit > 1e-4) & ((rival - own - error) * unit < 20.0)
    return ~decided | ((length > 16.0 * distance) & matters)
