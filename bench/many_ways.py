"""Time the linear heads with every class at once, where they leave the Gram matrix.

`sweep-*` counts a call in prototype calls on the same episodes. `logistic-*` fits against
scikit-learn's faster solver, at the loosest tolerance that brings its objective within 1e-9 of
ours, in float32 or float64; its default call stops far short of that, and stands beside it.
 `ridge-*` meets float32 PyTorch, which is handed its episodes and computes only the accuracy.
"""

import functools
import warnings
from typing import Any

import torch
from common import (
    Contest,
    argument_parser,
    by_interface,
    chosen,
    gaussian_classes,
    hold,
    require,
    show,
)
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from timing import Job, seconds
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding, normalize

import fastproto as fp

SHOTS = [1, 2, 5, 10, 20]


def sweep(method: str, bank: fp.FeatureBank, args: Any) -> Contest:
    """The prototypes' 100 episodes share a table of products; a head's cost is even in them."""
    call = functools.partial(fp.evaluate, bank, ways="all", queries="all", shots=SHOTS, split="all")
    share = 0.04
    ours = {"torch": functools.partial(call, transform=method, episodes=round(100 * share))}
    shape = f"{len(bank.classes)} ways, {len(bank):,} x {bank.dim}"
    return Contest(shape, ours, lambda _: {"prototypes": call}, shares={"prototypes": 1 / share})


def logistic(rows: Tensor, labels: Tensor, args: Any) -> Contest:
    ways, table, targets = int(labels.max()) + 1, rows.numpy(), labels.numpy()
    wide = table.astype(float)
    given = rows.to(args.device), labels.to(args.device)

    def fit() -> fp.heads.State:
        return fp.heads.Logistic().fit(
            fp.heads.Support(given[0].double()[None], given[1][None], ways)
        )

    def objective(weight: Tensor, bias: Tensor) -> float:
        logits = rows.double() @ weight.double().T + bias
        return (
            cross_entropy(logits, labels, reduction="sum") + weight.double().square().sum() / 2
        ).item()

    def rivals(state: fp.heads.State) -> dict[str, Job]:
        centre, weight, bias = (state[key][0].cpu() for key in ("centre", "weight", "bias"))
        reached, found = objective(weight, bias - centre @ weight.T), {}
        for solver, data in ("newton-cg", table), ("newton-cg", wide), ("lbfgs", wide):
            for tolerance in (1e-5, 1e-6, 1e-7, 1e-8):
                model = LogisticRegression(solver=solver, tol=tolerance, max_iter=300)
                job = functools.partial(model.fit, data, targets)
                taken = seconds(job, torch.device("cpu"))
                theirs = objective(*map(torch.from_numpy, (model.coef_, model.intercept_)))
                require(reached <= theirs * (1 + 1e-9), "scikit-learn's objective is lower")
                if is_there := theirs <= reached * (1 + 1e-9):
                    found[taken] = {f"scikit-learn {solver} {data.dtype}": job}
                if is_there or taken > min(found, default=taken):
                    break
        require(found, "scikit-learn did not reach the objective")
        default = functools.partial(LogisticRegression().fit, table, targets)
        return found[min(found)] | {"~scikit-learn's default": default}

    return Contest(
        f"{ways} ways, {len(rows):,} x {rows.shape[1]}", {"torch": fit}, rivals, rest=0.3
    )


def plain_ridge(rows: Tensor, support: Tensor, query: Tensor) -> Tensor:
    """Return one episode's accuracy, from indices [ways, shots] and [ways, queries]."""
    known = embedding(support, rows)
    mean = known.mean((0, 1))
    known -= mean
    normal = known.flatten(0, 1).T @ known.flatten(0, 1)
    normal.diagonal().add_(1)
    weights = torch.cholesky_solve(known.sum(1).T, torch.linalg.cholesky(normal))
    bias = -mean @ weights
    parts = query.flatten().split(2048)
    chosen = [torch.addmm(bias, embedding(x, rows), weights).max(1).indices for x in parts]
    truth = torch.arange(len(query), device=rows.device)[:, None]
    return torch.cat(chosen).view_as(query).eq(truth).double().mean()


def ridge(ways: int, shots: int, dim: int, args: Any) -> Contest:
    rows, labels = (x.to(args.device) for x in gaussian_classes([shots + 20] * ways, dim))
    call = functools.partial(fp.evaluate, head="ridge", ways="all", shots=shots, episodes=2)

    def rivals(result: fp.Result) -> dict[str, Job]:
        indices = [
            torch.from_numpy(x).to(rows.device)
            for x in (result.indices.support, result.indices.query)
        ]

        def job(rows: Tensor = rows) -> list[float]:
            return [plain_ridge(rows, *episode).item() for episode in zip(*indices, strict=True)]

        gaps = abs(result.per_episode[:, 0] - job(rows.double()))
        require(gaps.max() < 1e-9, "ridge's decisions differ from float64's")
        return {"float32 PyTorch": job}

    return Contest(
        f"{ways} ways, {shots} shots, D = {dim}", by_interface(call, rows, labels), rivals
    )


def supports(bank: fp.FeatureBank, ways: int, shots: int, unit: bool) -> tuple[Tensor, Tensor]:
    """Return the first rows of the bank's first classes, or of made-up ones if it has too few."""
    if ways > len(bank.classes):
        rows, labels = gaussian_classes([shots] * ways, bank.dim)
    else:
        picked = fp.evaluate(bank, ways=ways, shots=shots, episodes=1, split="all").indices.support
        rows = bank.features[picked.ravel()].float().cpu()
        labels = torch.arange(ways).repeat_interleave(shots)
    return normalize(rows) if unit else rows, labels


def drawn_contest(call: str, draw: Any, args: Any) -> Contest:
    ways, shots, dim = draw(6, 100, 500), draw(2, 8, 12), draw(12, 384)
    if call == "ridge":
        return ridge(ways, shots, dim, args)
    rows, labels = gaussian_classes([shots] * ways, dim)
    return logistic(normalize(rows), labels, args)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--features", metavar="FILE", help="a bank of 25 rows a class or more")
    args = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    bank = (
        fp.load(args.features)
        if args.features
        else fp.FeatureBank(*gaussian_classes([150] * 150, 384))
    )
    bank = bank.to(args.device)
    cases = {
        f"sweep-{name}": functools.partial(sweep, name, bank, args)
        for name in ("ridge", "logistic", "l2+logistic")
    }
    for ways, shots in (77, 10), (150, 10), (1000, 2):
        for unit in False, True:
            cases[f"logistic-{ways}{'-l2' * unit}"] = lambda shape=(ways, shots, unit): logistic(
                *supports(bank, *shape), args
            )
    cases["ridge-1000"] = functools.partial(ridge, 1000, 16, 512, args)
    rows = [
        hold(name, make(), args.device, 1)[0] for name, make in chosen(cases, args.only).items()
    ]
    for row in rows:
        row["prototype_calls"] = 1 / row["ratio"] if row["case"].startswith("sweep") else None
    show(rows, args)


if __name__ == "__main__":
    main()
