"""Time fastproto.evaluate against plain PyTorch, after checking its answers against float64.

fastproto is timed as a whole call: checks, sampling, loss and result. The batched reference is
handed its episodes and computes only the accuracy, at its best chunk size, eager or compiled.
"""

import functools
import statistics
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from common import (
    argument_parser,
    chosen,
    gaussian_classes,
    keep_freed_memory,
    peak_megabytes,
    progress,
    race,
    seconds,
    show,
)
from torch import Tensor
from torch.nn.functional import cross_entropy, embedding

import fastproto as fp


class Case(NamedTuple):
    sizes: list[int]
    dim: int
    ways: int
    shots: range | list[int]
    queries: int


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
    "tiny-dim": Case([100] * 50, 3, 5, range(1, 11), 15),
}


def batched(rows: Tensor, support: Tensor, query: Tensor, averaging: Tensor) -> Tensor:
    """Return correct queries [episodes, shots], with one gather and one product for all shots."""
    count, ways, queries = query.shape
    means = torch.matmul(averaging, embedding(support, rows)).view(count, -1, rows.shape[1])
    lengths = (means * means).sum(2).unsqueeze(1)
    tested = embedding(query.reshape(count, -1), rows)
    nearest = lengths.baddbmm(tested, means.mT, alpha=-2).view(count, ways, queries, ways, -1)
    truth = torch.arange(ways, device=rows.device).view(ways, 1, 1)
    return nearest.argmin(3).eq(truth).sum((1, 2))


def best_batched(rows: Tensor, result: fp.Result, compiled: bool) -> tuple[str, Callable[[], Any]]:
    """Return the fastest variant of `batched` on a trial, as a job over all the episodes."""
    support, query = (
        torch.from_numpy(part).to(rows.device)
        for part in (result.indices.support, result.indices.query)
    )
    shots = torch.tensor(result.shots, device=rows.device).unsqueeze(1)
    averaging = (torch.arange(support.shape[2], device=rows.device) < shots) / shots

    def run(function: Callable[..., Tensor], chunk: int, count: int) -> Tensor:
        parts = zip(support[:count].split(chunk), query[:count].split(chunk), strict=True)
        # A running sum: keeping each chunk's small result would fragment the heap and slow it.
        return sum(function(rows, *part, averaging).sum(0) for part in parts).cpu()

    torch.compiler.reset()
    functions = {"eager": batched}
    if compiled:
        functions["compiled"] = torch.compile(batched, dynamic=False)
    chunks, trial = ((500, 2000), len(query)) if rows.is_cuda else ((4, 20, 100), 200)
    variants = {
        f"{name}/{chunk}": functools.partial(run, function, chunk)
        for name, function in functions.items()
        for chunk in chunks
    }
    trials = {name: functools.partial(job, trial) for name, job in variants.items()}
    times = race(trials, rows.device, budget=2)
    best = min(times, key=times.__getitem__)
    return best, functools.partial(variants[best], len(query))


def loop(rows: Tensor, episodes: fp.Episodes, shots: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Return correct queries and mean loss [episodes, shots] as a research script does."""
    _, ways, queries = episodes.query.shape
    truth = torch.arange(ways, device=rows.device).repeat_interleave(queries)
    scores = []
    for support, query in zip(episodes.support, episodes.query, strict=True):
        for k in shots:
            logits = -torch.cdist(rows[query.ravel()], rows[support[:, :k]].mean(1)).square()
            correct = (logits.argmax(1) == truth).sum()
            scores.append((correct.item(), cross_entropy(logits, truth).item()))
    return tuple(np.array(scores).T.reshape(2, len(episodes), len(shots)))


def measure(
    name: str, rows: Tensor, call: Callable[..., fp.Result], args: Any
) -> dict[str, object]:
    progress(name)
    few = call(episodes=min(100, args.episodes))
    correct, loss = loop(rows.double(), few.indices, few.shots)
    decisions = few.ways * few.queries
    differing = np.abs(few.per_episode * decisions - correct).round().sum()
    close = np.allclose(few.loss, loss.mean(0), rtol=1e-4, atol=1e-6)
    if differing > 5e-6 * correct.size * decisions or not close:
        sys.exit(f"{name}: {differing:.0f} decisions differ; loss {few.loss}, not {loss.mean(0)}")

    job = functools.partial(call, episodes=args.episodes)
    rows = rows.float()
    variant, reference = best_batched(rows, job(), not args.no_compile)
    times = race({"fastproto": job, "batched": reference}, args.device)
    per_episode = seconds(lambda: loop(rows, few.indices, few.shots), args.device) / few.episodes
    return {
        "case": name,
        "ms": times["fastproto"] * 1e3,
        "episodes_per_s": args.episodes / times["fastproto"],
        "peak_MB": peak_megabytes(job, args.device),
        "batched_ms": times["batched"] * 1e3,
        "variant": variant,
        "vs_batched": times["batched"] / times["fastproto"],
        "vs_loop": per_episode * args.episodes / times["fastproto"],
    }


def measure_case(name: str, case: Case, args: Any) -> dict[str, object]:
    rows, labels = gaussian_classes(case.sizes, case.dim)
    rows = rows.to(args.device)
    even = len(set(case.sizes)) == 1
    given = (rows.view(len(case.sizes), -1, case.dim),) if even else (rows, labels)
    protocol = {"ways": case.ways, "shots": case.shots, "queries": case.queries}
    return measure(name, rows, functools.partial(fp.evaluate, *given, **protocol), args)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--features", metavar="FILE", help="time this bank, at the defaults")
    parser.add_argument("--untuned", action="store_true", help="time the awkward shapes")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    args = parser.parse_args()
    keep_freed_memory()
    if args.features:
        bank = fp.load(args.features).to(args.device)
        call = functools.partial(fp.evaluate, bank)
        rows = [measure(args.features, bank.features, call, args)]
    else:
        cases = chosen(UNTUNED if args.untuned else STANDARD, args.only)
        rows = [measure_case(name, case, args) for name, case in cases.items()]
    mean = statistics.geometric_mean(row["vs_batched"] for row in rows)
    show(rows, args, geometric_mean_vs_batched=mean)


if __name__ == "__main__":
    main()
