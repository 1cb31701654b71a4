"""Every public call gives the same answer on a GPU, and under any default device."""

import ast
from pathlib import Path

import numpy as np
import pytest
import torch
from oracles import make_bank
from torch.utils._device import _device_constructors
from training.pictures import patterns, quick_run

import fastproto as fp
from fastproto.kernels.cpp.memory import address

PACKAGE = Path(fp.__file__).parent
ROWS, LABELS = make_bank(8, 24, 40).flatten(0, 1), torch.arange(8).repeat_interleave(24)
BASE = make_bank(12, 24, 40, seed=1)
NAMES = dict(enumerate(ROWS[::24].numpy()))
FEW = {"shots": [1, 3], "queries": 3, "episodes": 4}


def evaluated(**options):
    return lambda x, y, _: fp.evaluate(x, y, **FEW | options).loss


def with_base(name):
    return lambda x, y, _: fp.evaluate(x, y, transform=name, base=BASE.to(x.device), **FEW).loss


def reloaded(x, y, folder):
    fp.FeatureBank(x, y).save(folder / "bank.npz")
    fp.LDA(dim=3).fit(x, y).save(folder / "lda.npz")
    return fp.Transform.load(folder / "lda.npz")(fp.load(folder / "bank.npz").features).abs()


def differentiated(x, y, _):
    rows = x.clone().requires_grad_()
    return torch.autograd.grad(fp.nn.PrototypicalLoss()(rows[::2], y[::2], rows, y), rows)[0]


def deployed(x, y, folder):
    model = fp.FewShotClassifier(reject=0.1).fit(x[::4], y[::4], class_embeddings=NAMES)
    model.partial_fit(x[1::8], y[1::8]).forget(7).save(folder / "model.npz")
    model = fp.FewShotClassifier.load(folder / "model.npz")
    by_module = model.to_module().to(x.device)(x).numpy(force=True)
    return np.column_stack([model.predict_proba(x), model.novelty(x), by_module])


def compared_models(x, y, _):
    table = fp.compare_models({"wide": x, "narrow": x[:, :9]}, y, methods=["none"], **FEW)
    return table.to_frame()["accuracy"]


def by_easyfsl(x, y, _):
    model = fp.compat.easyfsl.PrototypicalNetworks(feature_normalization=2)
    model.process_support_set(x, y)
    return model(x[:3] + 1)


# Each takes features, labels and a folder.
CALLS = {
    "evaluate": evaluated(),
    "by table": evaluated(episodes=2000, queries=15),
    "fresh": lambda x, y, _: fp.evaluate(x, y, interval="fresh", **FEW).fresh_ci95,
    "by_class": lambda x, y, _: fp.evaluate(x, y, by_class=True, **FEW).by_class.accuracy,
    "groups": evaluated(groups=np.arange(len(LABELS)) // 2),
    "all queries": evaluated(queries="all"),
    "dirichlet": evaluated(dirichlet=2),
    "varying ways": evaluated(ways=range(3, 6)),
    "meta-dataset": lambda x, y, _: fp.evaluate(x, y, protocol="meta-dataset", episodes=3).loss,
    "outliers": lambda x, y, _: fp.evaluate(x, y, outliers=2, **FEW).auroc,
    "class embeddings": evaluated(shots=[0, 1], class_embeddings=NAMES),
    "function": evaluated(head=lambda support, labels, query, ways: query @ support[:, :ways].mT),
    **{name: with_base(name) for name in ["center+l2", "est", "lda+l2", "pca(dim=9)", "whiten"]},
    **{name: evaluated(transform=name) for name in ["episode-est", "episode-lda+l2+knn"]},
    **{name: evaluated(head=name) for name in ["ridge", "logistic", "auto", "baseline(2)"]},
    **{name: evaluated(head=name) for name in ["soft-kmeans", "bd-cspn", "laplacian-shot"]},
    "compare": lambda x, y, _: fp.compare(x, y, methods=["none", "l2"], **FEW)["l2"].loss,
    "compare_models": compared_models,
    "diagnose": lambda x, y, _: len(str(fp.diagnose(x, y, **FEW))),
    "class_stats": lambda x, y, _: fp.class_stats(x, y).within,
    "sampler": lambda x, y, _: next(
        iter(fp.EpisodeSampler(y, ways=3, shots=2, queries=2, episodes=2))
    ),
    "files": reloaded,
    "loss": differentiated,
    "prototypes": lambda x, y, _: fp.prototypes(x, y),
    "easyfsl": by_easyfsl,
    "classifier": lambda x, y, _: fp.PrototypeClassifier().fit(x, y).predict_proba(x),
    "deployed": deployed,
    "suggest": lambda x, y, _: fp.suggest(x, 3),
    "score": lambda x, y, _: (
        fp.PrototypeClassifier().partial_fit(x, y, classes=y.unique()).score(x, y)
    ),
}


def assert_same(found, expected):
    arrays = (x.numpy(force=True) if torch.is_tensor(x) else x for x in (found, expected))
    np.testing.assert_allclose(*arrays, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_call_on_a_gpu(name, tmp_path):
    call = CALLS[name]
    assert_same(call(ROWS.cuda(), LABELS.cuda(), tmp_path), call(ROWS, LABELS, tmp_path))


@pytest.mark.parametrize("name", CALLS)
def test_a_call_under_another_default_device(name, hardware, tmp_path):
    arguments = ROWS.to(hardware), LABELS.to(hardware), tmp_path
    with torch.device("meta"):
        found = CALLS[name](*arguments)
    assert_same(found, CALLS[name](*arguments))


@pytest.mark.parametrize("method", ["protonet", "baseline"])
def test_training_under_another_default_device(method, tmp_path):
    def features(folder):
        run = quick_run(images, folder, method=method, device="cpu")
        return fp.extract(run, images, device="cpu").features

    images = patterns()
    with torch.device("meta"):
        found = features(tmp_path / "meta")
    assert_same(found, features(tmp_path / "cpu"))


def test_every_new_tensor_names_its_device():
    factories = {f"torch.{function.__name__}" for function in _device_constructors()}
    unplaced = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call)
        and ast.unparse(node.func) in factories
        and not {"device", "out", None} & {keyword.arg for keyword in node.keywords}
    ]
    assert not unplaced, " ".join(unplaced)


def test_the_bindings_take_only_the_hosts_memory():
    with pytest.raises(ValueError, match="cannot read a tensor that is on meta"):
        address(torch.empty(3, device="meta"))
    takers = [x.name for x in (PACKAGE / "kernels/cpp").glob("*.py") if "data_ptr" in x.read_text()]
    assert takers == ["memory.py"]
