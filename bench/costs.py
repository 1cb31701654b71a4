"""Contests for protocols that have no plain equal: each is set against a simpler call of our own.

A ratio of 1/2 means that the protocol costs two such calls.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from common import Contest, by_interface, gaussian_classes, require
from episodes import Case
from sklearn.metrics import roc_auc_score
from timing import Job
from torch import Tensor

import fastproto as fp

_CHECKED = 3  # episodes


def check(result: fp.Result, rows: Tensor) -> None:
    """Score the first episodes in float64, whatever their padding. AUROC needs all of them."""
    first = result.protocol.source.rows(0, min(result.episodes, _CHECKED))
    for place, k in enumerate(result.protocol.slots):
        aurocs = []
        for e, (support, query, *outliers) in enumerate(zip(*first.arrays, strict=True)):
            means = torch.stack(
                [rows[x[x >= 0]].double().mean(0) for x in support[:, :k] if x[0] >= 0]
            )
            tested, truth = np.concatenate([query, *outliers], axis=None), (query >= 0).nonzero()[0]
            nearest = torch.cdist(rows[tested[tested >= 0]].double(), means).cpu().min(1)
            accuracy = (nearest.indices[: len(truth)].numpy() == truth).mean()
            require(math.isclose(accuracy, result.per_episode[e, place]), "not float64's decisions")
            if outliers:
                is_outlier = np.arange(len(nearest.values)) >= len(truth)
                aurocs.append(roc_auc_score(is_outlier, nearest.values))
        if result.auroc is not None and result.episodes <= _CHECKED:
            require(abs(np.mean(aurocs) - result.auroc[place]) < 1e-4, "not scikit-learn's AUROC")


def mean_sizes(result: fp.Result) -> tuple[float, float, float]:
    """Return an episode's mean supports, queries, and products of a query and a prototype."""
    support, query, *outliers = (
        x >= 0 for x in result.protocol.source.rows(0, min(result.episodes, 1000)).arrays
    )
    queries = query.sum((1, 2)) + sum(x.sum(1) for x in outliers)
    return support.sum((1, 2)).mean(), queries.mean(), (queries * support[..., 0].sum(1)).mean()


def _contest(
    case: Case,
    args: Any,
    options: dict[str, Any],
    rival: Callable[[Job, fp.Result], dict[str, Job]],
) -> Contest:
    rows, labels = gaussian_classes(case.sizes, case.dim)
    rows = rows.to(args.device)
    ours = by_interface(functools.partial(fp.evaluate, **case.protocol | options), rows, labels)

    def rivals(result: fp.Result) -> dict[str, Job]:
        check(result, rows)
        check(ours["torch"](episodes=_CHECKED), rows)
        return rival(ours["torch"], result)

    return Contest(str(case), ours, rivals)


def against_regular(options: Callable[[Case], dict[str, Any]], case: Case, args: Any) -> Contest:
    """The rival has one shape, and in all as many products."""

    def regular(call: Job, result: fp.Result) -> dict[str, Job]:
        supports, queries, products = mean_sizes(result)
        ways = min(round(products / queries), len(case.sizes))
        shape = {"ways": ways, "queries": round(products / ways**2)}
        if result.shots == ("all",):
            shape["shots"] = round(supports / ways)
        episodes = round(case.episodes * products / (ways**2 * shape["queries"]))
        plain = dict.fromkeys(options(case)) | case.protocol | shape | {"episodes": episodes}
        return {"a regular call": functools.partial(call, **plain)}

    return _contest(case, args, options(case), regular)


def against_plain(options: dict[str, Any], case: Case, args: Any) -> Contest:
    def plain(call: Job, _: fp.Result) -> dict[str, Job]:
        return {"a plain call": functools.partial(call, **dict.fromkeys(options))}

    return _contest(case, args, options, plain)


def skewed(case: Case, args: Any) -> Contest:
    """Five rows in six are of one class. The rival has as many rows, in equal classes."""
    classes, size = len(case.sizes), case.sizes[0]
    small = max(size // 6, max(case.shots) + 1)
    sizes = [classes * size - (classes - 1) * small, *[small] * (classes - 1)]
    options = {"ways": "all", "queries": "all", "episodes": min(case.episodes, 100)}

    def balanced(*_: Any) -> dict[str, Job]:
        rows, labels = gaussian_classes(case.sizes, case.dim)
        call = functools.partial(
            fp.evaluate, rows.to(args.device), labels, **case.protocol | options
        )
        return {"balanced classes": call}

    return _contest(case._replace(sizes=sizes), args, options, balanced)


def default_sizes(case: Case, args: Any) -> Contest:
    """Twenty speakers share the rows at random, and the shots and queries are left to find."""
    speakers = np.random.default_rng(0).integers(0, 20, sum(case.sizes))

    def given(call: Job, result: fp.Result) -> dict[str, Job]:
        require(result.queries == 15 or min(case.sizes) < 40, "the default queries were lowered")
        sizes = {"shots": result.shots, "queries": result.queries}
        return {"the same sizes, given": functools.partial(call, **sizes)}

    return _contest(case, args, {"groups": speakers, "shots": None, "queries": None}, given)


def _ways(case: Case) -> dict[str, Any]:
    return {"ways": range(case.ways, min(4 * case.ways, len(case.sizes)) + 1)}


def _dirichlet(case: Case) -> dict[str, Any]:
    room = (min(case.sizes) - max(case.shots)) // case.ways
    return {"dirichlet": 2, "queries": min(case.queries, room)}


def _meta_dataset(_: Case) -> dict[str, Any]:
    return {"protocol": "meta-dataset", "ways": None, "shots": None, "queries": None}


def _outliers(case: Case) -> dict[str, Any]:
    return {"outliers": min(case.ways, len(case.sizes) - case.ways)}


CONTESTS: dict[str, Callable[[Case, Any], Contest]] = {
    "ways": functools.partial(against_regular, _ways),
    "dirichlet": functools.partial(against_regular, _dirichlet),
    "meta-dataset": functools.partial(against_regular, _meta_dataset),
    "outliers": functools.partial(against_regular, _outliers),
    "interval": functools.partial(against_plain, {"interval": "fresh"}),
    "by-class-cost": functools.partial(against_plain, {"by_class": True}),
    "skewed": skewed,
    "group-defaults": default_sizes,
}
