"""CSV as people save it, and which columns become features."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_bank

import fastproto as fp
from fastproto.data.inputs import as_rows
from fastproto.io import read_annotations, read_table

ROWS = make_bank(3, 12, 4).flatten(0, 1).double().numpy().round(4)
NAMES = np.array(["NA", "007", "7"]).repeat(12)
FRAME = pd.DataFrame(ROWS, columns=[f"f{i}" for i in range(4)]).assign(label=NAMES)
CLEAN = FRAME.to_csv(index=False)
SHUFFLED_IDS = np.random.default_rng(0).permutation(36) * 7 + 1000
PLAIN = FRAME.set_axis([*"abcd", "label"], axis=1)
STEPS = np.arange(36)


def load(tmp_path, text, **options):
    (tmp_path / "bank.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return fp.load(tmp_path / "bank.csv", **options)


def with_columns(frame=FRAME, **columns):
    return frame.assign(**columns).to_csv(index=False)


def with_vectors(write, name="embedding", **columns):
    frame = pd.DataFrame({"n_tokens": STEPS % 7, "start": STEPS * 1.5, "label": NAMES})
    return with_columns(frame, **{name: [write(row) for row in ROWS]}, **columns)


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
    "bare lists": with_vectors(lambda row: ",".join(map(str, row)), file="a.wav"),
    "lists with spaces": with_vectors(lambda row: " ".join(map(str, row)), "textEmbedding"),
    "lists with decimal commas": with_vectors(lambda x: ";".join(map(str, x)).replace(".", ",")),
    "numpy scalars": with_vectors(lambda row: str(list(row))),
    "numpy reprs": with_vectors(lambda row: f"array({row.tolist()},\n dtype=float32)", "vector"),
    "tensors": with_vectors(lambda x: f"tensor([{x.tolist()}], device='cuda:0', grad_fn=<A>)"),
    "lists of tensors": with_vectors(lambda row: f"[{', '.join(f'tensor({x})' for x in row)}]"),
    "nested lists": with_vectors(lambda row: [row.tolist()], bbox="[1, 2, 3, 4]"),
    "a lesser embedding": with_vectors(np.ndarray.tolist, umap_embedding="[1.5, 2]"),
    "tuples": with_vectors(lambda row: tuple(row.tolist()), "features"),
    "a run called an embedding": with_columns(score=ROWS[:, 0]).replace("f", "emb_"),
    "token ids": with_columns(input_ids="[101, 7, 8, 9, 102]"),
    "a stray quote": FRAME.assign(text=['"so', "b", 'c"'] * 12).to_csv(sep="\t", quoting=3),
    "quoted lines in TSV": FRAME.assign(text='a\t"b"\nc').to_csv(sep="\t"),
    "R write.table": FRAME.set_axis(STEPS.astype(str)).to_csv(
        sep=" ", index_label=False, quoting=2
    ),
    "aligned": FRAME.to_string(index=False),
    "x, y, z": FRAME.set_axis([*"wxyz", "activity"], axis=1).to_csv(),
    "a subject": with_columns(PLAIN, Subject=STEPS % 5, timestamp=STEPS**2 + 0.5, is_test=False),
    "a MultiIndex": PLAIN.set_axis(pd.MultiIndex.from_arrays([STEPS % 5, STEPS % 7])).to_csv(),
    "codes beside their names": with_columns(label=STEPS // 12, label_text=NAMES),
    "numbers with a gap as header": PLAIN.set_axis([0, 1, 3, 4, "intent"], axis=1).to_csv(
        index=False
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
    note = load(tmp_path, with_columns(id=SHUFFLED_IDS, year=2020)).note
    assert note == (
        "features from 4 columns, 'f0' to 'f3'; labels from 'label'; ids from 'id'; "
        "not used: 'year'"
    )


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
            "'score' beside.*--feature-columns",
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
        (CLEAN + "1,2,,4,NA\n", "column 'f2'.*row 37 is empty"),
        (CLEAN + "1,2,3,4,\n", "no label in 1 rows, from data row 37"),
        (with_columns(f3=None), "'f3' do not hold"),
        (with_columns(f3="n/a"), "'f3' do not hold"),
        (CLEAN.replace("f1", "f0"), "more than one column is called 'f0'"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ('label,v\na,"[1, 2]"\nb,"[1]"\n', "2 numbers in data row 1, but 1 in data row 2"),
        ('label,v\na,"[1 ... 2]"\nb,"[1 ... 3]"\n', r"'\.\.\.'"),
        ("label,f0\n", "no rows"),
        ("label,a,b\nx,(0.5),1.5\ny,(0.2),2.5\n", r"column 'a'.*'\(0.5\)'"),
        ("", "it is empty"),
        ("label,start,v\na,0,1.5,2,3\nb,1,2.5,3,4\n", "header has 3 columns, but its rows have 5"),
        ("a,[1.5,2,3]\na,[2.5,3,4]\n", "need quotes"),
        ("label,text\na,b\n", "no columns of numbers"),
        (with_columns(text="x").replace(",x\n", ',"x\n', 2), "line 2 opens a quote"),
        (CLEAN.replace("NA", "é").encode("cp1252"), "not UTF-8.*--encoding"),
        ((CLEAN + "1,2,3,4,é\n").encode("cp1252"), "not UTF-8.*--encoding"),
        (with_columns(PLAIN, e=[None] * 30 + [1.5] * 6), "column 'e'.*30 rows"),
        (with_columns(PLAIN, e=["NA"] * 30 + [1.5] * 6), "column 'e'.*'NA'"),
        (with_columns(PLAIN, e="1,234.5"), "column 'e'.*'1,234.5'"),
        (with_columns(embedding="AAAAgD8="), "cells of 'embedding'"),
        (with_columns(clip_features="AAAAgD8="), "cells of 'clip_features'"),
        (with_columns(PLAIN, text_vector="AAAAgD8=" * 16), "cells of 'text_vector'"),
        (with_columns(embedding=None), "cells of 'embedding'"),
        (with_columns(embedding="[[1.5, 2], [3, 4]]"), "several vectors in a cell"),
        (with_columns(embedding="tensor([1.5, ..., 2.5])"), "lists in 'embedding'"),
        (with_columns(label=ROWS[:, 0], intent=NAMES), "'label' holds real numbers"),
        (with_columns(label="x", text_embedding="[1, 2]", image_embedding="[1, 2]"), "any of"),
    ],
    ids=itertools.count(),
)
def test_faults_are_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, text)


@pytest.mark.parametrize(
    "column",
    [
        {"taken": 45000 + STEPS % 9 + STEPS / 50},
        {"taken": 1_700_000_000_000 + STEPS**2 % 17},
        {"taken": 20240100 + STEPS**2 % 17},
        {"t": STEPS * 0.02},
        {"mouse": np.repeat([105, 17, 64, 3], 9)},
        {"visit": STEPS % 5},
        {"ticket": SHUFFLED_IDS**2},
        {"year": 2007 + STEPS**2 % 3},
        {"probs": "[0.1, 0.2, 0.3, 0.2, 0.2]"},
        {"bbox": "[1, 2, 3, 4]"},
    ],
    ids=itertools.count(),
)
def test_what_may_be_a_feature_or_not_is_asked_about(tmp_path, column):
    text = with_columns(PLAIN, **column)
    with pytest.raises(ValueError, match=rf"'{next(iter(column))}'.*'a' to 'd'.*--feature-columns"):
        load(tmp_path, text)
    assert_allclose(load(tmp_path, text, feature_columns=list("abcd")).features, ROWS)
    assert_allclose(load(tmp_path, text, feature_columns=f"-{next(iter(column))}").features, ROWS)


def test_signs_add_to_and_take_from_the_usual_choice(tmp_path):
    frame = PLAIN.assign(id=STEPS, site=STEPS % 5, code=STEPS // 12)
    frame.insert(1, "year", 2007 + STEPS**2 % 3)
    text, options = frame.to_csv(index=False), {"feature_columns": ["+Year", "-site"]}
    bank = load(tmp_path, text, **options)
    assert_allclose(bank.features, frame[["a", "year", *"bcd"]])
    assert bank.note.endswith("not used: 'code', 'site'")
    assert_allclose(rows_of(tmp_path, text, *bank.columns, **options).features, bank.features)


def test_a_box_does_not_displace_an_embedding(tmp_path):
    wide = pd.DataFrame(np.tile(ROWS, 4)).add_prefix("f").assign(label=NAMES, bbox="[0.5, 2, 3, 4]")
    assert_allclose(load(tmp_path, wide.to_csv()).features, np.tile(ROWS, 4))


def test_flags_and_counts_are_measurements(tmp_path):
    flags, counts = STEPS**2 % 5 == 1, STEPS**3 % 11
    text = with_columns(PLAIN, smoker=flags, married=np.where(flags, "No", "Yes"), visits=counts)
    assert_allclose(load(tmp_path, text).features, np.c_[ROWS, flags, ~flags, counts])


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits"])
def test_plain_tables_of_measurements_need_no_option(tmp_path, name):
    from sklearn import datasets

    data = getattr(datasets, f"load_{name}")(as_frame=True)
    assert_array_equal(load(tmp_path, data.frame.to_csv()).features, data.data)


def test_labels_in_an_index_with_no_name(tmp_path):
    names = [*"xyz"] * 12
    assert load(tmp_path, pd.DataFrame(ROWS, names).to_csv()).labels.tolist() == names


def test_a_few_rows_of_whole_measurements_may_all_differ(tmp_path):
    from sklearn.datasets import load_wine

    few = load_wine(as_frame=True).frame.groupby("target").head(4)
    assert_array_equal(load(tmp_path, few.to_csv(index=False)).features, few.iloc[:, :-1])


@pytest.mark.parametrize("step", [2.5, -2.5])
def test_wavenumbers_are_a_header(tmp_path, step):
    spectra = pd.DataFrame(np.tile(ROWS, 2), columns=4000 + step * np.arange(8))
    assert_allclose(load(tmp_path, with_columns(spectra, oil=NAMES)).features, spectra)


@pytest.mark.parametrize("mark", ", ")
@pytest.mark.parametrize("header", [False, True])
def test_a_text_file_of_ids_and_labels(tmp_path, mark, header):
    files = [f"img_{i}.png" for i in STEPS]
    pairs = pd.DataFrame({"file": files, "label": NAMES})[::-1]
    pairs.to_csv(tmp_path / "labels.txt", sep=mark, index=False, header=header)
    text = with_columns(FRAME.drop(columns="label"), file=files)
    assert_array_equal(load(tmp_path, text, labels=tmp_path / "labels.txt").labels, NAMES)


def test_labels_of_several_words_are_not_split(tmp_path):
    names = [f"{a}{b} {'cat' if a == 'a' else 'dog'}" for a in "abcdef" for b in "uvwxyz"]
    (tmp_path / "labels.txt").write_text("\n".join(names))
    assert load(tmp_path, CLEAN, labels=tmp_path / "labels.txt").labels.tolist() == names


def test_labels_in_a_json_list(tmp_path):
    pd.Series(NAMES).to_json(tmp_path / "labels.json", orient="values")
    assert_array_equal(load(tmp_path, CLEAN, labels=tmp_path / "labels.json").labels, NAMES)


def test_as_many_numbers_as_expected_are_matched_by_place(tmp_path):
    rows = np.c_[ROWS, 45000 + STEPS**2 % 17]
    text = pd.DataFrame(rows).to_csv(index=False, header=False)
    assert_allclose(rows_of(tmp_path, text, *"abcde").features, rows)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "shift_jis"])
def test_other_encodings_are_named(tmp_path, encoding):
    bank = load(tmp_path, CLEAN.replace("NA", "§").encode(encoding), encoding=encoding)
    assert bank.classes.tolist() == ["§", "007", "7"]


def test_one_label_in_two_spellings(tmp_path):
    bank = load(tmp_path, with_columns(label=["1", "1.0", "01"] * 12))
    assert (bank.classes.tolist(), bank.counts.tolist()) == (["1", "01"], [24, 12])
    assert len(load(tmp_path, with_columns(label=["é a", "e\u0301\xa0a"] * 18)).classes) == 1


def rows_of(tmp_path, text, *columns, **options):
    (tmp_path / "rows.csv").write_text(text)
    return as_rows(tmp_path / "rows.csv", columns or None, **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1.5,2\n", [[1.5, 2]]),
        ("1.5,2.5\n", [[1.5, 2.5]]),
        ('"a" "b" "name"\n"1" 1.5 2 "x, y"\n"2" 3 4.5 "y, z"\n', [[1.5, 2], [3, 4.5]]),
        ("1.5,2.5,class\n3.5,4.5,class\n", [[1.5, 2.5], [3.5, 4.5]]),
        ("NO,Val,label\n1.5,2.5,a\n", [[1.5, 2.5]]),
        ("0,0,0,0\n1.5,2,3,4\n", [[0, 0, 0, 0], [1.5, 2, 3, 4]]),
        ("0,1,3,4\n1.5,2,3,4\n,,,\n", [[1.5, 2, 3, 4]]),
        ("a,label,b\n1.5,0,2\n", [[1.5, 2]]),
        ('embedding\n"[1.5, 2]"\n"[3, 4]"\n\n', [[1.5, 2], [3, 4]]),
        ("embedding\n[1.5 2]\n[3 4]\n", [[1.5, 2], [3, 4]]),
        ("embedding\n[1.5, 2]\n[3, 4]\n", [[1.5, 2], [3, 4]]),
        (f'id,embedding\n7,"{[1 / 3] * 8192}"\n', [[1 / 3] * 8192]),
    ],
    ids=itertools.count(),
)
def test_rows_to_predict_on(tmp_path, text, expected):
    assert rows_of(tmp_path, text).features.tolist() == expected


@pytest.mark.parametrize(
    "text",
    [
        "a,b\n1.5,2\n,\n3,4\n",
        "1.5,2\n,\n3,4.5\n",
        'v\n"[1, 2]"\n\n"[3, 4]"\n',
        "a,b,label\n1.5,2,x\n,,\n3,4,x",
    ],
    ids=itertools.count(),
)
def test_an_empty_row_does_not_shift_the_later_ones(tmp_path, text):
    with pytest.raises(ValueError, match="data row 2 is empty"):
        rows_of(tmp_path, text)


def test_a_first_row_that_may_be_a_header(tmp_path):
    text = "3,7\n1.5,2.5\n"
    with pytest.raises(ValueError, match=r"3, 7, may be a header or data.*--no-header"):
        rows_of(tmp_path, text)
    assert [len(rows_of(tmp_path, text, header=x).features) for x in (True, False)] == [1, 2]


def test_known_columns_are_matched_by_name(tmp_path):
    text = "ID,Petal Width,score,SEPAL.LENGTH\n007,1.5,9.5,2.5\n"
    rows = rows_of(tmp_path, text, "sepal_length", "petal_width")
    assert (rows.features.tolist(), rows.ids.tolist()) == ([[2.5, 1.5]], ["007"])
    with pytest.raises(ValueError, match="lack the columns 'height'"):
        rows_of(tmp_path, text, "sepal_length", "height")
    with pytest.raises(ValueError, match="'f2', 'f3' beyond the 2 expected"):
        rows_of(tmp_path, CLEAN, "f0", "f1")


@pytest.mark.parametrize("header", [True, False])
def test_a_training_file_with_numbered_labels_can_be_predicted_on(tmp_path, header):
    text = pd.DataFrame(np.c_[ROWS, STEPS // 12]).to_csv(index=False, header=header)
    assert_allclose(rows_of(tmp_path, text, *load(tmp_path, text).columns).features, ROWS)


def test_tables_of_text(tmp_path):
    path = tmp_path / "text.csv"
    path.write_text('id;text;intent\n007;1,5;a\n8;"b; ""c""";a\n9;1e3;b\n10;NA;b\n')
    table = read_table(path)
    assert table["text"].to_pylist() == ["1,5", 'b; "c"', "1e3", "NA"]
    assert read_annotations(table, "text") == (list("aabb"), ["007", "8", "9", "10"])
    path.write_text("text\nwell, yes\nno, thanks\n")
    assert read_table(path).to_pydict() == {"text": ["well, yes", "no, thanks"]}


@pytest.mark.parametrize("seed", range(60))
def test_random_dialects(tmp_path, seed):
    random = np.random.default_rng(seed)
    shape = random.choice([2, 5, 40]), random.choice([2, 4, 30])
    rows = [random.normal(size=shape), random.integers(256, size=shape)][seed % 2]
    frame = pd.DataFrame(rows).add_prefix(random.choice(["", "f"]))
    frame.insert(random.choice([0, shape[1]]), "label", "cat")
    separator = random.choice([*",;|\t "])
    decimal = random.choice([*".,"]) if separator == ";" else "."
    text = frame.to_csv(index=False, sep=separator, decimal=decimal, header=seed % 3 > 0)
    assert_allclose(rows_of(tmp_path, text).features, rows)
