"""Time the transductive heads against batched PyTorch, after checking both against float64.

fastproto is timed as a whole call. A rival is handed its episodes and a normalised bank, runs on
the first few of them, and computes only the accuracy. It is the faster of transductive_rivals.py
and the head's own torch code in float32, at its best chunk size, eager or compiled.
"""

import functools
from collections.abc import Callable, Iterator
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
from episodes import Case
from timing import Job, seconds
from torch import Tensor
from transductive_rivals import RIVALS, Shape

import fastproto as fp
from fastproto.heads import Support
from fastproto.methods.method import make_method

Logits = Callable[[Tensor], Iterator[Tensor]]  # from rows [E, Q + S, D], for each shot count
RIVAL_EPISODES = {"tim": 256, "alpha-tim": 16}  # at five ways on a CPU; for the other heads, 320


def by_head(kind: str, shape: Shape, x: Tensor) -> Iterator[Tensor]:
    head, (ways, shots, queries) = make_method(kind).head, shape
    for k in shots:
        labels = torch.arange(ways, device=x.device).repeat(len(x), k)
        state = head.fit(Support(x[:, queries : queries + k * ways], labels, ways))
        yield head.logits(state, x[:, :queries]).mT


def accuracies(logits: Logits, table: Tensor, indices: Tensor, truth: Tensor, chunk: int) -> Tensor:
    """Return [episodes, shots]."""
    found = []
    for part in indices.split(chunk):
        by_shot = logits(torch.embedding(table, part))
        found.append(torch.stack([(x.max(1).indices == truth).sum(1) for x in by_shot], 1))
    return torch.cat(found).cpu() / len(truth)


def best_rival(
    kind: str, rows: Tensor, shape: Shape, indices: Tensor, truth: Tensor, compiled: bool
) -> dict[str, Job]:
    """Return the variant that is fastest on one chunk, as a job over all of `indices`."""
    rival = RIVALS[kind]
    table = rival.prepare(rows)

    def pace(logits: Logits, table: Tensor, chunk: int) -> float:
        job = functools.partial(accuracies, logits, table, indices[:chunk], truth, chunk)
        return min(seconds(job, rows.device) for _ in range(2)) / chunk

    def jitted(jit: Callable[..., Any]) -> Logits:
        return functools.partial(rival.logits, shape=shape, jit=functools.cache(jit))

    variants = {"eager": (jitted(lambda step: step), table)}
    chunks = {max(1, len(indices) // n) for n in ((1, 4, 16) if rows.is_cpu else (1,))}
    if kind == "alpha-tim":  # a thousand steps: small chunks are all overhead
        chunk = len(indices)
    else:
        chunk = min(chunks, key=functools.partial(pace, *variants["eager"]))
    if rows.shape[1] < indices.shape[1]:  # rows so narrow may beat their Gram matrix
        variants["head"] = functools.partial(by_head, kind, shape), rows
    if compiled and (rival.compiles_on_cpu or not rows.is_cpu):
        torch.compiler.reset()
        variants["compiled"] = jitted(functools.partial(torch.compile, dynamic=False)), table
    best = min(variants, key=lambda name: len(variants) > 1 and pace(*variants[name], chunk))
    job = functools.partial(accuracies, *variants[best], indices, truth, chunk)
    return {f"{best}/{chunk}": job}


def drawn_bank(kind: str, case: Case) -> tuple[Tensor, Tensor]:
    """TIM is chaotic on crowded classes, so it is checked on wider ones, which cost the same."""
    rows, labels = gaussian_classes(case.sizes, case.dim)
    if kind == "tim":
        rows -= rows.mean(0)
        rows += torch.stack([x.mean(0) for x in rows.split(case.sizes)])[labels]
    return rows, labels


def contest(kind: str, case: Case, args: Any, bank: tuple[Tensor, Tensor] | None = None) -> Contest:
    rows, labels = bank or drawn_bank(kind, case)
    rows, shape = rows.to(args.device), Shape(case.ways, case.shots, case.ways * case.queries)
    if kind == "alpha-tim":
        case = case._replace(episodes=max(2, case.episodes // 200))
    most = RIVAL_EPISODES.get(kind, 320) * 5 // case.ways if rows.is_cpu else 2000
    count = min(case.episodes, max(4, most - most % 16))  # whole chunks, which compile once
    shares: dict[str, float] = {}

    def rivals(result: fp.Result) -> dict[str, Job]:
        support, query = (torch.from_numpy(x[:count]) for x in result.indices.arrays)
        indices = torch.cat([query.flatten(1), support.mT.flatten(1)], 1).to(args.device)
        truth = torch.arange(case.ways, device=args.device).repeat_interleave(case.queries)
        few = indices[: max(2, count // 8)]
        exact = accuracies(functools.partial(by_head, kind, shape), rows.double(), few, truth, 50)
        jobs = best_rival(kind, rows, shape, indices, truth, args.compile)
        answers = {name: job() for name, job in jobs.items()} | {"float64": exact}
        for name, theirs in answers.items():
            gaps = np.abs(result.per_episode[: len(theirs)] - theirs.numpy()) * shape.queries
            allowed = 1.5 + 1e-3 * gaps.size * shape.queries
            require(gaps.sum() < allowed, f"{kind} and {name} differ on {gaps.sum():.0f} queries")
        shares.update(dict.fromkeys(jobs, count / case.episodes))
        return jobs

    call = functools.partial(fp.evaluate, head=kind, **case.protocol)
    return Contest(str(case), by_interface(call, rows, labels), rivals, shares=shares)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--episodes", type=int, default=10_000, help="alpha-tim runs 1 in 200")
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 5])
    parser.add_argument("--ways", type=int, default=5)
    parser.add_argument("--dim", type=int, default=512)
    parser.add_argument("--features", metavar="FILE", help="time this bank's test classes")
    args, bank = parser.parse_args(), None
    case = Case([600] * 20, args.dim, args.ways, sorted(args.shots), 15, args.episodes)
    if args.features:
        loaded = fp.load(args.features)
        loaded = loaded.select(loaded.usual_part("test") or "all")
        _, labels = np.unique(loaded.labels, return_inverse=True)
        bank = loaded.features.float(), torch.from_numpy(labels)
        case = case._replace(sizes=loaded.counts.tolist(), dim=loaded.dim)
    rows = []
    for kind in chosen(RIVALS, args.only):
        held = contest(kind, case, args, bank)
        rows += hold(kind, held._replace(ours={"torch": held.ours["torch"]}), args.device, 1)
    show(rows, args)


if __name__ == "__main__":
    main()
