"""Time each of evaluate's protocols.

By default, these are the contests of costs.py, at usual sizes and at ten times those. --rivals adds
the protocols that batched PyTorch can also run, which is handed its episodes.
"""

import functools
from typing import Any

import costs
import torch
from common import Contest, argument_parser, by_interface, chosen, gaussian_classes, hold, show
from episodes import Case, batched, best_batched, check, count_correct, least, nearest
from timing import Job
from torch import Tensor
from torch.nn.functional import embedding

import fastproto as fp

AGAINST_TORCH = ("pool", "whole-pool", "groups", "varying", "by-class")
PROTOCOLS = (*AGAINST_TORCH, *costs.CONTESTS)
USUAL = Case([600] * 20, 640, 5, range(1, 11), 15)
INTENTS = Case([100] * 150, 384, 150, [1, 2, 5, 10], 30, 100)
LARGE = Case([2000] * 60, 640, 5, range(1, 11), 15, 500)
# A name's contest is the part before any slash.
COSTS = {
    "ways": USUAL._replace(episodes=1000),
    "ways/10x": LARGE,
    "dirichlet": USUAL._replace(episodes=5000),
    "dirichlet/10x": LARGE._replace(ways=50, episodes=40),
    "meta-dataset": USUAL._replace(episodes=2000),
    "meta-dataset/10x": LARGE._replace(episodes=1000),
    "outliers": USUAL._replace(episodes=500),
    "interval": USUAL,
    "interval/narrow": USUAL._replace(dim=60),
    "interval/2M-rows": Case([2000] * 1000, 16, 5, range(1, 11), 15, 1000),
    "by-class-cost/10k-classes": Case([25] * 10_000, 64, 5, range(1, 11), 15),
    "skewed": Case([120] * 200, 27, 200, [5], 0, 20),
    "skewed/10x": Case([1200] * 200, 27, 200, [5], 0, 3),
    "group-defaults": Case([40] * 1000, 64, 5, range(1, 11), 15),
}


def with_varying_shots(
    rows: Tensor, _: Tensor, averaging: Tensor, support: Tensor, query: Tensor
) -> Tensor:
    weights = averaging * (support >= 0).unsqueeze(2)
    means = weights / weights.sum(3, keepdim=True) @ embedding(support.clamp(min=0), rows)
    return count_correct(nearest(means, embedding(query.flatten(1), rows)), query.shape[1])


def with_whole_pool(
    labels: Tensor, rows: Tensor, pool: Tensor, averaging: Tensor, support: Tensor, _: Tensor
) -> Tensor:
    """Every episode has the same queries, so one product serves them all, with no gather."""
    means = (averaging @ embedding(support, rows)).transpose(1, 2)  # [episodes, shots, ways, D]
    flat = means.flatten(0, 2)
    scores = torch.addmm((flat * flat).sum(1), pool, flat.T, alpha=-2)
    predictions = least(scores.unflatten(1, means.shape[:3]), 3)
    truth = labels[support[..., 0]].argsort(1).T.repeat_interleave(len(pool) // support.shape[1], 0)
    return predictions.eq(truth.unsqueeze(2)).sum((0, 1))


def with_confusion(
    labels: Tensor,
    classes: int,
    rows: Tensor,
    _: Tensor,
    averaging: Tensor,
    support: Tensor,
    query: Tensor,
) -> Tensor:
    predictions = nearest(averaging @ embedding(support, rows), embedding(query.flatten(1), rows))
    guessed = labels[support[..., 0]].gather(1, predictions.flatten(1)).view_as(predictions)
    cells = (labels[query].flatten(1).unsqueeze(2) * classes + guessed).flatten(0, 1)
    return cells.new_zeros(classes**2, cells.shape[1]).scatter_add_(
        0, cells, torch.ones_like(cells)
    )


def contest(kind: str, case: Case, args: Any) -> Contest:
    if kind in costs.CONTESTS:
        return costs.CONTESTS[kind](case, args)
    classes, tests = len(case.sizes), case.queries if kind == "whole-pool" else 4 * case.queries
    rows, labels = gaussian_classes([case.sizes[0] + tests] * classes, case.dim)
    rows, labels = rows.to(args.device), labels.to(args.device)
    is_test = torch.arange(len(rows), device=args.device) % (case.sizes[0] + tests) < tests
    pool = rows[is_test]
    rows, labels = rows[~is_test], labels[~is_test]
    has_pool, function = "pool" in kind, batched
    options: dict[str, Any] = case.protocol
    match kind:
        case "whole-pool":
            options |= {"ways": "all", "queries": "all"}
            function = functools.partial(with_whole_pool, labels)
        case "groups":  # speakers, each of whom has rows in every class
            options["groups"] = torch.arange(len(rows)) % max(4, case.sizes[0] // 20)
        case "varying":
            options["min_shots"], function = 1, with_varying_shots
        case "by-class":
            options["by_class"], function = True, functools.partial(with_confusion, labels, classes)

    def call(features: Any, queries: Any, **changes: Any) -> fp.Result:
        return fp.evaluate(features, query_pool=queries if has_pool else None, **options | changes)

    ours = by_interface(call, *(x.view(classes, -1, case.dim) for x in (rows, pool)))

    def rivals(result: fp.Result) -> dict[str, Job]:
        check(ours["torch"], result, rows, pool if has_pool else rows)
        return best_batched(result, rows, args.compile, function, pool if has_pool else None)

    return Contest(str(case), ours, rivals)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rivals", action="store_true", help="also time batched PyTorch")
    args = parser.parse_args()
    by_torch = {kind: INTENTS if kind == "whole-pool" else USUAL for kind in AGAINST_TORCH}
    rows = []
    for name, case in chosen(
        COSTS | by_torch if args.rivals or args.only else COSTS, args.only
    ).items():
        held = contest(name.partition("/")[0], case, args)
        rows += hold(name, held._replace(ours={"torch": held.ours["torch"]}), args.device, budget=1)
    show(rows, args)


if __name__ == "__main__":
    main()
