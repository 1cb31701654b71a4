"""Recognising the rows that two sets share, even after they were rounded or rescaled.

A row has an exact hash, and three tolerant ones. A tolerant hash names the cell of a grid in which
the row's direction falls, after a fixed random projection to a few dimensions. Rounding moves
some rows to another cell, which does no harm, as only the share of rows that match is wanted.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastproto.data.bank import FeatureBank
from fastproto.kernels import backend_for
from fastproto.kernels.linalg import exact_product_dtype, without_autocast
from fastproto.kernels.splitmix import high_bits, random_word
from fastproto.utils.memory import chunk_length

# Saved transforms hold hashes that depend on these.
_SKETCH_DIM = 16
_FINE, _COARSE = 1 / 1024, 1 / 16  # a cell's side, for a sketch of length 1
_MOST_HASHES = 2**20

# Up to this many shared rows, or this share of the tested ones, pass as chance duplicates.
CHANCE_ROWS, _CHANCE_SHARE = 10, 0.02
_FEWEST_DIMS = 4  # below this, unlike rows may be as close as rounded copies
_DISCRETE_BITS = 32  # rows that carry less information than this may recur by chance


class Fingerprints(NamedTuple):
    """Hashes of a set of rows, on the host. Copies count once, unless the features are discrete."""

    hashes: Tensor  # [n], exact and ascending; of very many, the smallest
    # [m, 3], for a sample: the fine cell, the coarse one, and that after standardising the columns.
    cells: Tensor
    fraction: float = 1.0  # of the set's rows that were hashed


def fingerprint(
    bank: FeatureBank,
    rows: np.ndarray,
    *,
    tested: bool,
    read: Callable[[np.ndarray], Tensor] | None = None,
    sampled: bool = False,
) -> Fingerprints:
    """Return the fingerprints of some of a bank's rows, as `read` gives them.

    Of two sets to compare, one must be `tested`, so that their samples are independent. With
    `sampled`, the cost grows only as the root of the rows, but a few rows in many may be missed.
    """
    read, total = read or bank.read, len(rows)
    # Two samples of this size from one set have about 400 rows in common.
    size = min(20 * math.isqrt(total), max(1024, 2**24 // bank.dim))
    random = np.random.default_rng(int(tested))
    chosen = np.arange(total) if total <= size else np.sort(random.choice(total, size, False))
    sample = read(rows[chosen])
    of_sample = hash_rows(sample)
    hashes = of_sample if sampled or total <= size else bank.hash_rows(rows, read).cpu().numpy()
    fraction, hashes = len(hashes) / total, np.sort(hashes)
    if len(distinct := _distinct(hashes)) < len(hashes) and not is_discrete(sample):
        hashes, firsts = distinct, np.unique(of_sample, return_index=True)[1]
        sample = sample[torch.from_numpy(firsts).to(sample.device)]
    cells = _cells(sample, standardise=not sampled)
    return Fingerprints(torch.from_numpy(hashes[:_MOST_HASHES].copy()), cells, fraction)


def shared_share(seen: Fingerprints, tested: Fingerprints, allowed: float = _CHANCE_SHARE) -> float:
    """Return the share of the tested rows found among those seen; 0 if chance can explain them."""
    theirs, ours = seen.hashes.numpy(), tested.hashes.numpy()
    if not len(theirs):
        return 0.0
    if _MOST_HASHES in (len(theirs), len(ours)):  # the smallest hashes are a fair sample of both
        limit = min(each[-1] for each in (theirs, ours) if len(each) == _MOST_HASHES)
        theirs, ours = theirs[theirs <= limit], ours[ours <= limit]
    shares = [_share(theirs, ours, seen.fraction, tested.fraction, allowed, fewest=1)]
    if len(seen.cells) and len(tested.cells):
        fractions = [each.fraction * len(each.cells) / len(each.hashes) for each in (seen, tested)]
        for theirs, ours in zip(seen.cells.numpy().T, tested.cells.numpy().T, strict=False):
            shares.append(_share(theirs, ours, fractions[0], fractions[1], allowed, fewest=5))
    return min(1.0, max(shares))


def _share(
    seen: np.ndarray,
    tested: np.ndarray,
    of_seen: float,
    of_tested: float,
    allowed: float,
    fewest: int,
) -> float:
    """The same for one kind of hash, from samples that hold these fractions of the two sets."""
    if not (len(seen) and len(tested)):
        return 0.0
    distinct = _distinct(np.sort(seen)), _distinct(np.sort(tested))
    matches = len(np.intersect1d(*distinct, assume_unique=True))
    # How often unlike rows share a hash within the sets predicts how often they do across them.
    merged = len(seen) + len(tested) - sum(map(len, distinct))
    by_chance = 2 * merged * len(seen) * len(tested) / (len(seen) ** 2 + len(tested) ** 2)
    excess = matches - 3 * by_chance
    share, share_of_seen = excess / len(tested) / of_seen, excess / len(seen) / of_tested
    is_many = excess > CHANCE_ROWS and share >= allowed
    is_most = excess >= (fewest if of_seen == of_tested == 1 else 5) and (
        max(share, share_of_seen) > 0.5
    )
    return share if is_many or is_most else 0.0


def _distinct(ascending: np.ndarray) -> np.ndarray:
    """Several times faster than np.unique, which would hash them."""
    return ascending[np.append(True, ascending[1:] != ascending[:-1])]


def hash_rows(rows: Tensor) -> np.ndarray:
    return backend_for(rows.device).hash_rows(rows).cpu().numpy()


@np.errstate(invalid="ignore", over="ignore")  # rows near the largest float are then no copies
def copy_counts(rows: Tensor) -> np.ndarray:
    """Return how often each distinct row of [n, D] occurs, where rounding makes no difference."""
    rows = rows.cpu().to(torch.promote_types(rows.dtype, torch.float32))
    with without_autocast(rows.device):
        product = rows @ torch.from_numpy(_projection(rows.shape[1])[:, :4]).to(rows.dtype)
    values, sketch = rows.numpy(), product.double().numpy()
    order = np.argsort(sketch[:, 0])  # copies are now neighbours
    gaps = np.abs(np.diff(sketch[order], axis=0)).sum(1)
    rounding = 32 * np.finfo(values.dtype).eps * np.abs(sketch).max()  # of the product
    is_copy = gaps <= 0.02 * gaps.sum() / len(rows) + rounding
    if is_copy.any():
        these, those = values[order[:-1][is_copy]], values[order[1:][is_copy]]
        # As close as float16 rounds, and far closer than the rows usually are, in every column.
        spread = values.std(0, dtype=np.float64) * (values.shape[1] >= _FEWEST_DIMS)
        allowed = np.minimum(1e-3 * np.abs(these) + 1e-4 * spread, 0.02 * spread)
        is_copy[is_copy] = (np.abs(these - those) <= allowed).all(1)
    return np.diff(np.flatnonzero(np.r_[True, ~is_copy, True]))


def is_discrete(rows: Tensor) -> bool:
    """Return whether rows [n, D] take so few values that equal ones need not be copies."""
    bits = 0.0
    for column in rows[:: -(-len(rows) // 1024)].cpu().double().numpy().T:
        frequencies = np.unique(column, return_counts=True)[1] / len(column)
        if (bits := bits - frequencies @ np.log2(frequencies)) > _DISCRETE_BITS:
            return False
    return True


def _cells(rows: Tensor, standardise: bool) -> Tensor:
    if rows.shape[1] < _FEWEST_DIMS:
        return torch.empty(0, 3, dtype=torch.int64, device="cpu")
    dtype = torch.promote_types(rows.dtype, exact_product_dtype(rows.device))
    projection = torch.from_numpy(_projection(rows.shape[1])).to(rows.device, dtype)
    chunks = rows.split(chunk_length(32 * rows.shape[1], rows.device, cached=True))
    with without_autocast(rows.device):
        sketch = torch.cat([chunk.to(dtype) @ projection for chunk in chunks])
        grids = [(sketch, _FINE), (sketch, _COARSE)]
        if standardise:
            mean = sum(chunk.to(dtype).sum(0) for chunk in chunks) / len(rows)
            spreads = torch.stack([(x - mean).abs_().sum(0) for x in chunks]).sum(0)[:, None]
            projection = (projection / spreads).where(spreads > 0, 0)
            grids.append((torch.cat([(x - mean) @ projection for x in chunks]), _COARSE))
    columns = []
    for points, side in grids:
        unit = torch.nn.functional.normalize(points.cpu().double(), eps=1e-300)
        columns.append(hash_rows(unit.div_(side).add_(0.5).floor_().nan_to_num_()))
    return torch.from_numpy(np.stack(columns, 1))


@functools.lru_cache(8)
def _projection(dim: int) -> np.ndarray:
    """Return [dim, _SKETCH_DIM], uniform on [-1, 1) and the same in every release."""
    words = random_word(0, torch.arange(dim * _SKETCH_DIM, device="cpu"))
    return high_bits(words, 40).view(dim, _SKETCH_DIM).numpy() / 2**23 - 1
