"""The transductive heads, in torch and in the C++ kernel, against their definitions."""

import os
import signal
import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracles import accuracy_and_loss, literal_episodes, make_bank
from sklearn.metrics import roc_auc_score
from transductive_oracles import ORACLES, oslo_and_novelty

import fastproto as fp
from fastproto.heads import Support
from fastproto.kernels.cpp import INSTRUCTION_SETS, transductive
from fastproto.methods.method import make_method

# No argument is at its default, and the steps are few.
CHANGED = {
    "soft-kmeans": {"tau": 8.0, "steps": 4},
    "bd-cspn": {"tau": 4.0},
    "laplacian-shot": {"lam": 0.4, "neighbours": 3, "steps": 2, "tau": 6.0},
    "tim": {"tau": 9.0, "cross_entropy": 0.3, "marginal": 0.6, "conditional": 0.4, "steps": 5},
    "alpha-tim": {"alpha": 3.5, "tau": 9.0, "rate": 2e-3, "steps": 8},
    "pt-map": {"beta": 0.7, "lam": 3.0, "rate": 0.5, "steps": 2},
    "oslo": {"lam_xi": 0.2, "lam_z": 0.3, "steps": 3},
}
each_kind = pytest.mark.parametrize("kind", ORACLES)


@pytest.fixture(params=[*INSTRUCTION_SETS, "reference"])
def cpu_backend(request, monkeypatch):
    monkeypatch.setenv("FASTPROTO_BACKEND", request.param)
    return request.param


@pytest.fixture(autouse=True)
def kernel_never_declines(request, monkeypatch):
    """A NaN from the kernel sends its episode to torch, which would hide the fault."""
    score = transductive.score_method

    def checked(*arguments, **options):
        correct, loss = score(*arguments, **options)
        assert "may_decline" in request.fixturenames or loss.isfinite().all()
        return correct, loss

    monkeypatch.setattr(transductive, "score_method", checked)


@pytest.fixture
def may_decline():
    """For a test of logits that are all but tied."""


def head_of(kind, **arguments):
    return type(make_method(kind).head)(**arguments)


def logits_of(head, support, labels, query):
    support, labels, query = (torch.as_tensor(x)[None] for x in (support, labels, query))
    return head.logits(head.fit(Support(support, labels, int(labels.max()) + 1)), query)[0].numpy()


def oracle_scores(kind, bank, result, **arguments):
    """Return the accuracy and the loss, each [episodes, shots]."""
    table = bank.cpu().double().flatten(0, 1).numpy()
    scores = [
        [
            accuracy_and_loss(ORACLES[kind](table[s], labels, table[q], **arguments), truth)
            for s, labels, q, truth in literal_episodes(result, k)
        ]
        for k in result.shots
    ]
    return np.array(scores).T


def assert_is_the_oracles(kind, bank, **protocol):
    result = fp.evaluate(bank, head=head_of(kind, **CHANGED[kind]), **protocol)
    accuracy, loss = oracle_scores(kind, bank, result, **CHANGED[kind])
    assert_allclose(result.per_episode, accuracy, rtol=1e-12)
    assert_allclose(result.loss, loss.mean(0), rtol=1e-4, atol=1e-6)
    return result


@pytest.mark.parametrize(("kind", "shots"), [*((kind, 1) for kind in ORACLES), ("alpha-tim", 5)])
def test_the_torch_heads_at_their_defaults(kind, shots):
    rows = make_bank(4, shots + 6, 10).double().numpy()
    labels = np.arange(4).repeat(shots)
    episode = rows[:, :shots].reshape(-1, 10), labels, rows[:, shots:].reshape(-1, 10)[:-3]
    tolerance = 0.02 if kind == "pt-map" else 1e-8  # its oracle takes Sinkhorn to the limit
    assert_allclose(logits_of(head_of(kind), *episode), ORACLES[kind](*episode), atol=tolerance)


@each_kind
def test_the_kernel_at_the_defaults(kind):
    bank = make_bank(8, 30, 40)
    result = fp.evaluate(bank, head=kind, shots=[1, 2, 5], queries=8, episodes=1)
    accuracy, loss = oracle_scores(kind, bank, result)
    assert result.backend.startswith("C++")
    assert_allclose(result.per_episode, accuracy, rtol=1e-12)
    assert_allclose(result.loss, loss.mean(0), rtol=2e-3)


