"""Time forward plus backward of the loss and its drop-ins against plain PyTorch.

The loss's reference is handed supports already grouped by class, checks nothing, and counts at the
better of eager and torch.compile. Answers are checked against float64 first.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from common import Contest, argument_parser, chosen, hold, require, show, variants
from timing import Job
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
PEERS = ("torchmeta", "orobix", "easyfsl", "learn2learn")
Step = Callable[[Tensor, Tensor], Tensor]  # from support [B, S, D] and query [B, Q, D]


def own_calls(labels: Tensor, asked: Tensor, ways: int) -> dict[str, tuple[Step, Step]]:
    """Return each call with its plain version, whose support is [B, ways, shots, D]."""

    def plain_logits(support: Tensor, query: Tensor) -> Tensor:
        means = support.mean(dim=2)
        return (means * means).sum(2).unsqueeze(1).baddbmm(query, means.mT, beta=-1, alpha=2)

    def then_loss(logits: Tensor) -> Tensor:
        return cross_entropy(logits.view(-1, ways), asked.view(-1))

    def plain_loss(support: Tensor, query: Tensor) -> Tensor:
        return then_loss(plain_logits(support, query))

    return {
        "loss": (lambda s, q: fp.prototypical_loss(s, labels, q, asked, ways=ways), plain_loss),
        "logits": (
            lambda s, q: then_loss(fp.prototypical_logits(s, labels, q, ways=ways)),
            plain_loss,
        ),
        "prototypes": (
            lambda s, _: fp.prototypes(s, labels, ways=ways).square().sum(),
            lambda s, _: s.mean(dim=2).square().sum(),
        ),
    }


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
    return loss, *torch.autograd.grad(loss, inputs, allow_unused=True)


def contest(call: str, shape: tuple[int, ...], args: Any) -> Contest:
    """`call` is "loss", "logits", "prototypes" or, for one episode, a peer."""
    episodes, ways, shots, queries, dim = shape
    torch.manual_seed(0)
    inputs = [
        torch.randn(episodes, ways * n, dim).div(10).to(args.device) for n in (shots, queries)
    ]
    labels, asked = (
        torch.arange(ways * n, device=args.device).repeat(episodes, 1) // n
        for n in (shots, queries)
    )
    if call in PEERS:
        fused, plain = drop_ins(labels[0], asked[0], ways, shots)[call]
        ours = theirs = [(x if call == "torchmeta" else x[0]).requires_grad_() for x in inputs]
    else:
        fused, plain = own_calls(labels, asked, ways)[call]
        grouped = [inputs[0].view(episodes, ways, shots, dim), inputs[1]]
        ours, theirs = ([x.detach().requires_grad_() for x in each] for each in (inputs, grouped))

    def rivals(found: tuple[Tensor, ...]) -> dict[str, Job]:
        exact = differentiate(plain, *(x.double() for x in theirs))
        for got, want in zip(found, exact, strict=True):
            require(
                want is None or (got.flatten() - want.flatten()).norm() <= 1e-5 * want.norm(), call
            )
        steps = variants(plain, args.compile and call not in PEERS)
        return {how: functools.partial(differentiate, step, *theirs) for how, step in steps.items()}

    job = {"torch": functools.partial(differentiate, fused, *ours)}
    # Forward reads the inputs; backward reads the queries again and writes both gradients.
    support, query = inputs[0].nbytes, inputs[1].nbytes * (call != "prototypes")
    name = f"b{episodes} w{ways} k{shots} q{queries} d{dim}"
    return Contest(name, job, rivals, 3 * query / 4 * ways, 2 * support + 3 * query)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--untuned", action="store_true", help="time the awkward shapes")
    parser.add_argument("--compat", action="store_true", help="time the drop-ins too")
    args, rows = parser.parse_args(), []
    for name, shape in chosen(UNTUNED if args.untuned else STANDARD, args.only).items():
        for call in ("loss", *(PEERS if args.compat and shape[0] == 1 else ())):
            rows += hold(
                name if call == "loss" else f"{name} {call}",
                contest(call, shape, args),
                args.device,
            )
    show(rows, args)


if __name__ == "__main__":
    main()
