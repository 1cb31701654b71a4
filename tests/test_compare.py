"""Transforms in `evaluate`, and `compare`."""

import inspect
import json

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_bank

import fastproto as fp
from fastproto.data.stats import Moments
from fastproto.episodes.options import ProtocolOptions

BANK, BASE = make_bank(), make_bank(12, seed=1)
BASE_ROWS, BASE_LABELS = BASE.flatten(0, 1), np.arange(12).repeat(30)
WITH_SPLIT = fp.FeatureBank(
    torch.cat([BASE, BANK]), split={c: "train" if c < 12 else "test" for c in range(20)}
)


@pytest.mark.parametrize(
    "options",
    [
        {"base": BASE},
        {"base": (BASE_ROWS.numpy(), BASE_LABELS.astype(str).tolist())},
        {"base": dict(enumerate(BASE))},
        {"base": WITH_SPLIT},
        {"base": fp.FeatureBank(BASE, split=dict.fromkeys(range(12), "val"))},
        {"base": BASE, "transform": fp.EST() + fp.L2()},
        {"transform": torch.nn.Sequential(fp.EST().fit(WITH_SPLIT), fp.L2())},
        {"features": WITH_SPLIT},
    ],
)
def test_every_way_to_give_a_base(hardware, options):
    expected = fp.evaluate(fp.Chain("est+l2").fit(BASE)(BANK), episodes=50)
    defaults = {"features": BANK, "transform": "est+l2", "episodes": 50, "device": hardware}
    result = fp.evaluate(**defaults | options)
    assert_allclose(result.accuracy, expected.accuracy, atol=3e-4)
    assert result.method == "est+l2"


def test_a_missing_base_is_explained():
    with pytest.raises(ValueError, match=r"est\+l2 must be fitted on other classes.*base="):
        fp.evaluate(BANK, transform="est+l2")
    with pytest.raises(ValueError, match="base has width 5"):
        fp.evaluate(BANK, transform="est", base=BASE[..., :5])


def test_compare_is_evaluate_on_shared_episodes(hardware):
    sweep = fp.EST(dim=3)
    methods = ["none", "est+l2", "l2+logistic", sweep, (fp.L2(), fp.heads.Ridge(3))]
    options = {"shots": [1, 5], "episodes": 40, "base": BASE, "device": hardware}
    table = fp.compare(BANK, methods=methods, **options)
    assert list(table) == ["none", "est+l2", "l2+logistic", "est(dim=3)", "l2+ridge(alpha=3.0)"]
    for method in methods:
        alone = fp.evaluate(BANK, transform=method, **options)
        assert_array_equal((table[method] - alone).per_episode, 0)
    assert not sweep.is_fitted
    assert json.loads(json.dumps(table.to_dict()))["best"] == list(table.best.values())


def test_statistics_are_computed_once(monkeypatch):
    passes, scatter = [], Moments._residual_scatter
    monkeypatch.setattr(
        Moments, "_residual_scatter", lambda *given: passes.append(1) or scatter(*given)
    )
    table = fp.compare(WITH_SPLIT, episodes=5)
    assert len(passes) == 1
    assert {"none", "l2", "center+l2", "pca", "est", "est+l2", "lda", "lda+l2"} < set(table)
    assert "Fitted on 12 train classes" in str(table)
    assert {"l2", "episode-lda+l2", "auto"} < set(fp.compare(BANK, episodes=5))


def test_methods_that_share_work_keep_their_own_figures():
    methods = ["none", "center", "center+l2", "est", "est+l2", "est+l2+ridge", "l2", "l2+whiten"]
    table = fp.compare(WITH_SPLIT, methods=methods, episodes=20)
    for method in methods:
        alone = fp.evaluate(WITH_SPLIT, transform=method, replay=table[method])
        assert_array_equal((table[method] - alone).per_episode, 0)
        assert_allclose(table[method].loss, alone.loss, rtol=1e-4)
        assert (table[method].method, table[method].remarks) == (method, alone.remarks)


def test_marks_follow_the_paired_interval():
    methods = ["est(dim=1)", "none", "pca(dim=24)", "l2", "pca(dim=23)"]
    table = fp.compare(
        BANK, base=BASE, methods=methods, shots=[1, 5], episodes=60, interval="episodes"
    )
    for place, k in enumerate(table.shots):
        best = max(table, key=lambda name: table[name].accuracy[place])
        gaps = {
            name: (table[best].per_episode - table[name].per_episode)[:, place] for name in table
        }
        close = {
            name for name, gap in gaps.items() if gap.mean() <= 1.96 * gap.std(ddof=1) / 60**0.5
        }
        assert (table.best[k], set(table.contenders[k])) == (best, close)
    rows = [line for line in str(table).splitlines() if line.startswith(tuple(methods))]
    assert "".join(rows).count("*") == 3
    assert "~" in "".join(rows[1:])
    assert not {"*", "~"} & set(rows[0])


@pytest.mark.parametrize("call", [fp.evaluate, fp.compare, fp.compare_models, fp.diagnose])
def test_every_call_shows_and_checks_the_protocols_options(call):
    assert set(ProtocolOptions.__annotations__) < set(inspect.signature(call).parameters)
    assert "dirichlet: Unbalances" in call.__doc__
    with pytest.raises(TypeError, match=rf"{call.__name__}\(\).*'shot'; did you mean 'shots'"):
        call(BANK, shot=1)


