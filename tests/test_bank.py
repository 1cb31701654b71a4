"""Input forms, files and bad input."""

import numpy as np
import pytest
import torch
from oracles import make_bank

import fastproto as fp
from fastproto.data.labels import respell_labels

GRID = (make_bank(6, 20, 5) * 8).round()  # exact in every type
ROWS, LABELS = GRID.flatten(0, 1), np.arange(6).repeat(20)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


FORMS = {
    "numpy": (GRID.numpy(),),
    "lists": (GRID.tolist(),),
    "list of tensors": (list(GRID),),
    "labelled": (ROWS, torch.from_numpy(LABELS)),
    "a column of labels": (ROWS, LABELS[:, None]),
    "labels in lists of one": (ROWS, LABELS[:, None].tolist()),
    "pooled to one token": (ROWS[:, None], LABELS),
    "pooled to one pixel": (ROWS[..., None, None], LABELS),
    "objects": (np.fromiter(ROWS.numpy(), object), LABELS),
    "string labels": (ROWS.numpy(), [f"class {c}" for c in LABELS]),
    "mixed labels": (ROWS, [[1, "1", 2, "2", (1, 2), "x"][c] for c in LABELS]),
    "interleaved": (GRID.transpose(0, 1).flatten(0, 1), np.tile([5, 3, 9, 0, 1, 7], 20)),
    "mapping": ({f"c{9 - c}": rows for c, rows in enumerate(GRID)},),
    "mapping of lists": ({c: list(rows.numpy()) for c, rows in enumerate(GRID)},),
    "mixed types": ({c: rows.half() if c % 2 else rows.long() for c, rows in enumerate(GRID)},),
    "bank": (fp.FeatureBank(ROWS, LABELS),),
    "column major": (np.asfortranarray(ROWS), LABELS),
    "sliced rows": (torch.cat([GRID, GRID], 1)[:, :20],),
    "negative strides": (GRID.numpy()[..., ::-1],),
    "big endian": (GRID.numpy().astype(">f4"),),
    "read only": (read_only(GRID.numpy()),),
    "large integers": (GRID.long() + 2**40,),
    "uint16": ((GRID.numpy() + 100).astype(np.uint16),),
    **{str(t): (GRID.to(t),) for t in (torch.half, torch.bfloat16, torch.double, torch.int8)},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(form):
    result, expected = fp.evaluate(*FORMS[form], episodes=40), fp.evaluate(GRID, episodes=40)
    np.testing.assert_array_equal(result.per_episode, expected.per_episode)
    np.testing.assert_allclose(result.loss, expected.loss, rtol=1e-5)


@pytest.mark.gpu
def test_cupy_arrays_stay_on_the_gpu():
    cupy = pytest.importorskip("cupy")
    result = fp.evaluate(cupy.asarray(ROWS.numpy()), cupy.asarray(LABELS), episodes=40)
    assert "cuda" in result.backend
    np.testing.assert_array_equal(result.accuracy, fp.evaluate(GRID, episodes=40).accuracy)


def test_bank_describes_itself():
    bank = fp.FeatureBank(ROWS[:5], ["b", "a", "b", "c", "b"])
    assert (bank.classes.tolist(), bank.counts.tolist()) == (["b", "a", "c"], [3, 1, 1])
    assert bank.labels.tolist() == ["b", "a", "b", "c", "b"]
    assert repr(bank) == "FeatureBank(5 rows, 3 classes, D=5, float32 on cpu)"
    large = bank.drop_small_classes(2)
    assert torch.equal(large.features, ROWS[[0, 2, 4]])
    assert large.labels.tolist() == ["b"] * 3


def test_dropping_small_classes_keeps_the_row_numbers():
    labels = np.concatenate([[99, 99], LABELS[2:]])
    with pytest.raises(ValueError, match=r"needs 3 rows.*class 99 has 2.*drop_small_classes\(3\)"):
        fp.evaluate(ROWS, labels, shots=2)
    result = fp.evaluate(fp.FeatureBank(ROWS, labels).drop_small_classes(3), shots=2, episodes=200)
    assert set(result.indices.query.ravel()) == set(range(2, 120))


@pytest.fixture
def split_file(tmp_path):
    path = tmp_path / "bank.npz"
    split = ["train", "test", "train", "test", "test", "val"]
    names = ["ant", "crane", "bee", "crane", "dog", "eel"]
    np.savez(path, features=ROWS.half().numpy(), labels=LABELS, class_names=names, split=split)
    return path


def test_a_recorded_split_is_scored_on_its_test_classes(split_file):
    result = fp.evaluate(split_file, episodes=50)
    assert set(LABELS[result.indices.query.ravel()]) == {1, 3, 4}
    assert "3 of 3 test classes" in str(result)
    assert fp.evaluate(str(split_file), split="train", episodes=5).ways == 2
    assert "2 of 2 train classes" in str(
        fp.evaluate(fp.load(split_file).select("train"), episodes=5)
    )
    assert "5 of 6 classes" in str(fp.evaluate(split_file, split="all", episodes=5))
    with pytest.raises(ValueError, match=r"no 'novel' classes.*'train', 'val', 'test', 'all'"):
        fp.evaluate(split_file, split="novel")


@pytest.mark.parametrize("part", ["all", "test"])
def test_saved_banks_come_back_whole(split_file, tmp_path, part):
    bank = fp.load(split_file).select(part)
    bank.save(tmp_path / "copy.npz")
    copy = fp.load(tmp_path / "copy.npz")
    assert torch.equal(copy.features, bank.features)
    assert (copy.labels.tolist(), copy.split) == (bank.labels.tolist(), bank.split)
    assert copy.counts.tolist() == bank.counts.tolist()


@pytest.mark.parametrize("labels", [LABELS, None], ids=["labelled", "unlabelled"])
def test_ids_the_model_and_class_embeddings_are_saved(tmp_path, labels):
    ids, vectors = [f"{row}.jpg" for row in range(120)], dict(enumerate(GRID[:, 0]))
    bank = fp.FeatureBank(ROWS, labels, ids=ids, model="org/net", class_embeddings=vectors)
    bank.save(tmp_path / "bank.npz")
    copy = fp.load(tmp_path / "bank.npz")
    assert (copy.ids.tolist(), copy.model, copy.has_labels) == (ids, "org/net", labels is not None)
    assert torch.equal(copy.features, ROWS)
    assert {k: v.tolist() for k, v in copy.class_embeddings.items()} == dict(
        enumerate(GRID[:, 0].tolist())
    )


def test_ids_follow_their_rows():
    bank = fp.FeatureBank(ROWS[:5], list("babcb"), ids=[10, 11, 12, 13, 14])
    assert bank.drop_small_classes(2).ids.tolist() == [10, 12, 14]
    with pytest.raises(ValueError, match=r"ids must have shape \[120\]"):
        fp.FeatureBank(ROWS, LABELS, ids=[1])


def test_an_unlabelled_bank_takes_labels_later():
    result = fp.evaluate(fp.FeatureBank(ROWS), LABELS, episodes=40)
    np.testing.assert_array_equal(result.per_episode, fp.evaluate(GRID, episodes=40).per_episode)


def test_a_pool_from_another_model_is_refused():
    bank, pool = fp.FeatureBank(GRID[:, :10], model="a"), fp.FeatureBank(GRID[:, 10:], model="b")
    with pytest.raises(ValueError, match="query_pool came from the model 'b'"):
        fp.evaluate(bank, query_pool=pool)


@pytest.mark.parametrize(
    ("labels", "known", "expected"),
    [
        (["1.0", "2.00", "007", "4"], ["7", "2", "1"], ["1", "2", "007", "4"]),
        ([1, 3], ["1", "2"], ["1", "3"]),
        (["1", "3.0", "1.5"], [1, 2], [1, 3, "1.5"]),
        (["1.000000e+00", "TRUE"], ["1", "True"], ["1", "True"]),
        (["1.0", "1.10"], ["1", "1.0", "1.1"], ["1.0", "1.10"]),
    ],
)
def test_one_label_in_several_spellings(labels, known, expected):
    assert respell_labels(np.array(labels), np.array(known)).tolist() == expected


def test_a_failed_save_keeps_the_old_file(split_file, monkeypatch):
    bank, before = fp.load(split_file), split_file.read_bytes()

    def fill_the_disk(file, **arrays):
        file.write(b"half")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        bank.save(split_file)
    assert split_file.read_bytes() == before
    assert list(split_file.parent.iterdir()) == [split_file]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"labels": LABELS}, "features were not found"),
        ({"features": ROWS}, "have no labels"),
        ({"features": ROWS, "labels": LABELS, "class_names": ["a"]}, "class_names"),
        ({"features": ROWS, "labels": LABELS, "split": ["novel"] * 6}, "'novel'"),
        ({"features": np.array([print]), "labels": LABELS}, "cannot be read"),
    ],
)
def test_bad_files(tmp_path, arrays, message):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        fp.evaluate(tmp_path / "bad.npz")


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16, torch.float, torch.double])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_rows_that_are_not_finite_are_named(device, dtype, value):
    rows = ROWS.to(device, dtype, copy=True)
    rows[7, 0] = rows[119, 4] = value
    with pytest.raises(ValueError, match="NaN or infinite values in 2 of 120 rows: rows 7, 119"):
        fp.FeatureBank(rows, LABELS)


