"""Time fastproto.evaluate against plain PyTorch, after checking its answers against float64.

fastproto is timed as a whole call: checks, sampling, loss and result. The batched reference is
handed its episodes and computes only the accuracy, at its best chunk size, eager or compiled.
"""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
from timing import Job, race, seconds
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding

import fastproto as fp


class Case(NamedTuple):
    sizes: list[int]
    dim: int
    ways: int
    shots: Sequence[int]
    queries: int
    episodes: int = 10_000

    def __str__(self) -> str:
        bank = f"{len(self.sizes)}x{round(np.mean(self.sizes))}x{self.dim}"
        return f"{bank} w{self.ways} k{max(self.shots)} q{self.queries} e{self.episodes}"

    @property
    def protocol(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("ways", "shots", "queries", "episodes")}


STANDARD = {
    "mini-sweep": Case([600] * 20, 640, 5, range(1, 11), 15),
    "mini-5shot": Case([600] * 20, 640, 5, [5], 15),
    "conv4-sweep": Case([600] * 20, 1600, 5, range(1, 11), 15),
    "tiered-sweep": Case([1300] * 160, 512, 5, range(1, 11), 15),
    "omniglot": Case([20] * 1692, 64, 20, range(1, 6), 5),
    "wide": Case([50] * 200, 768, 50, [1, 5, 20], 10),
}
UNTUNED = {
    "odd-dim": Case([200] * 30, 333, 7, [1, 2, 4, 8], 11),
    "3-way": Case([300] * 12, 512, 3, range(1, 11), 15),
    "37-shot": Case([100] * 40, 384, 5, [37], 15),
    "37-sweep": Case([100] * 40, 384, 5, range(1, 38), 15),
    "ragged": Case(list(range(30, 900, 17)), 768, 5, range(1, 11), 15),
    "small-bank": Case([50] * 20, 768, 5, range(1, 11), 15),
    "tiny-dim": Case([100] * 50, 3, 5, range(1, 11), 15),
}


def least(scores: Tensor, axis: int) -> Tensor:
    """Return argmin. Uncompiled, that call takes several times as long as `min` does."""
    return scores.argmin(axis) if torch.compiler.is_compiling() else scores.min(axis).indices


def nearest(means: Tensor, tested: Tensor) -> Tensor:
    """Return the nearest way [episodes, n, shots], from `means` [episodes, ways, shots, D]."""
    flat = means.flatten(1, 2)
    scores = (flat * flat).sum(2).unsqueeze(1).baddbmm(tested, flat.mT, alpha=-2)
    return least(scores.unflatten(2, means.shape[1:3]), 2)


def count_correct(predictions: Tensor, ways: int) -> Tensor:
    truth = torch.arange(ways, device=predictions.device).view(ways, 1, 1)
    return predictions.unflatten(1, (ways, -1)).eq(truth).sum((1, 2)).sum(0)


def batched(
    rows: Tensor, pool: Tensor, averaging: Tensor, support: Tensor, query: Tensor
) -> Tensor:
    """Return the correct queries [shots], with one gather and one product for all shots."""
    predictions = nearest(averaging @ embedding(support, rows), embedding(query.flatten(1), pool))
    return count_correct(predictions, query.shape[1])


def best_batched(
    result: fp.Result,
    rows: Tensor,
    compiled: bool,
    function: Callable[..., Tensor] = batched,
    pool: Tensor | None = None,
) -> dict[str, Callable[..., Tensor]]:
    """Return the variant of `function` that is fastest on a trial, as a job over all episodes."""
    support, query = (
        torch.from_numpy(x).to(rows.device) for x in (result.indices.support, result.indices.query)
    )
    shots = torch.tensor(result.shots, device=rows.device).unsqueeze(1)
    averaging = (torch.arange(support.shape[2], device=rows.device) < shots) / shots

    def run(score: Callable[..., Tensor], chunk: int, count: int, rows: Tensor = rows) -> Tensor:
        parts = zip(support[:count].split(chunk), query[:count].split(chunk), strict=True)
        # A running sum: keeping each chunk's small result would fragment the heap and slow it.
        return sum(
            score(rows, rows if pool is None else pool, averaging, *part) for part in parts
        ).cpu()

    chunks, trial = ((500, 2000), len(query)) if rows.is_cuda else ((4, 20, 100), 200)
    if query[0].numel() * result.ways * len(shots) > 10**6:  # one episode fills the machine
        chunks, trial = ((10, 50), 100) if rows.is_cuda else ((1, 2), 4)
    jobs = {
        f"{name}/{chunk}": functools.partial(run, score, chunk)
        for name, score in variants(function, compiled).items()
        for chunk in {min(chunk, len(query)) for chunk in chunks}
    }
    times = race(
        {name: functools.partial(job, trial) for name, job in jobs.items()}, rows.device, 1
    )
    best = min(times, key=times.__getitem__)
    return {best: functools.partial(jobs[best], len(query))}


