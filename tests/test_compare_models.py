"""Several models on the same episodes, choosing on validation classes, and tables for papers."""

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_bank

import fastproto as fp

ROWS, LABELS = make_bank(12).flatten(0, 1), np.arange(12).repeat(30)
NARROW, IDS = ROWS[:, :7], np.array([f"row {i}" for i in range(360)])
SPLIT = {c: ("train", "val", "test")[c // 4] for c in range(12)}
SMALL = {"shots": [1, 3], "episodes": 30}


def test_each_cell_is_evaluate_of_that_model(hardware):
    models, bases = {"wide": ROWS, "narrow": NARROW}, {"wide": make_bank(seed=1)}
    bases["narrow"] = bases["wide"][..., :7]
    options = {"device": hardware, **SMALL}
    table = fp.compare_models(models, LABELS, methods=["l2", "lda"], base=bases, **options)
    assert list(table) == ["wide: l2", "wide: lda", "narrow: l2", "narrow: lda"]
    for model, method in table.to_frame()[["model", "method"]].to_numpy()[::2]:
        alone = fp.evaluate(models[model], LABELS, transform=method, base=bases[model], **options)
        assert_array_equal((table[model, method] - alone).per_episode, 0)
        assert table[model][method] is table[f"{model}: {method}"]
    assert table.best[3] == max(table, key=lambda name: table[name].accuracy[1])
    assert str(table).splitlines()[3].split() == ["model", "l2", "lda"]


@pytest.mark.parametrize("numbering", ["fewer train rows", "classes reversed", "shuffled ids"])
def test_rows_that_are_numbered_differently_pair(hardware, numbering):
    order = {
        "fewer train rows": np.flatnonzero((LABELS >= 4) | (np.arange(360) % 2 == 0)),
        "classes reversed": np.argsort(-LABELS, kind="stable"),
        "shuffled ids": np.random.default_rng(0).permutation(360),
    }[numbering]
    ids = IDS[order] if numbering == "shuffled ids" else None
    models = {
        "first": fp.FeatureBank(ROWS, LABELS, split=SPLIT, ids=IDS),
        "second": fp.FeatureBank(2 * ROWS[order], LABELS[order], split=SPLIT, ids=ids),
    }
    table = fp.compare_models(
        models, methods=["none", "center"], select_on="val", device=hardware, **SMALL
    )
    for each in (table, table.validation):
        gap = each["second", "center"] - each["first", "none"]
        assert_array_equal(gap.per_episode, 0)
        assert_array_equal(gap.fresh_ci95, 0)


@pytest.mark.parametrize(
    ("rows", "ids", "message"),
    [
        (np.arange(330), None, "lacks the classes 11"),
        (np.arange(1, 360), None, "29 rows of the class 0, not 30"),
        (np.arange(360).reshape(12, 30).T.ravel(), None, "another order; give both banks ids"),
        (np.arange(360), np.roll(IDS, 1), "lacks the rows 'row 29' of 0"),
    ],
)
def test_rows_that_cannot_be_matched_are_refused(rows, ids, message):
    first = fp.FeatureBank(ROWS, LABELS, ids=IDS)
    with pytest.raises(ValueError, match=f"'b' cannot be paired with 'a'.*{message}"):
        fp.compare_models({"a": first, "b": fp.FeatureBank(ROWS[rows], LABELS[rows], ids=ids)})


def test_one_base_cannot_serve_two_models():
    with pytest.raises(ValueError, match="base must map each of"):
        fp.compare_models({"a": ROWS, "b": 2 * ROWS}, LABELS, base=make_bank(seed=1))


def test_the_two_cifar_banks_pair(shared_data):
    files = {name: shared_data / f"cifarfs_{name}.npz" for name in ("resnet18", "protonet10")}
    table = fp.compare_models(files, methods="est", shots=[1, 5], episodes=1000)
    found = [100 * result.accuracy for result in table.values()]
    assert_allclose(found, [[70.8, 86.0], [50.0, 70.2]], atol=1)


def test_the_validation_classes_choose_and_the_test_classes_report():
    rows = ROWS.clone()
    rows[120:240] *= torch.logspace(-1, 1, 30).repeat(4)[:, None]  # which l2 undoes
    rows[240:] = rows[240:].abs() * torch.tensor(LABELS[240:, None] - 7) ** 2  # which l2 loses
    bank, methods = fp.FeatureBank(rows, LABELS, split=SPLIT), ["none", "l2"]
    on_test, on_val = (fp.compare(bank, methods=methods, split=x, **SMALL) for x in ("test", "val"))
    table = fp.compare(bank, methods=methods, select_on="val", **SMALL)
    assert table.best == on_val.best != on_test.best
    assert table.best_inductive == "l2"
    assert_array_equal((table["l2"] - on_test["l2"]).per_episode, 0)
    assert "* chosen on the validation classes" in str(table)
    for features, options in [(bank, {"split": "val"}), (make_bank(), {})]:
        with pytest.raises(ValueError, match="select_on='val'"):
            fp.compare(features, select_on="val", **options)


AWKWARD = r"[a_b] & 5% <i>#1</i> | *x* {\y} ~^$"


def test_latex():
    table = fp.compare(ROWS, LABELS, methods=["none", "l2", "bd-cspn"], shots=1, episodes=30)
    lines = table.to_latex({"none": AWKWARD, "l2": "Ours"}).splitlines()
    first, *rows = lines[lines.index(r"\midrule") + 1 : lines.index(r"\bottomrule")]
    assert first.startswith(
        r"{[}a\_b] \& 5\% \textless{}i\textgreater{}\#1\textless{}/i\textgreater{} \textbar{} "
        r"{*}x{*} \{\textbackslash{}y\} \textasciitilde{}\textasciicircum{}\$ & "
    )
    assert [row.split(" & ")[0] for row in rows] == ["Ours", r"bd-cspn$^\dagger$"]
    best = table[table.best[1]]
    bold = rf"\textbf{{{100 * best.average:.2f} $\pm$ {100 * best.fresh_ci95[0]:.2f}}}"
    assert [bold in row for row in (first, *rows)] == [name == table.best[1] for name in table]
    assert "Ours, " in table["l2"].to_latex({"l2": "Ours"})


def test_markdown_renders_names_as_text():
    table = fp.compare(ROWS, LABELS, methods=["none", "l2"], **SMALL)
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse(table.to_markdown({"l2": AWKWARD}))
    cells = [tokens[at + 1].children for at, token in enumerate(tokens) if token.type == "td_open"]
    assert [(part.type, part.content) for part in cells[4]] == [("text", AWKWARD)]
    is_bold = np.reshape([any(x.type == "strong_open" for x in cell) for cell in cells], (2, 4))
    assert [list(table)[row] for row in is_bold[:, 1:3].argmax(0)] == list(table.best.values())
    assert is_bold.sum() == 3
