"""Time fitting EST and LDA, checks included, against the usual way on each device.

On a CPU that is scikit-learn's LinearDiscriminantAnalysis(solver="eigen"); on a GPU, a loop of
torch.cov over the classes and then eigh. Eigenvalues are checked against float64 first.
"""

import functools
import sys
from typing import Any

import torch
from common import argument_parser, chosen, gaussian_classes, peak_megabytes, progress, race, show
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import Tensor

import fastproto as fp

# class sizes, dim
CASES = {
    "38400x640": ([600] * 64, 640),
    "38400x1600": ([600] * 64, 1600),
    "450000x512": ([1282 + (c < 18) for c in range(351)], 512),
    "ragged": (list(range(5, 400, 3)), 333),
}


def with_torch(kind: str, rows: Tensor, sizes: list[int], dtype: torch.dtype) -> Tensor:
    """Return the eigenvalues, from rows that come class after class."""
    within, means = 0, []
    for group in rows.split(sizes):
        within += torch.cov(group.to(dtype).T, correction=0) / len(sizes)
        means.append(group.to(dtype).mean(0))
    counts, centres = torch.tensor(sizes).to(within), torch.stack(means)
    offsets = centres - counts @ centres / counts.sum()
    between, within = (offsets.T @ offsets / len(sizes)).double(), within.double()
    if kind == "est":
        return torch.linalg.eigh(between - 1e-3 * within).eigenvalues
    factor = torch.linalg.cholesky(
        within + torch.diag(within.diagonal().mean().expand(len(within)))
    )
    half = torch.linalg.solve_triangular(factor, between, upper=False)
    return torch.linalg.eigh(torch.linalg.solve_triangular(factor, half.T, upper=False)).eigenvalues


def measure(name: str, sizes: list[int], dim: int, args: Any) -> list[dict[str, object]]:
    progress(name)
    rows, labels = gaussian_classes(sizes, dim)
    rows = rows.to(args.device)
    fits = {kind.kind: functools.partial(kind().fit, rows, labels) for kind in (fp.EST, fp.LDA)}
    for kind, fit in fits.items():
        found, exact = fit().eigenvalues, with_torch(kind, rows, sizes, torch.float64).flip(0)
        if not torch.allclose(found.double(), exact[: len(found)], rtol=1e-5):
            sys.exit(f"{name}: {kind}'s eigenvalues differ from float64's")
    if rows.is_cuda:
        peers = {
            f"torch {kind}": functools.partial(with_torch, kind, rows, sizes, rows.dtype)
            for kind in fits
        }
    else:
        model = LinearDiscriminantAnalysis(solver="eigen")
        peers = {"scikit-learn": functools.partial(model.fit, rows.numpy(), labels.numpy())}
    times = race(fits | peers, args.device, budget=2, rest=0.2)
    results = []
    for kind, fit in fits.items():
        peer = f"torch {kind}" if rows.is_cuda else "scikit-learn"
        results.append(
            {
                "case": f"{name} {kind}",
                "by": fit().backend,
                "ms": times[kind] * 1e3,
                "peak_MB": peak_megabytes(fit, args.device),
                "peer": peer,
                "peer_ms": times[peer] * 1e3,
                "ratio": times[peer] / times[kind],
            }
        )
    return results


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    cases = chosen(CASES, args.only)
    show([row for name, case in cases.items() for row in measure(name, *case, args)], args)


if __name__ == "__main__":
    main()
