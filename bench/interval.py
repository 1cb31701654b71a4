"""How often each interval holds the accuracy on fresh rows, by simulation.

A trial draws a bank from fixed classes. The truth is the accuracy over endless rows of them. Each
figure is the range of coverage over shots 1 and 5 and their average. "gain" is l2 less none, or a
transductive head less the prototype classifier.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from common import argument_parser, chosen, progress, show
from torch import Tensor

import fastproto as fp

CLASSES = 8


class Case(NamedTuple):
    rows: int  # a class
    dim: int = 16
    pool: int = 0  # rows a class
    group_rows: int = 0  # of each class in one group, which shifts them all
    crossed: bool = False  # whether each group has rows in every class
    options: Mapping[str, Any] = {}
    head: str | None = None  # a transductive one


CASES = {
    "20-rows": Case(20),
    "200-rows": Case(200),
    "20-rows-640-wide": Case(20, 640),
    "pool": Case(20, pool=40),
    "varying": Case(20, options={"min_shots": 1}),
    "ways": Case(20, options={"ways": range(2, 9)}),
    "dirichlet": Case(60, options={"dirichlet": 2}),
    "all-shots": Case(40, options={"shots": [1, "all"]}),
    "groups-in-a-class": Case(60, group_rows=5),
    "20-crossed-groups": Case(60, group_rows=3, crossed=True),
    "6-crossed-groups": Case(60, group_rows=10, crossed=True),
    **{
        head: Case(20, head=head)
        for head in (
            "soft-kmeans",
            "bd-cspn",
            "laplacian-shot",
            "oslo",
            "tim",
            "alpha-tim",
            "pt-map",
        )
    },
    "soft-kmeans-100-rows": Case(100, head="soft-kmeans"),
    "soft-kmeans-15-rows": Case(15, head="soft-kmeans"),
    "soft-kmeans-whole-pool": Case(20, pool=10, options={"queries": "all"}, head="soft-kmeans"),
}


def draw_rows(case: Case, rows: int, generator: torch.Generator) -> Tensor:
    fixed = torch.Generator().manual_seed(0)
    centres = 0.5 + torch.randn(CLASSES, 1, case.dim, generator=fixed) * 1.1 / case.dim**0.25
    bank = centres + torch.randn(CLASSES, rows, case.dim, generator=generator)
    if case.group_rows:
        shape = 1 if case.crossed else CLASSES, rows // case.group_rows, case.dim
        bank += torch.randn(shape, generator=generator).repeat_interleave(case.group_rows, 1) / 2
    return bank.relu_()


def trial(case: Case, seed: int, args: Any, **options: Any) -> tuple[fp.Result, fp.Difference]:
    generator = torch.Generator().manual_seed(seed + 1)
    bank, data = draw_rows(case, case.rows, generator).to(args.device), {}
    if case.pool:
        data["query_pool"] = draw_rows(case, case.pool, generator)
    if case.group_rows:
        numbers = np.arange(CLASSES * case.rows)
        data["groups"] = (numbers % case.rows if case.crossed else numbers) // case.group_rows
    protocol = {"shots": [1, 5], "queries": 10, "seed": seed, **case.options}
    plain = fp.evaluate(bank, **data, **protocol, **options)
    other = fp.evaluate(bank, **data, replay=plain, transform=case.head or "l2")
    return other if case.head else plain, other - plain


def measure(name: str, case: Case, args: Any) -> dict[str, str]:
    progress(name)
    seeds = range(args.trials)
    trials = [trial(case, seed, args, episodes=args.episodes, interval="fresh") for seed in seeds]
    # Every episode's rows are fresh, so the mean over more banks is the truth.
    others = range(args.trials, args.trials * (1 + max(1, args.episodes // 500)))
    truths = np.mean(
        [[x.columns[0] for x in trial(case, seed, args, episodes=200)] for seed in others], 0
    )
    row = {"case": name}
    for kind, truth, curves in zip(("", "gain_"), truths, zip(*trials, strict=True), strict=True):
        found, fresh = np.array([curve.columns for curve in curves]).swapaxes(0, 1)
        papers = np.array([[*curve.ci95, curve.average_ci95] for curve in curves])
        for interval, widths in {"fresh": fresh, "episodes": papers}.items():
            covered = (abs(found - truth) <= widths).mean(0)
            row[kind + interval] = f"{covered.min():.0%} to {covered.max():.0%}"
    return row


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--trials", type=int, default=400)
    parser.add_argument("--episodes", type=int, default=10_000)
    args = parser.parse_args()
    show([measure(name, case, args) for name, case in chosen(CASES, args.only).items()], args)


if __name__ == "__main__":
    main()
