"""Every format and layout gives the same bank, and no file runs code."""

import collections
import io
import json
import os
import pickle
import sys
import zipfile

import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest
import safetensors.torch
import scipy.io
import torch
from numpy.testing import assert_array_equal
from oracles import make_bank

import fastproto as fp
from fastproto.data.inputs import as_rows

GRID = make_bank(3, 6, 4)
ROWS, CODES = GRID.flatten(0, 1).numpy(), np.arange(3).repeat(6)
NAMES = np.array(["NA", "007", "7"])[CODES]
BY_CLASS = collections.defaultdict(list, {np.int64(9 - c): list(GRID[c].numpy()) for c in range(3)})


def write_hdf5(path, **arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def pickled(value, protocol=None):
    return lambda path: path.write_bytes(pickle.dumps(value, protocol))


def padded(array):
    return np.concatenate([array, np.zeros_like(array[:5])])


FRAME = pd.DataFrame({"n_tokens": np.arange(18) % 5, "embedding": ROWS.tolist(), "label": NAMES})
WRITERS = {
    "one token.npz": lambda path: np.savez(path, embeddings=ROWS[:, None], labels=CODES[:, None]),
    "labelled grid.npz": lambda path: np.savez(path, features=GRID, labels=CODES.reshape(3, 6)),
    "named grid.npz": lambda path: np.savez(path, features=GRID, labels=["a", "b", "c"]),
    "two kinds.npz": lambda path: np.savez(
        path, features=ROWS, labels=CODES, name_features=GRID[0]
    ),
    "columns.npz": lambda path: np.savez(path, X=ROWS, Y=CODES[:, None]),
    "vectors.npz": lambda path: np.savez(
        path, embedding=np.fromiter(ROWS, object), bbox=ROWS * 2, y=CODES
    ),
    "nested.h5": lambda path: write_hdf5(path, **{"data/features": ROWS, "data/labels": CODES}),
    "doubles.mat": lambda path: scipy.io.savemat(path, {"X": ROWS, "Y": CODES[:, None] * 1.0}),
    "chars.mat": lambda path: scipy.io.savemat(path, {"features": ROWS, "labels": NAMES}),
    "cells.mat": lambda path: scipy.io.savemat(path, {"fea": ROWS, "gnd": NAMES.astype(object)}),
    "struct.mat": lambda path: scipy.io.savemat(path, {"data": {"X": ROWS, "y": CODES}}),
    "polars.arrow": pl.DataFrame(
        {"v": ROWS, "y": pl.Series(NAMES, dtype=pl.Categorical)}
    ).write_ipc,
    "stacked.csv": pd.DataFrame(np.c_[ROWS, CODES].astype(float)).to_csv,
    "comment.txt": lambda path: np.savetxt(path, np.c_[ROWS, CODES], header="my embeddings"),
    "records.pkl": pickled(FRAME.to_dict("records")),
    "lines.jsonl": lambda path: FRAME.to_json(
        path, orient="records", lines=True, double_precision=15
    ),
    "records.json": lambda path: path.write_text(json.dumps(FRAME.to_dict("records"))),
    "table.feather": FRAME.to_feather,
    "table.csv.gz": FRAME.to_csv,
    "json text.parquet": FRAME.assign(embedding=FRAME.embedding.map(json.dumps)).to_parquet,
    "nested.parquet": FRAME.assign(embedding=ROWS[:, None].tolist()).to_parquet,
    "savetxt.txt": lambda path: np.savetxt(path, np.c_[ROWS, CODES]),
    "headed.txt": lambda path: np.savetxt(path, np.c_[CODES, ROWS], header="label a b c d"),
    "named.npz": lambda path: np.savez_compressed(path, X=ROWS, y=NAMES, ids=np.arange(18)),
    "objects.npz": lambda path: np.savez(path, embeddings=ROWS, intent=NAMES.astype(object)),
    "by class.npz": lambda path: np.savez(path, x=GRID[0], y=GRID[1], z=GRID[2]),
    "grid.npy": lambda path: np.save(path, GRID),
    "dict.pt": lambda path: torch.save({"features": GRID.flatten(0, 1), "labels": NAMES}, path),
    "pair.pth": lambda path: torch.save((GRID.flatten(0, 1), NAMES.tolist()), path),
    "defaultdict.pt": lambda path: torch.save(BY_CLASS, path),
    "easy.pt1": lambda path: torch.save(GRID, path, _use_new_zipfile_serialization=False),
    "named.safetensors": lambda path: safetensors.torch.save_file(
        {"embeddings": GRID.flatten(0, 1), "labels": torch.from_numpy(CODES)}, path
    ),
    "strings.h5": lambda path: write_hdf5(path, features=ROWS, labels=NAMES.astype("S")),
    "novel.hdf5": lambda path: write_hdf5(
        path, all_feats=padded(ROWS), all_labels=padded(CODES), count=[18]
    ),
    "ptmap.plk": pickled(BY_CLASS, 2),
    "ptmap5.pkl": pickled(BY_CLASS, 5),
    "simpleshot.plk": pickled([ROWS.mean(0), -1, BY_CLASS, BY_CLASS], 4),
    "easyfsl.pickle": pickled(
        {"a": GRID[0], "b": np.asfortranarray(GRID[1]), "c": GRID[2].numpy().astype(">f4")}
    ),
    "easyfsl.parquet.gzip": lambda path: pd.DataFrame(
        {"embedding": list(ROWS), "class_name": NAMES}
    ).to_parquet(path, compression="gzip", row_group_size=7),
    "wide.parquet": lambda path: (
        pd.DataFrame(ROWS, np.arange(18) // 2, list("abcd"))
        .assign(label=pd.Categorical(NAMES))
        .rename_axis("visit")
        .to_parquet(path)
    ),
    "e[1].csv": lambda path: pd.DataFrame(ROWS).assign(label=NAMES).to_csv(path),
}


def assert_is_the_bank(bank):
    assert_array_equal(bank.features.float(), ROWS)
    assert bank.counts.tolist() == [6, 6, 6]


@pytest.mark.parametrize("name", WRITERS)
def test_formats_and_layouts(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_is_the_bank(fp.load(tmp_path / name))


@pytest.mark.parametrize("name", WRITERS)
def test_a_truncated_file_is_refused(tmp_path, name):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 4 // 7])
    with pytest.raises(ValueError, match="cannot be read"):
        fp.load(path)


LABEL_WRITERS = {
    "labels.npy": lambda path: np.save(path, NAMES),
    "objects.npy": lambda path: np.save(path, NAMES.astype(object)),
    "labels.txt": lambda path: path.write_bytes("\r\n".join([*NAMES, ""]).encode("utf-8-sig")),
    "column.npy": lambda path: np.save(path, NAMES[:, None]),
    "labels.npz": lambda path: np.savez(path, labels=NAMES),
    "labels.parquet": FRAME.to_parquet,
    "two columns.csv": lambda path: path.write_text(
        "\n".join(f"{r}.jpg,{x}" for r, x in enumerate(NAMES))
    ),
    "bare.csv": lambda path: path.write_text("\n".join(NAMES)),
    "headed.csv": lambda path: path.write_text("\n".join(["intent", *NAMES])),
    "table.tsv": lambda path: pd.DataFrame({"text": ROWS[:, 0], "intent": NAMES}).to_csv(
        path, sep="\t"
    ),
}


@pytest.mark.parametrize("name", LABEL_WRITERS)
def test_npy_is_mapped_and_takes_labels_from_a_second_file(tmp_path, name):
    np.save(tmp_path / "rows.npy", ROWS)
    LABEL_WRITERS[name](tmp_path / name)
    bank = fp.load(tmp_path / "rows.npy", tmp_path / name)
    assert_is_the_bank(bank)
    assert_array_equal(bank.labels, NAMES)
    np.load(tmp_path / "rows.npy", mmap_mode="r+")[0, 0] = 99
    assert bank.features[0, 0] == 99
    with pytest.raises(ValueError, match=r"no labels.*--labels"):
        fp.evaluate(tmp_path / "rows.npy")


@pytest.mark.parametrize("index", [False, True])
def test_labels_saved_from_a_series_with_no_name(tmp_path, index):
    np.save(tmp_path / "rows.npy", ROWS)
    pd.Series(CODES).to_csv(tmp_path / "labels.csv", index=index)
    assert_is_the_bank(fp.load(tmp_path / "rows.npy", tmp_path / "labels.csv"))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("suffix", [".pkl", ".pt", ".npy", ".npz"])
def test_no_code_runs(tmp_path, suffix):
    path, trap = tmp_path / f"file{suffix}", Trap(tmp_path / "ran")
    {
        ".pkl": pickled({"features": trap}),
        ".pt": lambda path: torch.save({"features": trap}, path),
        ".npy": lambda path: np.save(path, np.array([trap])),
        ".npz": lambda path: np.savez(path, features=ROWS, labels=np.array([trap])),
    }[suffix](path)
    with pytest.raises(ValueError, match=r"mkdir, but only arrays"):
        fp.load(path)
    assert not trap.path.exists()


def test_declared_sizes_beyond_memory_are_refused(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (10**9, 10**4)}
    )
    with zipfile.ZipFile(tmp_path / "big.npz", "w") as archive:
        archive.writestr("features.npy", header.getvalue())
    with pytest.raises(ValueError, match="declares 40,000,000,000,000 bytes"):
        fp.load(tmp_path / "big.npz")
    with h5py.File(tmp_path / "big.h5", "w") as file:
        file.create_dataset("features", (10**9, 10**4), "f4", chunks=(10, 10))
    torch.save(torch.zeros(1, 1, 4).expand(10**7, 10**6, 4), tmp_path / "big.pt")
    for name in ("big.h5", "big.pt"):
        with pytest.raises(ValueError, match="GB is available"):
            fp.load(tmp_path / name)


def test_ambiguous_arrays_are_listed(tmp_path):
    np.savez(tmp_path / "two.npz", early=ROWS * 2, late=ROWS, coarse=CODES // 2, fine=CODES)
    with pytest.raises(ValueError, match=r"'early', 'late'.*feature_columns"):
        fp.load(tmp_path / "two.npz")
    with pytest.raises(ValueError, match=r"'coarse', 'fine'.*label_column"):
        fp.load(tmp_path / "two.npz", feature_columns="late")
    assert_is_the_bank(fp.load(tmp_path / "two.npz", feature_columns="late", label_column="Fine"))


def test_a_missing_reader_names_its_install_command(tmp_path, monkeypatch):
    WRITERS["strings.h5"](tmp_path / "bank.h5")
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="pip install h5py"):
        fp.load(tmp_path / "bank.h5")


def test_an_unknown_suffix_lists_the_known_ones(tmp_path):
    (tmp_path / "bank.xlsx").touch()
    with pytest.raises(ValueError, match=r"not one of \.npz.*\.csv"):
        fp.load(tmp_path / "bank.xlsx")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"embeddings": np.tile(ROWS[:, None], (1, 5, 1)), "labels": CODES}, "5 vectors for each"),
        ({"hidden": np.tile(ROWS[:, None], (1, 5, 1)), "intent": NAMES}, "5 vectors for each"),
        ({"features": ROWS, "labels": np.eye(3)[CODES], "fold": CODES}, "'labels' must hold one"),
        ({"embeddings": NAMES, "logits": ROWS, "labels": CODES}, "'embeddings' must have shape"),
    ],
    ids=range(4),
)
def test_named_arrays_are_never_passed_over(tmp_path, arrays, message):
    np.savez(tmp_path / "bank.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        fp.load(tmp_path / "bank.npz")


def test_tokens_are_not_taken_for_rows_to_predict_on(tmp_path):
    np.savez(tmp_path / "bank.npz", embeddings=np.tile(ROWS[:, None], (1, 5, 1)), labels=CODES)
    with pytest.raises(ValueError, match="5 vectors for each"):
        as_rows(tmp_path / "bank.npz")


IDS, ORDER = np.arange(18) * 3 + 100, np.random.default_rng(0).permutation(18)
KEYED = pd.DataFrame({"id": IDS, "label": NAMES}).iloc[ORDER]
JOINED = {
    "shuffled.csv": lambda path: KEYED.to_csv(path, index=False),
    "headerless.csv": lambda path: KEYED.to_csv(path, index=False, header=False),
    "tabs.txt": lambda path: KEYED.to_csv(path, index=False, header=False, sep="\t"),
    "other names.tsv": lambda path: KEYED.set_axis(["clip", "bird"], axis=1).to_csv(path, sep="\t"),
    "more rows.parquet": pd.concat([KEYED, KEYED.assign(id=IDS + 1)]).to_parquet,
    "floats.csv": KEYED.astype({"id": float}).to_csv,
    "arrays.npz": lambda path: np.savez(path, ids=IDS[ORDER], labels=NAMES[ORDER]),
}


@pytest.mark.parametrize("name", JOINED)
def test_a_labels_file_is_joined_by_id(tmp_path, name):
    pd.DataFrame(ROWS).assign(ID=IDS).to_csv(tmp_path / "rows.csv", index=False)
    np.savez(tmp_path / "rows.npz", features=ROWS, ids=IDS)
    JOINED[name](tmp_path / name)
    for rows in ("rows.csv", "rows.npz"):
        bank = fp.load(tmp_path / rows, tmp_path / name, groups=tmp_path / name)
        assert bank.labels.tolist() == bank.groups.tolist() == NAMES.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (KEYED.replace({"id": {100: 1}}).to_csv(), "lacks the features' ids '100'"),
        (KEYED.replace({"id": {100: 103}}).to_csv(), "has '103' twice"),
        ("\n".join(["intent", *NAMES[1:]]), "may be a header"),
        ("\n".join(["7", *NAMES]), "19 labels, but the features have 18 rows"),
        (KEYED[["id"]].to_csv(index=False), "labels were not found"),
    ],
    ids=range(5),
)
def test_labels_that_cannot_be_matched(tmp_path, text, message):
    np.savez(tmp_path / "rows.npz", features=ROWS, ids=IDS)
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        fp.load(tmp_path / "rows.npz", tmp_path / "labels.csv")
