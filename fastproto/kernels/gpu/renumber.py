"""Any integer labels as 0..ways - 1, in one launch and one sync. `reference_loss` specifies it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastproto.kernels import reference_loss
from fastproto.kernels.gpu.loss_state import PADDING, read_labels
from fastproto.kernels.gpu.tiles import OPTIONS, tile_size

_MOST_LABELS = 2048  # of an episode's supports, or its queries, that stay in registers


def renumber(labels: Tensor, query_labels: Tensor | None) -> tuple[Tensor, Tensor | None, int]:
    supports, queries = labels.shape[-1], 0 if query_labels is None else query_labels.shape[-1]
    if max(supports, queries) <= _MOST_LABELS:
        places = torch.empty_like(labels)
        query_places = None if query_labels is None else torch.empty_like(query_labels)
        counts = labels.new_empty(labels.numel() // supports)
        _renumber[(len(counts),)](
            labels, query_labels, places, query_places, counts, supports, queries,
            SLOTS=tile_size(max(supports, queries), 512, _MOST_LABELS), **OPTIONS,
        )  # fmt: skip
        if min(ways := counts.tolist()) >= 0:
            return places, query_places, max(1, *ways)
    return reference_loss.renumber(labels, query_labels)  # which also says what is wrong with them


@triton.jit(do_not_specialize=["supports", "queries"])
def _renumber(
    labels, query_labels, places, query_places,
    counts,  # [episodes]: the classes, or -1 if the labels can give no loss
    supports, queries, SLOTS: tl.constexpr,
):  # fmt: skip
    episode, slot = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS)
    label = read_labels(labels, episode, slot, supports)
    query_label = read_labels(query_labels, episode, slot, queries)
    place, query_place = tl.full((SLOTS,), PADDING, tl.int32), tl.full((SLOTS,), PADDING, tl.int32)
    is_pending, ways = label != PADDING, 0
    while tl.max(is_pending.to(tl.int32)) > 0:  # a class at a time, in ascending order
        least = tl.min(tl.where(is_pending, label, 2**63 - 1))
        place = tl.where(label == least, ways, place)
        query_place = tl.where(query_label == least, ways, query_place)
        is_pending &= label != least
        ways += 1

    tl.store(places + episode * supports + slot, place, slot < supports)
    if query_places is not None:
        tl.store(query_places + episode * queries + slot, query_place, slot < queries)
    is_wrong = (query_label != PADDING) & ((query_place == PADDING) | (ways < 2))
    tl.store(counts + episode, tl.where(tl.max(is_wrong.to(tl.int32)) > 0, -1, ways))
