"""Sentences from files and from memory, against sentence-transformers' own `encode`."""

import json
import shutil
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from training.pictures import patterns
from typer.testing import CliRunner

import fastproto as fp
from fastproto.cli import app
from fastproto.embedding.inputs import is_raw, read_inputs

hf = pytest.importorskip("transformers")
st = pytest.importorskip("sentence_transformers")

TEXTS = ["wake me at 7", 'say "hi", then\nstop', "NA", "wake me at 7"]
CSV = """id,Text,label
007,wake me at 7,set_alarm
8,"say ""hi"", then
stop",chat
9,NA,chat
10,wake me at 7,set_alarm
"""


def assert_encodes(found, source, texts, **options):
    expected = st.SentenceTransformer(str(source), device="cpu").encode(texts, **options)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


def command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)])


@pytest.mark.parametrize("kind", ["bert", "prompted"])
def test_texts_of_every_length_get_the_documented_vectors(kind, tiny, hardware):
    rng = np.random.default_rng(0)
    texts = [f"x{''.join(rng.choice(list('abc  '), n))}" for n in rng.integers(0, 90, 150)]
    bank = fp.embed(texts, tiny(kind), device=hardware)
    assert_encodes(bank.features, tiny(kind), texts)
    assert (bank.has_labels, bank.ids, bank.model) == (False, None, str(tiny(kind)))
    loaded = st.SentenceTransformer(str(tiny(kind)), device="cpu")
    with torch.device("meta"):
        again = fp.embed(texts, loaded, batch_size=7, device="cpu")
    torch.testing.assert_close(again.features, bank.features)
    assert again.model is None


def test_a_prompt_is_recorded_with_the_model(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny("prompted").parent)
    for prompt in ("", "it's (a): "):
        bank = fp.embed(TEXTS, tiny("prompted").name, prompt=prompt)
        assert_encodes(bank.features, tiny("prompted"), TEXTS, prompt=prompt)
        assert bank.model == f"{tiny('prompted')}(prompt={prompt!r})"
        assert torch.equal(fp.embed(TEXTS, bank.model).features, bank.features)
    e5 = shutil.copytree(tiny("bert"), tmp_path / "e5-small-v2")
    assert_encodes(fp.embed(TEXTS, e5).features, e5, TEXTS, prompt="query: ")


def test_a_table_becomes_a_bank_with_its_ids_and_class_names(tiny, tmp_path):
    (data := tmp_path / "texts.csv").write_text(CSV)
    arguments = "embed", data, "--model", tiny("prompted"), "--out", tmp_path / "bank.npz"
    assert "4 rows of 16 features in 2 classes" in command(*arguments).output
    bank = fp.load(tmp_path / "bank.npz")
    assert_encodes(bank.features, tiny("prompted"), TEXTS)
    assert (bank.ids.tolist(), bank.model) == (["007", "8", "9", "10"], str(tiny("prompted")))
    assert list(bank.class_embeddings) == bank.classes.tolist() == ["set_alarm", "chat"]
    assert_encodes([*bank.class_embeddings.values()], tiny("prompted"), ["set alarm", "chat"])
    assert "--overwrite" in command(*arguments).stderr
    assert "no labels" in command(*arguments, "--overwrite", "--no-labels").output


def test_numbered_classes_get_embeddings_only_from_given_texts(tiny):
    labels = [0, 1, 1, 0]
    assert fp.embed(TEXTS, tiny("bert"), labels=labels).class_embeddings is None
    bank = fp.embed(TEXTS, tiny("bert"), labels=labels, class_texts={1: "talk", "0": "alarm"})
    assert_encodes([bank.class_embeddings[x] for x in (0, 1)], tiny("bert"), ["alarm", "talk"])
    for texts, message in [({1: "talk"}, "no text for 0"), ({2: "x"}, "the data's labels")]:
        with pytest.raises(ValueError, match=message):
            fp.embed(TEXTS, tiny("bert"), labels=labels, class_texts=texts)


