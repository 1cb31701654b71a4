"""The fastest batched PyTorch that we could write for the heads with a closed form.

Each takes the supports [E, max(shots) * ways, D] in order of shot, the queries [E, Q, D], the ways
and the shots, and returns scores [E, shots, ways, Q] in the rows' type. They work on Gram matrices,
share what they can between shots, and make no check of their own rounding.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.linalg import cholesky_ex, solve_triangular, vector_norm
from torch.nn.functional import pad

Rival = Callable[[Tensor, Tensor, int, Sequence[int]], Tensor]


def identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def one_hot(ways: int, k: int, like: Tensor) -> Tensor:
    """Return the labels [ways, k * ways]."""
    return identity(ways, like).repeat(1, k)


def diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=1, dim2=2)


def contrasts(ways: int, k: int, like: Tensor) -> Tensor:
    """Return orthonormal rows [(k - 1) * ways, k * ways] that span the residuals within classes."""
    earlier = torch.arange(1, k, dtype=like.dtype, device=like.device)[:, None]
    helmert = earlier * identity(k, like)[1:] - like.new_ones(k - 1, k).tril()
    return torch.kron(helmert / (earlier * (earlier + 1)).sqrt(), identity(ways, like))


def project(mixes: Tensor, support: Tensor, query: Tensor) -> Tensor:
    """Return the queries' products [E, ..., Q] with `mixes` [E, ..., S] of the supports."""
    flat, supports, queries = mixes.flatten(1, -2), support.shape[1], query.shape[1]
    if flat.shape[1] * (supports + queries) < supports * queries:
        return (flat @ support @ query.mT).unflatten(1, mixes.shape[1:-1])
    return (flat @ (support @ query.mT)).unflatten(1, mixes.shape[1:-1])


def stacked(mixes: list[Tensor]) -> Tensor:
    """Return each shot's mixes as one [E, shots, c, S]."""
    return torch.stack([pad(x, (0, mixes[-1].shape[2] - x.shape[2])) for x in mixes], 1)


def ridge(support: Tensor, query: Tensor, ways: int, shots: Sequence[int]) -> Tensor:
    gram = support @ support.mT
    diagonal(gram).add_(1)
    factor, labels = cholesky_ex(gram).L, one_hot(ways, shots[-1], gram)
    known = pad(labels, (0, 0, 0, 1), value=1).expand(len(gram), -1, -1)
    forward = solve_triangular(factor.mT, known, upper=True, left=False)
    used = torch.stack([torch.arange(gram.shape[1]) < k * ways for k in shots]).to(gram)
    ones = forward[:, ways:] * used  # [E, shots, S]
    sums = ones @ forward.mT
    bias = (sums[..., :ways] / sums[..., ways:])[..., None]
    targets = torch.addcmul(
        forward[:, None, :ways] * used[:, None], bias, ones[:, :, None], value=-1
    )
    mixes = solve_triangular(factor, targets.flatten(1, 2), upper=False, left=False)
    return project(mixes.view_as(targets), support, query).add_(bias)


def running(
    combine: Callable[..., Tensor], scores: Tensor, ways: int, shots: Sequence[int]
) -> Tensor:
    """Return each way's `scores` [E, S, Q] combined up to each shot."""
    scores = scores.unflatten(1, (-1, ways))
    for k in range(1, shots[-1]):
        combine(scores[:, k], scores[:, k - 1], out=scores[:, k])
    return scores[:, [k - 1 for k in shots]]


def knn(support: Tensor, query: Tensor, ways: int, shots: Sequence[int]) -> Tensor:
    halves = vector_norm(support, dim=2, keepdim=True).square_().div_(-2)
    return running(torch.maximum, torch.baddbmm(halves, support, query.mT), ways, shots)


def matching(support: Tensor, query: Tensor, ways: int, shots: Sequence[int]) -> Tensor:
    scores = (support @ query.mT).div_(vector_norm(support, dim=2, keepdim=True))
    return running(torch.add, scores.sub_(scores.amax(1, keepdim=True)).exp_(), ways, shots)


