"""Time the methods that are fitted on each episode against a loop over the episodes.

Ridge has a closed form, so it also meets batched PyTorch.
A loop's time grows with the episodes, so it runs on the first few of them, where its accuracy must
agree. scikit-learn and SciPy get one BLAS thread, which is their faster setting here.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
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
from episodes import Case, best_batched, count_correct
from scipy.linalg import eigh
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from threadpoolctl import ThreadpoolController
from timing import Job
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding
from torch.nn.utils.parametrizations import weight_norm

import fastproto as fp

one_blas_thread = functools.partial(ThreadpoolController().limit, limits=1, user_api="blas")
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


def batched_ridge(rows: Tensor, _: Tensor, __: Tensor, support: Tensor, query: Tensor) -> Tensor:
    """Ridge in its dual form, which plain PyTorch can batch over episodes."""
    _, ways, shots = support.shape
    known, tested = (embedding(x.flatten(1), rows) for x in (support, query))
    mean = known.mean(1, keepdim=True)
    known, eye = known - mean, torch.eye(ways * shots, device=rows.device)
    targets = eye[:ways, :ways].repeat_interleave(shots, 0).expand(len(known), -1, -1)
    weights = known.mT @ torch.linalg.solve(known @ known.mT + eye, targets)
    return count_correct(
        torch.baddbmm(-mean @ weights, tested, weights).argmax(2, keepdim=True), ways
    )


def contest(method: str, case: Case, args: Any) -> Contest:
    rows, labels = gaussian_classes(case.sizes, case.dim)
    on_device, table, looped = rows.to(args.device), rows.numpy(), min(case.episodes, 8)
    slots, truth = (np.arange(case.ways).repeat(n) for n in (*case.shots, case.queries))
    predict = loops(args.device)[method]

    def loop(episodes: fp.Episodes, count: int = looped) -> list[float]:
        pairs = zip(episodes.support[:count], episodes.query[:count], strict=True)
        with one_blas_thread():
            return [
                (predict(table[s.ravel()], slots, table[q.ravel()]) == truth).mean()
                for s, q in pairs
            ]

    def rivals(result: fp.Result) -> dict[str, Job]:
        torch.manual_seed(0)  # the SGD loop has its own initial weights and shuffles
        gaps = result.per_episode[:40, 0] - loop(result.indices, 40)
        require(
            abs(gaps.mean()) <= 0.005 + 4 * gaps.std() / len(gaps) ** 0.5, f"{method}'s accuracy"
        )
        jobs: dict[str, Job] = {"a loop": functools.partial(loop, result.indices)}
        if method == "ridge":
            jobs |= best_batched(result, on_device, args.compile, batched_ridge)
        return jobs

    call = functools.partial(fp.evaluate, transform=method, **case.protocol)
    ours, shares = by_interface(call, on_device, labels), {"a loop": looped / case.episodes}
    return Contest(str(case), ours, rivals, shares=shares, rest=0.05)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--ways", type=int, default=5)
    parser.add_argument("--dim", type=int, default=640)
    args = parser.parse_args()
    methods = chosen(loops(args.device), args.only)
    cases = [Case([600] * 20, args.dim, args.ways, [k], 15, args.episodes) for k in args.shots]
    show(
        [
            hold(name, contest(name, case, args), args.device, 1)[0]
            for name in methods
            for case in cases
        ],
        args,
    )


if __name__ == "__main__":
    main()
