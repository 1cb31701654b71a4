"""Time PrototypeClassifier against scikit-learn's NearestCentroid, and against plain PyTorch.

Neither rival fits a temperature, and plain PyTorch checks nothing.
"""

import functools
from collections.abc import Callable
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
from sklearn.neighbors import NearestCentroid
from timing import Job
from torch import Tensor

import fastproto as fp

CALLS = ("fit", "predict", "predict_proba")


def in_chunks(finish: Callable[[Tensor], Tensor], rows: Tensor, means: Tensor) -> np.ndarray:
    lengths, step = means.square().sum(1), max(1, (2**20 if rows.is_cpu else 2**26) // len(means))
    parts = [finish(torch.addmm(lengths, x, means.T, beta=-1, alpha=2)) for x in rows.split(step)]
    return torch.cat(parts).cpu().numpy()


def contest(
    call: str, classes: int, each: int, dim: int, args: Any, with_torch: bool = True
) -> Contest:
    rows, labels = gaussian_classes([each] * classes, dim)
    on_device, shape = rows.to(args.device), f"{len(rows)}x{dim} c{classes}"
    peer = NearestCentroid().fit(rows.numpy(), labels.numpy())
    means = torch.from_numpy(peer.centroids_).to(on_device)
    if call == "fit":

        def fitting(model: fp.PrototypeClassifier) -> dict[str, Job]:
            require(np.allclose(model.prototypes_, peer.centroids_, atol=1e-4), "the prototypes")
            return {"scikit-learn": functools.partial(peer.fit, rows.numpy(), labels.numpy())}

        ours = by_interface(fp.PrototypeClassifier().fit, on_device, labels)
        return Contest(shape, ours, fitting, bytes_moved=rows.nbytes, rest=0.1)

    def rivals(found: np.ndarray) -> dict[str, Job]:
        step = len(rows) // 500 + 1
        exact = torch.cdist(rows[::step].double(), torch.from_numpy(model.prototypes_)).argmin(1)
        require(
            np.array_equal(found[::step] if found.ndim == 1 else found[::step].argmax(1), exact),
            call,
        )
        finish = (lambda x: x.max(1).indices) if call == "predict" else lambda x: x.softmax(1)
        jobs = {"scikit-learn": functools.partial(getattr(peer, call), rows.numpy())}
        plain = {"torch": functools.partial(in_chunks, finish, on_device, means)}
        # NearestCentroid's probabilities pass over the rows once for each class.
        return (jobs if call == "predict" else {}) | (
            plain if with_torch or call != "predict" else {}
        )

    model = fp.PrototypeClassifier().fit(on_device, labels)
    ours = by_interface(getattr(model, call), on_device)
    return Contest(shape, ours, rivals, rows.numel() * classes, rows.nbytes, rest=0.1)


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    calls = chosen(dict.fromkeys(CALLS), args.only)
    contests = ((call, contest(call, 1000, 100, 768, args, with_torch=False)) for call in calls)
    show([hold(call, held, args.device)[-1] for call, held in contests], args)


if __name__ == "__main__":
    main()
