"""From a batch's padded indices to the dense rows that heads take."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from fastproto.episodes.source import EMPTY
from fastproto.episodes.span import gram_coordinates
from fastproto.kernels import backend_for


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


def in_support_span(
    table: Tensor, pool: Tensor, support: Tensor, query: Tensor, centred: bool
) -> Rows:
    """Return rows of width S + 1 with the same products, but for those between two queries.

    The last coordinate is the length of a query's part outside the supports' span.
    """
    products, lengths = backend_for(table.device).episode_products(
        table, pool, support, query, centred
    )
    supports = gram_coordinates(products[..., : support.shape[1]].clone())
    across = products[..., support.shape[1] :].mT
    inside = torch.linalg.solve_triangular(supports.mT, across, upper=True, left=False)
    outside = (lengths - inside.square().sum(2)).clamp_(min=0).sqrt_()
    return Rows(pad(supports, (0, 1)), None, torch.cat([inside, outside[..., None]], 2))


def in_whole_span(support: Tensor, class_embeddings: Tensor | None, query: Tensor) -> Rows:
    """Return the same dense float64 rows in coordinates that keep every product between them."""
    parts = [support, query] if class_embeddings is None else [support, query, class_embeddings]
    rows = torch.cat(parts, 1)
    support, query, *rest = gram_coordinates(rows @ rows.mT).split([x.shape[1] for x in parts], 1)
    return Rows(support, rest[0] if rest else None, query)
