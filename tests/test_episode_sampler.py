"""EpisodeSampler in a DataLoader."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.utils.data import DataLoader

import fastproto as fp

LABELS = np.arange(120) % 6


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
