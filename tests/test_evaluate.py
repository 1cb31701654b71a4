"""The protocol, replay and results."""

import json
import pickle
import re
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from oracles import make_bank, score

import fastproto as fp
from fastproto.utils.progress import watched_by

BANK = make_bank()


@pytest.mark.parametrize(
    ("classes", "rows", "asked", "expected"),
    [
        (8, 30, {}, (5, tuple(range(1, 11)), 15)),
        (3, 20, {}, (3, tuple(range(1, 11)), 10)),
        (2, 2, {}, (2, (1,), 1)),
        (8, 20, {"queries": 15}, (5, (1, 2, 3, 4, 5), 15)),
        (8, 20, {"shots": 5, "ways": "all"}, (8, (5,), 15)),
        (8, 20, {"shots": np.array([9, 2]), "ways": np.int64(4)}, (4, (9, 2), 11)),
    ],
)
def test_defaults_fit_the_bank(classes, rows, asked, expected):
    result = fp.evaluate(make_bank(classes, rows), **asked)
    assert (result.ways, result.shots, result.queries) == expected
    assert result.per_episode.shape == (10_000, len(result.shots))


@pytest.mark.parametrize(
    ("asked", "error", "message"),
    [
        ({"shots": 15, "queries": 16}, ValueError, "needs 31 rows.*class 0 has 30"),
        ({"queries": 30}, ValueError, "needs 31 rows"),
        ({"ways": 9}, ValueError, "ways=9 is more than the 8 classes"),
        ({"ways": 1}, ValueError, "ways must be at least 2"),
        ({"ways": "many"}, ValueError, "'all'"),
        ({"shots": 0}, ValueError, "shots must be at least 1"),
        ({"shots": []}, ValueError, "shots is empty"),
        ({"shots": [1, 1]}, ValueError, "twice"),
        ({"shots": 1.5}, TypeError, "shots must be an integer"),
        ({"shots": "1-10"}, TypeError, "shots must be an integer"),
        ({"shots": range(1, 10**12)}, ValueError, "memory"),
        ({"queries": True}, TypeError, "queries must be an integer"),
        ({"episodes": 0}, ValueError, "episodes must be at least 1"),
        ({"episodes": 10**13}, ValueError, "GB of memory"),
        ({"seed": None}, TypeError, "seed must be an integer"),
        ({"split": "test"}, ValueError, "records no class split"),
        ({"device": "cuda:99"}, ValueError, "device 'cuda:99' cannot be used"),
        ({"replay": [1]}, TypeError, "replay must be"),
    ],
)
def test_what_cannot_be_met_is_refused(asked, error, message):
    with pytest.raises(error, match=message):
        fp.evaluate(BANK, **asked)


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("FASTPROTO_BACKEND", "fastest")
    with pytest.raises(ValueError, match="FASTPROTO_BACKEND is 'fastest'"):
        fp.evaluate(BANK)


def test_statistics_follow_their_definitions():
    result = fp.evaluate(BANK, shots=[5, 1, 2], episodes=200)
    correct, loss = score(BANK, result.indices, (5, 1, 2))
    accuracy = correct / 75
    assert result.accuracy.dtype == np.float64
    np.testing.assert_allclose(result.accuracy, accuracy.mean(0))
    np.testing.assert_allclose(result.ci95, 1.96 * accuracy.std(0, ddof=1) / 200**0.5)
    assert result.average == pytest.approx(accuracy.mean())
    assert result.average_ci95 == pytest.approx(1.96 * accuracy.mean(1).std(ddof=1) / 200**0.5)
    assert result.at(1) == pytest.approx(
        (accuracy[:, 1].mean(), result.ci95[1], loss[:, 1].mean()), 1e-5
    )
    with pytest.raises(ValueError, match="shot 3 was not evaluated"):
        result.at(3)


def test_results_print_and_serialise():
    result = fp.evaluate({"<b>": BANK[0, :12], "c": BANK[1]}, shots=[1, 5], episodes=20)
    text, html = str(result), result._repr_html_()
    assert "2 of 2 classes an episode, 7 queries a class, 20 episodes, seed 0" in text
    assert result.backend in text
    assert "'<b>' has 12 rows" in text
    figure = f"{100 * result.accuracy[0]:.2f} ± {100 * result.ci95[0]:.2f}"
    assert figure in text
    assert f"<td>{figure}</td>" in html
    assert "<b>" not in html
    fields = json.loads(json.dumps(result.to_dict()))
    assert (fields["shots"], fields["accuracy"]) == ([1, 5], result.accuracy.tolist())
    assert pickle.loads(pickle.dumps(result)).indices == result.indices


