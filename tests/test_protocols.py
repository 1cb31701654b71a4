"""Query pools, groups and shots that vary, against float64 on the same episodes."""

import hashlib
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracles import literal_directions, literal_episodes, make_bank, nearest_mean, ragged_classes
from scipy.stats import chisquare
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.metrics import confusion_matrix
from sklearn.neighbors import NearestCentroid

import fastproto as fp

ALL_ROWS, ALL_LABELS = ragged_classes(6, 9, least=34)
ALL_ROWS = ALL_ROWS.astype(np.float32)
ROWS, LABELS = ALL_ROWS[90:], ALL_LABELS[90:]
POOL = ALL_ROWS[:90], ALL_LABELS[:90]
GROUPS = np.arange(len(ROWS)) % 11
PROTOCOLS = {
    "pool": {"query_pool": POOL, "queries": 4},
    "whole pool": {"query_pool": POOL, "queries": "all", "ways": "all"},
    "part of the pool": {"query_pool": POOL, "queries": "all", "ways": 3},
    "other rows": {"queries": "all", "ways": 3},
    "groups": {"groups": GROUPS, "queries": 4},
    "varying": {"min_shots": 1, "queries": 4},
    "many varying": {"min_shots": 2, "shots": [2, 14], "queries": 3},
    "everything": {
        "query_pool": (*POOL, np.arange(90) % 13),
        "groups": GROUPS,
        "min_shots": 1,
        "queries": 3,
    },
}
# From version 0.1.0 at seed 3: a digest of 1,001 episodes' indices, and their fresh intervals.
RELEASED = {
    "pool": ("b388f82a05b0", [0.06392, 0.03212, 0.04807, 0.0467]),
    "whole pool": ("ff66581a2b66", [0.06314, 0.03153, 0.0467, 0.04583]),
    "part of the pool": ("996921ec2e7d", [0.05224, 0.03268, 0.0419, 0.04049]),
    "other rows": ("fd1d326d1452", [0.03528, 0.03101, 0.03576, 0.03336]),
    "groups": ("b143b265ce90", [0.05521, 0.03054, 0.04063, 0.04084]),
    "varying": ("f0f1fd848f24", [0.04077, 0.03118, 0.03714, 0.03628]),
    "many varying": ("49cdbefc8271", [0.03803, 0.04343, 0.04129]),
    "everything": ("8c26e09930bc", [0.0584, 0.03037, 0.04082, 0.04251]),
}


def run(name, **options):
    return fp.evaluate(
        ROWS, LABELS, **({"shots": [4, 1, 2], "by_class": True} | PROTOCOLS[name] | options)
    )


def assert_agrees(result, logits_of, rows=ROWS, labels=LABELS, pool=POOL[0], rtol=1e-4):
    pool = pool if result.to_dict()["query_pool"] else rows
    for place, k in enumerate(result.shots):
        truths, predictions, losses = [], [], []
        for e, (support, ways, query, truth) in enumerate(literal_episodes(result, k)):
            logits = torch.tensor(
                logits_of(rows[support].astype(float), ways, pool[query].astype(float))
            )
            guess, names = logits.argmax(1).numpy(), labels[result.indices.support[e, :, 0]]
            assert result.per_episode[e, place] == pytest.approx((guess == truth).mean())
            losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(truth)).item())
            truths += [*names[truth]]
            predictions += [*names[guess]]
        assert result.loss[place] == pytest.approx(np.mean(losses), rel=rtol)
        expected = confusion_matrix(truths, predictions, labels=np.unique(labels))
        assert_array_equal(result.by_class.confusion[place], expected)
    assert_allclose(result.accuracy, result.per_episode.mean(0))
    assert_allclose(result.ci95, 1.96 * result.per_episode.std(0, ddof=1) / result.episodes**0.5)


@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_back_end_matches_float64(device, route, name, monkeypatch):
    result = run(name, episodes=3, device=device)
    assert_agrees(result, nearest_mean)
    source = result.protocol.source
    on_device = source.fetch(*source.parts(0, 3), device)[1:3]
    monkeypatch.setenv("FASTPROTO_BACKEND", "reference")
    assert fp.Episodes(*on_device) == run(name, episodes=3).indices


@pytest.mark.parametrize("name", RELEASED)
def test_a_seed_keeps_its_episodes_and_its_interval(hardware, name):
    result = run(name, episodes=1001, seed=3, interval="fresh", by_class=False, device=hardware)
    digest = hashlib.sha256(b"".join(x.astype("<i8").tobytes() for x in result.indices.arrays))
    assert digest.hexdigest()[:12] == RELEASED[name][0]
    assert_allclose([*result.fresh_ci95, result.average_fresh_ci95], RELEASED[name][1], rtol=2e-3)


