"""FewShotClassifier, over any inductive method, and suggest."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_bank, ragged_classes
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import check_estimator

import fastproto as fp

BANK = make_bank(6, 40, 48, spread=0.5).double()
ROWS, TESTS = (x.flatten(0, 1).numpy() for x in (BANK[:, :4], BANK[:, 4:]))
LABELS, TRUTH = np.array([*"fedcba"]).repeat(4), np.array([*"fedcba"]).repeat(36)
NAMES = dict(zip("fedcba", BANK[:, -3:].mean(1).numpy(), strict=True))
METHODS = [
    "auto", "none", "lda+l2", "center+l2+ridge(alpha=0.3)", "l2+episode-whiten+l2+kernel",
    "episode-lda+l2+logistic(C=30)", "l2+knn", "matching", "baseline++(epochs=2)",
]  # fmt: skip


def fitted(method="auto", **options):
    return fp.FewShotClassifier(method).fit(ROWS, LABELS, **options)


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_checks():
    results = check_estimator(fp.FewShotClassifier())
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("names", [None, NAMES])
@pytest.mark.parametrize("method", ["auto", "l2", "ridge", "l2+episode-whiten+l2+kernel", "knn"])
def test_decisions_are_evaluates(method, names):
    rows, labels = BANK.flatten(0, 1).numpy(), np.array([*"fedcba"]).repeat(40)
    result = fp.evaluate(
        rows, labels, transform=method, ways=6, shots=3, queries=30, episodes=1, by_class=True,
        class_embeddings=names,
    )  # fmt: skip
    support, query = (
        np.asarray(x[0]).ravel() for x in (result.indices.support, result.indices.query)
    )
    model = fp.FewShotClassifier(method).fit(rows[support], labels[support], names)
    found = confusion_matrix(labels[query], model.predict(rows[query]), labels=[*"abcdef"])
    assert_array_equal(found, result.by_class.confusion[0])


def test_logistic_is_scikit_learns():
    peer = LogisticRegression(C=3, tol=1e-10, max_iter=1000).fit(ROWS, LABELS)
    assert_array_equal(fitted("logistic(C=3)").predict(TESTS), peer.predict(TESTS))


def test_near_ties_are_decided_as_in_float64(hardware):
    rows, ends = torch.tensor(ROWS + 30).to(hardware), torch.tensor(ROWS[[0, 4]] + 30)
    model, low, high = fp.FewShotClassifier().fit(rows, LABELS), 0.0, 1.0
    exact = model.to_module(dtype=torch.float64).cpu()
    for _ in range(30):
        middle = (low + high) / 2
        is_first = exact(ends[:1].lerp(ends[1:], middle)).argmax() == 5
        low, high = (middle, high) if is_first else (low, middle)
    shares = low + 1e-5 * torch.linspace(-1, 1, 200, dtype=torch.float64)[:, None]
    tests = ends[:1].lerp(ends[1:], shares).float()
    expected = model.classes_[exact(tests).argmax(1)]
    assert len(set(expected)) == 2
    assert_array_equal(model.predict(tests.to(hardware)), expected)
    assert_array_equal([model.predict(row[None])[0] for row in tests[::10]], expected[::10])


@pytest.mark.parametrize("scale", [1, 1e-25, 1e25])
def test_one_row_is_labelled_as_many_are(scale):
    model, tests = fitted(), np.float32(TESTS[::4] * scale)
    assert_array_equal([model.predict(row[None])[0] for row in tests], model.predict(TESTS[::4]))
    with pytest.raises(ValueError, match="NaN"):
        model.predict(tests[:1] * np.nan)


@pytest.mark.parametrize("method", METHODS)
def test_learning_in_parts_forgetting_and_saving_equal_one_fit(method, tmp_path):
    model = fp.FewShotClassifier(method).fit(np.r_[ROWS[14:], TESTS[:5]], [*LABELS[14:], *"zzzzz"])
    model.save(tmp_path / "model.npz")
    model = fp.FewShotClassifier.load(tmp_path / "model.npz")
    model.partial_fit(ROWS[13::-1], LABELS[13::-1]).forget("z").save(tmp_path / "model.npz")
    whole = fitted(method)
    copies = fp.FewShotClassifier.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))
    for each in (model, *copies):
        assert each.method == method
        assert_allclose(each.predict_proba(TESTS), whole.predict_proba(TESTS), atol=1e-6)
        assert_allclose(each.novelty(TESTS), whole.novelty(TESTS), atol=1e-6)


def test_the_rows_are_copied_and_the_file_says_so(tmp_path):
    rows = ROWS.copy()
    model = fp.FewShotClassifier().fit(rows, LABELS)
    rows[:] = 0
    model.save(tmp_path / "model.npz")
    stored = np.load(tmp_path / "model.npz")
    assert_array_equal(stored["rows"], ROWS)
    assert "all 24 training rows" in json.loads(stored["header"].item())["settings"]["holds"]
    with pytest.raises(ValueError, match="holds a FewShotClassifier"):
        fp.PrototypeClassifier.load(tmp_path / "model.npz")
    np.savez(tmp_path / "model.npz", **{**stored, "state.weights": stored["state.weights"][:, 1:]})
    with pytest.raises(ValueError, match="damaged classifier"):
        fp.FewShotClassifier.load(tmp_path / "model.npz")


def test_format_version_1_opens():
    path, tests = Path(__file__).parent / "stored" / "classifier-1.npz", ragged_classes(9, 12)[0]
    model, prototypes = fp.FewShotClassifier.load(path), fp.PrototypeClassifier.load(path)
    assert_array_equal(model.predict_proba(tests), prototypes.predict_proba(tests))


def test_class_embeddings_follow_their_classes(tmp_path):
    first = {label: NAMES[label] for label in "fedc"}
    bank = fp.FeatureBank(ROWS[:16], LABELS[:16], class_embeddings=first, model="encoder")
    fp.FewShotClassifier().fit(bank).forget("f").save(tmp_path / "model.npz")
    model = fp.FewShotClassifier.load(tmp_path / "model.npz")
    with pytest.raises(ValueError, match="lacks the classes 'a', 'b'"):
        model.partial_fit(ROWS[16:], LABELS[16:])
    with pytest.raises(ValueError, match="must come from 'encoder'"):
        model.predict(fp.FeatureBank(TESTS, model="another"))
    model.partial_fit(ROWS[16:], LABELS[16:], class_embeddings={k: NAMES[k] for k in "ab"})
    fresh = fp.FewShotClassifier().fit(ROWS[4:], LABELS[4:], {k: NAMES[k] for k in "abcde"})
    assert_allclose(model.predict_proba(TESTS), fresh.predict_proba(TESTS), atol=1e-6)
    assert fresh.score(TESTS[36:], TRUTH[36:]) > fitted().forget("f").score(TESTS[36:], TRUTH[36:])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.fit(ROWS, LABELS, NAMES | {"z": ROWS[0]}), "unknown classes: 'z'"),
        (lambda m: m.fit(ROWS, LABELS, dict.fromkeys(NAMES, ROWS[0, :5])), "must be 48 finite"),
        (lambda m: m.partial_fit(ROWS[:, :40], LABELS), "has 40 features"),
        (lambda m: m.set_params(method="tim").fit(ROWS, LABELS), "transductive"),
        (lambda m: m.set_params(method="knn(k=99)").fit(ROWS, LABELS), "needs 99 supports"),
        (lambda m: m.set_params(reject=5).fit(ROWS, LABELS), "a share of the rows"),
        (lambda m: m.set_params(reject=0.1).fit(ROWS[::4], LABELS[::4]), "two different rows"),
        (lambda m: m.set_params(method__gamma=1), "Invalid parameter 'gamma'"),
        (lambda m: m.forget([*"abcde"]), "fewer than two classes"),
        (lambda m: m.forget("z"), "no class 'z'"),
    ],
)
def test_bad_input_leaves_the_classifier_whole(call, message):
    model = fitted()
    before = model.predict_proba(TESTS)
    with pytest.raises(ValueError, match=message):
        call(model)
    assert_array_equal(model.predict_proba(TESTS), before)


@pytest.mark.parametrize(
    ("method", "name"),
    [("pca+ridge", "method__pca__dim"), ([fp.PCA(), fp.heads.Ridge()], "method__dim")],
)
def test_a_grid_search_reaches_the_steps(method, name):
    search = GridSearchCV(fp.FewShotClassifier(method), {name: [1, 6]}, cv=2).fit(TESTS, TRUTH)
    assert search.best_params_ == {name: 6}
    assert search.best_estimator_.get_params()[name] == 6
    assert search.estimator.get_params()[name] is None


@pytest.mark.parametrize(
    ("method", "shots"), [("auto", 2), ("auto", 6), ("l2+logistic(C=30)", 5), ("ridge", 10)]
)
def test_confidence_and_rejection_are_calibrated(method, shots):
    bank, labels = make_bank(100, shots + 10, 64, spread=0.8), np.arange(100)
    model = fp.FewShotClassifier(method, reject=0.1).fit(bank[:, :shots])
    tests = bank[:, shots:].flatten(0, 1)
    probabilities = model.predict_proba(tests)
    accuracy = (probabilities.argmax(1) == labels.repeat(10)).mean()
    assert 0.4 < accuracy < 0.98
    assert probabilities.max(1).mean() == pytest.approx(accuracy, abs=0.05)
    if shots > 2:
        assert model.accuracy_ == pytest.approx(accuracy, abs=0.06)
        assert pd.isna(model.predict(tests)).mean() == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("kind", [fp.FewShotClassifier, fp.PrototypeClassifier])
def test_a_transform_fitted_on_the_training_rows_gives_no_confidence_in_noise(kind):
    noise, labels = np.random.default_rng(0).normal(size=(400, 128)), np.arange(200) % 10
    model = kind(fp.LDA().fit(noise[:200], labels)).fit(noise[:200], labels)
    assert model.predict_proba(noise[200:]).max(1).mean() < 0.17


def test_copies_and_groups_do_not_flatter_the_accuracy_to_expect():
    noise, labels = (
        np.random.default_rng(0).normal(size=(60, 40)).repeat(3, 0),
        np.arange(180) // 36,
    )
    frames = fp.FeatureBank(noise + 0.01 * TESTS[:180, :40], labels, groups=np.arange(180) // 3)
    for bank in (fp.FeatureBank(noise, labels), frames):
        assert fp.FewShotClassifier().fit(bank).accuracy_ < 0.4


def test_declared_classes_get_no_probability_until_they_have_rows():
    model = fp.FewShotClassifier().partial_fit(ROWS[:4], LABELS[:4], classes=[*"abcdef"])
    assert set(model.predict(TESTS)) == {"f"}
    model.partial_fit(ROWS[8:], LABELS[8:])
    assert not model.predict_proba(TESTS)[:, 4].any()
    expected = model.predict_proba(TESTS)
    assert_allclose(model.to_module()(torch.tensor(TESTS)).softmax(1), expected, atol=1e-4)


@pytest.mark.parametrize("first", [int, float, str])
def test_one_label_in_three_spellings_is_one_class(first, tmp_path):
    codes = np.arange(24) // 4
    model = fp.FewShotClassifier("l2").fit(ROWS, codes.astype(first))
    for kind in (int, float, str):
        model.partial_fit(ROWS, codes.astype(kind)).save(tmp_path / "model.npz")
    assert model.class_counts_.tolist() == [16] * 6
    assert model.classes_.dtype.kind == codes.astype(first).dtype.kind
    assert model.score(ROWS, codes.astype(str)) == model.score(ROWS, codes) > 0.9


def test_tables_and_paths(tmp_path):
    expected = fitted().predict(TESTS)
    known, new = {"embedding": ROWS.tolist(), "label": LABELS}, {"embedding": TESTS.tolist()}
    for table in (pd.DataFrame, pl.DataFrame, pa.table):
        assert_array_equal(fp.FewShotClassifier().fit(table(known)).predict(table(new)), expected)
    names = ["id", *(f"Size {i}" for i in range(47))]  # with y, every column is a feature
    model = fp.FewShotClassifier().fit(pd.DataFrame(ROWS, columns=names), LABELS)
    new = pd.DataFrame(TESTS, columns=names)[names[::-1]].rename(columns=str.lower)
    new.assign(label=TRUTH).to_csv(tmp_path / "new.csv", index=False)
    for given in (new, tmp_path / "new.csv"):
        assert_array_equal(model.predict(given), expected)
    assert model.score(tmp_path / "new.csv") == (expected == TRUTH).mean()


def test_every_call_on_the_device(hardware):
    rows, tests = (torch.tensor(x, device=hardware).float() for x in (ROWS, TESTS))
    codes = torch.arange(24, device=hardware) // 8
    model = fp.FewShotClassifier("center+auto", reject=0.2).partial_fit(rows, codes, codes.unique())
    peer = fp.FewShotClassifier("center+auto", reject=0.2).fit(rows.cpu(), codes.cpu())
    assert_array_equal(model.forget(0).predict(tests), peer.forget(0).predict(tests.cpu()))
    assert_allclose(model.to_module()(tests).softmax(1).cpu(), peer.predict_proba(tests), atol=1e-3)
    assert len(set(fp.suggest(tests, 3, model))) == 3


@pytest.mark.parametrize("method", METHODS)
def test_the_module_gives_the_same_answers(method):
    model = fitted(method, class_embeddings=NAMES if method == "auto" else None)
    logits, novelty = model.to_module(novelty=True)(torch.tensor(TESTS)[..., None, None])
    assert_allclose(logits.softmax(1), model.predict_proba(TESTS), atol=1e-4)
    assert_allclose(novelty, model.novelty(TESTS), rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("center+l2+auto", {"dynamic_shapes": ({0: "n"},)}),
        *((x, {"dynamo": False, "dynamic_axes": {"x": [0]}}) for x in METHODS[:7]),
    ],
)
def test_a_backbone_and_the_module_run_under_onnxruntime(method, options, tmp_path):
    onnxruntime, path = pytest.importorskip("onnxruntime"), str(tmp_path / "model.onnx")
    torch.manual_seed(0)
    backbone, inputs = torch.nn.Linear(48, 40).requires_grad_(False), torch.tensor(TESTS).float()
    model = fp.FewShotClassifier(method).fit(backbone(inputs[::18]), TRUTH[::18])
    network = torch.nn.Sequential(backbone, model.to_module()).eval()
    torch.onnx.export(network, (inputs[:3],), path, input_names=["x"], verbose=False, **options)
    (logits,) = onnxruntime.InferenceSession(path).run(None, {"x": inputs.numpy()})
    expected = model.predict_proba(backbone(inputs))
    assert_allclose(torch.tensor(logits).softmax(1), expected, atol=1e-4)


@pytest.mark.parametrize("dim", [8, 48])
def test_suggestions_find_every_class_and_then_the_missing_ones(dim):
    sizes = np.array([200, 100, *[8] * 10])
    labels, random = np.arange(12).repeat(sizes), np.random.default_rng(0)
    rows = random.normal(size=(12, dim))[labels] + 0.1 * random.normal(size=(len(labels), dim))
    assert len(set(labels[fp.suggest(rows, 14)])) == 12
    known = (labels < 8) & (np.arange(len(labels)) % 2 == 0)
    for model in (fp.FewShotClassifier(), fp.PrototypeClassifier()):
        chosen = fp.suggest(rows, 4, model.fit(rows[known], labels[known]))
        assert set(labels[chosen]) == {8, 9, 10, 11}


def test_no_row_is_suggested_twice():
    assert sorted(fp.suggest(ROWS.repeat(2, 0), 24) // 2) == [*range(24)]
    with pytest.raises(ValueError, match="only 24 different rows"):
        fp.suggest(ROWS.repeat(2, 0), 25)
    with pytest.raises(ValueError, match="only 3 different rows that the model has not learned"):
        fp.suggest(np.r_[ROWS, TESTS[:3]], 4, fitted())


def test_real_intents(shared_data):
    bank = fp.load(shared_data / "clinc150_minilm.npz")
    rows, labels = bank.features, bank.labels
    others = np.load(shared_data / "clinc150_extras.npz")["out_of_scope"]
    order = np.random.default_rng(0).random((150, 150)).argsort(1)
    drawn = np.take_along_axis(labels.argsort(kind="stable").reshape(150, 150), order, 1)
    known, new = drawn[:, :10].ravel(), drawn[:, 10:30].ravel()
    model = fp.FewShotClassifier(reject=0.05).fit(rows[known], labels[known])
    assert pd.isna(model.predict(rows[new])).mean() == pytest.approx(0.05, abs=0.015)
    assert (model.novelty(others) <= np.quantile(model.novelty(rows[new]), 0.95)).mean() < 0.19