def kernel(support: Tensor, query: Tensor, ways: int, shots: Sequence[int]) -> Tensor:
    """For unit rows. A shot's factor is a leading block of the largest's."""
    system, across = ((support @ x.mT).sub_(1).mul_(2).exp_() for x in (support, query))
    diagonal(system).add_(0.3)
    factor = cholesky_ex(system).L
    known = (one_hot(ways, shots[-1], system) - 1 / ways).expand(len(system), -1, -1)
    forward = solve_triangular(factor.mT, known, upper=True, left=False)
    targets = stacked([forward[..., : k * ways] for k in shots])
    mixes = solve_triangular(factor, targets.flatten(1, 2), upper=False, left=False)
    return (mixes @ across).unflatten(1, targets.shape[1:3])


def whitened_cosines(products: Tensor, lengths: Tensor, across: Tensor, factor: Tensor) -> Tensor:
    """Return the cosines [E, n, Q + n] after centring and whitening, by Woodbury's identity.

    `across` is the rows' products with the residuals, and `factor` is of the residuals' own.
    """
    supports = slice(-products.shape[1], None)
    if across.shape[1]:
        lost = solve_triangular(factor.mT, across.mT, upper=True, left=False).mT
        products = torch.baddbmm(products, lost[..., supports].mT, lost, alpha=-1)
        lengths = lengths - lost.square().sum(1, keepdim=True)
    to_mean = products.mean(1, keepdim=True)
    to_mean -= to_mean[..., supports].mean(2, keepdim=True) / 2
    scale = lengths.sub(to_mean, alpha=2).rsqrt_()
    return (
        (products - to_mean)
        .sub_(to_mean[..., supports].mT)
        .mul_(scale)
        .mul_(scale[..., supports].mT)
    )


