"""From an episode's scores to its counts, losses and doubts. Scores are |p|^2 - 2 q.p, scaled."""

import triton
import triton.language as tl

from fastproto.kernels.gpu.rescore import GROUP


@triton.jit
def start_softmax(ROWS: tl.constexpr, SHOTS: tl.constexpr):
    """Return the own score, the nearest other class's, and the others' mass relative to that.

    Then, for the predictions, which class that nearest other one is, and the next one's score.
    """
    zeros = tl.zeros((ROWS, SHOTS), tl.float32)
    return zeros, zeros + 1e30, zeros, zeros.to(tl.int32), zeros + 1e30


@triton.jit
def add_classes(state, scores, label, first_way, ways, unit, PREDICT: tl.constexpr):
    """Take in scores [ROWS, WAYS * SHOTS] from `first_way` on. A score of 1 is `unit` apart."""
    own, rival, mass, rival_way, runner = state
    WAYS: tl.constexpr = scores.shape[1] // own.shape[1]
    scores = tl.reshape(scores, (own.shape[0], WAYS, own.shape[1]))
    way = first_way + tl.arange(0, WAYS)[None, :, None]
    is_own = (way < ways) & (way == label[:, None, None])
    is_other = (way < ways) & ~is_own
    others = tl.where(is_other, scores, 1e30)
    least = tl.min(others, 1)
    if PREDICT:
        found = tl.min(tl.where(others == least[:, None, :], way, ways), 1)
        next_least = tl.min(tl.where(way == found[:, None, :], 1e30, others), 1)
        runner = tl.minimum(tl.maximum(rival, least), tl.minimum(runner, next_least))
        rival_way = tl.where(least < rival, found, rival_way)
    nearest = tl.minimum(rival, least)
    gaps = tl.where(is_other, (nearest[:, None, :] - scores) * unit, -float("inf"))
    mass = mass * tl.exp((nearest - rival) * unit) + tl.sum(tl.exp(gaps), 1)
    return own + tl.sum(tl.where(is_own, scores, 0.0), 1), nearest, mass, rival_way, runner


@triton.jit
def store_totals(state, length, present, label, unit, outputs, predictions, place, shot, shots):
    """Write a tile's totals for `shot` [SHOTS], less the doubtful groups. `length` is |q|^2."""
    own, rival, mass, rival_way, runner = state
    correct, loss, doubts = outputs
    cell, cells, slot = place  # the tile among all the episodes', and its queries among theirs
    cells, wanted = shot.to(tl.int64) * cells + cell, shot < shots
    ROWS: tl.constexpr = own.shape[0]
    odds = (own - rival) * unit + tl.log(mass)
    losses = tl.maximum(odds, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(odds)))
    doubtful = _in_doubt(own, rival, length[:, None], unit) | ~(tl.abs(odds) < 1e35)
    if predictions is not None:
        doubtful |= (rival < own) & ~(runner - rival > _error(runner, length[:, None]))
        prediction = tl.where(own < rival, label[:, None], rival_way)
        there = present[:, None] & wanted[None, :]
        tl.store(predictions + slot[:, None] * shots + shot[None, :], prediction, there)
    flags = (doubtful & present[:, None]).to(tl.int32)
    groups = tl.max(tl.reshape(flags, (ROWS // GROUP, GROUP, own.shape[1])), 1)
    bits = tl.sum(groups << tl.arange(0, ROWS // GROUP)[:, None], 0)
    deferred = (bits[None, :] >> (tl.arange(0, ROWS) // GROUP)[:, None]) & 1
    trusted = present[:, None] & (deferred == 0)
    tl.store(correct + cells, tl.sum((trusted & (own < rival)).to(tl.int32), 0), wanted)
    tl.store(loss + cells, tl.sum(tl.where(trusted, losses, 0.0), 0).to(tl.float64), wanted)
    tl.store(doubts + cells, bits, wanted)


@triton.jit
def _error(score, length):
    """Return how far the split products may have moved a score near `score`."""
    return (length + tl.abs(length + score)) * 2.0**-18


@triton.jit
def _in_doubt(own, rival, length, unit):
    """Return where the split products cannot vouch for a decision or a loss."""
    distance = tl.abs(length + tl.maximum(own, rival))
    error = _error(tl.maximum(own, rival), length)
    # Below this size the low parts are subnormal and have lost digits.
    decided = (tl.abs(own - rival) > error) & (length + distance > 2.0**-4)
    matters = (error * unit > 1e-4) & ((rival - own - error) * unit < 20.0)
    return ~decided | ((length > 16.0 * distance) & matters)
