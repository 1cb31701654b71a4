"""Time the methods that are fitted on each episode against a loop over the episodes.

A loop's time grows with the episodes, so it runs on the first few of them; both accuracies on
those are shown. scikit-learn and SciPy get one BLAS thread, which is their faster setting here.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from common import argument_parser, chosen, gaussian_classes, peak_megabytes, progress, race, show
from scipy.linalg import eigh
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from threadpoolctl import threadpool_limits
from torch.nn.functional import cross_entropy
from torch.nn.utils.parametrizations import weight_norm

import fastproto as fp

Predict = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


def with_sgd(cosine: bool, device: torch.device, *episode: np.ndarray) -> np.ndarray:
    support, labels, query = (torch.from_numpy(x).to(device) for x in episode)
    head = torch.nn.Linear(support.shape[1], len(set(episode[1])), bias=not cosine, device=device)
    if cosine:
        weight_norm(head)
        support, query = (x * (2 / (x.norm(dim=1, keepdim=True) + 1e-5)) for x in (support, query))
    optimiser = torch.optim.SGD(
        head.parameters(), lr=0.01, momentum=0.9, dampening=0.9, weight_decay=1e-3
    )
    for _ in range(100):
        for batch in torch.randperm(len(support), device=device).split(4):
            optimiser.zero_grad()
            cross_entropy(head(support[batch]), labels[batch]).backward()
            optimiser.step()
    return head(query).argmax(1).cpu().numpy()


def with_scipy(kind: str, support: np.ndarray, labels: np.ndarray, query: np.ndarray) -> np.ndarray:
    ways, dim = labels.max() + 1, support.shape[1]
    means = support.astype(np.float64).reshape(ways, -1, dim).mean(1)
    between, within = np.cov(means.T, bias=True), np.cov((support - means[labels]).T, bias=True)
    ridge = np.eye(dim) * (within.trace() / dim or 1)
    matrices = (between, within + ridge) if kind == "lda" else (between - 1e-3 * within,)
    vectors = eigh(*matrices, subset_by_index=(max(0, dim - ways + 1), dim - 1))[1]
    vectors /= np.linalg.norm(vectors, axis=0)
    return cdist(query @ vectors, means @ vectors).argmin(1)


def loops(device: torch.device) -> dict[str, Predict]:
    return {
        "baseline": functools.partial(with_sgd, False, device),
        "baseline++": functools.partial(with_sgd, True, device),
        "ridge": lambda x, y, query: RidgeClassifier().fit(x, y).predict(query),
        "logistic": lambda x, y, query: LogisticRegression().fit(x, y).predict(query),
        "episode-lda": functools.partial(with_scipy, "lda"),
        "episode-est": functools.partial(with_scipy, "est"),
    }


def measure(method: str, predict: Predict, k: int, args: Any) -> dict[str, object]:
    progress(f"{method} at {k}")
    rows, labels = gaussian_classes([600] * 20, args.dim)
    options = {"transform": method, "ways": args.ways, "shots": k, "episodes": args.episodes}
    job = functools.partial(fp.evaluate, rows.to(args.device), labels, **options)
    result, table = job(), rows.numpy()
    slots, truth = (np.arange(args.ways).repeat(n) for n in (k, result.queries))
    accuracies, times = [], []
    with threadpool_limits(1, "blas"):
        for support, query in zip(result.indices.support, result.indices.query, strict=True):
            start = time.perf_counter()
            guesses = predict(table[support.ravel()], slots, table[query.ravel()])
            times.append(time.perf_counter() - start)
            accuracies.append((guesses == truth).mean())
            if len(times) >= 10 and sum(times[1:]) > 1:
                break
    ours = result.per_episode[: len(times), 0]
    gaps = ours - accuracies
    if abs(gaps.mean()) > 0.005 + 3 * gaps.std() / len(gaps) ** 0.5:
        sys.exit(
            f"{method}: accuracy {ours.mean():.4f}, but the loop has {np.mean(accuracies):.4f}"
        )
    taken = race({method: job}, args.device, budget=1)[method] / args.episodes
    return {
        "method": method,
        "shots": k,
        "us_an_episode": taken * 1e6,
        "peak_MB": peak_megabytes(job, args.device),
        "loop_us": float(np.median(times)) * 1e6,
        "ratio": float(np.median(times)) / taken,
        "accuracy": 100 * ours.mean(),
        "loop_accuracy": 100 * np.mean(accuracies),
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--ways", type=int, default=5)
    parser.add_argument("--dim", type=int, default=640)
    args = parser.parse_args()
    torch.manual_seed(0)
    methods = chosen(loops(args.device), args.only)
    show([measure(*method, k, args) for method in methods.items() for k in args.shots], args)


if __name__ == "__main__":
    main()
