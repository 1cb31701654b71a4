"""PrototypeClassifier."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from oracles import make_bank, nearest_mean, ragged_classes
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fastproto as fp

ROWS, CODES = ragged_classes(7, 12, least=20)
LABELS = np.array(["g", "=f", "e", "007", "NA", "b", "a"])[CODES]
TESTS = ragged_classes(9, 12, seed=1)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", [None, "lda+l2"])
def test_scikit_learns_checks(transform):
    results = check_estimator(fp.PrototypeClassifier(transform))
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
def test_predictions_are_nearest_centroids(device, dtype):
    rows, tests = (torch.tensor(10 * x).to(device, dtype) for x in (ROWS, TESTS))
    model = fp.PrototypeClassifier().fit(rows, LABELS)
    peer = NearestCentroid().fit(rows.cpu().double(), LABELS)
    assert_allclose(model.prototypes_, peer.centroids_)
    logits = nearest_mean(rows.cpu().double().numpy(), LABELS, tests.cpu().double())
    assert_array_equal(model.predict(tests), peer.classes_[logits.argmax(1)])
    assert_allclose(model.predict_proba(tests), softmax(logits / model.temperature_, 1), atol=1e-5)


def test_many_rows_and_classes_under_an_offset(hardware):
    bank = make_bank(300, 240, 20).to(hardware) + 100
    model = fp.PrototypeClassifier().fit(fp.FeatureBank(bank[:, :2]))
    tests = bank.flatten(0, 1)
    exact = torch.cdist(tests.double().cpu(), torch.tensor(model.prototypes_).float().double())
    assert_array_equal(model.predict(tests), exact.argmin(1))
    assert model.predict(tests[-1:]) == exact[-1].argmin().item()
    tests[70_000, 3] = torch.nan
    with pytest.raises(ValueError, match=r"NaN .* row 70000"):
        model.predict(tests)


def test_the_temperature_minimises_the_loss_of_rows_left_out():
    count = len(ROWS)
    logits = np.concatenate(
        [nearest_mean(np.delete(ROWS, i, 0), np.delete(CODES, i), ROWS[[i]]) for i in range(count)]
    )
    own = np.eye(7)[CODES]
    logits *= 1 - own / np.bincount(CODES) ** 2  # a mean of n rows, not n - 1
    rival = np.eye(7)[np.where(own, -np.inf, logits).argmax(1)]
    targets = (own * (count + 1) + rival) / (count + 2)
    best = minimize_scalar(
        lambda t: -(targets * log_softmax(logits / t, 1)).sum(), bounds=(0.1, 1e3)
    )
    assert fp.PrototypeClassifier().fit(ROWS, CODES).temperature_ == pytest.approx(best.x, rel=1e-3)


@pytest.mark.parametrize("scale", [1e-25, 1e-4, 1e4, 1e25])
def test_probabilities_do_not_depend_on_the_scale(scale):
    usual, scaled = (
        fp.PrototypeClassifier()
        .fit(np.float32(ROWS * x), LABELS)
        .predict_proba(np.float32(TESTS * x))
        for x in (1, scale)
    )
    assert_allclose(scaled, usual, atol=1e-4)


@pytest.mark.parametrize("transform", [None, "l2", "lda", "est+l2", "pca"])
def test_confidence_matches_accuracy_where_a_transform_could_memorise(transform):
    bank, labels = make_bank(30, 108, 200, spread=0.45), np.arange(30)
    model = fp.PrototypeClassifier(transform).fit(bank[:, :8].flatten(0, 1), labels.repeat(8))
    shares = model.predict_proba(bank[:, 8:].flatten(0, 1))
    accuracy = (shares.argmax(1) == labels.repeat(100)).mean()
    assert 0.4 < accuracy < 0.95
    assert shares.max(1).mean() == pytest.approx(accuracy, abs=0.08)


def test_one_row_a_class_predicts_and_says_that_it_is_not_calibrated():
    model = fp.PrototypeClassifier("l2").fit(np.eye(3), ["a", "b", "c"])
    assert model.predict(np.eye(3)[::-1]).tolist() == ["c", "b", "a"]
    with pytest.warns(UserWarning, match="not calibrated"):
        assert 0.7 < model.predict_proba(np.eye(3)).diagonal().min() < 0.95


def test_partial_fit_with_new_classes_reaches_the_whole_fit():
    rows, labels = make_bank(6, 500, 5).flatten(0, 1).double(), np.arange(3000) // 500
    whole, model = fp.PrototypeClassifier("l2").fit(rows, labels), fp.PrototypeClassifier("l2")
    for part in np.array_split(np.arange(3000), 7)[::-1]:
        model.partial_fit(rows[part], labels[part])
    assert_array_equal(model.classes_, whole.classes_)
    assert_allclose(model.predict_proba(rows), whole.predict_proba(rows), atol=1e-4)


def test_a_transform_is_frozen_and_the_callers_is_left_alone():
    early, given = CODES < 4, fp.LDA()
    model = fp.PrototypeClassifier(given).partial_fit(ROWS[early], CODES[early], classes=range(7))
    assert not model.predict_proba(TESTS)[:, 4:].any()
    assert model.predict(ROWS).max() == 3
    model.partial_fit(ROWS[~early], CODES[~early])
    frozen = fp.LDA().fit(ROWS[early], CODES[early])
    assert not given.is_fitted
    assert_allclose(model.prototypes_, fp.PrototypeClassifier(frozen).fit(ROWS, CODES).prototypes_)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.partial_fit(ROWS, CODES), "mix strings and numbers"),
        (lambda model: model.partial_fit(ROWS[:, :3], LABELS), "has 3 features"),
        (lambda model: model.predict(torch.zeros(2, 3)), "width 12, but these have width 3"),
        (lambda model: model.fit(np.full((2, 3), np.nan), [0, 1]), "NaN"),
        (lambda model: model.set_params(transform="ridge").fit(ROWS, CODES), "not ridge"),
    ],
)
def test_bad_input_leaves_the_classifier_whole(call, message):
    model = fp.PrototypeClassifier().fit(ROWS, LABELS)
    before = model.predict_proba(TESTS)
    with pytest.raises(ValueError, match=message):
        call(model)
    assert_array_equal(model.predict_proba(TESTS), before)


def test_in_a_pipeline_and_a_search():
    pipeline = make_pipeline(StandardScaler(), fp.PrototypeClassifier())
    grid = {"prototypeclassifier__transform": ["pca(dim=1)", "lda"]}
    search = GridSearchCV(pipeline, grid, cv=2).fit(ROWS, LABELS)
    assert search.best_params_ == {"prototypeclassifier__transform": "lda"}


@pytest.mark.parametrize("transform", [None, "center+lda(dim=3)+l2"])
def test_a_saved_classifier_goes_on_learning(tmp_path, transform):
    model = fp.PrototypeClassifier(transform).fit(ROWS[:150], LABELS[:150].astype(object))
    model.save(tmp_path / "model.npz")
    copies = fp.PrototypeClassifier.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model))
    for each in (model, *copies):
        each.partial_fit(ROWS[150:], LABELS[150:])
        assert each.get_params() == model.get_params()
        assert_array_equal(each.predict(TESTS), model.predict(TESTS))
        assert_array_equal(each.predict_proba(TESTS), model.predict_proba(TESTS))


def test_format_version_1_opens():
    model = fp.PrototypeClassifier.load(Path(__file__).parent / "stored" / "classifier-1.npz")
    fresh = (
        fp.PrototypeClassifier("lda+l2")
        .fit(ROWS[:60], LABELS[:60])
        .partial_fit(ROWS[60:90], LABELS[60:90])
    )
    assert_array_equal(model.predict(TESTS), fresh.predict(TESTS))
    assert model.temperature_ == pytest.approx(0.14979425)
    model.partial_fit(ROWS[90:], LABELS[90:])
    assert model.class_counts_.sum() == len(ROWS)


def test_other_files_are_refused(tmp_path):
    fp.L2().save(tmp_path / "l2.npz")
    with pytest.raises(ValueError, match="not a saved fastproto classifier"):
        fp.PrototypeClassifier.load(tmp_path / "l2.npz")
    fp.PrototypeClassifier().fit(ROWS, LABELS).save(tmp_path / "model.npz")
    arrays = dict(np.load(tmp_path / "model.npz"))
    np.savez(tmp_path / "model.npz", **arrays | {"sums": arrays["sums"][1:]})
    with pytest.raises(ValueError, match="damaged classifier"):
        fp.PrototypeClassifier.load(tmp_path / "model.npz")


def test_autocast_changes_nothing():
    with torch.autocast("cpu"):
        model = fp.PrototypeClassifier("lda").fit(ROWS, LABELS)
        shares = model.predict_proba(TESTS)
    assert_array_equal(shares, fp.PrototypeClassifier("lda").fit(ROWS, LABELS).predict_proba(TESTS))


def test_one_row_a_class_is_not_taken_for_regression(recwarn):
    fp.PrototypeClassifier().fit(np.eye(40), np.arange(40))
    assert not recwarn


def test_real_intents_are_calibrated(shared_data):
    bank = fp.load(shared_data / "clinc150_minilm.npz")
    rows, labels, known = bank.features, bank.labels, np.arange(len(bank)) % 10 == 0
    for transform in ("l2", "lda+l2"):
        model = fp.PrototypeClassifier(transform).fit(rows[known], labels[known])
        accuracy = model.score(rows[~known], labels[~known])
        assert model.predict_proba(rows[~known]).max(1).mean() == pytest.approx(accuracy, abs=0.03)


def test_labels_may_be_on_the_device(hardware):
    rows, labels = torch.tensor(ROWS, device=hardware), torch.tensor(CODES, device=hardware)
    model = fp.PrototypeClassifier().partial_fit(rows, labels, classes=labels.unique())
    assert model.score(rows, labels) == NearestCentroid().fit(ROWS, CODES).score(ROWS, CODES)


def test_forgetting_leaves_the_fit_of_the_other_rows():
    model = fp.PrototypeClassifier("l2").fit(ROWS, LABELS).forget("e")
    fresh = fp.PrototypeClassifier("l2").fit(ROWS[LABELS != "e"], LABELS[LABELS != "e"])
    assert_allclose(model.predict_proba(TESTS), fresh.predict_proba(TESTS), atol=1e-6)


def test_the_file_of_many_classes_is_near_the_size_of_their_prototypes(tmp_path):
    model = fp.PrototypeClassifier("lda(dim=40)").fit(fp.FeatureBank(make_bank(3000, 2, 40)))
    model.save(tmp_path / "model.npz")
    assert (tmp_path / "model.npz").stat().st_size < 3 * model.prototypes_.nbytes


def test_lda_and_l2_keep_two_classes_apart():
    rows, labels = load_breast_cancer(return_X_y=True)
    model = fp.PrototypeClassifier("lda+l2").fit(rows[::2], labels[::2])
    assert model.score(rows[1::2], labels[1::2]) > 0.85
