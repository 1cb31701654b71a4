"""Each episode's Gram matrix, from rows that are gathered as they are multiplied.

Heads solve linear systems in these products, which magnifies their rounding. So they are float64,
which data-centre cards multiply on their tensor cores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels.gpu.tiles import OPTIONS, ceil_div, load_rows, locate_rows, tile_size


def episode_products(
    table: Tensor, pool: Tensor, support: Tensor, query: Tensor, centred: bool
) -> tuple[Tensor, Tensor]:
    (episodes, supports), queries = support.shape, query.shape[1]
    products = table.new_empty((episodes, supports, supports + queries), dtype=torch.float64)
    lengths = products.new_empty((episodes, queries))
    tile_rows, tile_columns = tile_size(supports, 16, 64), tile_size(supports + queries, 32, 64)
    tiles = ceil_div(supports, tile_rows) * ceil_div(supports + queries, tile_columns)
    _multiply_rows[(episodes * tiles,)](
        table, table.stride(0), pool, pool.stride(0), table.shape[1], support, query,
        products, lengths, supports, queries,
        CENTRED=centred, ROWS=tile_rows, COLUMNS=tile_columns, DEPTH=16,
        num_warps=8 if tile_rows * tile_columns > 1024 else 4, num_stages=3, **OPTIONS,
    )  # fmt: skip
    return products, lengths


@triton.jit(do_not_specialize=["supports", "queries"])
def _multiply_rows(
    table, stride, pool, pool_stride, dim,
    support, query,  # [episodes, supports] and [episodes, queries]
    products, lengths,  # [episodes, supports, supports + queries] and [episodes, queries]
    supports, queries,
    CENTRED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    # An episode's tiles are neighbours in the grid, so they find its rows in the L2 cache.
    width = supports + queries
    down, across = tl.cdiv(supports, ROWS), tl.cdiv(width, COLUMNS)
    episode = (tl.program_id(0) // (down * across)).to(tl.int64)
    tile = tl.program_id(0) % (down * across)
    row = tile // across * ROWS + tl.arange(0, ROWS)
    column = tile % across * COLUMNS + tl.arange(0, COLUMNS)
    support += episode * supports
    query_slot = episode * queries + column - supports
    is_query = (column >= supports) & (column < width)

    left, has_left = locate_rows(table, stride, support + row, row < supports)
    support_rows, _ = locate_rows(table, stride, support + column, column < supports)
    query_rows, _ = locate_rows(pool, pool_stride, query + query_slot, is_query)
    right, centre = tl.where(is_query, query_rows, support_rows), table + tl.load(support) * stride

    totals, squares = tl.zeros((ROWS, COLUMNS), tl.float64), tl.zeros((COLUMNS, DEPTH), tl.float64)
    for start in range(0, dim, DEPTH):
        channels = start + tl.arange(0, DEPTH)
        a = load_rows(left, has_left, channels, dim, tl.float64)
        b = load_rows(right, column < width, channels, dim, tl.float64)
        if CENTRED:
            origin = tl.load(centre + channels, channels < dim, 0.0).to(tl.float64)[None, :]
            a, b = a - origin, b - origin
        if table.dtype.element_ty.primitive_bitwidth == 16:
            # Triton lays out an operand for the narrowest type that it was computed from, and fails
            # on 16 bits in a float64 product. A sum of one term hides where the values came from.
            a, b = tl.sum(a[:, :, None], 2), tl.sum(b[:, :, None], 2)
        totals = tl.dot(a, tl.trans(b), totals, input_precision="ieee", out_dtype=tl.float64)
        squares += b * b

    cells = (episode * supports + row)[:, None] * width + column[None, :]
    tl.store(products + cells, totals, has_left[:, None] & (column < width)[None, :])
    tl.store(lengths + query_slot, tl.sum(squares, 1), is_query & (tile < across))
