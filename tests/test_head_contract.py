"""What every registered head, and every per-episode transform, must do."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracles import literal_episodes, make_bank

import fastproto as fp
from fastproto.episodes.rows import Draws, Support
from fastproto.episodes.sampled import random_key
from fastproto.episodes.step import EpisodeStep
from fastproto.methods.method import make_method
from fastproto.utils.names import kinds_of

# Fewer steps than the papers', where those would take most of the suite's time.
SHORTER = {
    "baseline": "(epochs=5)",
    "baseline++": "(epochs=5)",
    "alpha-tim": "(steps=30)",
    "tim": "(steps=20)",
    "pt-map": "(steps=4, sweeps=10)",
}
METHODS = [
    *(
        kind + SHORTER.get(kind, "")
        for kind, cls in kinds_of(EpisodeStep).items()
        if cls.__module__.startswith("fastproto.")
    ),
    "knn(k=3)",
    "episode-lda+l2",
    "episode-whiten+l2+kernel",
    "episode-whiten+l2+episode-est+ridge",
]

pytestmark = pytest.mark.parametrize("method", METHODS)


def bank_of(dim):
    return make_bank(7, 14, dim) / dim**0.5 + 0.05


def ragged_episodes(count=6):
    """Five ways with one to four supports and up to five queries, with gaps anywhere."""
    rng = np.random.default_rng(0)
    rows = np.array(
        [[14 * c + rng.permutation(14)[:9] for c in rng.permutation(7)[:5]] for _ in range(count)]
    )
    is_empty = rng.random(rows.shape) < 0.3
    is_empty[..., 0] = is_empty[:, 0, 4] = False
    rows[is_empty] = -1
    return rows[..., :4], rows[..., 4:]


def replayed(bank, method, support, query, **options):
    episodes = fp.Episodes(support, query, padded=True)
    return fp.evaluate(bank, transform=method, replay=episodes, shots=[1, 4], **options)


@pytest.mark.parametrize("dim", [6, 120])
@pytest.mark.parametrize("is_ragged", [False, True], ids=["even", "ragged"])
def test_decisions_are_those_of_each_episode_alone_in_float64(hardware, method, dim, is_ragged):
    """Whatever route `evaluate` takes, it agrees with fit and logits on the plain rows."""
    bank, head = bank_of(dim), make_method(method).head
    if is_ragged:
        result = replayed(bank.to(hardware), method, *ragged_episodes())
    else:
        result = fp.evaluate(
            bank.to(hardware), transform=method, shots=[1, 4], queries=4, episodes=5
        )
    table = bank.flatten(0, 1).double()
    for place, k in enumerate(result.shots):
        accuracies, losses = [], []
        for e, (support, labels, query, truth) in enumerate(literal_episodes(result, k)):
            draws = Draws(random_key(0, 0, 0), torch.tensor([e]))
            state = head.fit(
                Support(table[support][None], torch.tensor(labels)[None], 5, draws=draws)
            )
            logits = head.logits(state, table[query][None])[0]
            accuracies.append((logits.argmax(1).numpy() == truth).mean())
            losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(truth)))
        assert_allclose(result.per_episode[:, place], accuracies, rtol=1e-12)
        assert_allclose(result.loss[place], np.mean(losses), rtol=1e-3)


def test_padding_and_the_order_of_queries_change_nothing(method):
    support, query = ragged_episodes()
    plain = replayed(bank_of(120), method, support, query)
    wider = np.pad(query[..., ::-1], [(0, 0), (0, 0), (3, 2)], constant_values=-1)
    other = replayed(bank_of(120), method, support, wider)
    assert_array_equal(plain.per_episode, other.per_episode)
    assert_allclose(plain.loss, other.loss, rtol=1e-4)


def test_the_batch_the_threads_and_the_other_shots_change_nothing(method, threads):
    support, query = ragged_episodes(9)
    threads(3)
    whole = replayed(bank_of(120), method, support, query)
    threads(1)
    episodes = fp.Episodes(support[:2], query[:2], padded=True)
    part = fp.evaluate(bank_of(120), transform=method, replay=episodes, shots=4)
    assert_array_equal(whole.per_episode[:2, 1:], part.per_episode)


def test_noise_scores_chance(method):
    noise = make_bank(40, 40, 16, spread=0) / 4
    result = fp.evaluate(noise, transform=method, shots=2, queries=6, episodes=100)
    assert abs(result.accuracy[0] - 0.2) < 0.03  # four standard errors


def test_identical_rows_score_chance(method):
    """All ties: a rule that broke them by the queries' places would score above it."""
    result = fp.evaluate(
        torch.ones(6, 8, 4), transform=method, shots=[1, 3], queries=5, episodes=40
    )
    assert np.isfinite(result.loss).all()
    assert_allclose(result.accuracy, 0.2, atol=0.05)


def test_the_state_is_named_tensors_for_each_episode(method):
    rows, labels = bank_of(20)[:5, :6].double().transpose(0, 1), torch.arange(5).repeat(2, 3)
    head = make_method(method).head
    state = head.fit(Support(rows.reshape(2, 15, 20), labels, 5))
    assert all(isinstance(key, str) and len(x) == 2 for key, x in state.items())
    query = bank_of(20)[:2, 6:].double()
    logits, novelty = head.logits(state, query), head.novelty(state, query)
    assert (logits.shape, novelty.shape) == ((2, 8, 5), (2, 8))
    if not head.transductive:
        assert_allclose(head.logits(state, query[:, 3:4]), logits[:, 3:4], atol=1e-12)
