"""From a batch's padded indices to the dense rows that heads take."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastproto.episodes.source import EMPTY
from fastproto.episodes.span import gram_coordinates


class Packed(NamedTuple):
    """Each episode's filled slots, moved to the front. What follows them repeats the first."""

    indices: Tensor  # [E, n], rows of a table
    slots: Tensor  # [E, n], where each stood
    is_filled: Tensor  # [E, n]

    @classmethod
    def of(cls, slots: Tensor, is_padded: bool, ranks: Tensor | None = None) -> Self:
        """Pack `slots` [E, all], in their own order or by `ranks` [E, all], which are int64."""
        places = torch.arange(slots.shape[1], device=slots.device).expand_as(slots)
        is_filled = slots != EMPTY
        if not is_padded and ranks is None:
            return cls(slots.contiguous(), places, is_filled)
        keys = (places if ranks is None else ranks).where(is_filled, torch.iinfo(torch.int64).max)
        count = int(is_filled.sum(1).max()) if is_padded else slots.shape[1]
        places = keys.argsort(dim=1, stable=True)[:, :count]
        is_filled, indices = is_filled.gather(1, places), slots.gather(1, places)
        return cls(indices.where(is_filled, indices[:, :1]), places, is_filled)


class Rows(NamedTuple):
    support: Tensor  # [E, S, d]
    class_embeddings: Tensor | None  # [E, ways, d]
    query: Tensor | None  # [E, Q, d]; None where they are gathered a chunk at a time


def gather(table: Tensor, indices: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.embedding(table, indices).to(dtype)


def in_support_span(products: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Return supports and queries of width S + 1 that have `Backend.episode_products`' products.

    The last coordinate is the length of a query's part outside the supports' span.
    """
    count = products.shape[1]
    supports, across = gram_coordinates(products[..., :count].clone()), products[..., count:].mT
    inside = torch.linalg.solve_triangular(supports.mT, across, upper=True, left=False)
    outside = (lengths - inside.square().sum(2)).clamp_(min=0).sqrt_()
    return pad(supports, (0, 1)), torch.cat([inside, outside[..., None]], 2)


def in_span(rows: Rows, between_queries: bool) -> Rows:
    """Return dense float64 rows in fewer coordinates, which keep the products that a head needs."""
    support, names, query = rows
    assert query is not None
    known = support if names is None else torch.cat([support, names], 1)
    if between_queries:
        every = torch.cat([known, query], 1)
        known, query = gram_coordinates(every @ every.mT).tensor_split([known.shape[1]], 1)
    else:
        products = torch.cat([known @ known.mT, known @ query.mT], 2)
        known, query = in_support_span(products, torch.linalg.vecdot(query, query))
    support, rest = known.tensor_split([support.shape[1]], 1)
    return Rows(support, None if names is None else rest, query)
