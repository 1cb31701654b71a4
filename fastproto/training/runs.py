"""A run's folder: its checkpoints and its log, which docs/training.md describes."""

import json
import os
import pickle
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import nn

from fastproto.io.atomic import atomic_write
from fastproto.training.backbones import build_backbone
from fastproto.training.recipe import Recipe

FORMAT, VERSION = "fastproto checkpoint", 2
BEST, LAST, METRICS = "best.pt", "last.pt", "metrics.jsonl"

Checkpoint = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Run:
    """A trained backbone, from `train` or `load_run`.

    Attributes:
        backbone: the network with the best weights, in eval mode.
        step: the step that those weights are from.
        val_accuracy: their accuracy on the validation classes. With none of those it is None, and
            the weights are the latest.
        split: the part, "train", "val" or "test", that each class had in training.
    """

    path: Path
    recipe: Recipe
    backbone: nn.Module = field(repr=False)
    step: int
    val_accuracy: float | None
    split: dict[Any, str] = field(repr=False)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The records of metrics.jsonl."""
        lines = (self.path / METRICS).read_text().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.endswith("\n")]


def load_run(path: str | os.PathLike[str], backbone: nn.Module | None = None) -> Run:
    """Open a run's folder, or one of its checkpoints. No code in the file is run.

    Args:
        backbone: for a run that trained your own module, one like it to load the weights into.

    Returns:
        The run, with its best weights on the CPU.

    Raises:
        FileNotFoundError: the folder holds no run.
        ValueError: the checkpoint is damaged, or its weights do not fit `backbone`.

    Example:
        >>> print(fp.load_run("runs/birds").val_accuracy)
    """
    return open_run(path, read_best(path), backbone)


def read_best(path: str | os.PathLike[str]) -> Checkpoint:
    path = Path(path)
    if path.is_dir() and not (path / BEST).exists():
        started = (path / LAST).exists()
        reason = "stopped before its first validation; resume it" if started else "is not a run"
        raise FileNotFoundError(f"{path} has no {BEST}: it {reason}")
    return read_checkpoint(path / BEST if path.is_dir() else path)


def open_run(path: str | os.PathLike[str], stored: Checkpoint, backbone: nn.Module | None) -> Run:
    recipe: Recipe = stored["recipe"]
    if backbone is None:
        if not recipe.built_in:
            raise ValueError(
                f"{path} holds the weights of your own {recipe.backbone}, but not its code; "
                "open it with fastproto.load_run(path, backbone=...)"
            )
        with torch.random.fork_rng([]), torch.device("cpu"):
            backbone = build_backbone(recipe.backbone, recipe.channels, recipe.size)
    load_weights(backbone, stored["weights"])
    folder = Path(path).parent if Path(path).is_file() else Path(path)
    accuracy = stored.get("val_accuracy")
    return Run(folder, recipe, backbone.eval(), stored["step"], accuracy, stored["split"])


def load_weights(network: nn.Module, weights: dict[str, Any]) -> None:
    try:
        network.load_state_dict(weights)
    except RuntimeError as error:
        raise ValueError(f"the checkpoint's weights do not fit this network: {error}") from None


def write_checkpoint(path: Path, recipe: Recipe, **contents: Any) -> None:
    header = {"format": FORMAT, "version": VERSION, "recipe": asdict(recipe)}
    with atomic_write(path) as file:
        torch.save(header | contents, file)


def read_checkpoint(path: Path) -> Checkpoint:
    with open(path, "rb") as file:
        try:
            if damaged := zipfile.ZipFile(file).testzip():  # torch.load ignores the checksums
                raise zipfile.BadZipFile(f"the checksum of {damaged} is wrong")
            file.seek(0)
            stored = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise ValueError(f"{path} holds more than tensors, so it was not opened") from None
        except (zipfile.BadZipFile, RuntimeError) as error:
            raise ValueError(f"{path} is damaged or is not a checkpoint: {error}") from None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f"{path} is not a checkpoint of fastproto's")
    if stored["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {stored['version']}, and this release reads up to "
            f"{VERSION}; upgrade fastproto"
        )
    if "adam" in stored:  # version 1's name
        stored["optimizer"] = stored.pop("adam")
    return stored | {"recipe": Recipe(**stored["recipe"])}


@contextmanager
def claim_folder(folder: Path, resume: bool) -> Iterator[Checkpoint | None]:
    """Keep other processes out of the folder, and yield the checkpoint to resume from, if any."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise FileExistsError(f"another process is training in {folder}") from None
    try:
        found = [name for name in (LAST, BEST, METRICS) if (folder / name).exists()]
        if found and not (resume and LAST in found):
            advice = "resume it (--resume, or resume=True) or " if LAST in found else ""
            raise FileExistsError(
                f"{folder} already holds a run ({', '.join(found)}); {advice}choose another folder"
            )
        yield read_checkpoint(folder / LAST) if found else None
    finally:
        lock.release()
