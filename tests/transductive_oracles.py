"""The transductive heads on one episode, in NumPy float64, sharing no code with the library.

Each takes supports [S, D], their ways [S] and queries [Q, D], and returns logits [Q, ways].
"""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit, log_softmax, logsumexp, softmax, xlogy


def l2(x):
    norms = np.linalg.norm(x, axis=1, keepdims=True)
    return np.divide(x, norms, out=np.zeros_like(x), where=norms > 0)


def d2(x, w):
    return cdist(x, w, "sqeuclidean")


def one_hot(labels):
    return np.eye(labels.max() + 1)[labels]


def weighted_means(x, weights):
    return np.array([np.average(x, axis=0, weights=column) for column in weights.T])


def pool(support, labels, query, u):
    return weighted_means(np.vstack([support, query]), np.vstack([one_hot(labels), u]))


def centred(support, query):
    mean = np.vstack([support, query]).mean(0)
    return l2(support - mean), l2(query - mean)


def soft_kmeans(support, labels, query, tau=5, steps=29):
    support, query = centred(support, query)
    w = weighted_means(support, one_hot(labels))
    for _ in range(steps):
        w = pool(support, labels, query, softmax(-tau * d2(query, w), axis=1))
    return -tau * d2(query, w)


def rectify(support, labels, query, tau):
    """Return BD-CSPN's centroids, and the shifted queries."""
    support, query = l2(support), l2(query)
    query = query - query.mean(0) + support.mean(0)
    w, x = weighted_means(support, one_hot(labels)), np.vstack([support, query])
    cosines = l2(x) @ l2(w).T
    for way in np.unique(cosines.argmax(1)):
        won = cosines.argmax(1) == way
        w[way] = (softmax(tau * cosines[won], axis=1)[:, [way]] * x[won]).mean(0)
    return w, query


def bd_cspn(support, labels, query, tau=10):
    return -d2(l2(query), rectify(support, labels, query, tau)[0])


def laplacian_shot(support, labels, query, lam=0.7, neighbours=2, steps=20, tau=10):
    w, query = rectify(support, labels, query, tau)
    graph = np.zeros((len(query), len(query)))
    for i, order in enumerate(d2(query, query).argsort(1)):
        graph[i, order[order != i][:neighbours]] = 1
    d = d2(query, w)
    logits, energies = -d, []
    for _ in range(steps):
        logits = lam * graph @ softmax(logits, axis=1) - d
        u = softmax(logits, axis=1)
        energies.append((xlogy(u, u) + u * (d - lam * graph @ u)).sum())
        if len(energies) > 2 and abs(energies[-1] / energies[-2] - 1) <= 1e-6:
            break
    return logits


def tim(support, labels, query, tau=15, cross_entropy=0.1, marginal=1, conditional=0.1, steps=150):
    support, query, y = l2(support), l2(query), one_hot(labels)
    w = weighted_means(support, y)
    for _ in range(steps):
        p_s, p_q = (softmax(-tau / 2 * d2(x, w), axis=1) for x in (support, query))
        t = p_q ** (1 + conditional)
        t /= t.sum(0) ** (marginal / (1 + marginal))
        t /= t.sum(1, keepdims=True)
        r_s, r_q = cross_entropy / (1 + conditional), len(support) / len(query)
        pull = r_s * np.einsum("ik,ikd->kd", y - p_s, support[:, None] - w)
        pull += r_q * np.einsum("ik,ikd->kd", t - p_q, query[:, None] - w)
        w = w + pull / (r_s * y.sum(0) + r_q * t.sum(0))[:, None]
    return -tau / 2 * d2(query, w)


def alpha_tim(support, labels, query, alpha=None, tau=15, rate=1e-4, steps=1000):
    support, query, y = l2(support), l2(query), one_hot(labels)
    alpha = alpha or {1: 2, 2: 5, 3: 5, 4: 5}.get(len(support) // y.shape[1], 7)
    w, x, m, v = weighted_means(support, y), np.vstack([support, query]), 0, 0
    for step in range(1, steps + 1):
        p = softmax(-tau / 2 * d2(x, w), axis=1)
        p_s, p_q = p[: len(y)], p[len(y) :]
        entropies = alpha / (alpha - 1) * (p_q.mean(0) ** (alpha - 1) - p_q ** (alpha - 1))
        in_p = np.vstack([-y / p_s / len(support), entropies / len(query)])
        jacobians = p[:, :, None] * (np.eye(len(w)) - p[:, None])
        g = tau * np.einsum("ik,ikd->kd", np.einsum("ij,ijk->ik", in_p, jacobians), x[:, None] - w)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w = w - rate * (m / (1 - 0.9**step)) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
    return -tau / 2 * d2(query, w)


def log_transport_plan(logits):
    """The limit of Sinkhorn's sweeps, by Newton's method on the classes' dual variables."""
    queries, ways = logits.shape

    def dual(bias):
        return logsumexp(logits + bias, axis=1).sum() - queries / ways * bias.sum()

    bias = np.zeros(ways)
    while True:
        p = softmax(logits + bias, axis=1)
        if np.abs(excess := p.sum(0) - queries / ways).max() < 1e-7:
            return log_softmax(logits + bias, axis=1)
        move = np.linalg.solve(np.diag(p.sum(0) + 1e-9) - p.T @ p, excess)
        while dual(bias - move) > dual(bias) + 1e-10:
            move /= 2
        bias = bias - move


def pt_map(support, labels, query, beta=0.5, lam=10, rate=0.2, steps=20):
    roots = (l2(np.sign(x + 1e-6) * np.abs(x + 1e-6) ** beta) for x in (support, query))
    support, query = (l2(x - x.mean(0)) for x in roots)
    w = weighted_means(support, one_hot(labels))
    for _ in range(steps):
        plan = np.exp(log_transport_plan(-lam * d2(query, w)))
        w = w + rate * (pool(support, labels, query, plan) - w)
    return log_transport_plan(-lam * d2(query, w))


def oslo_and_novelty(support, labels, query, lam_xi=0.05, lam_z=0.1, steps=2):
    support, query = centred(support, query)
    w = weighted_means(support, one_hot(labels))
    u = np.full((len(query), len(w)), 1 / len(w))
    for _ in range(steps):
        cosines = query @ l2(w).T
        xi = expit((u * cosines).sum(1) / lam_xi)
        u = softmax(xi[:, None] * cosines / lam_z, axis=1)
        w = pool(support, labels, query, xi[:, None] * u)
    return query @ l2(w).T, 1 - xi


ORACLES = {
    "soft-kmeans": soft_kmeans,
    "bd-cspn": bd_cspn,
    "laplacian-shot": laplacian_shot,
    "tim": tim,
    "alpha-tim": alpha_tim,
    "pt-map": pt_map,
    "oslo": lambda *episode, **arguments: oslo_and_novelty(*episode, **arguments)[0],
}