def test_every_kind_of_table_gives_the_same_texts(tmp_path):
    table = pa.table({"tweet": TEXTS, "label": ["a", "b", "b", "a"]})
    parquet.write_table(table, tmp_path / "t.parquet")
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, table.to_pylist())))
    for data in (table, table.to_pandas(), tmp_path / "t.parquet", tmp_path / "t.jsonl"):
        inputs = read_inputs(data)
        assert (inputs.items, inputs.labels) == (TEXTS, ["a", "b", "b", "a"])
    for data in (np.array(TEXTS), table.to_pandas()["tweet"], tuple(TEXTS)):
        assert read_inputs(data).items == TEXTS
    (tmp_path / "t.txt").write_text("text\ncafé, noir\n\n", "cp1252")
    assert read_inputs(tmp_path / "t.txt", encoding="cp1252").items == ["text", "café, noir"]
    with pytest.raises(ValueError, match="--encoding"):
        read_inputs(tmp_path / "t.txt")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("text,label\na,x\n ,y\n,y\n", "text is empty in rows 2, 3"),
        ('text\na\n""\nb\n', "text is empty in row 2"),
        ("text,label\na,x\nb,\n", "label"),
        ("title,abstract,label\na,b,x\n", "'title'.*'abstract'.*--text-column"),
        ("wake me up\nplay a song\n", "first row must hold the columns' names"),
        ("text,label\n", "no rows"),
    ],
)
def test_a_bad_table_is_refused_before_any_model_is_loaded(contents, message, tmp_path):
    (tmp_path / "t.csv").write_text(contents)
    with pytest.raises(ValueError, match=message):
        fp.embed(tmp_path / "t.csv", tmp_path / "no model")


def test_raw_data_is_told_from_features(tmp_path):
    files = {
        "texts.csv": ("id,text,score\n1,room 101,0.5\n", True),
        "texts.txt": ("call 911\n", True),
        "both.csv": ('text,embedding\nhello,"[0.1, 2e-3, -1, 4]"\n', False),
        "narrow.txt": ("1.0e+00 2.5e-01\n", False),
    }
    for name, (contents, expected) in files.items():
        (tmp_path / name).write_text(contents)
        assert is_raw(tmp_path / name, 4) == expected, name
    patterns(each=1).save(tmp_path / "images.npz")
    fp.FeatureBank(np.eye(4)).save(tmp_path / "bank.npz")
    assert [is_raw(tmp_path / name, 4) for name in ("", "images.npz", "bank.npz")] == [
        True,
        True,
        False,
    ]


def test_the_wrong_model_is_explained(tiny, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="reads text, but the data is images"):
        fp.embed(patterns(each=1), tiny("bert"))
    with pytest.raises(ValueError, match="reads images, but the data is text"):
        fp.embed(TEXTS, tiny("vit"))
    for missing in (tmp_path, tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match=r"model .* was not found"):
            fp.embed(TEXTS, missing)
    with pytest.raises(ValueError, match="4 texts, but 2 labels"):
        fp.embed(TEXTS, tiny("bert"), labels=["a", "b"])
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[embed\]"'):
        fp.embed(TEXTS, tiny("bert"))


def edited(source, folder, name, edit):
    path = shutil.copytree(source, folder) / name
    path.write_text(json.dumps(edit(json.loads(path.read_text()))))
    return folder


@pytest.mark.parametrize("kind", ["bert", "vit"])
def test_weights_that_are_missing_or_damaged_are_refused(kind, tiny, tmp_path):
    model = edited(
        tiny(kind), tmp_path / "m", "config.json", lambda x: x | {"num_hidden_layers": 2}
    )
    with pytest.raises(ValueError, match="features would be random"):
        fp.embed(TEXTS, model)
    (model / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="cannot be read"):
        fp.embed(TEXTS, model)


@pytest.mark.parametrize(
    ("kind", "name", "edit"),
    [
        (
            "bert",
            "config.json",
            lambda x: x | {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}},
        ),
        ("prompted", "modules.json", lambda x: [x[0] | {"type": "own.Own"}, *x[1:]]),
    ],
)
def test_a_models_own_code_is_never_run(kind, name, edit, tiny, tmp_path):
    model = edited(tiny(kind), tmp_path / "m", name, edit)
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(ValueError, match="never runs"):
        fp.embed(TEXTS, model)
    assert not (tmp_path / "ran").exists()


def test_three_commands_label_new_sentences_with_the_real_minilm(real, tmp_path, monkeypatch):
    name = real("sentence-transformers/all-MiniLM-L6-v2")
    examples = {
        "weather": ["will it rain today", "how hot is it outside", "is it going to snow"],
        "music": ["play some jazz", "skip this song", "put on my playlist"],
    }
    rows = [f"{text},{label}" for label, texts in examples.items() for text in texts]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "texts.csv").write_text("\n".join(["text,label", *rows]))
    (tmp_path / "new.csv").write_text("text\nI want to hear a rock album\nwhat is the forecast\n")
    for line in (
        f"embed texts.csv --model {name} --out bank.npz",
        "fit bank.npz --out model.npz",
        "predict model.npz new.csv --out labels.csv",
    ):
        done = command(*line.split())
        assert done.exit_code == 0, done.output
    assert_encodes(fp.load("bank.npz").features, name, [row.split(",")[0] for row in rows])
    _, first, second = (tmp_path / "labels.csv").read_text().splitlines()
    assert ("music" in first, "weather" in second) == (True, True)