def test_rows_spoiled_after_the_check_are_named():
    rows = ROWS.clone()
    bank = fp.FeatureBank(rows, LABELS)
    rows[3, 1] = np.nan
    with pytest.raises(ValueError, match="row 3"):
        fp.evaluate(bank, episodes=50)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((ROWS,), ValueError, "have no labels; give them with labels="),
        ((GRID, LABELS), ValueError, r"got shape \[6, 20, 5\] with labels"),
        ((ROWS, LABELS[1:]), ValueError, "120 rows, but there are 119 labels"),
        ((ROWS, LABELS[None]), ValueError, r"labels must have shape \[n\]"),
        ((ROWS, [[c, c] for c in LABELS]), TypeError, "one integer or string a row"),
        ((ROWS, [None, *LABELS[1:]]), ValueError, "missing.*rows 0"),
        ((ROWS, np.where(LABELS == 5, np.nan, LABELS)), ValueError, "missing.*rows 100, 101"),
        ((ROWS, np.zeros(120, int)), ValueError, "two classes or more"),
        ((GRID[:, :, :0],), ValueError, "empty"),
        (({},), ValueError, "empty"),
        (({"a": GRID[0], "b": GRID[1, :, :4]},), ValueError, r"\['b'\] has width 4"),
        (({"a": GRID[0], "b": []},), ValueError, r"\['b'\] must have shape"),
        (([[[1.0]], [[1.0], [2.0]]],), ValueError, "not a rectangular array"),
        ((GRID.to(torch.complex64),), TypeError, "real numbers"),
        ((np.full((2, 2, 2), "a"),), TypeError, "floats or integers"),
        ((None,), TypeError, "NoneType"),
        ((GRID.double() * 1e200,), ValueError, "rescale"),
        ((GRID.double() * 1e-200,), ValueError, "rescale"),
        ((GRID.long() + 2**60,), ValueError, "do not fit in float64"),
        ((fp.FeatureBank(GRID), LABELS), ValueError, "has its own"),
        (("no such file.npz",), OSError, "no such file.npz"),
    ],
)
def test_bad_features_and_labels(arguments, error, message):
    with pytest.raises(error, match=message):
        fp.evaluate(*arguments)