@pytest.mark.parametrize("name", ["whole pool", "many varying"])
def test_far_clusters_are_rescored(device, route, name):
    rows, pool = (x + np.float32(1000) * (y[:, None] % 2) for x, y in ((ROWS, LABELS), POOL))
    options = (
        {"shots": 2} | PROTOCOLS[name] | ({"query_pool": (pool, POOL[1])} if "pool" in name else {})
    )
    result = fp.evaluate(rows, LABELS, episodes=2, by_class=True, device=device, **options)
    assert_agrees(result, nearest_mean, rows, pool=pool)


def test_a_tie_between_two_wrong_classes_goes_to_the_first(device, route):
    rows = np.array([[0, 9], [1, 0], [-1, 0], [0, 0], [0, 8], [0, 8]], np.float32)
    episodes = fp.Episodes([[[0], [1], [2]], [[0], [2], [1]]], [[[3], [4], [5]], [[3], [5], [4]]])
    result = fp.evaluate(rows, [0, 1, 2] * 2, replay=episodes, by_class=True, device=device)
    assert result.by_class.confusion[0].tolist() == [[0, 1, 1], [2, 0, 0], [2, 0, 0]]


def projected(kind):
    def logits_of(support, ways, query):
        directions = literal_directions(kind, support, ways, ways.max())
        return nearest_mean(support @ directions.T, ways, query @ directions.T)

    return logits_of


METHODS = {
    "ridge": lambda x, y, query: RidgeClassifier().fit(x, y).decision_function(query),
    "logistic": lambda x, y, query: (
        LogisticRegression(solver="newton-cg", tol=1e-9).fit(x, y).decision_function(query)
    ),
    "episode-lda": projected("lda"),
    "episode-est": projected("est"),
    "l2": lambda x, y, query: nearest_mean(
        x / np.linalg.norm(x, axis=1)[:, None], y, query / np.linalg.norm(query, axis=1)[:, None]
    ),
}


@pytest.mark.parametrize("name", ["part of the pool", "everything"])
@pytest.mark.parametrize("method", METHODS)
def test_other_methods_match_their_oracles(hardware, name, method):
    result = run(name, transform=method, shots=[4, 2], episodes=12, device=hardware)
    assert_agrees(result, METHODS[method], rtol=1e-3)


def test_an_sgd_head_does_not_depend_on_the_other_episodes():
    long, short = (run("varying", head="baseline", episodes=n) for n in (40, 7))
    assert_array_equal(long.per_episode[:7], short.per_episode)
    assert long.accuracy[0] > 0.3


