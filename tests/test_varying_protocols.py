"""Ways that vary, Dirichlet queries, Meta-Dataset, outliers and whole classes."""

import hashlib
import json
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_bank, nearest_mean, ragged_classes
from scipy.special import log_softmax
from scipy.stats import chisquare, ks_2samp
from sklearn.metrics import confusion_matrix, roc_auc_score

import fastproto as fp

ALL_ROWS, ALL_LABELS = ragged_classes(8, 9, least=50)
ROWS, LABELS = ALL_ROWS[160:].astype(np.float32), ALL_LABELS[160:]
POOL = ALL_ROWS[:160].astype(np.float32), ALL_LABELS[:160]
GROUPS = np.arange(len(ROWS)) % 17
SKEWED = np.where(np.arange(len(ROWS)) < 48, 1 + np.arange(len(ROWS)) % 6, 0)  # six classes of 8
PROTOCOLS = {
    "ways": {"ways": range(2, 7), "queries": 3},
    "ways, min_shots, pool": {"ways": [2, 5], "min_shots": 1, "query_pool": POOL, "queries": 2},
    "dirichlet": {"dirichlet": 0.5, "queries": 3},
    "dirichlet, ways, groups": {"dirichlet": 2, "ways": [3, 4], "groups": GROUPS, "queries": 2},
    "dirichlet, pool, outliers": {"dirichlet": 2, "query_pool": POOL, "outliers": 2, "queries": 2},
    "meta-dataset": {"protocol": "meta-dataset", "shots": None},
    "meta-dataset, outliers": {"protocol": "meta-dataset", "shots": None, "outliers": 1},
    "outliers": {"outliers": 3, "queries": 4},
    "outliers, groups": {"outliers": 1, "ways": range(2, 4), "groups": GROUPS, "queries": 3},
    "outliers, whole pool": {"outliers": 2, "ways": "all", "queries": "all", "query_pool": POOL},
    "all shots": {"shots": ["all", 2], "queries": 5},
    "all shots, dirichlet": {"shots": "all", "dirichlet": 2, "queries": 3},
    "all shots, groups": {"shots": [1, "all"], "groups": GROUPS, "queries": 3},
    "all shots, whole pool": {"shots": "all", "queries": "all", "query_pool": POOL, "ways": 3},
    "skewed shots": {"labels": SKEWED, "shots": [3, "all"], "ways": 2, "queries": 2},
    "skewed queries": {"labels": SKEWED, "ways": "all", "queries": "all"},
    "skewed, ways, outliers": {"labels": SKEWED, "ways": [2, 3], "queries": "all", "outliers": 1},
}


def run(name, **options):
    defaults = {"labels": LABELS, "shots": [4, 1], "episodes": 8}
    return fp.evaluate(ROWS, **defaults | PROTOCOLS[name] | options)


def data_of(name):
    """Return the options that hold data, the pool's rows and the pool's labels."""
    data = {"labels": LABELS} | {
        k: v for k, v in PROTOCOLS[name].items() if k in ("labels", "query_pool", "groups")
    }
    return data, *data.get("query_pool", (ROWS, data["labels"]))


def assert_matches_float64(name, result):
    (data, pool, pool_labels), indices = data_of(name), result.indices
    labels, rows, pool = data["labels"], ROWS.astype(float), pool.astype(float)
    for place, k in enumerate(result.shots):
        truths, predictions, losses, aurocs = [], [], [], []
        for e, (support, query, *outliers) in enumerate(zip(*indices.arrays, strict=True)):
            support = support[:, : None if k == "all" else k]
            prototypes = rows[support[support >= 0]], (support >= 0).nonzero()[0]
            logits, truth = (
                nearest_mean(*prototypes, pool[query[query >= 0]]),
                (query >= 0).nonzero()[0],
            )
            assert result.per_episode[e, place] == pytest.approx((logits.argmax(1) == truth).mean())
            losses.append(-log_softmax(logits, 1)[np.arange(len(truth)), truth].mean())
            truths += [*pool_labels[query[query >= 0]]]
            predictions += [*labels[support[logits.argmax(1), 0]]]
            for unknown in outliers:
                both = np.vstack([logits, nearest_mean(*prototypes, pool[unknown[unknown >= 0]])])
                aurocs.append(roc_auc_score(np.arange(len(both)) >= len(truth), -both.max(1)))
        assert result.loss[place] == pytest.approx(np.mean(losses), rel=1e-4)
        expected = confusion_matrix(truths, predictions, labels=np.unique(labels))
        assert_array_equal(result.by_class.confusion[place], expected)
        if aurocs:
            interval = 1.96 * np.std(aurocs, ddof=1) / len(aurocs) ** 0.5
            found = result.auroc[place], result.auroc_ci95[place]
            assert found == pytest.approx((np.mean(aurocs), interval))
    assert (result.auroc is None) == ("outliers" not in PROTOCOLS[name])


