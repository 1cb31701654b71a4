"""How many ways, supports and queries each episode has, where that varies.

Like its rows, an episode's counts depend on the key and its number alone. They are drawn on the
host, so that no device's rounding can change them.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from fastproto.data.labels import ClassIndex
from fastproto.episodes.design import Design
from fastproto.episodes.source import CPU
from fastproto.kernels import ClassTensors
from fastproto.kernels.cpp.sampling import Selection, sample_episodes
from fastproto.kernels.splitmix import high_bits, random_word
from fastproto.utils.checks import require_memory
from fastproto.utils.memory import chunk_length

# Triantafillou et al. 2020, "Meta-Dataset", section 3.2.
META_WAYS, META_QUERIES = range(5, 51), 10
_META_SUPPORTS, _META_SHOTS = 500, 100

_WAYS, _SUPPORTS, _QUERIES = 1, 2, 3  # streams of random numbers, apart from those of the rows


class Shapes(NamedTuple):
    """None is the design's own count. The classes of any outliers follow an episode's ways."""

    ways: np.ndarray | None = None  # [episodes]
    supports: np.ndarray | None = None  # [episodes, most ways + outliers]
    queries: np.ndarray | None = None  # likewise


def draw_shapes(design: Design, index: ClassIndex, key: int, count: int) -> Shapes:
    varies = design.meta_dataset or design.dirichlet is not None
    if not varies and len(design.ways) == 1:
        return Shapes()
    columns = design.ways[-1] + design.outliers if varies else 1
    require_memory(16 * count * columns, f"the shapes of {count:,} episodes", "ask for fewer")
    chunks, step = [], chunk_length(64 * columns, CPU, cached=True)
    for first in range(0, count, step):
        numbers = np.arange(first, min(first + step, count))
        ways = draw_ways(design.ways, key, numbers)
        if design.meta_dataset:
            sizes = index.sizes[draw_classes(len(index), key, numbers, columns)]
            chunks.append(Shapes(ways, *_meta_dataset(sizes, ways, design.outliers, key, numbers)))
        elif design.dirichlet is not None:
            chunks.append(Shapes(ways, None, _dirichlet(design, ways, columns, key, numbers)))
        else:
            chunks.append(Shapes(ways))
    return Shapes._make(
        None if field[0] is None else np.concatenate(field, dtype=np.int32)
        for field in zip(*chunks, strict=True)
    )


def draw_ways(choices: tuple[int, ...], key: int, numbers: np.ndarray) -> np.ndarray:
    if len(choices) == 1:
        return np.full(len(numbers), choices[0])
    uniform = _uniforms(_keys(key, _WAYS, numbers), 1)[:, 0]
    return np.array(choices)[(uniform * len(choices)).astype(np.int64)]


def draw_classes(classes: int, key: int, numbers: np.ndarray, ways: int) -> np.ndarray:
    """Return the class of each way [episodes, ways], by sampling classes whose one row is that."""
    starts = torch.arange(classes, device=CPU)
    chosen = starts.new_empty(len(numbers), ways, 1)
    index, selection = (
        ClassTensors(None, starts, starts.new_ones(classes)),
        torch.from_numpy(numbers),
    )
    sample_episodes(index, key, 0, chosen, chosen[..., :0], selection=Selection(selection))
    return chosen.numpy()[..., 0]


def most_queries(design: Design, queries: int) -> int:
    """Return a count that a class passes less than once in 10^9, if it has `queries` on average."""
    if design.dirichlet is None:
        return queries
    from scipy.special import betaincinv

    # One class's proportion has a beta distribution.
    ways, alpha = np.array(design.ways), design.dirichlet
    proportions = np.nan_to_num(betaincinv(alpha, alpha * (ways - 1), 1 - 1e-9), nan=1)
    return math.ceil((proportions * ways * queries).max())


def _meta_dataset(
    sizes: np.ndarray, ways: np.ndarray, outliers: int, key: int, numbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the supports and the queries of classes that have `sizes` rows."""
    places, ways = np.arange(sizes.shape[1]), ways[:, None]
    is_way, is_drawn = places < ways, places < ways + outliers
    queries = (sizes // 2).min(1, keepdims=True, where=is_drawn, initial=META_QUERIES)
    uniforms, spare = _uniforms(_keys(key, _SUPPORTS, numbers), 1 + len(places)), sizes - queries
    offered = np.floor(uniforms[:, :1] * np.minimum(_META_SHOTS, spare) + 1)
    budget = np.minimum(_META_SUPPORTS, offered.sum(1, keepdims=True, where=is_way))
    weights = sizes * np.exp2(2 * uniforms[:, 1:] - 1) * is_way
    shots = np.floor(weights / weights.sum(1, keepdims=True) * (budget - ways)) + 1
    return np.minimum(shots.astype(np.int64), spare) * is_way, queries * is_drawn


def _dirichlet(
    design: Design, ways: np.ndarray, columns: int, key: int, numbers: np.ndarray
) -> np.ndarray:
    """Return the queries of Veilleux et al. 2021: proportions, rounded by largest remainders."""
    assert design.dirichlet is not None
    assert design.queries != "all"
    places, ways = np.arange(columns), ways[:, None]
    is_way, totals = places < ways, ways * design.queries
    keys = random_word(_keys(key, _QUERIES, numbers)[:, None], torch.from_numpy(places))
    logs = np.full(is_way.shape, -np.inf)
    logs[is_way] = _log_gamma_variates(design.dirichlet, keys.numpy()[is_way])
    weights = np.exp(logs - logs.max(1, keepdims=True))
    remainders, counts = np.modf(weights / weights.sum(1, keepdims=True) * totals)
    ranks = np.argsort(-remainders, 1, kind="stable").argsort(1)
    counts += ranks < totals - counts.sum(1, keepdims=True)
    return np.where(
        is_way, counts.astype(np.int64), design.queries * (places < ways + design.outliers)
    )


def _log_gamma_variates(alpha: float, keys: np.ndarray) -> np.ndarray:
    """Return one for each key, by Marsaglia and Tsang's rejection method, less a constant.

    It draws at alpha + 1 and scales by a uniform to the power 1 / alpha, which serves any alpha.
    """
    d, logs, waiting = alpha + 2 / 3, np.empty(len(keys)), np.arange(len(keys))
    attempt = 0
    while len(waiting):
        radius, angle, test, scale = _uniforms(torch.from_numpy(keys[waiting]), 4, 4 * attempt).T
        normal = np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * angle)
        root = 1 + normal / math.sqrt(9 * d)
        log_cube = 3 * np.log(np.maximum(root, 1e-300))
        logs[waiting] = log_cube + np.log(scale) / max(alpha, 1e-300)
        is_kept = np.log(test) < normal**2 / 2 + d * (log_cube - np.expm1(log_cube))
        waiting, attempt = waiting[~is_kept], attempt + 1
    return logs


def _keys(key: int, stream: int, numbers: np.ndarray) -> torch.Tensor:
    return random_word(key ^ stream << 60, torch.from_numpy(numbers))


def _uniforms(keys: torch.Tensor, count: int, first: int = 0) -> np.ndarray:
    """Return [keys, count] numbers strictly between 0 and 1."""
    words = random_word(keys[:, None], torch.arange(first, first + count, device=CPU))
    return (high_bits(words, 12).numpy() + 0.5) / 2**52
