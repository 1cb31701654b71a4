"""The interval for fresh rows, by simulation. bench/interval.py runs more kinds of data."""

from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from oracles import literal_episodes, make_bank, nearest_mean, ragged_classes
from scipy.special import stdtrit

import fastproto as fp
from fastproto.results.interval import student_quantile

CENTRES = make_bank(8, 1, 16, spread=0.1) * 0.55 + 0.5


def fresh_bank(rows, seed):
    return (
        CENTRES + torch.randn(8, rows, 16, generator=torch.Generator().manual_seed(seed))
    ).relu()


def with_gain(bank, **options):
    result = fp.evaluate(bank, shots=[1, 5], **options)
    return result, fp.evaluate(bank, replay=result, transform="l2") - result


@pytest.mark.parametrize("rows", [20, 200])
@pytest.mark.not_simulated
def test_coverage(hardware, rows):
    truths = with_gain(fresh_bank(100_000, 10**6).to(hardware), episodes=200_000)
    trials = [
        with_gain(fresh_bank(rows, seed).to(hardware), episodes=1000, seed=seed, interval="fresh")
        for seed in range(400)
    ]
    for truth, curves in zip(truths, zip(*trials, strict=True), strict=True):
        errors = abs(np.array([curve.accuracy for curve in curves]) - truth.accuracy)
        covered = (errors <= [curve.fresh_ci95 for curve in curves]).mean(0)
        assert ((covered >= 0.9) & (covered <= 0.98)).all(), covered
        assert (errors <= [curve.ci95 for curve in curves]).mean() < 0.85


def test_a_transductive_interval_counts_what_queries_do_to_each_other():
    """Without that, it is a quarter too narrow at one shot."""
    options = {
        "head": "soft-kmeans",
        "shots": 1,
        "queries": 10,
        "episodes": 200,
        "interval": "fresh",
    }
    for rows in (11, 20):  # at 11, each episode holds every row of its classes
        results = [fp.evaluate(fresh_bank(rows, seed), seed=seed, **options) for seed in range(100)]
        accuracy, width = np.array([result.columns[:, 0] for result in results]).T
        assert 0.9 < width.mean() / (1.96 * accuracy.std(ddof=1)) < 1.4


def test_rows_that_no_episode_uses_change_nothing():
    """A large bank's cells are hashed, and a small one's indexed."""
    rows, labels = fresh_bank(20, 0).flatten(0, 1), np.arange(160) // 20
    more = torch.cat([rows, fresh_bank(6250, 1).flatten(0, 1)]), np.append(labels, [8] * 50_000)
    bank = fp.FeatureBank(*more, split=dict.fromkeys(range(8), "test") | {8: "train"})
    small, large = (
        fp.evaluate(*x, episodes=200, interval="fresh") for x in ((rows, labels), [bank])
    )
    assert_allclose(small.fresh_ci95, large.fresh_ci95, rtol=1e-6)


def test_a_long_run_measures_the_rows_on_its_first_episodes(monkeypatch):
    bank, options = fresh_bank(20, 0), {"shots": 1, "queries": 9, "interval": "fresh"}
    short = fp.evaluate(bank, episodes=500, **options)
    monkeypatch.setattr("fastproto.results.interval_tally._MOST_SLOTS", 500 * 50)
    long = fp.evaluate(bank, episodes=20_000, **options)
    by_rows = [x.fresh_ci95**2 - x.ci95**2 for x in (short, long)]
    assert_allclose(*by_rows, rtol=1e-3)


def test_few_episodes_take_students_quantile():
    freedom = [1, 2, 3, 5, 30, 1000]
    assert_allclose([*map(student_quantile, freedom)], stdtrit(freedom, 0.975), rtol=0.01)
    result = fp.evaluate(fresh_bank(2000, 0), shots=1, episodes=4, interval="fresh")
    assert_allclose(result.fresh_ci95, result.ci95 * stdtrit(3, 0.975) / 1.96, rtol=0.02)


def literal_effects(result, hits, half, k, class_of, unit_of):
    """Return {unit: its effects as a query and as a support}, for a transductive method."""
    asked, used, episodes = defaultdict(list), defaultdict(list), Counter()
    numbers = range(half, result.episodes, 2)
    for e in numbers:
        support, query = result.indices.support[e, :, :k], result.indices.query[e]
        episodes.update(class_of[support[support[:, 0] >= 0, 0]])
        for row, hit in zip(query[query >= 0], hits[e], strict=True):
            asked[unit_of[row], class_of[row]].append((e, hit, 1 / len(hits[e]) / len(numbers)))
        for row in support[support >= 0]:
            used[unit_of[row], class_of[row]].append(e)

    def mean_hit(visits):
        return np.average([hit for _, hit, _ in visits], weights=[w for *_, w in visits])

    by_class = {c: [x for cell, xs in asked.items() if cell[1] == c for x in xs] for c in episodes}
    usual = {c: mean_hit(visits) for c, visits in by_class.items() if visits}
    effects, totals, own = defaultdict(lambda: np.zeros(2)), Counter(), Counter()
    cells = {c: len(set(unit_of[class_of == c])) for c in episodes}
    for (unit, c), visits in asked.items():
        n = len(visits)
        for e, hit, weight in visits:
            effects[unit][0] += weight * (hit - usual[c]) * (cells[c] / (cells[c] - 1)) ** 0.5
            surprise = (hit - mean_hit(visits)) * n / (n - 1) if n > 1 else hit - usual[c]
            totals[e] += weight * surprise
            own[unit, c] += weight * surprise
            used[unit, c].append(e)
    for c in episodes:
        uses = {cell: len(es) for cell, es in used.items() if cell[1] == c}
        sums = {cell: sum(totals[e] for e in used[cell]) - own[cell] for cell in uses}
        rows, drawn = (class_of == c).sum(), sum(uses.values())
        scale = (rows - 1) / (rows - drawn / episodes[c]) * (cells[c] / (cells[c] - 1)) ** 0.5
        for cell in uses:
            effects[cell[0]][1] += scale * (sums[cell] - uses[cell] * sum(sums.values()) / drawn)
    return effects