@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_protocol_matches_float64(hardware, route, name):
    assert_matches_float64(name, run(name, by_class=True, device=hardware))


@pytest.mark.parametrize("name", ["dirichlet", "meta-dataset", "skewed queries"])
def test_every_back_end_scores_them_alike(device, name):
    assert_matches_float64(name, run(name, by_class=True, episodes=2, device=device))


@pytest.mark.parametrize("name", PROTOCOLS)
def test_an_episode_uses_each_row_once_and_keeps_its_sides_apart(name):
    (data, _, pool_labels), indices = data_of(name), run(name, episodes=50).indices
    for support, query, *outliers in zip(*indices.arrays, strict=True):
        classes = data["labels"][support[support[:, 0] >= 0, 0]]
        assert len(set(classes)) == len(classes)
        for rows, labels in ((support, data["labels"]), (query, pool_labels)):
            assert_array_equal(labels[rows[rows >= 0]], classes[(rows >= 0).nonzero()[0]])
        for rows in outliers:
            others = set(pool_labels[rows[rows >= 0]])
            assert len(others - set(classes)) == len(others) == PROTOCOLS[name]["outliers"]
        supports, queries = support[support >= 0], np.concatenate([query, *outliers], axis=None)
        queries = queries[queries >= 0]
        used = [*supports, *queries + len(ROWS) * ("query_pool" in data)]
        assert len(set(used)) == len(used)
        if "groups" in data:
            assert not set(GROUPS[supports]) & set(GROUPS[queries])


@pytest.mark.parametrize("name", PROTOCOLS)
def test_replay_and_a_longer_run_have_the_same_episodes(name, threads):
    first, data = run(name, episodes=20, interval="fresh"), data_of(name)[0]
    again = fp.evaluate(ROWS, replay=pickle.loads(pickle.dumps(first)), **data)
    assert json.dumps(again.to_dict()) == json.dumps(first.to_dict())
    given = fp.evaluate(ROWS, replay=first.indices, shots=first.shots, interval="fresh", **data)
    assert not (given - first).per_episode.any()
    assert_allclose((given - first).fresh_ci95, 0, atol=1e-6)
    threads(3)
    assert_array_equal(run(name, episodes=45).per_episode[:20], first.per_episode)


def test_a_seed_keeps_these_episodes_too():
    arrays = [x for name in PROTOCOLS for x in run(name).indices.arrays]
    digest = hashlib.sha256(b"".join(x.astype("<i8").tobytes() for x in arrays))
    assert digest.hexdigest()[:12] == "41cc9847f377"


@pytest.mark.parametrize("name", ["ways", "meta-dataset, outliers", "skewed queries"])
def test_methods_that_share_a_run_get_what_they_would_alone(name):
    options = {"labels": LABELS, "shots": [4, 1], "episodes": 8} | PROTOCOLS[name]
    for method, result in fp.compare(ROWS, methods=["l2", "ridge", "bd-cspn"], **options).items():
        alone = fp.evaluate(ROWS, transform=method, interval="fresh", **options)
        assert result.to_dict() == alone.to_dict()
        is_transductive = method == "bd-cspn"
        assert alone.to_dict()["transductive"] == ("transductive" in str(alone)) == is_transductive
        assert (alone.to_frame()["transductive"] == is_transductive).all()


def test_each_number_of_ways_is_equally_likely():
    result = fp.evaluate(make_bank(), ways=range(2, 9, 2), shots=1, queries=1, episodes=4000)
    ways, counts = np.unique((result.indices.support >= 0).sum((1, 2)), return_counts=True)
    assert tuple(ways) == result.ways == (2, 4, 6, 8)
    assert chisquare(counts).pvalue > 1e-3


