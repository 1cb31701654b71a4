"""Time the methods that are fitted on each episode against batched PyTorch on Gram matrices.

fastproto is timed as a whole call, with its checks, sampling, transforms and loss. A rival is
handed its episodes, and unit rows if it needs them, and counts only the correct queries, in float32
at its best chunk size. The same rival in float64 checks fastproto's decisions. "A loop" is
scikit-learn or torch.optim on one episode at a time, as is usual; it is timed on two episodes.
"""

import functools
from collections.abc import Callable
from typing import Any

import head_rivals as rivals
import iterative_rivals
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
    variants,
)
from episodes import Case
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import ThreadpoolController
from timing import Job, race, seconds
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding, normalize
from torch.nn.utils.parametrizations import weight_norm

import fastproto as fp

METHODS: dict[str, Callable[..., Tensor]] = {
    "ridge": rivals.ridge,
    "logistic": iterative_rivals.logistic,
    "auto": rivals.auto,
    "l2+episode-whiten+l2+kernel": rivals.whitened_kernel,
    "l2+kernel": rivals.kernel,
    "knn": rivals.knn,
    "matching": rivals.matching,
    "episode-whiten": rivals.whitened_prototypes,
    "episode-lda+l2": functools.partial(rivals.projected_prototypes, rivals.lda_directions),
    "episode-est+l2": functools.partial(rivals.projected_prototypes, rivals.est_directions),
    "baseline": functools.partial(iterative_rivals.by_sgd, False),
    "baseline++": functools.partial(iterative_rivals.by_sgd, True),
}
BY_SGD = ("baseline", "baseline++")
LOOPED = 2  # episodes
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


def loops(device: torch.device) -> dict[str, Predict]:
    return {
        "ridge": lambda x, y, query: RidgeClassifier().fit(x, y).predict(query),
        "logistic": lambda x, y, query: LogisticRegression().fit(x, y).predict(query),
        "knn": lambda x, y, query: KNeighborsClassifier(1).fit(x, y).predict(query),
        "baseline": functools.partial(with_sgd, False, device),
        "baseline++": functools.partial(with_sgd, True, device),
    }


def loop(predict: Predict, rows: np.ndarray, result: fp.Result) -> None:
    episodes = result.indices
    with one_blas_thread():  # scikit-learn's faster setting at these sizes
        for support, query in zip(episodes.support[:LOOPED], episodes.query, strict=False):
            for k in result.shots:
                labels = np.arange(len(support)).repeat(k)
                predict(rows[support[:, :k].ravel()], labels, rows[query.ravel()])


def accuracies(
    rival: Callable[..., Tensor], rows: Tensor, result: fp.Result, chunk: int, count: int
) -> np.ndarray:
    """Return the rival's accuracy [count, shots] on the result's first episodes."""
    support, query = (
        torch.from_numpy(x[:count]).to(rows.device)
        for x in (result.indices.support, result.indices.query)
    )
    _, ways, queries = query.shape
    truth = torch.arange(ways, device=rows.device).repeat_interleave(queries)
    correct = truth.new_empty(len(query), len(result.shots))
    for known, asked, out in zip(*(x.split(chunk) for x in (support, query, correct)), strict=True):
        episodes = (embedding(x.flatten(1), rows) for x in (known.mT, asked))
        torch.sum(rival(*episodes, ways, result.shots).max(2).indices == truth, 2, out=out)
    return correct.cpu().numpy() / len(truth)


def check(method: str, rows: Tensor, call: Callable[..., fp.Result], result: fp.Result) -> None:
    """Exit unless the first episodes' accuracies are the rival's in float64."""
    if method == "auto" and rows.shape[1] <= 32:
        return  # it takes so few channels for a table's columns, which its rival does not
    if method in BY_SGD:  # four shots fill every batch; a short last one leaves much to the shuffle
        result = call(shots=4, episodes=50)
    torch.manual_seed(0)
    gaps = result.per_episode[:50] - accuracies(METHODS[method], rows.double(), result, 50, 50)
    if method in BY_SGD:  # the rival has first weights and shuffles of its own
        require(
            abs(gaps.mean()) <= 0.01 + 4 * gaps.std() / len(gaps) ** 0.5, f"{method}'s accuracy"
        )
    else:
        require(abs(gaps).max() < 1e-9, f"{method}'s decisions")


