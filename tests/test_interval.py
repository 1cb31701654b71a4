"""The interval for fresh rows, by simulation. bench/interval.py runs more kinds of data."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from oracles import make_bank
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
    monkeypatch.setattr("fastproto.results.interval._MOST_SLOTS", 500 * 50)
    long = fp.evaluate(bank, episodes=20_000, **options)
    by_rows = [x.fresh_ci95**2 - x.ci95**2 for x in (short, long)]
    assert_allclose(*by_rows, rtol=1e-3)


def test_few_episodes_take_students_quantile():
    freedom = [1, 2, 3, 5, 30, 1000]
    assert_allclose([*map(student_quantile, freedom)], stdtrit(freedom, 0.975), rtol=0.01)
    result = fp.evaluate(fresh_bank(2000, 0), shots=1, episodes=4, interval="fresh")
    assert_allclose(result.fresh_ci95, result.ci95 * stdtrit(3, 0.975) / 1.96, rtol=0.02)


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
