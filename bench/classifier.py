"""Time the classifiers against scikit-learn and chunked PyTorch, and show how their cost grows.

The prototypes' rivals fit no temperature, and plain PyTorch checks nothing.
"""

import functools
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import (
    Contest,
    argument_parser,
    by_interface,
    chosen,
    gaussian_classes,
    hold,
    require,
    show,
)
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import normalize
from timing import Job, peak_megabytes, seconds
from torch import Tensor

import fastproto as fp

# Each call, with the classes, rows a class and width at which `main` times it.
SHAPES = {
    "fit": (1000, 100, 768),
    "predict": (1000, 100, 768),
    "predict_proba": (1000, 100, 768),
    "predict-one": (77, 10, 384),
    "auto-fit": (77, 10, 384),
    "auto-predict-one": (77, 10, 384),
    "auto-predict": (77, 10, 384),
    "suggest": (100, 100, 384),
}
CALLS = tuple(SHAPES)  # suite.py's


def in_chunks(finish: Callable[[Tensor], Tensor], rows: Tensor, means: Tensor) -> np.ndarray:
    lengths, step = means.square().sum(1), max(1, (2**20 if rows.is_cpu else 2**26) // len(means))
    parts = [finish(torch.addmm(lengths, x, means.T, beta=-1, alpha=2)) for x in rows.split(step)]
    return torch.cat(parts).cpu().numpy()


def prototypes(call: str, rows: Tensor, labels: Tensor, shape: str, args: Any) -> Contest:
    on_device, peer = rows.to(args.device), NearestCentroid().fit(rows.numpy(), labels.numpy())
    if call == "fit":

        def fitting(model: fp.PrototypeClassifier) -> dict[str, Job]:
            require(np.allclose(model.prototypes_, peer.centroids_, atol=1e-4), "the prototypes")
            return {"scikit-learn": functools.partial(peer.fit, rows.numpy(), labels.numpy())}

        ours = by_interface(fp.PrototypeClassifier().fit, on_device, labels)
        return Contest(shape, ours, fitting, bytes_moved=rows.nbytes, rest=0.1)

    def rivals(found: np.ndarray) -> dict[str, Job]:
        step = len(rows) // 500 + 1
        exact = torch.cdist(rows[::step].double(), torch.from_numpy(model.prototypes_)).argmin(1)
        decided = found[::step] if found.ndim == 1 else found[::step].argmax(1)
        require(np.array_equal(decided, exact), call)
        means = torch.from_numpy(peer.centroids_).to(on_device)
        if call == "predict_proba":  # NearestCentroid's passes over the rows once for each class
            return {"torch": functools.partial(in_chunks, lambda x: x.softmax(1), on_device, means)}
        return {
            "torch": functools.partial(in_chunks, lambda x: x.max(1).indices, on_device, means),
            "scikit-learn": functools.partial(peer.predict, rows.numpy()),
        }

    model = fp.PrototypeClassifier().fit(on_device, labels)
    ours = by_interface(getattr(model, call), on_device)
    return Contest(shape, ours, rivals, rows.numel() * len(peer.classes_), rows.nbytes, rest=0.1)


def auto_fit(rows: Tensor, labels: Tensor, shape: str, args: Any) -> Contest:
    """Calibration included. The search gets unit rows, on which it converges soonest."""

    def rivals(model: fp.FewShotClassifier) -> dict[str, Job]:
        require(model.accuracy_ is not None and model.score(rows, labels) > 0.9, "auto's fit")
        search = LogisticRegressionCV(cv=min(5, int(labels.bincount().min())))
        return {"LogisticRegressionCV": lambda: search.fit(normalize(rows.numpy()), labels.numpy())}

    ours = by_interface(fp.FewShotClassifier().fit, rows.to(args.device), labels)
    return Contest(shape, ours, rivals, rest=0.1)


def predicting(call: str, rows: Tensor, labels: Tensor, shape: str, args: Any) -> Contest:
    """One row against logistic regression, or many against the same sums in chunks of float32."""
    kind = fp.FewShotClassifier if call.startswith("auto") else fp.PrototypeClassifier
    model, count = kind().fit(rows.to(args.device), labels), 1 if "one" in call else 20 * len(rows)
    pairs = torch.randint(len(rows), (count, 2), generator=torch.Generator().manual_seed(0))
    tests = rows[pairs[:, 0]].lerp(rows[pairs[:, 1]], 0.4).to(args.device)

    def rivals(found: np.ndarray) -> dict[str, Job]:
        exact = model.to_module(dtype=torch.float64)(tests[:2000]).argmax(1).cpu()
        require(np.array_equal(found[:2000], exact), call)
        if count > 1:
            module = model.to_module()
            return {"torch": lambda: [module(x).argmax(1).cpu() for x in tests.split(1024)]}
        peer = LogisticRegression().fit(normalize(rows.numpy()), labels.numpy())
        return {"LogisticRegression": functools.partial(peer.predict, tests.cpu().numpy())}

    return Contest(f"{count} after {shape}", by_interface(model.predict, tests), rivals, rest=0.1)


def suggesting(rows: Tensor, labels: Tensor, shape: str, args: Any) -> Contest:
    count = min(len(rows), 2 * len(labels.unique()))

    def rivals(found: np.ndarray) -> dict[str, Job]:
        require(len(set(found)) == count, "the suggestions")
        means = KMeans(count, random_state=0)
        return {"KMeans": lambda: means.fit_transform(normalize(rows.numpy())).argmin(0)}

    ours = by_interface(functools.partial(fp.suggest, n=count), rows.to(args.device))
    return Contest(shape, ours, rivals, rest=0.1)


def contest(call: str, classes: int, each: int, dim: int, args: Any) -> Contest:
    warnings.filterwarnings("ignore", module="sklearn")  # of convergence, and of new defaults
    if call.startswith("auto") or call == "predict-one":  # or the rival would take many minutes
        classes, each = min(classes, 150), min(each, 30)
    given = *gaussian_classes([each] * classes, dim), f"{classes * each}x{dim} c{classes}", args
    if call in ("auto-fit", "suggest"):
        return (auto_fit if call == "auto-fit" else suggesting)(*given)
    return (predicting if "-" in call else prototypes)(call, *given)


def growth(name: str, classes: int, each: int, device: torch.device) -> dict[str, Any]:
    """Time one fit on rows of width 768, then one more row, and weigh the file."""
    rows, labels = gaussian_classes([each] * classes, 768)
    rows, taken = rows.to(device), []
    model = fp.FewShotClassifier() if name == "auto" else fp.PrototypeClassifier(name)
    peak = peak_megabytes(
        lambda: taken.append(seconds(lambda: model.fit(rows, labels), device)), device
    )
    require(model.score(rows[::each], labels[::each]) > 0.5, name)
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder) / "model.npz")
        size = path.stat().st_size / 1e6
    update = seconds(lambda: model.partial_fit(rows[:1], labels[:1]), device)
    return {
        "method": name, "rows": len(rows), "classes": classes, "fit_s": taken[0], "peak_MB": peak,
        "partial_fit_s": update, "next_predict_s": seconds(lambda: model.predict(rows[:1]), device),
        "file_MB": size, "rows_MB": rows.nbytes / 1e6,
    }  # fmt: skip


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--growth", type=int, nargs="?", const=200_000, metavar="ROWS",
        help="in place of the contests, fit up to so many rows, and then 10,000 classes",
    )  # fmt: skip
    args = parser.parse_args()
    if args.growth:
        cases = [("auto", 20, args.growth // 20 // part) for part in (4, 2, 1)]
        cases += [(name, 10_000, 3) for name in ("auto", "l2", "lda+l2")]
        show([growth(*case, args.device) for case in cases], args)
        return
    contests = ((x, contest(x, *shape, args)) for x, shape in chosen(SHAPES, args.only).items())
    show([hold(call, held, args.device)[-1] for call, held in contests], args)


if __name__ == "__main__":
    main()
