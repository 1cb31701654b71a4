"""When a CPU does better to multiply each pair of rows once: csrc/body/tabulate.h.

Costs are nanoseconds on two cores, fitted to timings of random shapes with AVX2 and AVX-512. They
take no account of the machine or its threads, so that a call takes the same path everywhere.
"""

import math

from fastproto.kernels.operands import Workload

_LANES, _COLUMNS = 16, 128
_MOST_BYTES = 2**27  # for the episodes of one call, each of which fills the table anew


def tabulating_step(work: Workload, dim: int) -> int:
    """Return how many episodes one table should serve, or 0 if a table does not pay."""
    direct = _direct_cost(work, dim)
    if work.episodes * direct < 1e6:
        return 0
    table, tabulated = _table_costs(work, dim)
    # Enough episodes that filling the table is a small part, if memory allows.
    bytes_each = work.bytes_each + work.ways * (8 + 4 * len(work.shots))
    step = max(1, min(_MOST_BYTES // bytes_each, 20 * table / tabulated))
    calls = math.ceil(work.episodes / step)
    pays = calls * table + work.episodes * tabulated < 0.85 * work.episodes * direct
    return math.ceil(work.episodes / calls) if pays else 0


def _direct_cost(work: Workload, dim: int) -> float:
    """Of one episode."""
    ways, shots, queries = work.ways, work.shots, work.mean_queries or work.queries
    panel = dim * (0.078 * (ways - 1) * len(shots) + 0.77) + 3.3 * ways * len(shots)
    way = 0.04 * dim * (shots[-1] + len(shots)) + 6 * (shots[-1] + queries)
    return math.ceil(ways * queries / _LANES) * panel + ways * way


def _table_costs(work: Workload, dim: int) -> tuple[float, float]:
    """Of filling the table, and then of one episode."""
    ways, shots, queries = work.ways, work.shots, work.mean_queries or work.queries
    classes, pool_classes = work.classes, work.pool_classes
    sizes, pool_sizes = classes.sizes.numpy().astype(float), pool_classes.sizes.numpy()
    pairs = sizes.sum() * pool_sizes.sum() + sizes @ sizes
    blocks = (-(-pool_sizes // _COLUMNS)).mean()
    averaging = 0.014 * (shots[-1] + len(shots)) * (pool_sizes.mean() + 24 * blocks)
    softmax = 5 * len(shots) * blocks * math.ceil(queries / blocks / _LANES)
    visit = ways * (averaging + softmax) + blocks * (0.46 * shots[-1] ** 2 + 1.8 * queries + 87)
    return pairs * (0.008 * dim + 0.4) + 4e4 * len(sizes), ways * visit