def loop(rows: Tensor, pool: Tensor, result: fp.Result, count: int) -> tuple[np.ndarray, ...]:
    """Return the accuracy and the loss [count, shots] as a research script does."""
    scores, episodes = [], result.indices
    for support, query in zip(episodes.support[:count], episodes.query[:count], strict=True):
        truth = torch.from_numpy(np.nonzero(query >= 0)[0]).to(rows.device)
        for k in result.shots:
            held = support[:, :k]
            means = (
                torch.stack([rows[x[x >= 0]].mean(0) for x in held])
                if episodes.padded
                else rows[held].mean(1)
            )
            logits = -torch.cdist(pool[query[query >= 0]], means).square()
            correct = (logits.argmax(1) == truth).sum()
            scores.append((correct.item() / len(truth), cross_entropy(logits, truth).item()))
    return tuple(np.array(scores).T.reshape(2, -1, len(result.shots)))


def check(call: Callable[..., fp.Result], result: fp.Result, rows: Tensor, pool: Tensor) -> None:
    count = min(result.episodes, max(2, 10_000 // result.indices.query[0].size))
    accuracy, loss = loop(rows.double(), pool.double(), result, count)
    require(
        np.allclose(result.per_episode[:count], accuracy, atol=1e-9),
        "decisions differ from float64's",
    )
    few = call(episodes=count)
    require(np.allclose(few.loss, loss.mean(0), rtol=1e-4, atol=1e-6), "the loss is not float64's")


def contest(case: Case, args: Any) -> Contest:
    rows, labels = gaussian_classes(case.sizes, case.dim)
    rows = rows.to(args.device)
    is_even = len(set(case.sizes)) == 1
    given = (rows.view(len(case.sizes), -1, case.dim),) if is_even else (rows, labels)
    ours = by_interface(functools.partial(fp.evaluate, **case.protocol), *given)
    products = case.episodes * case.ways * case.queries * (case.ways - 1) * len(case.shots)
    return Contest(
        str(case),
        ours,
        functools.partial(rivals, rows, ours["torch"], args),
        products * case.dim,
        rows.nbytes,
    )


def rivals(
    rows: Tensor, call: Callable[..., fp.Result], args: Any, result: fp.Result
) -> dict[str, Job]:
    check(call, result, rows, rows)
    return best_batched(result, rows.float(), args.compile)


def measure(name: str, held: Contest, args: Any) -> dict[str, object]:
    """Return the contest's row for tensors, with the rate and the ratio to the loop."""
    job, rows = held.ours["torch"], held.rivals.args[0].float()
    (row,) = hold(name, held._replace(ours={"torch": job}), args.device, budget=6)
    result = job()
    count = min(100, result.episodes)
    assert result.indices  # made outside the timing
    each = seconds(lambda: loop(rows, rows, result, count), args.device) / count
    rate = result.episodes / row["ms"] * 1e3
    row |= {"via": None, "episodes_per_s": rate, "vs_batched": row.pop("ratio")}
    return row | {"vs_loop": each * rate}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--features", metavar="FILE", help="time this bank, at the defaults")
    parser.add_argument("--untuned", action="store_true", help="time the awkward shapes")
    args = parser.parse_args()
    if args.features:
        bank = fp.load(args.features).to(args.device)
        ours = {"torch": functools.partial(fp.evaluate, bank, episodes=args.episodes)}
        held = Contest(
            f"{len(bank)}x{bank.dim}",
            ours,
            functools.partial(rivals, bank.features, ours["torch"], args),
        )
        rows = [measure(args.features, held, args)]
    else:
        cases = chosen(UNTUNED if args.untuned else STANDARD, args.only)
        rows = [
            measure(name, contest(case._replace(episodes=args.episodes), args), args)
            for name, case in cases.items()
        ]
    mean = statistics.geometric_mean(row["vs_batched"] for row in rows)
    show(rows, args, geometric_mean_vs_batched=mean)


if __name__ == "__main__":
    main()