@each_kind
def test_random_shapes(cpu_backend, kind, trial):
    """Narrow and wide rows take the kernel through all, part and none of the Gram matrix."""
    rng = np.random.default_rng([trial, len(kind)])
    ways, dim = (
        int(rng.integers(2, 19)),
        int(rng.integers(*[(5, 12), (12, 90), (641, 700)][trial % 3])),
    )
    dtype = [torch.float32, torch.float64, torch.float16, torch.bfloat16][trial % 4]
    shots = sorted(rng.choice(range(1, 10), 2, replace=False).tolist())
    bank = make_bank(ways + 1, 60, dim, seed=trial).to(dtype)
    uneven = {"dirichlet": 1, "min_shots": 1} if rng.random() < 0.5 else {}
    queries = int(rng.integers(2, 5))
    assert_is_the_oracles(kind, bank, ways=ways, shots=shots, queries=queries, episodes=2, **uneven)


@each_kind
def test_on_each_device(hardware, kind):
    assert_is_the_oracles(kind, make_bank().to(hardware), shots=2, queries=3, episodes=2)


@each_kind
def test_novelty_ranks_outliers_as_the_definition_does(cpu_backend, kind):
    bank, arguments = make_bank(9, 12, 30), CHANGED[kind]
    head, table = head_of(kind, **arguments), bank.double().flatten(0, 1).numpy()
    result = fp.evaluate(bank, head=head, shots=[1, 3], queries=4, outliers=3, episodes=3)
    for place, k in enumerate(result.shots):
        aurocs = []
        for e, (support, labels, query, truth) in enumerate(literal_episodes(result, k)):
            episode = table[support], labels, table[np.r_[query, result.indices.outliers[e]]]
            logits = ORACLES[kind](*episode, **arguments)
            novelty = (
                oslo_and_novelty(*episode, **arguments)[1] if kind == "oslo" else -logits.max(1)
            )
            aurocs.append(roc_auc_score(np.arange(len(logits)) >= len(query), novelty))
            assert result.per_episode[e, place] == (logits[: len(query)].argmax(1) == truth).mean()
        assert_allclose(result.auroc[place], np.mean(aurocs), rtol=1e-9)


@each_kind
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_features_scale_is_immaterial(kind, scale):
    if kind == "pt-map" and scale < 1:
        scale = 1e-5  # it adds 1e-6
    assert_is_the_oracles(kind, make_bank() * scale, shots=[1, 3], queries=4, episodes=3)


@pytest.mark.parametrize("kind", ["soft-kmeans", "oslo"])
def test_a_shared_offset_costs_no_digits(kind):
    assert_is_the_oracles(kind, make_bank().double() + 1e7, shots=[1, 3], queries=4, episodes=3)


@each_kind
@pytest.mark.parametrize("cause", ["offset", "huge row"])
def test_rows_that_are_all_but_parallel_get_float64s_decisions(may_decline, kind, cause):
    bank = make_bank(6, 12, 32)
    if cause == "offset":
        bank += 1000
    else:
        bank[0, 0] *= 1e4
    assert_is_the_oracles(kind, bank, shots=2, queries=10, episodes=3)


@each_kind
def test_rows_of_zeros_and_duplicates(cpu_backend, kind):
    bank = make_bank(5, 8, 12)
    bank[0, 3], bank[1, 1], bank[2, 4:] = 0, 0, bank[2, 3]
    rows = np.arange(40).reshape(1, 5, 8)
    if kind == "laplacian-shot":  # a row of zeros is as near to every other
        bank[0, 3] = bank[0, 4]
    assert_is_the_oracles(kind, bank, replay=fp.Episodes(rows[..., :2], rows[..., 2:]), shots=2)


@each_kind
def test_a_class_that_wins_no_row(cpu_backend, kind):
    """Way 2's supports lie among those of the other ways, and it has no query."""
    bank = make_bank(3, 6, 9, spread=3)
    bank[2, :2] = bank[:2, 5]
    rows = np.arange(18).reshape(1, 3, 6)
    rows[0, 2, 2:] = -1
    replay = fp.Episodes(rows[..., :2], rows[..., 2:5], padded=True)
    assert_is_the_oracles(kind, bank, replay=replay, shots=2)