def kernel_scores(cosines: Tensor, ways: int, gamma: Tensor | float, alpha: float) -> Tensor:
    n, values = cosines.shape[1], cosines.sub_(1).mul_(gamma).exp_()
    diagonal(values[..., -n:]).add_(alpha)
    targets = (one_hot(ways, n // ways, values) - 1 / ways).T
    return torch.cholesky_solve(targets, cholesky_ex(values[..., -n:]).L).mT @ values[..., :-n]


def whitened_kernel(support: Tensor, query: Tensor, ways: int, shots: Sequence[int]) -> Tensor:
    """`l2+episode-whiten+l2+kernel`, for rows that have had the first l2."""
    whole, scores = torch.cat([support @ query.mT, support @ support.mT], 2), []
    for k in shots:
        n, residuals = k * ways, contrasts(ways, k, whole)
        across = residuals @ (products := whole[:, :n, : query.shape[1] + n])
        factor = shrunk_factor(across[..., -n:] @ residuals.T, 10 / support.shape[2])
        cosines = whitened_cosines(products, whole.new_ones(()), across, factor)
        scores.append(kernel_scores(cosines, ways, 2, 0.3))
    return torch.stack(scores, 1)


def auto(support: Tensor, query: Tensor, ways: int, shots: Sequence[int]) -> Tensor:
    """For unit rows of more than 32 channels."""
    whole, dim, scores = (
        torch.cat([support @ query.mT, support @ support.mT], 2),
        query.shape[2],
        [],
    )
    for k in shots:
        n, labels = k * ways, one_hot(ways, k, whole)
        residuals = torch.cat([contrasts(ways, k, whole), 0.05**0.5 * offsets(ways, k, whole)])
        across = residuals @ (products := whole[:, :n, : query.shape[1] + n])
        scatter = across[..., -n:] @ residuals.T
        purity = (vector_norm(scatter, dim=(1, 2)) / diagonal(scatter).sum(1)).square()[:, None]
        share = (purity + 1) / ((n - 0.95 * ways + 1) * (purity - 1 / dim)).maximum(purity + 1)
        factor = shrunk_factor(scatter, (0.3 + 24 * share) / dim)
        cosines = whitened_cosines(products, whole.new_ones(()), across, factor)
        squares = vector_norm(cosines[..., -n:], dim=(1, 2), keepdim=True).square() - n
        gamma, sums = (0.3 * (squares / (n * n - n)).rsqrt()).clamp(1, 4), labels @ cosines
        pull = 0.2 * (sums[..., -n:] * labels).sum(2, keepdim=True).rsqrt()
        scores.append(kernel_scores(cosines, ways, gamma, 0.05).addcmul_(pull, sums[..., :-n]))
    return torch.stack(scores, 1)


def shrunk_factor(scatter: Tensor, share_of_trace: Tensor | float) -> Tensor:
    diagonal(scatter).add_(diagonal(scatter).sum(1, keepdim=True) * share_of_trace)
    return cholesky_ex(scatter).L


def whitened(mixes: Tensor, gram: Tensor, ways: int, share_of_trace: float) -> Tensor:
    """Return (W + ridge)^-1 times `mixes` [c, n] of the supports, up to a factor."""
    if gram.shape[1] == ways:
        return mixes.expand(len(gram), -1, -1)
    residuals = contrasts(ways, gram.shape[1] // ways, gram)
    across = gram @ residuals.T
    factor = shrunk_factor(across.mT @ residuals.T, share_of_trace)
    return mixes - torch.cholesky_solve(across.mT @ mixes.T, factor).mT @ residuals


def offsets(ways: int, k: int, like: Tensor) -> Tensor:
    """Return the centred class means as mixes [ways, k * ways]."""
    return (one_hot(ways, k, like) - 1 / ways) / k


def whitened_prototypes(support: Tensor, query: Tensor, ways: int, shots: Sequence[int]) -> Tensor:
    whole, mixes, biases = support @ support.mT, [], []
    for k in shots:
        gram, means = whole[:, : k * ways, : k * ways], offsets(ways, k, whole)
        mixes.append(whitened(means, gram, ways, 10 / support.shape[2]))
        biases.append(((mixes[-1] @ gram) * (means / 2 + 1 / (k * ways))).sum(2, keepdim=True))
    return project(stacked(mixes), support, query).sub_(torch.stack(biases, 1))


def lda_directions(gram: Tensor, ways: int, dim: int) -> Tensor:
    means = offsets(ways, gram.shape[1] // ways, gram)
    solved = whitened(means, gram, ways, 1 / dim)
    mixes = torch.linalg.eigh(solved @ gram @ means.T).eigenvectors[..., 1:].mT @ solved
    return mixes * (mixes @ gram * mixes).sum(2, keepdim=True).rsqrt()


def est_directions(gram: Tensor, ways: int, dim: int) -> Tensor:
    """By subspace iteration, each step of which gains about three digits."""
    k = gram.shape[1] // ways
    means, residuals = offsets(ways, k, gram), contrasts(ways, k, gram)
    scatter, mixes = means.T @ means - 1e-3 / k * residuals.T @ residuals, means[1:]
    products = mixes @ gram
    for _ in range(1 if gram.dtype == torch.float32 else 3):
        mixes = products @ scatter
        products = mixes @ gram
    return solve_triangular(cholesky_ex(products @ mixes.mT).L, mixes, upper=False)


def projected_prototypes(
    directions: Callable[..., Tensor],
    support: Tensor,
    query: Tensor,
    ways: int,
    shots: Sequence[int],
) -> Tensor:
    """A projection, then l2 and the nearest prototype."""
    gram, dim = support @ support.mT, support.shape[2]
    mixes = stacked([directions(gram[:, : k * ways, : k * ways], ways, dim) for k in shots])
    known = (mixes.flatten(1, 2) @ gram).view_as(mixes)
    tested = project(mixes, support, query)
    if ways >= 5:  # fastproto leaves fewer dimensions as they are
        known, tested = (x * x.square().sum(2, keepdim=True).rsqrt() for x in (known, tested))
    means = stacked([one_hot(ways, k, gram)[None] / k for k in shots]) @ known.mT
    return (means @ tested).sub_(means.square().sum(3, keepdim=True), alpha=0.5)
