"""Fitting, applying and storing transforms."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from oracles import WORKED_LABELS, WORKED_ROWS, literal_directions, make_bank, ragged_classes
from scipy.linalg import sqrtm
from sklearn.datasets import load_breast_cancer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize

import fastproto as fp
from fastproto.utils.names import KINDS

ROWS, LABELS = ragged_classes()


def assert_same_directions(found, expected, tolerance=1e-7):
    assert_allclose(abs((np.asarray(found) * expected).sum(1)), 1, atol=tolerance)


def test_worked_values(hardware, algebra):
    rows = torch.from_numpy(WORKED_ROWS).to(hardware)
    est = fp.EST().fit(rows, WORKED_LABELS)
    assert_allclose(est.eigenvalues.cpu(), [8.269966, 3.443773], atol=1e-6)
    assert_allclose(est.components[0].cpu(), [-0.581661, 0.813431], atol=1e-6)
    lda = fp.LDA(shrinkage=0.1 * 2 / (0.881389 + 1.768519)).fit(rows, WORKED_LABELS)
    assert_allclose(lda.eigenvalues.cpu(), [6.889718, 2.279433], atol=1e-6)
    assert est.backend == lda.backend == algebra
    assert algebra in repr(est)


@pytest.mark.parametrize("kind", ["est", "lda", "pca"])
@pytest.mark.parametrize(("classes", "dim"), [(7, 12), (30, 5), (2, 9), (5, 300)])
def test_against_scipy(hardware, algebra, kind, classes, dim):
    rows, labels = ragged_classes(classes, dim)
    rows[:, 1] = 3  # a dead channel
    (step,) = fp.Chain(kind).fit(torch.from_numpy(rows).float().to(hardware), labels).steps
    components = step.components.cpu().numpy()
    most = {"est": min(classes - 1, dim), "lda": min(classes - 1, dim - 1), "pca": min(dim, 60)}
    assert components.shape == (most[kind], dim)
    assert_same_directions(components, literal_directions(kind, rows, labels, most[kind]), 1e-5)
    assert (components.max(1) == abs(components).max(1)).all()
    assert_allclose(step(rows), rows @ components.T, atol=1e-5)


def test_against_scikit_learn():
    bank = make_bank(6, 50, 10).double()
    rows, labels = bank.flatten(0, 1).numpy(), np.arange(6).repeat(50)
    assert_same_directions(fp.PCA(4).fit(rows).components, PCA(4).fit(rows).components_)
    scalings = LinearDiscriminantAnalysis(solver="eigen").fit(rows, labels).scalings_[:, :5]
    assert_same_directions(
        fp.LDA(shrinkage=0).fit(bank).components, (scalings / np.linalg.norm(scalings, axis=0)).T
    )


@pytest.mark.parametrize("rho", [0, 1e-3, 0.1, 3, 1000])
def test_est_whether_or_not_its_iteration_converges(rho):
    rows, labels = ragged_classes(6, 40)
    expected = literal_directions("est", rows, labels, 4, rho)
    assert_same_directions(fp.EST(4, rho).fit(rows, labels).components, expected, 1e-12)


def test_est_ranks_by_signed_eigenvalue():
    est = fp.EST(dim=12, rho=5).fit(ROWS, LABELS)
    assert est.eigenvalues[-1] < -est.eigenvalues[0].abs()
    assert_same_directions(est.components, literal_directions("est", ROWS, LABELS, 12, rho=5))


@pytest.mark.parametrize("name", ["est", "lda", "pca"])
def test_classes_with_no_spread(algebra, name):
    assert fp.Chain(name).fit([[0], [1], [1]], [0, 1, 1])([[2.0]]).item() == 2
    rows = ROWS[:4].astype(np.float32)
    distances = torch.pdist(fp.Chain(name).fit(rows, np.arange(4))(rows))
    assert_allclose(distances, torch.pdist(torch.from_numpy(rows)), rtol=1e-5)


@pytest.mark.parametrize("scale", [1, 1e-9, 1e30])
def test_l2(scale):
    rows = torch.tensor([[3.0, -4.0], [0.0, 0.0]]) * scale
    assert_allclose(fp.L2()(rows), [[0.6, -0.8], [0, 0]], rtol=1e-6)
    assert_allclose(fp.L2()(torch.tensor([3e-14, 0])), [0.03, 0], rtol=1e-6)


def test_chains_fit_each_step_on_the_one_before():
    chain = (fp.Center() + "l2+est(dim=3, rho=1e+0)" + fp.L2()).fit(ROWS, LABELS)
    assert chain.name == "center+l2+est(dim=3, rho=1.0)+l2"
    unit = ROWS - ROWS.mean(0)
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    projected = unit @ literal_directions("est", unit, LABELS, 3, rho=1).T
    assert_allclose(
        abs(chain(ROWS)), abs(projected) / np.linalg.norm(projected, axis=1, keepdims=True)
    )


def test_transforms_follow_a_backbone():
    def network(transform):
        return torch.nn.Sequential(torch.nn.Linear(5, 12), transform)

    trained, fresh = network(fp.Chain("lda+l2").fit(ROWS, LABELS)), network(fp.Chain("lda+l2"))
    fresh.load_state_dict(trained.state_dict())
    inputs = torch.ones(2, 3, 5)
    assert torch.equal(fresh(inputs), trained(inputs))
    compiled = torch.compile(trained, fullgraph=True, backend="aot_eager")
    compiled(inputs).sum().backward()
    assert trained[0].weight.grad.abs().sum() > 0


@pytest.mark.parametrize(
    "transform", [fp.EST(3, 0.5), fp.Center(), fp.L2(), fp.Chain("pca+lda+l2")], ids=repr
)
def test_save_and_load(tmp_path, transform):
    transform.fit(ROWS, LABELS).save(tmp_path / "fitted")
    loaded = type(transform).load(tmp_path / "fitted")
    assert repr(loaded) == repr(transform) == repr(fp.Transform.load(tmp_path / "fitted"))
    assert torch.equal(loaded(ROWS), transform(ROWS))
    assert torch.equal(loaded.fitted_rows, transform.fitted_rows)


def test_files_of_format_version_1_still_open():
    stored = Path(__file__).with_name("stored")
    chain, bank = fp.Transform.load(stored / "transform-1.npz"), fp.load(stored / "bank-1.npz")
    assert (bank.classes.tolist(), list(bank.split.values())) == (["a", "b", "c"], ["test"] * 3)
    assert_allclose(bank.features, WORKED_ROWS)
    assert chain.name == "center+est(dim=1)"
    assert_allclose(chain(WORKED_ROWS.mean(0) + np.eye(2)).T, [[-0.581661, 0.813431]], atol=1e-6)
    with pytest.raises(ValueError, match="fitted on"):
        fp.evaluate(bank, transform=chain)


def test_version_1_keeps_its_l2_at_few_classes():
    chain = fp.Chain("lda+l2").fit(ROWS, LABELS % 2)
    settings, arrays = chain.to_record()
    settings["steps"] = [{"name": step.name, "backend": step.backend} for step in chain.steps]
    old = {key: x for key, x in arrays.items() if not key.endswith(("_cells", "_extra_state"))}
    assert_allclose(fp.Transform.from_record(settings, old)(ROWS), chain(ROWS).sign())


@pytest.mark.parametrize("kind", ["lda", "est"])
@pytest.mark.parametrize("classes", [2, 3, 4, 5])
def test_l2_is_skipped_after_a_projection_for_few_classes(tmp_path, kind, classes):
    chain, fresh = fp.Chain(f"{kind}+l2").fit(ROWS, LABELS % classes), fp.Chain(f"{kind}+l2")
    projected = ROWS @ chain.steps[0].components.numpy().T
    expected = projected if classes < 5 else normalize(projected)
    chain.save(tmp_path / "chain")
    fresh.load_state_dict(chain.state_dict())
    for each in (chain, fresh, fp.Transform.load(tmp_path / "chain")):
        assert_allclose(each(ROWS), expected)


@pytest.mark.parametrize("name", ["lda+l2", "est+l2", "pca(dim=1)+l2"])
def test_two_classes_stay_easy(name):
    rows, labels = load_breast_cancer(return_X_y=True)
    projected = fp.Chain(name).fit(rows[::2], labels[::2])(rows)
    model = NearestCentroid().fit(projected[::2], labels[::2])
    assert model.score(projected[1::2], labels[1::2]) > 0.85


def test_whiten_against_scipy(hardware, algebra):
    within = np.mean([np.cov(ROWS[c == LABELS].T, bias=True) for c in np.unique(LABELS)], 0)
    root = sqrtm(within + 0.5 * np.trace(within) / 12 * np.eye(12))
    rows = torch.from_numpy(ROWS).to(hardware)
    found = fp.Chain("whiten(shrinkage=0.5)").fit(rows, LABELS)(rows)
    assert_allclose(found.cpu(), np.linalg.solve(root, (ROWS - ROWS.mean(0)).T).T, atol=1e-9)


class Mix(fp.Transform):
    kind = "mix"

    def __init__(self, weights=None, power=1):
        super().__init__()
        self.weights, self.power = weights, power
        self.layer = torch.nn.Linear(12, 12).double()

    def forward(self, rows):
        weights = 1 if self.weights is None else torch.as_tensor(self.weights)
        return self.layer(rows * weights) ** self.power


@pytest.mark.parametrize("wrap", [np.asarray, torch.tensor, torch.nn.Parameter])
def test_a_custom_transform_holds_arrays_and_parameters(tmp_path, wrap):
    weights = wrap(torch.arange(12.0) if wrap is torch.nn.Parameter else np.arange(12.0))
    chain = (Mix(weights, 3) + "center").fit(ROWS[::2])
    chain.save(tmp_path / "mine")
    loaded = fp.Transform.load(tmp_path / "mine")
    assert type(loaded.steps[0].weights) is type(weights)
    assert loaded.name == chain.name
    assert torch.equal(loaded(ROWS), chain(ROWS))
    protocol = {"labels": LABELS[1::2], "shots": 1, "queries": 1, "episodes": 20}
    expected = fp.evaluate(chain(ROWS[1::2]).detach(), **protocol)
    assert fp.evaluate(ROWS[1::2], transform=loaded, **protocol).average == expected.average


def test_a_custom_transform_is_found_by_name(tmp_path, monkeypatch):
    assert (
        fp.evaluate(make_bank(dim=12).double(), transform="mix+l2", episodes=2).method == "mix+l2"
    )
    with pytest.raises(TypeError, match="weights is a Identity"):
        Mix(torch.nn.Identity()).save(tmp_path / "mine")
    Mix().save(tmp_path / "mine")
    monkeypatch.delitem(KINDS, "mix")
    with pytest.raises(ValueError, match="'mix' is unknown; import the module"):
        fp.Transform.load(tmp_path / "mine")


def test_bad_files(tmp_path):
    path = tmp_path / "est.npz"
    fp.EST().fit(ROWS, LABELS).save(path)
    with pytest.raises(ValueError, match="holds est"):
        fp.LDA.load(path)
    arrays = dict(np.load(path))
    newer = json.dumps(json.loads(arrays["header"].item()) | {"version": 3})
    for changed, message in [
        (arrays | {"header": newer}, "upgrade fastproto"),
        ({"header": arrays["header"]}, "damaged"),
        ({"features": ROWS}, "not a saved fastproto transform"),
        (arrays | {"components": np.array([print])}, "cannot be read"),
    ]:
        np.savez(path, **changed)
        with pytest.raises(ValueError, match=message):
            fp.Transform.load(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fp.EST(dim=0), "dim must be at least 1"),
        (lambda: fp.EST(rho=float("nan")), "rho must be"),
        (lambda: fp.LDA(shrinkage=-1), "shrinkage must be"),
        (lambda: fp.PCA(13).fit(ROWS), "dim=13 is more than"),
        (lambda: fp.LDA(7).fit(ROWS, LABELS), "only 6 directions"),
        (lambda: fp.LDA().fit(np.ones((3, 2, 4))), "only 0 directions"),
        (lambda: fp.LDA(shrinkage=0).fit(ROWS[:10], LABELS[:10]), "singular"),
        (lambda: fp.EST().fit(ROWS), "needs their labels"),
        (lambda: fp.EST().fit(ROWS, LABELS * 0), "two classes"),
        (lambda: fp.EST()(ROWS), "not fitted"),
        (lambda: fp.Center().fit(ROWS)(ROWS[:, :1]), "width 12"),
        (lambda: fp.Chain("est+bleach"), "'bleach'.*is not one of"),
        (lambda: fp.Chain("est(dim=print())"), "must look like"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_solver_failure_is_an_error(monkeypatch):
    def fail(matrix):
        raise np.linalg.LinAlgError("Eigenvalues did not converge")

    monkeypatch.setattr(np.linalg, "eigh", fail)
    with pytest.raises(ValueError, match="numpy solver failed"):
        fp.EST().fit(ROWS, LABELS)
