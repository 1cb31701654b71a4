"""The episodes that a seed gives."""

import numpy as np
import pytest
import torch
from oracles import make_bank
from scipy.stats import chisquare

import fastproto as fp
from fastproto.data.labels import ClassIndex
from fastproto.episodes.design import Design
from fastproto.episodes.population import Population
from fastproto.episodes.sampled import SampledEpisodes, random_key


def ragged_labels(seed=0):
    rng = np.random.default_rng(seed)
    return rng.permutation(np.repeat(np.arange(40), rng.integers(45, 90, 40)))


def literal_episode(groups, key, number, ways, shots, queries):
    """Fisher-Yates on real decks, in Python integers."""

    def word(key, counter):
        x = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def deal(key, cards, count):
        deck = list(cards)
        for i in range(count):
            j = i + ((word(key, i) >> 32) * (len(deck) - i) >> 32)
            deck[i], deck[j] = deck[j], deck[i]
        return deck[:count]

    key = word(key, number)
    classes = deal(word(key, 0), groups, ways)
    return [deal(word(key, w + 1), rows, queries + shots) for w, rows in enumerate(classes)]


@pytest.mark.parametrize(("ways", "shots", "queries"), [(5, 10, 15), (2, 1, 1), (37, 40, 5)])
@pytest.mark.parametrize("shuffled", [True, False])
def test_every_back_end_deals_the_same_episodes(device, ways, shots, queries, shuffled):
    labels = ragged_labels() if shuffled else np.sort(ragged_labels())
    groups = [np.flatnonzero(labels == label) for label in dict.fromkeys(labels)]
    key, first = random_key(3), 2**33
    population = Population.of_classes(ClassIndex.from_labels(labels))
    source = SampledEpisodes.of(Design((ways,), shots, queries), population, key, first + 3)
    _, support, query, *_ = source.fetch(*source.parts(first, first + 3), device)
    expected = [literal_episode(groups, key, first + e, ways, shots, queries) for e in range(3)]
    np.testing.assert_array_equal(torch.cat([query, support], 2).cpu(), expected)


def test_a_seed_keeps_its_episodes_from_release_to_release():
    indices = fp.evaluate(make_bank(9, 9), ways=2, shots=2, queries=1, episodes=1).indices
    assert (indices.support.tolist(), indices.query.tolist()) == (
        [[[67, 66], [11, 16]]],
        [[[71], [17]]],
    )


def test_thread_count_changes_nothing(threads):
    results = []
    for count in (1, 3):
        threads(count)
        results.append(fp.evaluate(make_bank(), episodes=4000))
    assert results[0].indices == results[1].indices
    assert results[0].to_dict() == results[1].to_dict()


def test_other_shots_and_later_episodes_change_nothing(hardware):
    bank = make_bank().to(hardware)
    long = fp.evaluate(bank, shots=[7, 1, 3], queries=9, episodes=3000, seed=5)
    short = fp.evaluate(bank, shots=3, queries=9, episodes=100, seed=5)
    np.testing.assert_array_equal(long.indices.support[:100, :, :3], short.indices.support)
    np.testing.assert_array_equal(long.indices.query[:100], short.indices.query)
    np.testing.assert_array_equal(long.per_episode[:100, 2:], short.per_episode)


def test_seeds_share_no_episodes():
    runs = [fp.evaluate(make_bank(), episodes=200, seed=seed) for seed in (0, 1, 2**70)]
    assert len({episode.tobytes() for run in runs for episode in run.indices.query}) == 600


def test_renaming_the_labels_changes_nothing():
    labels = ragged_labels()
    features = np.random.default_rng(1).standard_normal((len(labels), 6)) + labels[:, None] / 9
    names = [labels, -labels * 10**12, labels - 20, [f"c{39 - c}" for c in labels], labels * 1.0]
    results = [fp.evaluate(features, each, episodes=50).to_dict() for each in names]
    assert all(result == results[0] for result in results)


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_every_order_of_a_tiny_class_is_equally_likely(size):
    bank = make_bank(size, size, 1)
    indices = fp.evaluate(bank, ways=size, shots=size - 1, queries=1, episodes=30_000).indices
    rows = np.concatenate([indices.support, indices.query], 2)
    for orders in (rows[:, 0] % size, rows[:, :, 0] // size):
        counts = np.unique(orders, axis=0, return_counts=True)[1]
        assert len(counts) == np.prod(np.arange(1, size + 1))
        assert chisquare(counts).pvalue > 1e-3


def test_classes_and_rows_are_uniform_whatever_the_class_sizes():
    labels = ragged_labels()
    indices = fp.evaluate(labels[:, None], labels, episodes=20_000).indices
    rows = np.concatenate([indices.support, indices.query], 2)
    assert (labels[rows] == labels[rows[..., :1]]).all()
    assert (np.diff(np.sort(rows.reshape(len(rows), -1))) > 0).all()
    for way in range(5):
        assert chisquare(np.bincount(labels[rows[:, way, 0]])).pvalue > 1e-3
    expected = 100_000 / 40 / np.bincount(labels)[labels]
    for slot in (0, 9, 24):
        assert chisquare(np.bincount(rows[..., slot].ravel()), expected).pvalue > 1e-3


def test_the_caller_is_left_untouched(hardware):
    bank = make_bank().to(hardware).requires_grad_()
    before, state = bank.detach().clone(), torch.get_rng_state()
    fp.evaluate(bank, episodes=10)
    assert torch.equal(bank, before)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_million_rows_in_ten_thousand_classes():
    labels = np.random.default_rng(0).permutation(1_000_000) % 10_000
    result = fp.evaluate(labels[:, None], labels, episodes=100)
    assert (result.accuracy == 1).all()