@pytest.mark.parametrize("alpha", [0.05, 2, 30])
def test_dirichlet_queries_are_distributed_as_numpys(alpha):
    query = fp.evaluate(make_bank(6, 80, 2), dirichlet=alpha, shots=1, episodes=5000).indices.query
    counts = (query >= 0).sum(2)
    assert (counts.sum(1) == 75).all()
    exact = 75 * np.random.default_rng(0).dirichlet([alpha] * 5, 5000)
    expected = exact.astype(int)
    for row, remainders in zip(expected, exact % 1, strict=True):
        row[np.argsort(-remainders)[: 75 - row.sum()]] += 1
    for statistic in (lambda x: x[:, 0], lambda x: x[:, 4], lambda x: x.max(1), lambda x: x.min(1)):
        assert ks_2samp(statistic(counts), statistic(expected)).pvalue > 1e-3


def test_meta_dataset_is_distributed_as_the_paper_defines_it():
    rng = np.random.default_rng(0)
    sizes = np.append(rng.integers(20, 300, 58), [2, 9])
    labels = np.arange(60).repeat(sizes)
    bank = fp.FeatureBank(rng.standard_normal((len(labels), 1)), labels)
    indices = fp.evaluate(bank, protocol="meta-dataset", episodes=600).indices

    def literal():
        n = rng.choice(sizes, rng.integers(5, 51), replace=False)
        q = min(10, (n // 2).min())
        budget = min(500, np.floor(rng.random() * np.minimum(100, n - q) + 1).sum())
        shares = n * np.exp(rng.uniform(-np.log(2), np.log(2), len(n)))
        shots = np.minimum(np.floor(shares / shares.sum() * (budget - len(n))) + 1, n - q)
        return len(n), q, shots.sum(), shots.max(), shots[0]

    shots, queries = ((rows >= 0).sum(2) for rows in indices.arrays)
    found = (shots > 0).sum(1), queries[:, 0], shots.sum(1), shots.max(1), shots[:, 0]
    for ours, theirs in zip(found, np.array([literal() for _ in range(3000)]).T, strict=True):
        assert ks_2samp(ours, theirs).pvalue > 1e-3
    assert (found[0].min(), found[0].max()) == (5, 50)


def test_outliers_leave_the_known_classes_episodes_as_they_were():
    closed, opened = run("outliers", outliers=None), run("outliers")
    assert fp.Episodes(*opened.indices.arrays[:2]) == closed.indices
    gain = run("outliers", transform="l2") - opened
    assert_allclose(gain.auroc, run("outliers", transform="l2").auroc - opened.auroc)
    assert f"{100 * opened.auroc[0]:.2f} ± {100 * opened.auroc_ci95[0]:.2f}" in str(opened)


def test_a_head_that_cannot_tell_outliers_has_an_auroc_of_a_half():
    def undecided(support, labels, query, ways):
        return query.new_zeros(*query.shape[:2], ways)

    assert (run("dirichlet, pool, outliers", head=undecided).auroc == 0.5).all()


@pytest.mark.parametrize("name", ["all shots", "all shots, dirichlet", "skewed shots"])
def test_all_shots_are_the_rows_that_are_not_queries(name):
    labels = data_of(name)[0]["labels"]
    rows = np.concatenate(run(name).indices.arrays, 2)
    for way in rows.reshape(-1, rows.shape[2]):
        assert_array_equal(np.sort(way[way >= 0]), np.flatnonzero(labels == labels[way[0]]))


def test_all_shots_stand_beside_the_counts():
    both = fp.evaluate(make_bank(), shots=[1, 24, "all"], ways="all")
    assert (both.shots, both.queries, both.episodes) == ((1, 24, "all"), 6, 100)
    assert both.at("all") == both.at(24)
    assert both.to_frame()["shots"].tolist() == both.to_dict()["shots"] == [1, 24, "all"]
    counts = fp.evaluate(make_bank(), shots=1, ways="all", queries=6, episodes=100)
    assert counts.at(1) == pytest.approx(both.at(1))


def test_shot_zero_classifies_by_the_class_embeddings():
    bank = torch.nn.functional.normalize(make_bank(), dim=2)
    names = torch.nn.functional.normalize(bank.mean(1))
    options = {"class_embeddings": dict(enumerate(names)), "episodes": 20, "interval": "fresh"}
    result = fp.evaluate(bank, shots=0, **options)
    support, query = result.indices.arrays
    cosines = bank.flatten(0, 1)[query.reshape(20, -1)] @ names[support[..., 0] // 30].mT
    assert_allclose(
        result.per_episode[:, 0], (cosines.argmax(2).numpy() == np.arange(75) // 15).mean(1)
    )
    assert fp.evaluate(bank, shots=[3, 0], **options).at(0) == pytest.approx(result.at(0))


def test_one_large_class_does_not_set_the_width_of_all():
    labels = np.arange(200).repeat([20_000] + [20] * 199)
    rows = np.random.default_rng(0).standard_normal((len(labels), 1))
    source = fp.evaluate(
        rows, labels, shots=1, ways="all", queries="all", episodes=1
    ).protocol.source
    (part,) = source.parts(0, 1, may_pack=True)
    assert source.fetch(part, torch.device("cpu")).query.numel() < 1.01 * len(labels)


def test_defaults_leave_room_for_unbalanced_queries():
    result = fp.evaluate(make_bank(), dirichlet=2, episodes=500)
    assert (result.shots[-1], result.queries) == (10, 4)
    assert "lowered to fit the smallest class" in str(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ways": range(5, 10)}, "ways=9 is more than the 8 classes"),
        ({"ways": range(1, 4)}, "ways must be at least 2"),
        ({"ways": range(5, 5)}, "ways is empty"),
        ({"ways": range(2, 10**12)}, "ways=9 is more"),
        ({"ways": 5, "outliers": 4}, "ways=5 with outliers=4 is more than the 8 classes"),
        ({"outliers": 7}, "outliers=7 leaves fewer than two"),
        ({"dirichlet": 0}, "dirichlet must be positive"),
        ({"dirichlet": 2, "queries": "all"}, "dirichlet cannot be combined with queries='all'"),
        ({"dirichlet": 2, "queries": 15}, "the most that dirichlet=2 gives a class"),
        ({"dirichlet": 2, "queries": 9, "query_pool": POOL}, "query pool, the most that dirichlet"),
        ({"protocol": "metadataset"}, "protocol must be 'meta-dataset'"),
        ({"protocol": "meta-dataset", "ways": 5, "shots": 1}, "combined with ways or shots"),
        ({"protocol": "meta-dataset", "dirichlet": 2}, "combined with dirichlet"),
        ({"protocol": "meta-dataset", "groups": GROUPS}, "combined with groups"),
        ({"protocol": "meta-dataset", "query_pool": POOL}, "combined with query_pool"),
        ({"protocol": "meta-dataset", "outliers": 4}, "needs 9 classes or more with outliers=4"),
        ({"shots": "all", "queries": "all"}, "cannot both have every row"),
        ({"shots": [2, "all"], "min_shots": 1}, "min_shots cannot be combined with shots='all'"),
        ({"shots": [0, 1]}, "unless class_embeddings= is given"),
        ({"replay": "ways", "ways": 3}, r"ways=3 conflicts with replay, which has ways=\[2, 3"),
        ({"replay": "ways", "dirichlet": 2}, "dirichlet=2 conflicts with replay"),
        ({"replay": "ways", "shots": "all"}, "shots='all' conflicts with replay"),
        ({"replay": "outliers", "outliers": 1}, "outliers=1 conflicts with replay"),
        ({"replay": "all shots", "shots": 9}, "only 2 supports for certain"),
    ],
)
def test_what_cannot_be_met_is_refused_by_name(options, message):
    if "replay" in options:
        options = options | {"replay": run(options["replay"])}
    with pytest.raises(ValueError, match=message):
        fp.evaluate(ROWS, LABELS, **options)


def test_given_episodes_that_cannot_be_scored_are_refused():
    support, query, outliers = run("outliers").indices.arrays
    is_second = np.arange(5)[:, None] == 1
    for arrays, message in [
        ((support, query, query[:, 0]), "is an outlier in episode 0, but its label"),
        ((support, query, outliers + 10**6), "out of range"),
        ((support, query, np.full_like(outliers, -1)), "each episode needs one"),
        ((np.where(is_second, -1, support), query), "each way needs its first support"),
        ([np.where(is_second, -1, x) for x in (support, query)], "ahead of any empty ones"),
    ]:
        with pytest.raises(ValueError, match=message):
            fp.evaluate(ROWS, LABELS, replay=fp.Episodes(*arrays, padded=True))
