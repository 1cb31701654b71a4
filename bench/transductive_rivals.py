"""The transductive heads at their defaults, as fast as batched float32 PyTorch will run them.

Each takes rows [E, Q + S, D], with the queries first and then the supports shot by shot, and yields
logits [E, ways, Q] for each shot count. All the shot counts share one gather and one Gram matrix,
and what depends on a row alone is done once, to the bank. `jit` compiles the inner step, or not.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

Jit = Callable[[Callable[..., Any]], Callable[..., Any]]


class Shape(NamedTuple):
    ways: int
    shots: Sequence[int]
    queries: int  # of all ways


def one_hot(like: Tensor, ways: int, k: int) -> Tensor:
    """Return the supports' labels [ways, S]."""
    return torch.eye(ways, device=like.device).repeat(1, k)


def class_sums(x: Tensor, shape: Shape, k: int) -> Tensor:
    return x[:, shape.queries :][:, : k * shape.ways].unflatten(1, (k, shape.ways)).sum(1)


def pooling_products(gram: Tensor, shape: Shape, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries' products with each other and with the class sums, and those squared."""
    of_sums, q = class_sums(gram, shape, k), shape.queries
    squares = (of_sums[..., q:] * one_hot(gram, shape.ways, k)).sum(2, keepdim=True)
    return gram[:, :q, :q].contiguous(), of_sums[..., :q].contiguous(), squares


def normalised(gram: Tensor) -> Tensor:
    scale = gram.diagonal(dim1=1, dim2=2).clamp(min=1e-12).rsqrt()
    return gram * scale[:, None] * scale[..., None]


def pooled_logits(
    u: Tensor, share: Tensor, scale: float, among: Tensor, of_sums: Tensor, squares: Tensor
) -> Tensor:
    """Return -scale d, up to a term in the query, to the centroids `share` sums + u queries."""
    anchored = share * of_sums
    products = torch.baddbmm(anchored, u, among)
    lengths = (u * (products + anchored)).sum(2, keepdim=True).addcmul(share * share, squares)
    return torch.add(-scale * lengths, products, alpha=2 * scale)


def kmeans_step(logits: Tensor, k: Tensor, *products: Tensor) -> Tensor:
    u = logits.softmax(1)
    share = (k + u.sum(2, keepdim=True)).reciprocal()
    return pooled_logits(u * share, share, 5, *products)


def has_settled(logits: Tensor, last: Tensor) -> bool:
    """The kernel stops at a fixed point, so this may too. One episode is quick to ask first."""
    return all((logits[:n].softmax(1) - last[:n].softmax(1)).abs().max() < 2e-6 for n in (1, None))


def soft_kmeans(x: Tensor, shape: Shape, jit: Jit) -> Iterator[Tensor]:
    whole, step = x @ x.mT, jit(kmeans_step)
    for k in shape.shots:
        gram = whole[:, : shape.queries + k * shape.ways, : shape.queries + k * shape.ways]
        to_mean = gram.mean(1, keepdim=True)
        to_mean -= to_mean.mean(2, keepdim=True) / 2
        products = pooling_products(normalised((gram - to_mean).sub_(to_mean.mT)), shape, k)
        logits, count = 10 / k * products[1] - 5 / k**2 * products[2], x.new_tensor(k)
        for _ in range(29):
            last, logits = logits, step(logits, count, *products)
            if x.is_cpu and has_settled(logits, last):
                break
        yield logits


def sinkhorn_sweeps(kernel: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    for _ in range(5):
        if torch.compiler.is_compiling():
            r = 1 / (kernel * c).sum(1, keepdim=True)
            c = 1 / (kernel * r).sum(2, keepdim=True)
        else:
            r = (c.mT @ kernel).reciprocal_()
            c = (r @ kernel.mT).reciprocal_().mT
    return r, c


def pt_map(x: Tensor, shape: Shape, jit: Jit) -> Iterator[Tensor]:
    whole, sweeps, q = x @ x.mT, jit(sinkhorn_sweeps), shape.queries
    for k in shape.shots:
        gram = whole[:, : q + k * shape.ways, : q + k * shape.ways].clone()
        for view in (gram, gram.mT):
            for part in (view[:, :q], view[:, q:]):
                part -= part.mean(1, keepdim=True)
        products = pooling_products(normalised(gram), shape, k)
        u, share, bias = torch.zeros_like(products[1]), torch.full_like(products[2], 1 / k), 0
        for _ in range(21):
            kernel = (pooled_logits(u, share, 10, *products) + bias).softmax(1)
            c = torch.ones_like(share)
            for _ in range(10):  # the plan's rows and columns sum to 1 until it is scaled below
                before, (r, c) = c, sweeps(kernel, c)
                if x.is_cpu and (ratio := c / before).max() < ratio.min() * (1 + 3e-6):
                    break
                c = c / c[:, :1]
            else:
                c = 1 / (kernel * r).sum(2, keepdim=True)
            plan, bias = kernel * r * (c * (q / shape.ways)), bias + (c / c[:, :1]).log()
            mass = k + q / shape.ways
            u, share = u.lerp(plan / mass, 0.2), 0.8 * share + 0.2 / mass
        yield plan


def tim_step(mixes: Tensor, gram: Tensor, y: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
    products, q = mixes @ gram, gram.shape[1] - y.shape[2]
    logits = torch.add(-7.5 * (products * mixes).sum(2, keepdim=True), products, alpha=15)
    p = logits.softmax(1)
    t = p[..., :q].log().mul_(1.1).exp_()
    t *= t.sum(2, keepdim=True).rsqrt_()
    t = torch.cat([t.mul_(r[0] / t.sum(1, keepdim=True)), y], 2)
    p = p * r
    mixes = torch.addcmul(t - p, mixes, p.sum(2, keepdim=True)).div_(t.sum(2, keepdim=True))
    return mixes, logits[..., :q]


def tim(x: Tensor, shape: Shape, jit: Jit) -> Iterator[Tensor]:
    whole, step, q = x @ x.mT, jit(tim_step), shape.queries
    for k in shape.shots:
        y = one_hot(x, shape.ways, k).expand(len(x), -1, -1)
        r = x.new_tensor([y.shape[2] / q] * q + [0.1 / 1.1] * y.shape[2])
        gram, mixes, y = whole[:, : len(r), : len(r)].contiguous(), pad(y / k, (q, 0)), y * r[-1]
        for _ in range(151):  # a step gives the logits of the centroids that it starts from
            mixes, logits = step(mixes, gram, y, r)
        yield logits


def alpha_gradients(logits: Tensor, y: Tensor, alpha: int) -> Tensor:
    p, q = logits.softmax(1), logits.shape[2] - y.shape[1]
    of_queries = p[..., :q]
    power = of_queries if alpha == 2 else of_queries.log().mul_(alpha - 1).exp_()
    h = of_queries * (of_queries.mean(2, keepdim=True) ** (alpha - 1) - power)
    h = h.addcmul_(of_queries, h.sum(1, keepdim=True), value=-1).mul_(15 * alpha / (alpha - 1) / q)
    return torch.cat([h, (p[..., q:] - y).mul_(15 / y.shape[1])], 2)


def adam_step(
    w: Tensor, mean: Tensor, square: Tensor, g: Tensor, total: Tensor, rate: Tensor, eps: Tensor
) -> Tensor:
    """Move w and its moments in place, down the gradient g - total w, and return its squares."""
    g = g.addcmul(total, w, value=-1)
    mean.lerp_(g, 0.1)
    square.mul_(0.999).addcmul_(g, g, value=0.001)
    w.addcdiv_(mean, square.sqrt().add_(eps).div_(rate), value=-1)
    return (w * w).sum(2, keepdim=True)


def alpha_tim(x: Tensor, shape: Shape, jit: Jit) -> Iterator[Tensor]:
    step, times = jit(adam_step), torch.arange(1, 1001, device=x.device)
    root = (1 - 0.999**times).sqrt()
    schedule = list(zip(1e-4 * root / (1 - 0.9**times), 1e-8 * root, strict=True))
    for k in shape.shots:
        w, y = class_sums(x, shape, k) / k, one_hot(x, shape.ways, k)
        moments = torch.zeros_like(w), torch.zeros_like(w)
        rows = x[:, : shape.queries + k * shape.ways].contiguous()
        columns = rows.mT.contiguous()
        logits = torch.baddbmm((w * w).sum(2, keepdim=True), w, columns, beta=-7.5, alpha=15)
        for rate, eps in schedule:
            g = alpha_gradients(logits, y, 2 if k == 1 else 5 if k < 5 else 7)
            squares = step(w, *moments, g @ rows, g.sum(2, keepdim=True), rate, eps)
            logits = torch.baddbmm(squares, w, columns, beta=-7.5, alpha=15)
        yield logits[..., : shape.queries]


def rectified(x: Tensor, shape: Shape, k: int) -> tuple[Tensor, Tensor]:
    """Return BD-CSPN's -d to the unshifted queries, and w . shift. No row is rewritten."""
    q, x = shape.queries, x[:, : shape.queries + k * shape.ways]
    sums = class_sums(x, shape, k)
    shift = sums.mean(1, keepdim=True) / k - x[:, :q].mean(1, keepdim=True)
    directions = torch.cat([normalize(sums, dim=2), shift], 1)
    products, of_shift = directions @ x.mT, directions @ shift.mT
    lengths = (1 + 2 * products[:, -1:, :q] + of_shift[:, -1:]).sqrt()
    cosines = torch.cat([(products[..., :q] + of_shift) / lengths, products[..., q:]], 2)[:, :-1]
    wins = cosines == cosines.amax(1, keepdim=True)
    weights, won = (10 * cosines).softmax(1) * wins, wins.sum(2, keepdim=True)
    w = (weights @ x).addcmul_(weights[..., :q].sum(2, keepdim=True), shift)
    w = torch.where(won > 0, w / won, sums / k)
    logits = torch.baddbmm((w * w).sum(2, keepdim=True), w, x[:, :q].mT, beta=-1, alpha=2)
    return logits, (w * shift).sum(2, keepdim=True)


def bd_cspn(x: Tensor, shape: Shape, jit: Jit) -> Iterator[Tensor]:
    return (jit(rectified)(x, shape, k)[0] for k in shape.shots)


def laplacian_step(proposed: Tensor, start: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    log_u = proposed.log_softmax(1)
    u = log_u.exp()
    first, second = u.gather(2, places).chunk(2, 2)
    proposed = torch.add(start, first + second, alpha=0.7)
    return proposed, (u * (log_u - proposed)).sum((1, 2), keepdim=True)


def laplacian_shot(x: Tensor, shape: Shape, jit: Jit) -> Iterator[Tensor]:
    among, step = x[:, : shape.queries] @ x[:, : shape.queries].mT, jit(laplacian_step)
    among.diagonal(dim1=1, dim2=2).fill_(-2)
    first = among.max(1, keepdim=True).indices  # twice `max` is quicker than `topk`
    second = among.scatter_(1, first, -2).max(1, keepdim=True).indices
    places = torch.cat([first, second], 2).expand(-1, shape.ways, -1)
    for k in shape.shots:
        unshifted, of_shift = rectified(x, shape, k)
        logits = start = unshifted + 2 * of_shift - 1
        proposed, last = step(start, start, places)
        is_moving = torch.ones_like(last, dtype=torch.bool)
        for count in range(20):
            logits = proposed.where(is_moving, logits)
            proposed, energy = step(logits, start, places)
            if count >= 2:
                is_moving &= (energy - last).abs() > 1e-6 * last.abs()
                if x.is_cpu and not is_moving.any():
                    break
            last = energy
        yield logits


def oslo_logits(x: Tensor, lengths: Tensor, shape: Shape, k: int) -> Tensor:
    """The rows are centred and normalised in their products, and never rewritten."""
    q, x = shape.queries, x[:, : shape.queries + k * shape.ways]
    mean = x.mean(1, keepdim=True)
    scale = (lengths[..., : x.shape[1]] - 2 * mean @ x.mT + mean @ mean.mT).rsqrt()

    def total(weights: Tensor, rows: Tensor) -> Tensor:
        return (weights @ rows).addcmul_(weights.sum(2, keepdim=True), mean, value=-1)

    def cosines(w: Tensor) -> Tensor:
        w = normalize(w, dim=2)
        return (w @ x[:, :q].mT).sub_((w * mean).sum(2, keepdim=True)).mul_(scale[..., :q])

    sums = total(one_hot(x, shape.ways, k) * scale[..., q:], x[:, q:])
    c, u = cosines(sums), x.new_full((), 1 / shape.ways)
    for _ in range(2):
        xi = (20 * (u * c).sum(1, keepdim=True)).sigmoid()
        u = (10 * xi * c).softmax(1)
        c = cosines(sums + total(xi * scale[..., :q] * u, x[:, :q]))
    return c


def oslo(x: Tensor, shape: Shape, jit: Jit) -> Iterator[Tensor]:
    lengths = torch.linalg.vector_norm(x, dim=2).square()[:, None]
    return (jit(oslo_logits)(x, lengths, shape, k) for k in shape.shots)


def root_units(bank: Tensor) -> Tensor:
    bank = bank + 1e-6
    return normalize(bank.abs().sqrt_().copysign_(bank))


class Rival(NamedTuple):
    logits: Callable[[Tensor, Shape, Jit], Iterator[Tensor]]
    prepare: Callable[[Tensor], Tensor] = lambda bank: bank
    compiles_on_cpu: bool = True  # where False, compiling made it no faster there


RIVALS = {
    "soft-kmeans": Rival(soft_kmeans, compiles_on_cpu=False),
    "bd-cspn": Rival(bd_cspn, normalize, compiles_on_cpu=False),
    "laplacian-shot": Rival(laplacian_shot, normalize, compiles_on_cpu=False),
    "tim": Rival(tim, normalize),
    "alpha-tim": Rival(alpha_tim, normalize, compiles_on_cpu=False),
    "pt-map": Rival(pt_map, root_units),
    "oslo": Rival(oslo),
}