def test_the_whole_pool_at_every_row_is_nearest_centroid():
    bank = make_bank(5, 6, 8)
    pool, labels = make_bank(5, 20, 8).flatten(0, 1)[10:], np.arange(100)[10:] // 20
    result = fp.evaluate(bank, query_pool=(pool, labels), shots=6, ways="all", queries="all")
    peer = NearestCentroid().fit(bank.flatten(0, 1), np.arange(30) // 6)
    assert result.accuracy == pytest.approx(peer.score(pool, labels))
    assert (result.episodes, result.queries, result.ci95[0]) == (100, "all", pytest.approx(0))


def test_a_pool_is_matched_by_label_whatever_its_type_and_order():
    as_text = POOL[0].astype(np.float64), [str(label) for label in POOL[1]]
    result, other = run("pool", episodes=50), run("pool", episodes=50, query_pool=as_text)
    assert_array_equal(result.per_episode, other.per_episode)
    assert (POOL[1][result.indices.query] == LABELS[result.indices.support[..., :1]]).all()


def test_a_pool_row_does_not_follow_its_twin_among_the_supports():
    indices = fp.evaluate(
        make_bank(2, 4), query_pool=make_bank(2, 4, seed=1), shots=1, queries=1
    ).indices
    assert (
        chisquare(np.bincount((indices.support % 4 * 4 + indices.query % 4).ravel())).pvalue > 1e-3
    )


def test_a_class_missing_from_the_pool_is_still_a_rival():
    kept = POOL[1] != 2
    result = run("whole pool", episodes=5, query_pool=(POOL[0][kept], POOL[1][kept]))
    assert np.isnan(result.by_class.accuracy[:, 2]).all()
    assert result.by_class.confusion[:, :, 2].sum() > 0


def test_all_queries_are_the_rows_that_are_not_supports():
    indices = run("other rows", episodes=20).indices
    for support, query in zip(
        indices.support.reshape(60, -1), indices.query.reshape(60, -1), strict=True
    ):
        assert sorted([*support, *query[query >= 0]]) == [
            *np.flatnonzero(LABELS[support[0]] == LABELS)
        ]


def test_each_class_draws_its_own_shot_uniformly():
    result = fp.evaluate(make_bank(), min_shots=2, shots=[2, 4, 7], episodes=4000)
    for k in (4, 7):
        counts = (result.indices.support[..., :k] >= 0).sum(2) - 2
        pairs = np.bincount(counts[:, 0] * (k - 1) + counts[:, 1])
        assert len(pairs) == (k - 1) ** 2
        assert chisquare(pairs).pvalue > 1e-3
    alone = fp.evaluate(make_bank(), min_shots=2, shots=4, episodes=4000)
    assert_array_equal(alone.per_episode[:, 0], result.per_episode[:, 1])
    assert "\n2-7 " in str(result)


LAYOUTS = {
    "within classes": lambda rng, labels: labels * 9 + rng.integers(0, 4, len(labels)),
    "across classes": lambda rng, labels: rng.integers(0, 4, len(labels)),
    "overlapping": lambda rng, labels: (labels + rng.integers(0, 3, len(labels))) % 40,
    "one row each": lambda rng, labels: rng.permutation(len(labels)),
}


@pytest.mark.parametrize("ways", [4, "all"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_group_is_on_both_sides_of_an_episode(layout, ways, threads):
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.arange(40).repeat(45))
    groups, runs = LAYOUTS[layout](rng, labels), []
    for count in (1, 3):
        threads(count)
        runs.append(
            fp.evaluate(labels[:, None], labels, groups=groups, ways=ways, episodes=300).indices
        )
    assert runs[0] == runs[1]
    for support, query in zip(runs[0].support, runs[0].query, strict=True):
        rows = np.concatenate([support, query], 1)
        assert not set(groups[support].flat) & set(groups[query].flat)
        assert len(set(rows.flat)) == rows.size
        assert (labels[rows] == labels[rows[:, :1]]).all()


def test_rows_of_equal_groups_are_drawn_alike():
    groups = np.arange(8 * 30).reshape(8, 30) // 5
    indices = fp.evaluate(make_bank(), groups=groups, shots=1, queries=1, episodes=5000).indices
    for rows in (indices.support, indices.query):
        assert chisquare(np.bincount(rows.ravel())).pvalue > 1e-3


def test_the_only_division_that_fits_is_found_for_every_class():
    groups = 2 * np.arange(200)[:, None] + (np.arange(13) < 3)
    result = fp.evaluate(make_bank(200, 13, 2), groups=groups, ways="all", episodes=20)
    assert (result.shots[-1], result.queries) == (10, 3)
    assert (result.indices.query % 13 < 3).all()


def test_defaults_are_lowered_to_fit_the_groups():
    result = fp.evaluate(make_bank(4, 16), groups=np.tile(np.arange(16) // 8, (4, 1)), episodes=5)
    assert (result.shots[-1], result.queries) == (8, 8)
    assert "lowered to fit the classes' groups" in str(result)


def test_defaults_need_only_suit_the_classes_that_meet():
    labels = np.arange(1000).repeat(40)
    speakers = np.random.default_rng(0).integers(0, 20, len(labels))
    result = fp.evaluate(make_bank(1000, 40, 2).flatten(0, 1), labels, groups=speakers, episodes=50)
    assert (result.shots[-1], result.queries, result.remarks) == (10, 15, [])


def test_groups_undo_the_flattery_of_near_duplicates():
    clips = torch.randn(5, 40, 1, 30, generator=torch.Generator().manual_seed(0))
    frames, groups = clips[:, :4].expand(-1, -1, 10, -1).flatten(1, 2), np.arange(200) // 10
    frames = frames + 0.01 * torch.randn(frames.shape, generator=torch.Generator().manual_seed(1))
    assert fp.evaluate(frames, shots=10, episodes=200).accuracy > 0.8
    assert fp.evaluate(frames, groups=groups, shots=10, episodes=200).accuracy < 0.35


@pytest.mark.parametrize("name", PROTOCOLS)
def test_replay(name):
    first = run(name, episodes=30, interval="fresh")
    pool = {"query_pool": POOL} if "query_pool" in PROTOCOLS[name] else {}
    again = fp.evaluate(ROWS, LABELS, replay=first, **pool)
    assert again.to_dict().items() <= first.to_dict().items()
    assert ((again - first).fresh_ci95 == 0).all()
    fewer = fp.evaluate(ROWS, LABELS, replay=first, shots=2, **pool)
    assert_array_equal(fewer.per_episode[:, 0], first.per_episode[:, first.shots.index(2)])
    given = fp.evaluate(ROWS, LABELS, replay=first.indices, shots=first.shots, **pool)
    assert not (given - first).per_episode.any()


def test_a_bank_keeps_its_groups(tmp_path):
    bank = fp.FeatureBank(ROWS, LABELS, groups=[f"g{g}" for g in GROUPS]).drop_small_classes(30)
    bank.save(tmp_path / "bank.npz")
    loaded = fp.load(tmp_path / "bank.npz")
    assert_array_equal(loaded.groups, [f"g{g}" for g in GROUPS[np.isin(LABELS, bank.classes)]])
    assert "groups kept apart" in str(fp.evaluate(loaded, episodes=5))
    assert_array_equal(bank.with_groups(bank.labels).groups, bank.labels)


def test_a_transform_may_not_be_fitted_on_the_pool():
    with pytest.raises(ValueError, match="tested on rows that it was fitted on"):
        run("pool", transform="center", base=POOL)


STRAY = POOL[0], np.where(np.arange(90) < 5, 99, POOL[1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"query_pool": STRAY}, "classes with no support: 99"),
        ({"query_pool": (POOL[0][:, :5], POOL[1])}, "query_pool has width 5, but .* width 9"),
        ({"query_pool": POOL, "queries": 40}, "40 or more rows in the query pool, but class"),
        ({"query_pool": POOL, "groups": GROUPS}, "groups must be given for both"),
        ({"groups": np.where(LABELS == 3, 99, GROUPS)}, "have only one: 3"),
        ({"groups": LABELS * 2 + (GROUPS < 3), "shots": 8, "queries": 8}, "has too few groups"),
        ({"groups": GROUPS[1:]}, "but groups has"),
        ({"groups": np.where(GROUPS == 0, np.nan, GROUPS)}, "groups must be integers or strings"),
        ({"groups": GROUPS, "queries": "all"}, "would put every group among the queries"),
        ({"min_shots": 3, "shots": [2, 5]}, "shots=2 is below min_shots=3"),
        ({"queries": "every"}, "queries must be an integer or 'all'"),
        ({"interval": "rows"}, "interval must be 'fresh' or 'episodes'"),
        ({"replay": "plain", "groups": GROUPS}, "has supports and queries from one group"),
        ({"replay": "plain", "query_pool": POOL}, "drawn without a query pool"),
        ({"replay": "pool"}, "drawn with a query pool"),
    ],
)
def test_bad_input(options, message):
    if "replay" in options:
        earlier = fp.evaluate(ROWS, LABELS, episodes=9, **PROTOCOLS.get(options["replay"], {}))
        options = options | {"replay": earlier}
    with pytest.raises(ValueError, match=message):
        fp.evaluate(ROWS, LABELS, **options)


def test_by_class_speaks_in_the_users_labels():
    names = np.array(["pear", "fig", "=sum", "date", "apple", "kiwi"])
    split = {name: "train" if name == "kiwi" else "test" for name in names}
    bank = fp.FeatureBank(ROWS, names[LABELS], split=split)
    result = fp.evaluate(bank, shots=[5, 1], episodes=200, by_class=True)
    by_class = fp.evaluate(ROWS, names[LABELS], replay=result, by_class=True).by_class
    assert by_class.classes.tolist() == ["=sum", "apple", "date", "fig", "pear"]
    assert_allclose(by_class.accuracy.mean(1), result.accuracy)
    frame = by_class.to_frame().query("shots == 5").sort_values("accuracy")
    assert str(by_class).splitlines()[3].startswith(frame["class"].iloc[0])
    assert result.to_dict()["by_class"] == by_class.to_dict()


def test_by_class_at_ten_thousand_classes():
    bank, options = make_bank(10_000, 4, 3), {"shots": [2, 1], "queries": 2, "episodes": 300}
    result = fp.evaluate(bank, by_class=True, **options)
    by_class, rows, expected = result.by_class, bank.flatten(0, 1).double().numpy(), Counter()
    for place, k in enumerate(result.shots):
        for support, ways, query, _ in literal_episodes(result, k):
            chosen = nearest_mean(rows[support], ways, rows[query]).argmax(1)
            pairs = zip(query // 4, support[chosen * k] // 4, strict=True)
            expected.update(
                (place, true, predicted) for true, predicted in pairs if true != predicted
            )
    listed = by_class.to_dict()
    assert listed["confusion"] is None
    assert {x[:3]: x[3] for x in zip(*listed["mistakes"].values(), strict=True)} == expected
    assert_allclose(np.nansum(by_class.accuracy * by_class.queries, 1) / 3000, result.accuracy)
    assert len(str(by_class).splitlines()) == 10_003


def test_a_matrix_that_would_not_fit_is_refused_by_name(monkeypatch):
    by_class = fp.evaluate(make_bank(3000, 3, 2), episodes=9, by_class=True).by_class
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10**8))
    with pytest.raises(ValueError, match=r"3,000 classes would take .* read `mistakes`"):
        _ = by_class.confusion
