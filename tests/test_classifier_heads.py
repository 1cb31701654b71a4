"""auto, and class embeddings as a prior."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from oracles import make_bank
from sklearn.datasets import load_breast_cancer, load_wine, make_circles
from sklearn.kernel_ridge import KernelRidge
from sklearn.preprocessing import normalize
from torch.nn.functional import pad

from fastproto.heads import Auto, ClassPrior, Prototype, Ridge, Support
from fastproto.heads.landmarks import is_solved_exactly


def logits(head, rows, labels, tests, names=None):
    rows, labels, tests = (torch.as_tensor(x)[None] for x in (rows, labels, tests))
    names = None if names is None else torch.as_tensor(names).double()[None]
    ways = int(labels.max()) + 1 if names is None else names.shape[1]
    return head.logits(head.fit(Support(rows.double(), labels, ways, 0, names)), tests.double())[0]


def accuracy(head, bank, shots, names=None):
    ways, each, _ = bank.shape
    labels = torch.arange(ways)[:, None].expand(ways, each)
    known, new = (x.flatten(0, 1) for x in (bank[:, :shots], bank[:, shots:]))
    found = logits(head, known, labels[:, :shots].flatten(), new, names)
    return (found.argmax(1) == labels[:, shots:].flatten()).double().mean().item()


def auto_by_definition(rows, labels, tests):
    (count, dim), targets = rows.shape, np.eye(labels.max() + 1)[labels]
    rows, tests = (normalize(x) - normalize(rows).mean(0) for x in (rows, tests))
    means = targets.T @ rows / targets.sum(0)[:, None]
    scatter = (rows - means[labels]).T @ (rows - means[labels]) + 0.05 * means.T @ means
    first, second, freedom = scatter.trace(), np.sum(scatter**2), count - 0.95 * len(means)
    share = min(1, (second + first**2) / ((freedom + 1) * (second - first**2 / dim)))
    values, vectors = np.linalg.eigh(scatter)
    root = vectors / np.sqrt(values + (0.3 + 24 * share) * first / dim)
    rows, tests = normalize(rows @ root), normalize(tests @ root)
    gamma = np.clip(0.3 / np.mean((rows @ rows.T)[~np.eye(count, dtype=bool)] ** 2) ** 0.5, 1, 4)
    ridge = KernelRidge(0.05, kernel="rbf", gamma=gamma / 2).fit(rows, targets - 1 / len(means))
    return ridge.predict(tests) + 0.2 * tests @ normalize(targets.T @ rows).T


@pytest.mark.parametrize(("sizes", "dim"), [([1] * 9, 60), ([2, 7, 1, 4], 90), ([50, 70, 30], 200)])
def test_auto_is_its_definition(sizes, dim):
    random, labels = np.random.default_rng(0), np.arange(len(sizes)).repeat(sizes)
    rows, tests = (random.normal(1, 9 / np.arange(1, dim + 1), (n, dim)) for n in (len(labels), 9))
    expected = auto_by_definition(rows, labels, tests)
    assert_allclose(logits(Auto(), rows, labels, tests), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("data", "least"),
    [
        (load_wine(return_X_y=True), 0.95),
        (load_breast_cancer(return_X_y=True), 0.94),
        (make_circles(200, noise=0.1, factor=0.4, random_state=0), 0.95),
    ],
)
def test_auto_serves_plain_measurements(data, least):
    rows, labels = data
    found = logits(Auto(), rows[::2], labels[::2], rows[1::2])
    assert (found.argmax(1).numpy() == labels[1::2]).mean() > least


@pytest.mark.parametrize("dim", [3, 40])
def test_equal_supports_give_finite_logits(dim):
    found = logits(Auto(), torch.full((20, dim), 0.1), torch.arange(20) % 2, torch.eye(dim))
    assert_allclose(found[:, 0], found[:, 1], atol=1e-9, equal_nan=False)


def test_landmarks_learn_what_prototypes_cannot_in_any_order():
    modes = make_bank(12, 230, 36, spread=1.0)
    bank = (
        torch.cat([modes, -modes.flip(1)], 2).unflatten(2, (2, -1)).flatten(1, 2)
    )  # two modes a class
    assert not is_solved_exactly(12 * 200, 12)
    assert accuracy(Auto(), bank, 200) > 0.9 > 0.4 > accuracy(Prototype(), bank, 200)
    rows, labels = bank[:, :200].flatten(0, 1), torch.arange(12).repeat_interleave(200)
    forward, backward = (
        logits(Auto(), rows[order], labels[order], bank[:, -1])
        for order in (torch.arange(2400), torch.arange(2400).flip(0))
    )
    assert_allclose(forward, backward, atol=1e-5)


def test_very_many_classes_get_whitened_prototypes():
    bank = make_bank(2100, 4, 40, spread=2.0)
    rows, labels = bank[:, :3].flatten(0, 1), torch.arange(2100).repeat_interleave(3)
    found = logits(Auto(), rows, labels, bank[:200, 3])
    assert (found.argmax(1) == torch.arange(200)).double().mean() > 0.95


@pytest.mark.parametrize("shots", [1, 5])
@pytest.mark.parametrize("head", [Auto(), Prototype(), Ridge()])
def test_names_help_from_either_modality_and_wrong_ones_do_no_harm(head, shots):
    random = torch.Generator().manual_seed(0)
    centres = torch.randn(20, 1, 255, generator=random)
    bank = centres + 3 * torch.randn(20, 60, 255, generator=random)
    names, gap = centres[:, 0] + 2 * torch.randn(20, 255, generator=random), torch.eye(256)[-1]
    bank, names = (pad(x, (0, 1)) / x.norm(dim=-1, keepdim=True) for x in (bank, names))
    alone = accuracy(head, bank, shots)
    for given in (names, names / 3 + gap):
        best = max(alone, accuracy(ClassPrior(head), bank, 0, given))
        assert accuracy(ClassPrior(head), bank, shots, given) > best
        assert accuracy(ClassPrior(head), bank, shots, given.roll(1, 0)) > alone - 0.01


def test_with_no_supports_the_nearest_name_decides():
    names, tests = make_bank(2, 7, 12)
    found = logits(ClassPrior(Auto()), names[:0], torch.arange(0), tests, names)
    assert (found.argmax(1).numpy() == (tests.numpy() @ normalize(names).T).argmax(1)).all()


@pytest.mark.parametrize(
    ("file", "names", "shots", "least"),
    [
        ("clinc150_minilm", "clinc150_extras", 1, 0.78),
        ("cifarfs_siglip", "cifarfs_siglip", 1, 0.91),
        ("cifarfs_siglip", "cifarfs_siglip", 5, 0.93),
    ],
)
def test_real_names(shared_data, file, names, shots, least):
    stored, names = (np.load(shared_data / f"{x}.npz") for x in (file, names))
    names, order = names["name_features"], stored["labels"].argsort(kind="stable")
    bank, random = (
        stored["features"][order].reshape(len(names), -1, names.shape[1]),
        np.random.default_rng(0),
    )
    draws = (torch.tensor(random.permutation(bank, axis=1)[:, :40]) for _ in range(4))
    assert np.mean([accuracy(ClassPrior(Auto()), x, shots, names) for x in draws]) > least
