"""The one call that runs a study."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from fastproto.embedding.datasets import Data, load_images
from fastproto.episodes.design import shot_counts
from fastproto.training.recipe import OPTIONS, given_options
from fastproto.training.studies import cao, hou_sato
from fastproto.training.studies.lab import Lab
from fastproto.training.studies.tables import Study
from fastproto.utils.checks import whole_number
from fastproto.utils.distributed import choose_device, join_torchrun, spread

STUDIES = {"cao": (cao.run_study, "conv4"), "hou-sato": (hou_sato.run_study, "resnet18")}
_STUDY_SETS = ("method", "backbone", "init", "shots", "seed")
_OPTIONS = tuple(name for name in OPTIONS if name not in _STUDY_SETS)


def reproduce(
    study: str,
    data: Data,
    out: str | os.PathLike[str],
    *,
    root: str | os.PathLike[str] | None = None,
    backbone: str | None = None,
    shots: int | Iterable[int] | None = None,
    seeds: int = 1,
    test_episodes: int = 10_000,
    compile: bool | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    **options: Any,
) -> Study:
    """Train a paper's networks and make its tables. The same call again resumes.

    Args:
        study: "cao" or "hou-sato".
        data, root: the images, as for `load_images`.
        out: the folder for the runs, which the studies can share.
        backbone: a built-in's name. The default is the paper's, "conv4" or "resnet18".
        shots: a ProtoNet is trained at each. The default is 1, 5 and 10 for Cao, who also mix
            them, and 1 and 5 for Hou and Sato.
        seeds: how many times to train each network.
        test_episodes: how many to score each on.
        compile, device, progress: as for `train`.
        options: further settings of `train`, such as `episodes` or `epochs`.

    Returns:
        The study, which prints as its tables.

    Raises:
        ValueError: the images cannot meet the options. Nothing has then been trained.

    Example:
        >>> print(fp.reproduce("cao", "omniglot", out="runs/omniglot"))
    """
    if study not in STUDIES:
        raise ValueError(f"study must be one of {tuple(STUDIES)}, not {study!r}")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise TypeError(f"reproduce has no option {unknown[0]!r}; it passes on {_OPTIONS}")
    if not isinstance(backbone, str | None):
        raise TypeError("a study builds many networks, so backbone must be the name of a built-in")
    run_study, usual_backbone = STUDIES[study]
    target = choose_device(device)
    join_torchrun(target)
    images = load_images(
        data, root=root, size=options.get("size"), bits=options.get("bits"), progress=progress
    )
    lab = Lab(
        images.with_held_out_classes(),
        Path(out),
        tuple(range(whole_number("seeds", seeds))),
        given_options(options) | {"backbone": backbone or usual_backbone},
        whole_number("test_episodes", test_episodes, 2),
        compile,
        target,
        progress,
    )
    with spread():
        return run_study(lab, None if shots is None else shot_counts(shots))
