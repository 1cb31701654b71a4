"""Users' own heads: functions, classes, and their names."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracles import accuracy_and_loss, literal_episodes, make_bank, ragged_classes
from torch.nn.functional import one_hot

import fastproto as fp
from fastproto.utils import names


@pytest.fixture(autouse=True)
def own_registry():
    before = dict(names.KINDS)
    yield
    names.KINDS.clear()
    names.KINDS.update(before)


def means_of(weights, rows):
    return weights.mT @ rows / weights.sum(1)[..., None]


def nearest(support, labels, query, ways):
    return -torch.cdist(query, means_of(one_hot(labels, ways).to(support), support)).square()


def one_round_of_kmeans(support, labels, query, ways):
    weights = [one_hot(labels, ways).to(support), nearest(support, labels, query, ways).softmax(2)]
    centroids = means_of(torch.cat(weights, 1), torch.cat([support, query], 1))
    return -torch.cdist(query, centroids).square()


@pytest.mark.parametrize("dtype", [torch.half, torch.float, torch.double])
def test_a_function_gets_dense_rows_of_the_features_precision(hardware, dtype):
    def checked(support, labels, query, ways):
        assert support.dtype == query.dtype == torch.promote_types(dtype, torch.float)
        assert support.shape[1:] in [(5, 24), (15, 24)]
        logits = nearest(support, labels, query, ways)
        support.zero_(), query.zero_()  # which must not reach the next shot
        return logits

    bank = make_bank().to(hardware, dtype)
    result = fp.evaluate(bank, head=checked, shots=[1, 3], episodes=30)
    assert_array_equal(result.per_episode, fp.evaluate(bank, replay=result).per_episode)
    assert result.method == "checked"


def test_a_head_that_looks_across_its_queries_sees_no_padding(hardware):
    rows, labels = ragged_classes()
    options = {"ways": 3, "shots": 3, "min_shots": 1, "queries": "all", "episodes": 25}
    result = fp.evaluate(rows, labels, head=one_round_of_kmeans, device=hardware, **options)
    expected = []
    for support, ways, query, truth in literal_episodes(result, 3):
        given = (torch.from_numpy(x)[None] for x in (rows[support], ways, rows[query]))
        expected.append(accuracy_and_loss(one_round_of_kmeans(*given, 3)[0].numpy(), truth))
    accuracy, loss = np.array(expected).T
    assert_allclose(result.per_episode[:, 0], accuracy)
    assert_allclose(result.loss, loss.mean())


class ByPlace(fp.heads.Head):
    def fit(self, support):
        return {"counts": support.counts}

    def logits(self, state, query):
        (episodes, ways), count = state["counts"].shape, query.shape[1]
        places = torch.arange(count, device=query.device) * ways // count
        return one_hot(places, ways).expand(episodes, -1, -1)


@pytest.mark.parametrize("before", [None, "episode-whiten"])
def test_the_order_of_the_queries_tells_nothing(before):
    result = fp.evaluate(make_bank(), transform=before, head=ByPlace(), shots=2, episodes=200)
    assert_allclose(result.accuracy, 0.2, atol=0.015)


def test_a_class_holds_parameters_and_is_found_by_its_name():
    class Weighted(fp.heads.Head, torch.nn.Module):
        kind = "weighted"

        def __init__(self, weights=None, power=1):
            super().__init__()
            self.weights, self.power = weights, power

        def fit(self, support):
            return {"means": support.means}

        def logits(self, state, query):
            weights = 1 if self.weights is None else self.weights**self.power
            return -torch.cdist(query * weights, state["means"] * weights).square()

    bank, weights = make_bank(), torch.nn.Parameter(torch.linspace(0, 2, 24))
    heads = Weighted(weights), Weighted(2 * weights, power=2)
    table = fp.compare(bank, methods=[*heads, "weighted(power=3)", "none"], shots=2, episodes=20)
    scaled = fp.evaluate(bank * weights.detach(), replay=table["none"])
    assert_array_equal(table[heads[0]].per_episode, scaled.per_episode)
    assert_array_equal(table["weighted(power=3)"].per_episode, table["none"].per_episode)
    assert table[heads[1]] is table[heads[1].name] is not table[heads[0]]


def test_a_subclass_of_a_built_in_head_runs_its_own_code():
    class Contrary(fp.heads.Ridge):
        def logits(self, state, query):
            return -super().logits(state, query)

    result = fp.evaluate(make_bank(), head="contrary", shots=5, episodes=20)
    assert (result.method, result.accuracy[0] < 0.05) == ("Contrary", True)
    assert fp.evaluate(make_bank(), head="ridge", replay=result).accuracy[0] > 0.5


def test_a_logit_may_be_minus_infinity():
    def hard(*episodes):
        logits = nearest(*episodes)
        return one_hot(logits.argmax(2), logits.shape[2]).log()

    result = fp.evaluate(make_bank(), head=hard, shots=1, episodes=20)
    assert_array_equal(result.per_episode, fp.evaluate(make_bank(), replay=result).per_episode)
    assert result.loss[0] == np.inf


@pytest.mark.parametrize(
    ("head", "error", "message"),
    [
        (lambda *x: nearest(*x).mT, ValueError, r"\[episodes, queries, ways\], here \[3, 75, 5\]"),
        (lambda *x: nearest(*x).numpy(), ValueError, "not ndarray"),
        (lambda *x: nearest(*x) * torch.nan, ValueError, "returned NaN"),
        (fp.heads.Ridge, TypeError, "pass an instance"),
        (fp.L2(), TypeError, "head must be one of"),
        ("knn(k=6)", ValueError, "needs 6 supports, and there are only 5"),
    ],
)
def test_bad_heads(head, error, message):
    with pytest.raises(error, match=message):
        fp.evaluate(make_bank(), head=head, shots=1, episodes=3)