def test_the_kernel_sums_the_effects_that_the_definition_gives(trial):
    class NearestMean(fp.heads.Head):
        transductive = True

        def fit(self, support):
            return {"means": support.means}

        def logits(self, state, query):
            return -torch.cdist(query, state["means"])

    rng = np.random.default_rng(trial)
    rows, labels = ragged_classes(5, 3, seed=trial, least=30)
    groups = rng.integers(0, 25, len(rows))
    options = [{"ways": range(2, 5)}, {"dirichlet": 1}, {"groups": groups}, {"min_shots": 1}]
    options = options[trial % 4] | options[rng.integers(4)] | {"queries": int(rng.integers(1, 4))}
    shots = (1 + rng.permutation(7)[: rng.integers(1, 8)]).tolist()
    result = fp.evaluate(
        rows, labels, shots=shots, episodes=41, head=NearestMean(), interval="fresh", **options
    )
    influence, unit_of = result._counts.influence, options.get("groups", np.arange(len(rows)))
    # Groups are numbered in order of first appearance.
    units = np.array(list(dict.fromkeys(unit_of)))[influence.units]
    for place, k in enumerate(shots):
        hits = [
            nearest_mean(rows[support], ways, rows[query]).argmax(1) == truth
            for support, ways, query, truth in literal_episodes(result, k)
        ]
        for half in range(2):
            expected = literal_effects(result, hits, half, k, labels, unit_of)
            found = influence.effects[:2, half, place].T
            assert_allclose(found, [expected[unit] for unit in units], atol=1e-6)


def test_near_copies_of_a_row_count_once_when_they_are_a_group():
    bank, options = fresh_bank(40, 0), {"shots": 1, "interval": "fresh"}
    copies, groups = bank.repeat_interleave(6, 1), np.arange(8 * 240) // 6
    copies += 0.02 * torch.randn(copies.shape, generator=torch.Generator().manual_seed(0))
    plain = fp.evaluate(bank, **options).fresh_ci95
    assert_allclose(fp.evaluate(copies, groups=groups, **options).fresh_ci95, plain, rtol=0.15)
    assert fp.evaluate(copies, **options).fresh_ci95 < 0.6 * plain


def test_a_fixed_classifier_on_a_test_set_has_the_binomial_interval():
    pool, options = fresh_bank(300, 1), {"ways": "all", "queries": "all", "interval": "fresh"}
    result = fp.evaluate(fresh_bank(5, 0), query_pool=pool, shots=5, by_class=True, **options)
    shares = result.by_class.accuracy
    assert_allclose(
        result.fresh_ci95, 1.96 * np.sqrt((shares * (1 - shares)).sum() / 299) / 8, rtol=0.01
    )
    assert "cannot see how the supports vary" in str(result)


def test_the_order_of_shots_and_the_thread_count_change_nothing(threads):
    results = []
    for count, shots in ((1, [1, 3, 7]), (3, [7, 1, 3])):
        threads(count)
        results.append(fp.evaluate(make_bank(), shots=shots, episodes=3000, interval="fresh"))
    assert_allclose(results[0].fresh_ci95[[2, 0, 1]], results[1].fresh_ci95, rtol=1e-6)
    assert (results[0] - results[1]).average_fresh_ci95 == 0


@pytest.mark.parametrize("episodes", [1, 2, 3])
@pytest.mark.parametrize("rows", [2, 3])
def test_the_least_data_gives_no_warning(episodes, rows, recwarn):
    result = fp.evaluate(make_bank(2, rows), episodes=episodes, interval="fresh")
    assert np.isfinite(result.fresh_ci95).all() == (episodes > 1)
    assert not recwarn


def test_every_table_names_its_interval():
    bank, fresh, usual = make_bank(), "interval for fresh rows", "interval over episodes"
    for call in (fp.evaluate, fp.compare, fp.diagnose):
        for interval, phrase in (("fresh", fresh), ("episodes", usual)):
            outcome = call(bank, shots=2, episodes=20, interval=interval)
            assert phrase in str(outcome)
            assert outcome.to_dict()["interval"] == interval
            assert ("fresh_ci95" in outcome.to_frame()) == (interval == "fresh")
    with_it, without = (fp.evaluate(bank, episodes=20, interval=x) for x in ("fresh", "episodes"))
    assert fresh in str(with_it - with_it)
    assert usual in str(with_it - without)


def test_compare_marks_winners_by_the_fresh_interval():
    options = {"methods": ["none", "l2"], "shots": 5, "episodes": 20_000}
    table, papers = (
        fp.compare(fresh_bank(20, 0), **options, **x) for x in ({}, {"interval": "episodes"})
    )
    gap = table["none"] - table["l2"]
    assert gap.ci95 < abs(gap.accuracy) < gap.fresh_ci95
    assert (len(table.contenders[5]), len(papers.contenders[5])) == (2, 1)