def batched(method: str, rows: Tensor, args: Any, result: fp.Result) -> dict[str, Job]:
    """Return the method's fastest rival, as a job over all the result's episodes."""
    rival, count = METHODS[method], result.episodes
    if method in BY_SGD:
        steps = variants(iterative_rivals.sgd_step, args.compile)
        forms = {name: functools.partial(rival, step=step) for name, step in steps.items()}
        chunks = [min(count, 2000)]
    else:
        rows_each = result.indices.support[0].size + result.indices.query[0].size
        sizes = (2**17, 2**19) if rows.is_cuda else (2**11, 2**13, 2**15)  # in rows
        forms, chunks = {"eager": rival}, [max(1, min(count, x // rows_each)) for x in sizes]
    jobs = {
        f"{name}/{chunk}": functools.partial(accuracies, form, rows, result, chunk)
        for name, form in forms.items()
        for chunk in chunks
    }
    trials = {name: functools.partial(job, max(chunks)) for name, job in jobs.items()}
    best = min(trials, key=lambda name: min(seconds(trials[name], rows.device) for _ in range(2)))
    return {best: functools.partial(jobs[best], count)}


def contest(method: str, case: Case, args: Any) -> Contest:
    rows, labels = gaussian_classes(case.sizes, case.dim)
    on_device, predict = rows.to(args.device), loops(args.device).get(method)

    def others(result: fp.Result) -> dict[str, Job]:
        table = normalize(on_device, dim=1) if method.startswith(("l2", "auto")) else on_device
        check(method, table, ours["torch"], result)
        jobs = batched(method, table, args, result)
        if predict:
            jobs["a loop"] = functools.partial(loop, predict, rows.numpy(), result)
        return jobs

    call = functools.partial(fp.evaluate, transform=method, **case.protocol)
    ours, shares = by_interface(call, on_device, labels), {"a loop": min(1, LOOPED / case.episodes)}
    return Contest(str(case), ours, others, shares=shares, rest=0.02)


def in_prototype_calls(methods: list[str], case: Case, args: Any) -> dict[str, float]:
    """Return each method's time over that of plain prototypes."""
    rows, labels = gaussian_classes(case.sizes, case.dim)
    call = functools.partial(fp.evaluate, rows.to(args.device), labels, **case.protocol)
    jobs = {name: functools.partial(call, transform=name) for name in ("none", *methods)}
    times = race(jobs, args.device, budget=0)
    return {f"{name} in prototype calls": times[name] / times["none"] for name in methods}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--shots", type=int, nargs="+", help="1 to 10, or 5 for the SGD heads")
    parser.add_argument("--ways", type=int, default=5)
    parser.add_argument("--dim", type=int, default=640)
    args = parser.parse_args()
    sizes, shots = [600] * max(20, args.ways), args.shots or range(1, 11)
    case, table = Case(sizes, args.dim, args.ways, shots, 15, args.episodes), []
    for method in (methods := list(chosen(METHODS, args.only))):
        own = case._replace(shots=args.shots or [5]) if method in BY_SGD else case
        held = contest(method, own, args)
        table += hold(method, held._replace(ours={"torch": held.ours["torch"]}), args.device, 0)
    # The prototypes' own speed depends on the number of episodes, so this takes the default's.
    targeted = [x for x in ("knn", "ridge", "episode-lda+l2", "logistic") if x in methods]
    show(
        table,
        args,
        **in_prototype_calls(targeted, case._replace(episodes=10 * args.episodes), args),
    )


if __name__ == "__main__":
    main()
