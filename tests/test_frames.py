"""Tables in memory follow the rule for files."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from numpy.testing import assert_array_equal
from oracles import make_bank

import fastproto as fp
from fastproto.data.inputs import as_rows

ROWS = make_bank(3, 12, 4).flatten(0, 1).numpy()
CODES = np.arange(3).repeat(12)
NAMES = np.array(["ant", "bee", "cat"])[CODES]
VECTORS = pd.DataFrame({"n_tokens": CODES * 5 % 2, "embedding": list(ROWS), "label": NAMES})
WIDE = pd.DataFrame(ROWS, columns=list("abcd"))

FORMS = {
    "pandas": (VECTORS,),
    "polars": (pl.from_pandas(VECTORS),),
    "polars arrays": (pl.DataFrame({"v": ROWS, "y": pl.Series(NAMES, dtype=pl.Categorical)}),),
    "arrow": (pa.table(VECTORS),),
    "record batch": (pa.record_batch(VECTORS),),
    "records": (VECTORS.to_dict("records"),),
    "tensors": (VECTORS.assign(embedding=list(torch.from_numpy(ROWS)[:, None])),),
    "text": (VECTORS.assign(embedding=[*map(str, ROWS.tolist())]),),
    "a named column": (VECTORS.assign(bug=NAMES, label="x"), "bug"),
    "pandas column": (VECTORS.embedding, VECTORS.label),
    "polars column": (pl.Series(ROWS.tolist()), pl.Series(NAMES)),
    "arrow column": (pa.table(VECTORS)["embedding"], pa.table(VECTORS)["label"]),
    "wide": (WIDE.assign(label=pd.Categorical(NAMES), id=range(36)),),
    "wide, with labels apart": (WIDE, VECTORS[["label"]]),
    "wide polars": (pl.from_pandas(WIDE.assign(id=range(36), label=CODES)), NAMES),
    "nullable": (WIDE.astype("Float32"), NAMES),
    "MultiIndex": (
        WIDE.assign(label=NAMES, m=CODES % 2, k=np.arange(36) % 5).set_index(["m", "k"]),
    ),
    "labels in the index": (WIDE.assign(label=NAMES).set_index("label"),),
    "joined": (WIDE.assign(id=range(36)), pd.DataFrame({"id": range(36), "y": NAMES})[::-1]),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_table_gives_the_same_bank(form):
    bank = fp.FeatureBank(*FORMS[form])
    assert_array_equal(bank.features.float(), ROWS)
    assert_array_equal(bank.labels, NAMES)


def test_hugging_face_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"embedding": ROWS, "label": NAMES})
    data = data.class_encode_column("label").select(range(35, -1, -1))
    data.save_to_disk(tmp_path)
    for given in (data, data.with_format("torch"), next(tmp_path.glob("*.arrow"))):
        bank = fp.load(given)
        assert_array_equal(bank.features, ROWS[::-1])
        assert_array_equal(bank.labels, NAMES[::-1])
    assert_array_equal(fp.FeatureBank(data["embedding"], data["label"]).labels, CODES[::-1])
    with pytest.raises(TypeError, match=r"splits \['train'\]"):
        fp.load(datasets.DatasetDict(train=data))


def test_hugging_faces_class_names_in_parquet(tmp_path):
    info = {"features": {"label": {"names": ["ant", "bee", "cat"], "_type": "ClassLabel"}}}
    table = pa.table(VECTORS.assign(label=CODES))
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps({"info": info})}),
        tmp_path / "a.pq",
    )
    assert_array_equal(fp.load(tmp_path / "a.pq").labels, NAMES)


def test_numbers_with_their_labels_apart_are_all_features_in_their_order():
    frame = WIDE.set_axis(["f3", "f2", "f1", "f0"], axis=1).assign(
        year=2020 + CODES, tall=CODES > 1
    )
    for given in (frame, pl.from_pandas(frame)):
        assert_array_equal(fp.FeatureBank(given, NAMES).features, frame.to_numpy(float))


def test_a_plain_dataframe_is_read_in_place():
    assert np.shares_memory(as_rows(WIDE).features.numpy(), WIDE.to_numpy())


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_a_pool_is_matched_by_name(convert):
    support, pool = WIDE[::2], WIDE[1::2]
    options = {"shots": 2, "episodes": 20}
    expected = fp.evaluate(ROWS[::2], NAMES[::2], query_pool=(ROWS[1::2], NAMES[1::2]), **options)
    pool = pool[list("dbca")].rename(columns=str.upper)
    for given in ((convert(pool), NAMES[1::2]), convert(pool.assign(label=NAMES[1::2], t=0.5))):
        result = fp.evaluate(convert(support), NAMES[::2], query_pool=given, **options)
        assert_array_equal(result.loss, expected.loss)
    with pytest.raises(ValueError, match="lack the columns 'a'"):
        fp.evaluate(support, NAMES[::2], query_pool=(pool.rename(columns={"A": "e"}), NAMES[1::2]))


def test_an_error_says_how_to_choose_in_memory():
    with pytest.raises(ValueError, match=r"fastproto.load\(table, label_column=...\)"):
        fp.evaluate(VECTORS.assign(category="x"))
