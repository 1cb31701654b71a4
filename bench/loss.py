"""Time forward plus backward of the loss and its drop-ins against plain PyTorch.

The loss's reference is handed supports already grouped by class, checks nothing, and counts at the
better of eager and torch.compile. Answers are checked against float64 first.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from common import argument_parser, chosen, peak_megabytes, progress, race, show
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

import fastproto as fp
from fastproto.compat import easyfsl, learn2learn, orobix, torchmeta

# episodes, ways, shots, queries, dim
STANDARD = {
    "mini-1": (1, 20, 5, 15, 1600),
    "omniglot-1": (1, 60, 1, 5, 64),
    "mini-64": (64, 20, 5, 15, 1600),
    "5way-1024": (1024, 5, 5, 15, 640),
}
UNTUNED = {
    "tiny": (1, 2, 1, 1, 8),
    "5way-1": (1, 5, 5, 15, 512),
    "odd": (7, 3, 37, 11, 333),
    "300-way": (1, 300, 2, 5, 768),
    "narrow": (200, 10, 3, 10, 16),
}
Step = Callable[[Tensor, Tensor], Tensor]  # from support [B, S, D] and query [B, Q, D]


def plain_loss(support: Tensor, query: Tensor, asked: Tensor) -> Tensor:
    """`support` is [B, ways, shots, D]."""
    means = support.mean(dim=2)
    lengths = (means * means).sum(2).unsqueeze(1)
    logits = lengths.baddbmm(query, means.mT, beta=-1, alpha=2)
    return cross_entropy(logits.view(-1, means.shape[1]), asked.view(-1))


def plain_means(rows: Tensor, labels: Tensor, ways: int) -> Tensor:
    member = one_hot(labels, ways).to(rows.dtype).mT
    return member @ rows / member.sum(-1, keepdim=True).clamp(min=1)


def drop_ins(labels: Tensor, asked: Tensor, ways: int, shots: int) -> dict[str, tuple[Step, Step]]:
    """Return each drop-in with the leanest plain PyTorch that has the same meaning."""
    target = torch.cat([labels, asked])

    def with_torchmeta(s: Tensor, q: Tensor) -> Tensor:
        means = torchmeta.get_prototypes(s, labels[None], ways)
        return torchmeta.prototypical_loss(means, q, asked[None])

    def plain_torchmeta(s: Tensor, q: Tensor) -> Tensor:
        distances = torch.cdist(q, plain_means(s, labels[None], ways)).square()
        return cross_entropy(-distances.mT, asked[None])

    def with_orobix(s: Tensor, q: Tensor) -> Tensor:
        return orobix.prototypical_loss(torch.cat([s, q]), target, shots)[0]

    def plain_orobix(s: Tensor, q: Tensor) -> Tensor:
        rows, order = torch.cat([s, q]), target.argsort(stable=True).view(len(target.unique()), -1)
        means = rows[order[:, :shots]].mean(1)
        logits = -torch.cdist(rows[order[:, shots:].flatten()], means).square()
        return (cross_entropy(logits, asked), (logits.argmax(1) == asked).float().mean())[0]

    def with_easyfsl(s: Tensor, q: Tensor) -> Tensor:
        network.process_support_set(s, labels)
        return cross_entropy(network(q), asked)

    def plain_easyfsl(s: Tensor, q: Tensor) -> Tensor:
        return cross_entropy(-torch.cdist(q, plain_means(s, labels, len(labels.unique()))), asked)

    def with_learn2learn(s: Tensor, q: Tensor) -> Tensor:
        classifier.fit_(s, labels)
        return cross_entropy(classifier(q), asked)

    def plain_learn2learn(s: Tensor, q: Tensor) -> Tensor:
        classes, slots = labels.unique(return_inverse=True)
        return cross_entropy(-torch.cdist(q, plain_means(s, slots, len(classes))).square(), asked)

    network, classifier = easyfsl.PrototypicalNetworks(), learn2learn.PrototypicalClassifier()
    return {
        "torchmeta": (with_torchmeta, plain_torchmeta),
        "orobix": (with_orobix, plain_orobix),
        "easyfsl": (with_easyfsl, plain_easyfsl),
        "learn2learn": (with_learn2learn, plain_learn2learn),
    }


def differentiate(step: Step, *inputs: Tensor) -> tuple[Tensor, ...]:
    loss = step(*inputs)
    return loss, *torch.autograd.grad(loss, inputs)


def measure(
    name: str, fused: Step, plain: dict[str, Step], ours: list[Tensor], theirs: list[Tensor]
) -> dict[str, object]:
    progress(name)
    job, device = functools.partial(differentiate, fused, *ours), ours[0].device
    exact = differentiate(plain["eager"], *(x.double() for x in theirs))
    for got, want in zip(job(), exact, strict=True):
        if not (got.flatten() - want.flatten()).norm() <= 1e-5 * want.norm():
            sys.exit(f"{name}: the answer differs from float64's")
    jobs = {how: functools.partial(differentiate, step, *theirs) for how, step in plain.items()}
    for warm_up in jobs.values():
        warm_up()
    times = race({"fused": job, **jobs}, device, budget=3)
    best = min(jobs, key=times.__getitem__)
    return {
        "case": name,
        "ms": times["fused"] * 1e3,
        "peak_MB": peak_megabytes(job, device),
        "plain_ms": times[best] * 1e3,
        "variant": best,
        "ratio": times[best] / times["fused"],
    }


def measure_case(name: str, shape: tuple[int, ...], args: Any) -> list[dict[str, object]]:
    episodes, ways, shots, queries, dim = shape
    torch.manual_seed(0)
    support, query = (torch.randn(episodes, ways * n, dim) / 10 for n in (shots, queries))
    support, query = (x.to(args.device).requires_grad_() for x in (support, query))
    labels, asked = (
        torch.arange(ways * n, device=args.device).repeat(episodes, 1) // n
        for n in (shots, queries)
    )
    torch.compiler.reset()
    plain = {"eager": functools.partial(plain_loss, asked=asked)}
    if not args.no_compile:
        plain["compiled"] = functools.partial(torch.compile(plain_loss, dynamic=False), asked=asked)
    grouped = support.detach().view(episodes, ways, shots, dim).requires_grad_()

    def fused(s: Tensor, q: Tensor) -> Tensor:
        return fp.prototypical_loss(s, labels, q, asked, ways=ways)

    rows = [measure(name, fused, plain, [support, query], [grouped, query])]
    if episodes == 1 and args.compat:
        for peer, (ours, theirs) in drop_ins(labels[0], asked[0], ways, shots).items():
            inputs = [
                x if peer == "torchmeta" else x[0].detach().requires_grad_()
                for x in (support, query)
            ]
            rows.append(measure(f"{name} {peer}", ours, {"eager": theirs}, inputs, inputs))
    return rows


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--untuned", action="store_true", help="time the awkward shapes")
    parser.add_argument("--compat", action="store_true", help="time the drop-ins too")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    args = parser.parse_args()
    cases = chosen(UNTUNED if args.untuned else STANDARD, args.only)
    show([row for name, shape in cases.items() for row in measure_case(name, shape, args)], args)


if __name__ == "__main__":
    main()
