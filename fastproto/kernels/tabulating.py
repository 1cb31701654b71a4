"""When a CPU does better to multiply each pair of rows once: csrc/body/tabulate.h.

Costs are rough cycle counts for eight lanes. They take no account of the machine or its threads,
so that a call takes the same path everywhere.
"""

import math

from fastproto.kernels.reference import Workload

_LANES, _COLUMNS = 8, 128
_MULTIPLY_ADD = 0.08
_MOST_BYTES = 2**27  # for the episodes of one call, each of which fills the table anew


def tabulating_step(work: Workload, dim: int) -> int:
    """Return how many episodes one table should serve, or 0 if a table does not pay."""
    episodes, ways, shots, queries, _, classes, pool_classes = work
    softmax = len(shots) * (10 * ways + 40)
    panel = _LANES * dim * ((ways - 1) * len(shots) + 4) * _MULTIPLY_ADD + softmax
    direct = math.ceil(ways * queries / _LANES) * panel + ways * shots[-1] * dim / 3
    if episodes * direct < 1e7:
        return 0
    sizes, pool_sizes = classes.sizes.numpy(), pool_classes.sizes.numpy()
    pairs = float(sizes.sum()) * pool_sizes.sum() + (sizes.astype(float) ** 2).sum()
    table = pairs * (dim * _MULTIPLY_ADD * 1.1 + 2) + 5e4 * len(sizes)
    blocks = (-(-pool_sizes // _COLUMNS)).mean()
    panels = blocks * math.ceil(queries / blocks / _LANES)
    visit = blocks * (2 * queries + 30 * len(shots) + 200) + shots[-1] ** 2
    tabulated = ways * (visit + panels * (6 * ways * shots[-1] + softmax))
    # Enough episodes that filling the table is a small part, if memory allows.
    bytes_each = work.bytes_each + ways * (8 + 4 * len(shots))
    calls = math.ceil(episodes / max(1, min(_MOST_BYTES // bytes_each, 20 * table / tabulated)))
    pays = calls * table + episodes * tabulated < 0.75 * episodes * direct
    return math.ceil(episodes / calls) if pays else 0
