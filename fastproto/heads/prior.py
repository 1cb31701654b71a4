"""The embeddings of the classes' names, as a prior for any head."""

from dataclasses import replace

import torch
from torch import Tensor

from fastproto.episodes.rows import State, Support
from fastproto.heads.base import Head
from fastproto.heads.sphere import unit

_ZERO_SHOT_SCALE = 20.0  # of the cosines; it decides nothing but the loss
_LEAST_AT_ONE_SHOT, _MOST_WEIGHT = 0.2, 4.0  # of a name's cosine, beside a prototype's
_AS_SUPPORTS = 0.4  # of the names' weight is theirs already, through the head
_SAMPLED_ROWS = 2048


class ClassPrior(Head):
    """Gives `head` the evidence of `Support.class_embeddings`, weighed by the supports alone.

    The names are moved to the supports' centre and spread, which closes the gap between
    modalities, and each joins its class as one more support. The cosine to each name is then added
    to the logits, by as much as it tells the supports' classes apart better than their means do.
    Names that do no better than chance on the supports are ignored. With no supports, the nearest
    name by cosine decides.
    """

    def __init__(self, head: Head) -> None:
        self.head, self.transductive, self.dtype = head, head.transductive, head.dtype
        self.rotation_invariant = head.rotation_invariant

    @property
    def name(self) -> str:
        return self.head.name

    @property
    def is_built_in(self) -> bool:
        return self.head.is_built_in

    def kernel_steps(self, ways: int, shots: tuple[int, ...], dim: int) -> None:
        return None

    def fit(self, support: Support) -> State:
        if support.class_embeddings is None:
            raise ValueError("a ClassPrior needs the supports' class_embeddings")
        names = unit(support.class_embeddings)
        if not support.labels.shape[1]:
            return {"names": _ZERO_SHOT_SCALE * names}
        on_sphere = support.with_features(unit(support.features))
        centre = on_sphere.means.mean(1, keepdim=True)
        rows, middle = on_sphere.features.sub_(centre), names.mean(1, keepdim=True)
        names = unit(names - middle)
        trust, weight = _weigh(support.with_features(unit(rows)), names)
        if rows.shape[1] == support.ways:
            # One row cannot show how alike a class's rows are. A name among them is taken for as
            # good as one of them, and one that lies across a gap for better.
            gap, spread = (x.square().mean((1, 2), keepdim=True) for x in (middle - centre, rows))
            least = _LEAST_AT_ONE_SHOT + (gap / (gap + spread).clamp(min=1e-20)).square()
            weight = weight.maximum(least).clamp(max=_LEAST_AT_ONE_SHOT + 1)
        joined = _with_names(support, names, trust)
        state = self.head.fit(joined)
        weight = trust * weight * _usual_margin(self.head.logits(state, joined.means))
        own = {f"head.{key}": value for key, value in state.items()}
        return own | {"centre": centre, "names": weight.to(names.dtype) * names}

    def logits(self, state: State, query: Tensor) -> Tensor:
        if "centre" not in state:
            return unit(query) @ state["names"].mT
        prior = unit(unit(query) - state["centre"]) @ state["names"].mT
        return self.head.logits(_of_head(state), query) + prior

    def novelty(self, state: State, query: Tensor) -> Tensor:
        if "centre" not in state:
            return super().novelty(state, query)
        return self.head.novelty(_of_head(state), query)


def _weigh(support: Support, names: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probability that the names fit their classes, and the weight of a name's cosine
    beside a prototype's, each [E, 1, 1]. Rows and names are centred and of unit length.
    """
    count, ways = support.labels.shape[1], support.ways
    sums, step = support.sum_by_class(support.features), -(-count // _SAMPLED_ROWS)
    prototypes = sums + names
    rows, labels = support.features[:, ::step], support.labels[:, ::step]
    to_means, to_names = rows @ unit(prototypes).mT, rows @ names.mT  # [E, n, ways]
    is_rival = labels[..., None] != torch.arange(ways, device=labels.device)

    def over_rivals(values: Tensor) -> Tensor:
        return (values * is_rival).sum((1, 2)) / (rows.shape[1] * max(1, ways - 1))

    # By chance, a row's cosine to its own name has a mean of 0 in units of the cosines' spread.
    own = (sums * names).sum((1, 2)) / count
    spread = to_names.square().mean((1, 2)).sqrt().clamp(min=1e-12)
    trust = torch.sigmoid(2 * count * (own / spread - min(0.8, (ways - 1) ** 0.5 / 2)))

    # How much nearer a new row would be to its own name, and to its own prototype, than to others.
    name_margin = own - over_rivals(to_names)
    row_margin = name_margin if count == ways else _pair_margin(support, sums)
    mean_margin = (count / ways * row_margin + name_margin) / prototypes.norm(dim=2).mean(1)

    # Fisher's discriminant of the two cosines: their inverse covariance times their margins.
    a, b = (x - over_rivals(x)[:, None, None] for x in (to_means, to_names))
    floor = 0.3 / support.dim
    aa, ab, bb = over_rivals(a * a) + floor, over_rivals(a * b), over_rivals(b * b) + floor
    of_means, of_names = bb * mean_margin - ab * name_margin, aa * name_margin - ab * mean_margin
    weight = (of_names.clamp(min=0) / of_means.clamp(min=1e-20)).nan_to_num(0)
    weight = (weight - _AS_SUPPORTS).clamp(0, _MOST_WEIGHT)
    return trust[:, None, None], weight[:, None, None]


def _pair_margin(support: Support, sums: Tensor) -> Tensor:
    """Return [E], the mean cosine between two rows of a class, less that between classes."""
    count, pairs = support.labels.shape[1], support.counts.square().sum(1)
    within, total = sums.square().sum((1, 2)), sums.sum(1).square().sum(1)
    return (within - count) / (pairs - count) - (total - within) / (count**2 - pairs).clamp(min=1)


def _with_names(support: Support, names: Tensor, trust: Tensor) -> Support:
    """Return the supports and one more a class: its name or, if that is doubted, its mean."""
    centre = support.means.mean(1, keepdim=True)
    radius = (support.features - centre).norm(dim=2, keepdim=True).mean(1, keepdim=True)
    added = support.means.lerp(centre + radius * names, trust)
    labels = torch.arange(support.ways, device=added.device).expand(len(added), -1)
    return replace(
        support,
        features=torch.cat([support.features, added], 1),
        labels=torch.cat([support.labels, labels], 1),
        class_embeddings=None,
    )


def _usual_margin(logits: Tensor) -> Tensor:
    """Return [E, 1, 1], the scale of a head's logits [E, ways, ways] at the classes' own means."""
    logits = logits.detach()
    is_finite = logits.isfinite()
    gaps = (logits.amax(2, keepdim=True) - logits).where(is_finite, 0)
    return gaps.sum((1, 2), keepdim=True) / is_finite.sum((1, 2), keepdim=True)


def _of_head(state: State) -> State:
    return {key.removeprefix("head."): x for key, x in state.items() if key.startswith("head.")}
