"""Time fitting EST and LDA, checks included, against the faster of two usual ways.

One is a loop of torch.cov over the classes and then eigh; the other, on a CPU, is scikit-learn's
LinearDiscriminantAnalysis(solver="eigen"). Eigenvalues are checked against float64 first.
"""

import functools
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
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from timing import Job
from torch import Tensor
from torch.nn.functional import normalize

import fastproto as fp

# class sizes, dim
CASES = {
    "38400x640": ([600] * 64, 640),
    "38400x1600": ([600] * 64, 1600),
    "450000x512": ([1282 + (c < 18) for c in range(351)], 512),
    "ragged": (list(range(5, 400, 3)), 333),
}


def plain_stats(rows: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """Return the between and within covariances, from rows that come class after class."""
    within, means = 0, []
    for group in rows.split(sizes):
        within += torch.cov(group.T, correction=0) / len(sizes)
        means.append(group.mean(0))
    counts, centres = torch.tensor(sizes).to(within), torch.stack(means)
    offsets = centres - counts @ centres / counts.sum()
    return (offsets.T @ offsets / len(sizes)).double(), within.double()


def plain_fit(kind: str, rows: Tensor, sizes: list[int]) -> tuple[Tensor, Tensor]:
    """Return ascending eigenvalues, and their directions as columns or the whitening matrix."""
    if kind == "pca":
        return torch.linalg.eigh(torch.cov(rows.T, correction=0).double())
    between, within = plain_stats(rows, sizes)
    if kind == "est":
        return torch.linalg.eigh(between - 1e-3 * within)
    if kind == "whiten":
        values, axes = torch.linalg.eigh(within)
        return values, axes * (values + values.mean()).rsqrt() @ axes.T
    factor = torch.linalg.cholesky(within + within.diagonal().mean().expand(len(within)).diag())
    half = torch.linalg.solve_triangular(factor, between, upper=False)
    values, vectors = torch.linalg.eigh(torch.linalg.solve_triangular(factor, half.T, upper=False))
    return values, torch.linalg.solve_triangular(factor.T, vectors[:, -60:], upper=True)


def fitting(kind: str, sizes: list[int], dim: int, args: Any) -> Contest:
    """`kind` is a transform's name, or "class_stats"."""
    rows, labels = gaussian_classes(sizes, dim)
    rows = rows.to(args.device)

    def rivals(found: Any) -> dict[str, Job]:
        if kind == "class_stats":
            require(
                torch.allclose(found.within, plain_stats(rows.double(), sizes)[1], atol=1e-5), kind
            )
            return {"torch": functools.partial(plain_stats, rows, sizes)}
        if kind == "whiten":
            exact = plain_fit(kind, rows.double(), sizes)[1]
            require(torch.allclose(found.matrix.double(), exact, atol=1e-4), kind)
            return {"torch": functools.partial(plain_fit, kind, rows, sizes)}
        values = found.steps[0].eigenvalues.double()
        exact = plain_fit(kind, rows.double(), sizes)[0]
        require(torch.allclose(values, exact.flip(0)[: len(values)], rtol=1e-5), kind)
        jobs = {"torch": functools.partial(plain_fit, kind, rows, sizes)}
        if rows.is_cpu:
            model = (
                PCA(len(values)) if kind == "pca" else LinearDiscriminantAnalysis(solver="eigen")
            )
            jobs["scikit-learn"] = functools.partial(model.fit, rows.numpy(), labels.numpy())
        return jobs

    call = fp.class_stats if kind == "class_stats" else fp.Chain(kind).steps[0].fit
    shape = f"{len(rows)}x{dim} c{len(sizes)}"
    return Contest(
        shape, by_interface(call, rows, labels), rivals, rows.numel() * dim / 2, rest=0.1
    )


def applying(name: str, sizes: list[int], dim: int, args: Any) -> Contest:
    """`name` is "l2", "center" or "pca"."""
    rows = gaussian_classes(sizes, dim)[0].to(args.device)
    step = fp.Chain(name).fit(rows).steps[0]
    plain = {
        "l2": normalize,
        "center": lambda x: x - step.mean,
        "pca": lambda x: x @ step.components.T,
    }[name]

    def rivals(found: Tensor) -> dict[str, Job]:
        require(torch.allclose(found, plain(rows), atol=1e-4), name)
        return {"torch": functools.partial(plain, rows)}

    return Contest(
        f"{len(rows)}x{dim}",
        by_interface(step, rows),
        rivals,
        bytes_moved=rows.nbytes + step(rows).nbytes,
    )


def main() -> None:
    args, rows = argument_parser(__doc__).parse_args(), []
    for name, case in chosen(CASES, args.only).items():
        rows += [
            hold(f"{name} {kind}", fitting(kind, *case, args), args.device, 2)[0]
            for kind in ("est", "lda")
        ]
    show(rows, args)


if __name__ == "__main__":
    main()
