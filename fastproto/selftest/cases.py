"""Small jobs that between them reach every kernel, and the linear algebra.

A case takes `place`, which puts a tensor where the job is to run and in the type to run it in.
On a GPU each new kernel costs a second of compilation, so cases share their widths where they can.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastproto import heads
from fastproto.episodes.source import Episodes
from fastproto.evaluation.evaluate import evaluate
from fastproto.kernels import backend_for
from fastproto.nn.functional import prototypical_logits, prototypical_loss
from fastproto.utils.names import kinds_of

Place = Callable[[Tensor], Tensor]
Answers = list[Tensor | np.ndarray]
Case = Callable[[Place], Answers]
# The cases whose names hold these are enough to launch every GPU kernel.
KERNEL_CASES = ["sampling", "prototypes", "gradients", "products", "hashes", "ridge", "baseline"]


def gaussian_classes(classes: int, rows: int, dim: int, seed: int = 0) -> Tensor:
    """Return float32 [classes, rows, dim], with classes that overlap as real ones do."""
    rng = np.random.default_rng(seed)
    centres = rng.standard_normal((classes, 1, dim), np.float32) / dim**0.25
    return torch.from_numpy(centres + rng.standard_normal((classes, rows, dim), np.float32) + 1)


def all_cases() -> dict[str, Case]:
    bank, base = gaussian_classes(24, 30, 128), gaussian_classes(40, 30, 128, seed=1)
    cases: dict[str, Case] = {
        "sampling": partial(_sample, bank),
        "prototypes": partial(_evaluate, bank),
        "prototypes, 24 ways": partial(_evaluate, bank, ways=24, shots=[1, 5, 20], queries=5),
        "prototypes, reused rows": partial(_evaluate, bank[:6], shots=[1, 10], episodes=600),
        "prototypes, float16": partial(_evaluate, bank.half()),
        "prototypes, far from zero": partial(_evaluate, bank + 1e4),
        "prototypes, near ties": _near_ties,
        "loss and gradients": partial(_loss, bank),
        "logits and gradients": partial(_logits, bank),
        "episode products": partial(_products, bank),
        "hashes of rows": partial(_hashes, bank),
    }
    for name in ("pca(dim=32)", "est(dim=32)", "lda(dim=32)"):
        cases[name] = partial(_with_base, bank, base, name)
    methods = ["episode-lda+l2+ridge", "episode-est+l2+knn", "l2+episode-whiten+l2+kernel"]
    methods += [
        kind
        for kind, head in kinds_of(heads.Head).items()
        if head.__module__.startswith(heads.__name__) and head is not heads.Prototype
    ]
    few: dict[str, Any] = {"shots": [2, 5], "episodes": 8}
    cases |= {name: partial(_evaluate, bank, transform=name, **few) for name in methods}
    many: dict[str, Any] = {"ways": 40, "shots": 7, "queries": 5, "episodes": 1}
    for name in ("ridge", "logistic", "baseline++(epochs=2)"):
        cases[f"{name}, 40 ways"] = partial(_evaluate, base, transform=name, **many)
    return cases


def _sample(bank: Tensor, place: Place) -> Answers:
    indices = evaluate(place(bank), episodes=40).indices
    return [indices.support, indices.query]


def _evaluate(bank: Tensor, place: Place, **options: Any) -> Answers:
    options.setdefault("episodes", 20)
    result = evaluate(place(bank), **options)
    return [result.per_episode, result.loss]


def _with_base(bank: Tensor, base: Tensor, name: str, place: Place) -> Answers:
    return _evaluate(bank, place, transform=name, base=place(base))


def _near_ties(place: Place) -> Answers:
    """Each query is a float32 rounding away from the plane between two supports."""
    support, noise = gaussian_classes(2, 1, 128), gaussian_classes(2, 200, 128, seed=1).double()
    axis = (support[1] - support[0]).double()
    query = support.double().mean(0) + noise - (noise @ axis.T) * axis / axis.square().sum()
    bank, rows = torch.cat([support, query.float()], 1), np.arange(402).reshape(1, 2, 201)
    episodes = Episodes(rows[..., :1].repeat(200, 0), rows[..., 1:].transpose(2, 1, 0))
    result = evaluate(place(bank), replay=episodes)
    return [result.per_episode, result.loss]


def _episode(bank: Tensor, place: Place) -> tuple[Tensor, Tensor, Tensor]:
    """Return five supports and five queries of each of 20 classes, and the labels of both."""
    support, query = (place(bank[:20, k : k + 5].flatten(0, 1)).requires_grad_() for k in (0, 5))
    return support, query, torch.arange(100, device=support.device) // 5


def _loss(bank: Tensor, place: Place) -> Answers:
    support, query, labels = _episode(bank, place)
    loss = prototypical_loss(support, labels, query, labels, ways=20)
    return [loss, *torch.autograd.grad(loss, (support, query))]


def _logits(bank: Tensor, place: Place) -> Answers:
    support, query, labels = _episode(bank, place)
    logits = prototypical_logits(support, labels, query, distance="cosine")
    return [logits, *torch.autograd.grad(logits.square().sum(), (support, query))]


def _products(bank: Tensor, place: Place) -> Answers:
    rows = place(bank.flatten(0, 1))
    indices = torch.arange(4 * 125, device=rows.device).view(125, 4).T
    support, query = (part.contiguous() for part in indices.split([50, 75], 1))
    return list(backend_for(rows.device).episode_products(rows, rows, support, query, True))


def _hashes(bank: Tensor, place: Place) -> Answers:
    rows = place(bank.flatten(0, 1))
    return [backend_for(rows.device).hash_rows(rows).view(torch.uint8).int()]