@each_kind
@pytest.mark.parametrize("queries", [1, 2])
def test_fewer_queries_than_neighbours_or_ways(cpu_backend, may_decline, kind, queries):
    bank, query = make_bank(4, 6, 9), np.full((1, 4, 2), -1)
    query[0, 1, :queries] = [10, 11][:queries]
    replay = fp.Episodes(np.arange(24).reshape(1, 4, 6)[..., :3], query, padded=True)
    result = fp.evaluate(bank, head=head_of(kind, **CHANGED[kind]), replay=replay, shots=3)
    _, loss = oracle_scores(kind, bank, result, **CHANGED[kind])
    assert_allclose(result.loss, loss[0], rtol=1e-4)


@pytest.mark.parametrize(
    "method",
    [
        "soft-kmeans(tau=1e4)",
        "bd-cspn(tau=1e4)",
        "laplacian-shot(lam=1e4)",
        "tim(tau=1e4, steps=20)",
        "alpha-tim(tau=1e4, steps=20)",
        "pt-map(lam=1e4, steps=3)",
        "oslo(lam_xi=1e-5, lam_z=1e-5)",
    ],
)
def test_a_softmax_that_underflows_gives_no_nan(cpu_backend, method):
    result = fp.evaluate(
        make_bank(), head=method, shots=[1, 3], dirichlet=0.3, queries=3, episodes=6
    )
    assert np.isfinite(result.loss).all()


@each_kind
def test_the_kernels_loss_is_the_same_to_the_bit_in_any_order_of_queries(kind):
    """Rows of signs have many tied neighbours, which must not be settled by the sorted slots."""
    bank, rows = make_bank(dim=16).sign(), np.arange(240).reshape(1, 8, 30)
    wider = np.pad(rows[..., :3:-1], [(0, 0), (0, 0), (2, 5)], constant_values=-1)
    plain, other = (
        fp.evaluate(bank, head=head_of(kind, **CHANGED[kind]), shots=[1, 4], replay=replay)
        for replay in (
            fp.Episodes(rows[..., :4], rows[..., 4:]),
            fp.Episodes(rows[..., :4], wider, padded=True),
        )
    )
    assert_array_equal(plain.loss, other.loss)


def test_a_large_episode_goes_to_torch_which_finds_neighbours_in_chunks(monkeypatch):
    monkeypatch.setattr(transductive, "_MOST_BYTES", 10_000)
    monkeypatch.setattr("fastproto.utils.memory._WORKING", (3000, 3000))
    result = assert_is_the_oracles("laplacian-shot", make_bank(), shots=2, queries=7, episodes=2)
    assert result.backend.startswith("torch")


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_ends_a_long_episode(threads, count):
    threads(count)
    head, bank = head_of("tim", steps=10**12), make_bank()
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        fp.evaluate(bank, head=head, shots=1, episodes=6)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("soft-kmeans(tau=0)", "tau must be positive"),
        ("laplacian-shot(neighbours=0)", "neighbours must be at least 1"),
        ("tim(cross_entropy=0)", "cross_entropy must be positive"),
        ("alpha-tim(alpha=1)", "alpha must be above 1"),
        ("pt-map(rate=2)", "at most 1"),
        ("oslo(steps=0)", "steps must be at least 1"),
    ],
)
def test_bad_arguments_are_named(method, message):
    with pytest.raises(ValueError, match=message):
        make_method(method)


@pytest.mark.parametrize(
    ("method", "balanced", "unbalanced"),
    [
        ("soft-kmeans", [84.6, 89.4], [72.9, 83.8]),
        ("center+bd-cspn", [80.8, 89.5], [78.3, 88.3]),
        ("center+laplacian-shot", [82.8, 89.4], [79.5, 87.9]),
        ("tim", [84.5, 91.5], [68.0, 74.4]),
        ("pt-map", [87.4, 91.2], [68.2, 72.8]),
    ],
)
def test_the_authors_accuracies_on_cifar_fs(shared_data, method, balanced, unbalanced):
    """Their code's figures are from 300 episodes, and ours from 600, so the intervals must meet."""
    bank = fp.load(shared_data / "cifarfs_resnet18.npz")
    for dirichlet, expected in ((None, balanced), (2, unbalanced)):
        result = fp.evaluate(
            bank, transform=method, shots=[1, 5], dirichlet=dirichlet, episodes=600
        )
        assert (abs(100 * result.accuracy - expected) <= 100 * result.ci95 + [1.3, 0.9]).all()
