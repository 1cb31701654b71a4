"""CSV as people save it, and which columns become features."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_bank

import fastproto as fp

ROWS = make_bank(3, 12, 4).flatten(0, 1).double().numpy().round(4)
NAMES = np.array(["NA", "007", "7"]).repeat(12)
FRAME = pd.DataFrame(ROWS, columns=[f"f{i}" for i in range(4)]).assign(label=NAMES)
CLEAN = FRAME.to_csv(index=False)
SHUFFLED_IDS = np.random.default_rng(0).permutation(36) * 7 + 1000


def load(tmp_path, text, **options):
    (tmp_path / "bank.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return fp.load(tmp_path / "bank.csv", **options)


def with_columns(frame=FRAME, **columns):
    return frame.assign(**columns).to_csv(index=False)


SAVED = {
    "clean": CLEAN,
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "all quoted": FRAME.to_csv(index=False, quoting=1),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": "\n\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n", 30),
    "title": "Exporté, 2024\n\n" + CLEAN,
    "padded title": "My embeddings,,,,\nversion,3,,,\n,,,,\n" + CLEAN,
    "sep line": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "upper case": CLEAN.replace("label", " LABEL ").replace("f", "F"),
    "spaces": CLEAN.replace(",", ", "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "columns reversed": FRAME[FRAME.columns[::-1]].to_csv(index=False),
    "no header": FRAME.to_csv(index=False, header=False),
    "no header, with an index": FRAME.to_csv(header=False),
    "pandas index": FRAME.set_axis(np.arange(36) % 5).to_csv(),
    "pandas numbers": pd.DataFrame(ROWS).assign(intent=NAMES).to_csv(),
    "R row names": FRAME.to_csv(index_label=False),
    "ids by name": with_columns(ID=np.arange(36) % 4, sampleId=np.arange(36) / 2, label_id=0),
    "ids by value": with_columns(FRAME.set_axis([*"abcd", "label"], axis=1), ticket=SHUFFLED_IDS),
    "a measure called an index": FRAME.set_axis([*"abc", "mass_index", "label"], axis=1).to_csv(),
    "class numbers": with_columns(
        FRAME.set_axis([*"abcd", "label"], axis=1), code=np.arange(36) // 12
    ),
    "other records": with_columns(
        year=2020 + np.arange(36) % 3, text=[f'say "{i}",\nplease' for i in range(36)]
    ),
    "an unusual label name": CLEAN.replace("label", "intent"),
    "python lists": pd.DataFrame({"id": SHUFFLED_IDS, "label": NAMES, "v": ROWS.tolist()}).to_csv(
        sep="\t"
    ),
    "numpy lists": pd.DataFrame({"embedding": list(ROWS), "class": NAMES}).to_csv(index=False),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_clean_files_result(tmp_path, name):
    bank = load(tmp_path, SAVED[name])
    assert_allclose(bank.features, ROWS, rtol=1e-15)
    assert_array_equal(bank.labels, NAMES)


def test_a_column_that_starts_with_whole_numbers_is_not_rounded(tmp_path):
    frame = FRAME.assign(f0=["0"] * 35 + ["0.4"], f1=0)
    assert load(tmp_path, frame.to_csv(index=False)).features[-1, :2].tolist() == [0.4, 0]


def test_a_split_column_of_whole_classes_is_the_class_split(tmp_path):
    parts = np.array(["train", "test", "test"]).repeat(12)
    assert load(tmp_path, with_columns(split=parts)).split == {
        "NA": "train",
        "007": "test",
        "7": "test",
    }
    assert load(tmp_path, with_columns(split=np.roll(parts, 1))).split is None


def test_the_choice_of_columns_is_reported(tmp_path):
    note = load(tmp_path, with_columns(id=SHUFFLED_IDS)).note
    assert note == "features from 4 columns, 'f0' to 'f3'; labels from 'label'; not used: 'id'"


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        (
            with_columns(domain=NAMES).replace("label", "intent"),
            "'intent', 'domain'.*--label-column",
            {"label_column": "Intent"},
        ),
        (with_columns(category="x"), "'label', 'category'", {"label_column": "label"}),
        (
            with_columns(score=ROWS[:, 0]),
            "'score' belong.*--feature-columns",
            {"feature_columns": "F*"},
        ),
    ],
    ids=range(3),
)
def test_ambiguity_names_the_option_that_settles_it(tmp_path, text, message, options):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, text)
    assert_allclose(load(tmp_path, text, **options).features, ROWS)


def test_a_comma_that_may_mark_thousands(tmp_path):
    text = "label;a;b\nx;1,234;5\ny;12,500;6\nx;7;1\n"
    with pytest.raises(ValueError, match="'1,234' may mark decimals or thousands"):
        load(tmp_path, text)
    assert load(tmp_path, text, decimal=",").features[0].tolist() == [1.234, 5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "1,2,oops,4,NA\n", "column 'f2'.*'oops'"),
        (CLEAN.replace("label\n", "label\n1,2,oops,4,NA\n"), "column 'f2'.*'oops'"),
        (CLEAN.replace("label\n", "label\na,b,c,4,NA\n"), "column 'f.'.*'[abc]'"),
        (CLEAN + "1,2,NA\n", "Expected 5 columns, got 3"),
        (CLEAN + "1,2,,4,NA\n", "NaN.*row 36"),
        (CLEAN + "1,2,3,4,\n", "no label in 1 rows, from data row 37"),
        (with_columns(f3=None), "'f3' do not hold"),
        (with_columns(f3="n/a"), "'f3' do not hold"),
        (CLEAN.replace("f1", "f0"), "more than one column is called 'f0'"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ('label,v\na,"[1, 2]"\nb,"[1]"\n', "2 numbers in data row 1, but 1 in data row 2"),
        ('label,v\na,"[1 ... 2]"\nb,"[1 ... 3]"\n', r"'\.\.\.'"),
        ("label,f0\n", "no columns of numbers"),
        ("label,a,b\nx,(0.5),1.5\ny,(0.2),2.5\n", r"column 'a'.*'\(0.5\)'"),
        ("", "no columns of numbers"),
    ],
    ids=range(15),
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, text)