def test_one_episode_has_no_interval():
    result = fp.evaluate(BANK, shots=1, episodes=1)
    assert np.isnan([*result.ci95, result.average_ci95]).all()
    assert "±" not in str(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["ci95"] == [None]


def test_replay_pairs_two_models(hardware):
    first = fp.evaluate(BANK, shots=[1, 4], ways=3, queries=6, episodes=300, seed=9)
    other = BANK[..., :8].to(hardware)
    second = fp.evaluate(other, replay=first)
    given = fp.evaluate(other, replay=first.indices, shots=[4, 1])
    np.testing.assert_array_equal(second.per_episode, given.per_episode[:, ::-1])
    differences = first.per_episode - second.per_episode
    for gain in (first - second, first - given):
        np.testing.assert_allclose(gain.accuracy, differences.mean(0))
        np.testing.assert_allclose(gain.ci95, 1.96 * differences.std(0, ddof=1) / 300**0.5)
        assert f"+{100 * gain.at(4).accuracy:.2f}" in str(gain)
    assert fp.evaluate(other, replay=first.indices).shots == (1, 2, 3, 4)
    assert fp.evaluate(BANK, replay=first, shots=1).accuracy == first.accuracy[0]


@pytest.mark.parametrize("change", [{"seed": 1}, {"episodes": 11}, {"queries": 3}, {"shots": 2}])
def test_only_matching_episodes_can_be_subtracted(change):
    with pytest.raises(ValueError, match="cannot be paired"):
        fp.evaluate(BANK, episodes=10) - fp.evaluate(BANK, **{"episodes": 10} | change)


def test_the_same_seed_on_other_rows_is_not_a_pair():
    with pytest.raises(ValueError, match="different episodes"):
        fp.evaluate(BANK, episodes=10) - fp.evaluate(BANK[:, :29], episodes=10)


def test_bad_replays():
    first = fp.evaluate(BANK, episodes=10)
    support, query = first.indices.support, first.indices.query
    rows, labels = BANK.flatten(0, 1), np.arange(8).repeat(30)
    for features, asked, message in [
        ((BANK[:7],), {}, "row index 210 is out of range"),
        ((BANK,), {"replay": fp.Episodes(support - 240, query)}, "out of range"),
        ((BANK,), {"replay": fp.Episodes(support, query + 240)}, "out of range"),
        ((BANK,), {"replay": fp.Episodes(support, query[:, ::-1])}, "labels do not match"),
        ((rows, np.roll(labels, 1)), {}, "labels do not match"),
        ((rows, labels // 2), {}, "Two ways"),
        ((BANK,), {"episodes": 10_000}, "episodes=10000 conflicts"),
        ((BANK,), {"ways": 4}, "ways=4 conflicts"),
        ((BANK,), {"shots": 11}, "shots=11 conflicts"),
    ]:
        with pytest.raises(ValueError, match=message):
            fp.evaluate(*features, **{"replay": first} | asked)
    with pytest.raises(ValueError, match="same episodes and ways"):
        fp.Episodes(support, query[1:])
    with pytest.raises(TypeError, match="integer"):
        fp.Episodes(support * 1.0, query)


def test_a_million_episodes_take_little_more_than_their_results():
    """The process's own size counts tensors and the kernels' buffers, which tracemalloc misses."""
    bank, options = BANK[..., :8], {"shots": [1, 5], "ways": 2}
    fp.evaluate(bank, **options)
    process, sizes = psutil.Process(), []
    before = process.memory_info().rss
    with watched_by(lambda *_: sizes.append(process.memory_info().rss)):
        result = fp.evaluate(bank, episodes=1_000_000, **options)
    assert result.episodes == 1_000_000
    assert max(sizes) - before < 64e6  # their indices alone are 320 MB


def test_ctrl_c_stops_a_long_call(ctrl_c):
    bank, began = make_bank(300, 20, 512), time.monotonic()  # hours of work, were it not stopped

    def give_up(*_):
        assert time.monotonic() - began < 30, "the call went on"

    timer = threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
    try:
        with watched_by(give_up), pytest.raises(KeyboardInterrupt):  # noqa: PT012
            timer.start()
            fp.evaluate(bank, ways="all", episodes=200_000)
    finally:
        timer.cancel()


@pytest.mark.parametrize(
    ("is_terminal", "patience", "is_shown"), [(True, 0, True), (True, 60, False), (False, 0, False)]
)
def test_only_a_slow_call_on_a_terminal_shows_progress(
    is_terminal, patience, is_shown, monkeypatch, capsys
):
    monkeypatch.setattr("fastproto.utils.progress._PATIENCE", patience)
    monkeypatch.setattr("rich.console.Console.is_terminal", is_terminal)
    fp.evaluate(BANK, episodes=3000)
    out, err = capsys.readouterr()
    assert not out
    assert bool(err) == is_shown
    assert bool(re.fullmatch(r"\rscoring none: 0 of 3,000, .*\r +\r", err)) == is_shown


def test_torch_defaults_do_not_leak_in():
    expected = fp.evaluate(BANK, episodes=20).to_dict()
    with torch.device("meta"), torch.inference_mode(), torch.autocast("cpu"):
        assert fp.evaluate(BANK, episodes=20).to_dict() == expected
