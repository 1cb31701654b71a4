"""EpisodeSampler in a DataLoader."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.utils.data import DataLoader

import fastproto as fp

LABELS = np.arange(120) % 6
ROWS = np.random.default_rng(0).standard_normal((120, 2))


def make_sampler(**options):
    defaults = {"ways": 3, "shots": 2, "queries": 4, "episodes": 10}
    return fp.EpisodeSampler(LABELS, **defaults | options)


def test_epoch_zero_is_what_evaluate_draws():
    indices = fp.evaluate(
        LABELS[:, None], LABELS, ways=3, shots=2, queries=4, episodes=10, seed=7
    ).indices
    expected = np.hstack([indices.support.reshape(10, -1), indices.query.reshape(10, -1)])
    assert list(make_sampler(seed=7)) == expected.tolist()


def test_mixed_shots_split_into_labelled_supports_and_queries():
    sampler, shots = make_sampler(shots=range(1, 5), episodes=800), []
    for batch in sampler:
        support, support_labels, query, query_labels = sampler.split(torch.tensor(batch))
        classes = LABELS[query[::4]]
        assert len(set(classes)) == 3
        assert len(set(batch)) == len(batch)
        assert (LABELS[support] == classes[support_labels]).all()
        assert (LABELS[query] == classes[query_labels]).all()
        shots.append(len(support) // 3)
    assert set(shots) == {1, 2, 3, 4}
    assert chisquare(np.bincount(shots)[1:]).pvalue > 1e-3


def test_a_range_of_ways_gives_the_episodes_of_evaluate():
    options = {"ways": range(2, 6), "episodes": 40, "shots": 2, "queries": 4}
    sampler, indices = make_sampler(**options), fp.evaluate(ROWS, LABELS, **options).indices
    for batch, *expected in zip(sampler, *indices.arrays, strict=True):
        parts = sampler.split(torch.tensor(batch))
        for rows, labels, padded in zip(parts[::2], parts[1::2], expected, strict=True):
            assert rows.tolist() == padded[padded >= 0].tolist()
            assert labels.tolist() == (padded >= 0).nonzero()[0].tolist()


def test_ranks_take_each_step_with_one_shape():
    options = {"ways": range(2, 6), "shots": [1, 3], "world_size": 2}
    first, second = (list(make_sampler(rank=rank, **options)) for rank in range(2))
    assert first != second
    assert [len(batch) for batch in first] == [len(batch) for batch in second]


def test_labels_tell_apart_two_shapes_of_one_length():
    sampler = make_sampler(ways=[2, 3], shots=[2, 5], episodes=30)  # 2 x 9 and 3 x 6 rows
    for batch in sampler:
        support, ways, query, _ = sampler.split(torch.tensor(batch), LABELS[batch])
        assert (LABELS[support] == LABELS[query[::4]][ways]).all()
    with pytest.raises(ValueError, match=r"split\(batch, labels\)"):
        sampler.split(torch.zeros(18))


@pytest.mark.parametrize(
    "options", [{"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]
)
def test_workers_see_the_same_fresh_epochs(options):
    def two_epochs(**options):
        loader = DataLoader(range(120), batch_sampler=make_sampler(), **options)
        return [tuple(batch.tolist()) for _ in range(2) for batch in loader]

    alone = two_epochs()
    assert two_epochs(**options) == alone
    assert len(set(alone)) == 20


def test_set_epoch_resumes():
    sampler, resumed = make_sampler(), make_sampler()
    epochs = [list(sampler) for _ in range(3)]
    resumed.set_epoch(2)
    assert list(resumed) == epochs[2]


def test_ranks_share_out_one_stream():
    ranks = [list(make_sampler(rank=rank, world_size=2)) for rank in range(2)]
    whole = list(make_sampler(episodes=20))
    assert ranks == [whole[0::2], whole[1::2]]


def test_as_many_classes_as_ways_still_varies_rows_and_slots():
    batches = np.array(list(make_sampler(ways="all", episodes=1200)))
    assert len({frozenset(batch) for batch in batches}) == 1200
    assert chisquare(np.bincount(LABELS[batches[:, 0]])).pvalue > 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shots": 5, "queries": 16}, "needs 21 rows.*class 0 has 20"),
        ({"ways": 7}, "more than the 6 classes"),
        ({"rank": 2, "world_size": 2}, "rank=2"),
    ],
)
def test_bad_protocols(options, message):
    with pytest.raises(ValueError, match=message):
        make_sampler(**options)


def test_split_refuses_another_batch():
    with pytest.raises(ValueError, match="batch has 21 rows"):
        make_sampler().split(torch.zeros(21, 2))