@pytest.mark.parametrize("option", [{"dirichlet": 2}, {"ways": range(2, 4)}, {"shots": "all"}])
def test_diagnose_refuses_what_its_bounds_do_not_cover(option):
    with pytest.raises(ValueError, match="the bounds are for"):
        fp.diagnose(BANK, **option)


def test_tables_are_matched_by_their_columns_names(tmp_path):
    def frame(bank):
        rows = pd.DataFrame(bank.flatten(0, 1).numpy()).add_prefix("f")
        return rows.assign(label=np.arange(len(bank)).repeat(30))

    base, pool, options = frame(BASE), frame(BANK + make_bank(seed=2)), {"episodes": 30}
    fp.Chain("l2+lda").fit(base.iloc[:, ::-1]).save(tmp_path / "lda")
    fitted = fp.Transform.load(tmp_path / "lda")
    assert_allclose(fitted(pool), fp.Chain("l2+lda").fit(base)(pool), atol=1e-4)
    expected = fp.evaluate(frame(BANK), transform="l2+lda", base=base, query_pool=pool, **options)
    options["query_pool"] = pool.iloc[:, ::-1]
    for given in [{"transform": fitted}, {"transform": "l2+lda", "base": base.iloc[:, ::-1]}]:
        found = fp.evaluate(frame(BANK), **given, **options)
        assert_allclose(found.accuracy, expected.accuracy, atol=1e-3)


def test_class_embeddings_go_through_the_transforms(hardware):
    names = {c: BANK[c, :2].mean(0) for c in reversed(range(8))}
    options = {"transform": "center+lda", "base": BASE, "shots": 0, "episodes": 9}
    result = fp.evaluate(BANK, class_embeddings=names, device=hardware, **options)
    chain, queries = fp.Chain("center+lda").fit(BASE), result.indices.query
    moved = {c: chain(vector) for c, vector in names.items()}
    expected = fp.evaluate(chain(BANK), class_embeddings=moved, shots=0, episodes=9)
    assert_array_equal(expected.indices.query, queries)
    assert_allclose(result.accuracy, expected.accuracy, atol=2e-3)
    assert result.average > 0.4
    own = fp.FeatureBank(BANK, class_embeddings=names)
    table = fp.compare(own, class_embeddings=True, methods=options.pop("transform"), **options)
    assert_allclose(table["center+lda"].accuracy, expected.accuracy, atol=2e-3)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (True, "records no class embeddings"),
        (dict(enumerate(BANK[:7, 0])), "lacks the classes 7"),
        (dict(enumerate(BASE[:9, 0])), "have no rows: 8"),
        (dict(enumerate(BANK[:, 0, :5])), "must be 24 finite numbers"),
    ],
)
def test_bad_class_embeddings(given, message):
    with pytest.raises(ValueError, match=message):
        fp.evaluate(BANK, class_embeddings=given)


def test_transductive_methods_are_marked_and_shown_on_unbalanced_queries():
    options = {"shots": [1, 2], "episodes": 20, "queries": 4}
    table = fp.compare(BANK, methods=["l2", "pt-map"], **options)
    alone = fp.evaluate(BANK, head="pt-map", dirichlet=2, **options)
    assert_array_equal((table.unbalanced["pt-map"] - alone).per_episode, 0)
    assert str(table).count("pt-map†") == table._repr_html_().count("pt-map†") == 2
    assert table.to_frame().unbalanced_accuracy.tolist()[2:] == alone.accuracy.tolist()
    assert table.best_inductive == "l2"
    assert fp.compare(BANK, methods=["l2", "pt-map"], dirichlet=2, **options).unbalanced is None
    assert fp.compare(BANK, methods=["l2", "none"], **options).unbalanced is None


def test_auroc_has_its_own_table_and_winners():
    table = fp.compare(BANK, methods=["none", "l2"], outliers=2, shots=[1, 4], episodes=30)
    best = [max(table, key=lambda name: table[name].auroc[k]) for k in range(2)]
    assert table.to_dict()["best_auroc"] == best
    figure = f"{100 * table[best[1]].auroc[1]:.2f} ± {100 * table[best[1]].auroc_ci95[1]:.2f}*"
    assert figure in str(table).partition("AUROC")[2]


EXPECTED = {
    "l2": [72.7, 87.8, 90.1, 94.6, 99.0, 99.3],
    "center+l2": [74.7, 87.9, 90.2, 95.3, 99.0, 99.3],
    "pca": [69.1, 85.8, 88.3, 88.9, 97.7, 98.4],
    "est": [70.8, 86.0, 88.2, 90.8, 97.9, 98.5],
    "est+l2": [73.4, 86.5, 88.5, 92.6, 98.3, 98.8],
    "lda": [72.2, 86.4, 88.2, 90.7, 97.8, 98.4],
    "lda+l2": [77.4, 87.5, 89.1, 92.9, 98.3, 98.7],
}


@pytest.mark.not_simulated
def test_real_banks(hardware, shared_data):
    files = [shared_data / f"{name}.npz" for name in ("cifarfs_resnet18", "clinc150_minilm")]
    tables = [fp.compare(x, methods=EXPECTED, shots=[1, 5, 10], device=hardware) for x in files]
    for name, expected in EXPECTED.items():
        assert_allclose(
            100 * np.concatenate([table[name].accuracy for table in tables]), expected, atol=0.5
        )
