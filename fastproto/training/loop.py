"""The training loop."""

import math
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastproto.embedding.console import progress_bar, say
from fastproto.embedding.datasets import Data, load_images
from fastproto.embedding.hardware import working_on
from fastproto.embedding.preprocessing import Normalize, choose_preprocessing
from fastproto.embedding.sizes import Size
from fastproto.results.report import percent
from fastproto.training.defaults import choose_recipe, network_options, resumed_recipe
from fastproto.training.journal import DivergedError, Journal
from fastproto.training.lineage import (
    Init,
    Split,
    hold_out_classes,
    inherited_split,
    init_path,
    start_from,
)
from fastproto.training.recipe import given_options
from fastproto.training.runs import Run, claim_folder, open_run, read_best
from fastproto.training.trainer import Trainer
from fastproto.training.validation import Validation
from fastproto.utils.distributed import choose_device, join_torchrun, on_first_rank, spread

RECORD_EVERY, SAVE_SECONDS = 100, 60.0
_STEPS_AHEAD = 20  # that a GPU is given before the host waits to read their losses


def train(
    data: Data,
    out: str | os.PathLike[str],
    *,
    root: str | os.PathLike[str] | None = None,
    method: str | None = None,
    backbone: str | nn.Module | None = None,
    init: Init | None = None,
    ways: int | None = None,
    shots: int | Iterable[int] | None = None,
    queries: int | None = None,
    episodes: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    learning_rate: float | None = None,
    momentum: float | None = None,
    weight_decay: float | None = None,
    schedule: str | None = None,
    halve_every: int | None = None,
    validate_every: int | None = None,
    size: int | Size | None = None,
    normalize: Normalize | None = None,
    bits: int | None = None,
    rotations: bool | None = None,
    augment: bool | None = None,
    seed: int | None = None,
    precision: str | None = None,
    compile: bool | None = None,
    device: str | torch.device | None = None,
    resume: bool = False,
    progress: bool = True,
) -> Run:
    """Train a backbone on the "train" classes, and keep the weights that validate best.

    Defaults are the papers' for the set, lowered to fit the data; a resumed run keeps its own.
    Under torchrun, every rank must make this call, and each step averages their gradients.

    Args:
        data, root, bits: the images, as for `load_images`. If they have no split, 16% of the
            classes are held out for validation and 20% for testing.
        out: the run's folder.
        method: "protonet" (the default), "baseline" or "baseline++".
        backbone: "conv4" (the default), "fc60", "resnet7", "resnet12" or "resnet18"; or your own
            module, which is trained in place.
        init: an earlier run, or its path, whose best weights to start from. It also gives the
            backbone, how images are prepared and, if they have no split, their classes' parts.
        ways, shots, queries, episodes: ProtoNet's. Given several shots, each episode draws one.
        epochs, batch_size: the Baselines'.
        optimizer: "adam" (the default), "adamw" or "sgd", each as in torch.optim.
        learning_rate: 0.001 by default, or 0.01 for SGD.
        momentum: SGD's; 0.9 by default.
        weight_decay: 0 by default, or 0.01 for AdamW.
        schedule: "step" (the default), or "cosine", which falls to zero over the run.
        halve_every: episodes or epochs between the step schedule's halvings; 0 for none.
        validate_every: episodes or epochs between validations.
        size: what the network reads, as a side or (height, width). The default is a
            pretrained module's own, and otherwise the images'.
        normalize: "imagenet" or (mean, std), for pixels from 0 to 1.
        rotations: add each right-angle turn of a class as a new class.
        augment: random crops, flips and colour jitter.
        seed: for the weights, the order of the images and the augmentation.
        precision: "float32" or "bfloat16". The default is bfloat16 where the hardware has it.
        compile: use torch.compile. The default is to, for a built-in backbone on a GPU.
        device: the default is a GPU if there is one.
        resume: carry on the run in `out`, if there is one. Only its length may change, upwards.
        progress: report to standard error.

    Returns:
        The run, whose backbone has the best weights.

    Raises:
        ValueError: the images cannot meet the options, or the loss is no longer finite.
        FileExistsError: `out` holds a run, and `resume` is not set.

    Example:
        >>> base = fp.train("birds/", "runs/base", method="baseline", optimizer="sgd")
        >>> run = fp.train("birds/", "runs/protonet", init=base, learning_rate=1e-4)
    """
    asked = given_options(locals()) | ({} if init is None else {"init": init_path(init)})
    module = backbone if isinstance(backbone, nn.Module) else None
    folder, target = Path(out), choose_device(device)
    join_torchrun(target)
    with ExitStack() as stack, spread(), working_on(target):
        stored = on_first_rank(lambda: stack.enter_context(claim_folder(folder, resume)))
        earlier: Split = {}
        if stored is not None:
            earlier = stored["split"]
        elif init is not None:
            asked, module, earlier = start_from(init, asked)
        elif module is not None:
            own = choose_preprocessing(module, size, normalize)
            asked |= given_options({"size": own.size, "normalize": own.normalize})
        known = (network_options(stored["recipe"]) if stored else {}) | asked
        reading: dict[str, Any] = {"size": known.get("size"), "bits": known.get("bits")}
        images = hold_out_classes(
            load_images(data, root=root, **reading, progress=progress), earlier
        )
        about: dict[str, Any] = {"split": earlier, "images": images.fingerprint()}
        if stored is None:
            recipe = choose_recipe(images, target, asked)
            about["split"] = inherited_split(images.parts() or {}, earlier)
        else:
            if stored["images"] != about["images"]:
                raise ValueError(f"the run in {folder} was trained on other images or classes")
            recipe = resumed_recipe(stored["recipe"], images, target, asked)
        if recipe.rotations:
            images = images.with_rotations()

        validation = Validation(images, recipe, target) if len(images.rows("val")) else None
        trainer = Trainer(recipe, images, target, module, compile)
        stack.callback(trainer.encoder.zero_grad)
        if stored is not None:
            trainer.load_state(stored)
        say(f"{recipe.describe()}, on {target}\n{images}", progress)
        _fit(trainer, validation, Journal(folder, trainer, about, stored), progress)
        return open_run(folder, on_first_rank(lambda: read_best(folder)), trainer.encoder.backbone)


def _fit(trainer: Trainer, validation: Validation | None, journal: Journal, progress: bool) -> None:
    steps = trainer.objective.steps
    validate_every = trainer.recipe.validate_every * trainer.objective.period
    ahead = 1 if trainer.device.type == "cpu" else _STEPS_AHEAD
    if journal.step:
        say(f"resuming after step {journal.step:,} of {steps:,}", progress)
    with progress_bar("training", steps, progress, journal.step) as show:
        while journal.step < steps:
            first = journal.step
            stops = (first + n - first % n for n in (ahead, RECORD_EVERY, validate_every, steps))
            last = min(stops)
            scores = _read_scores([trainer.step(step) for step in range(first, last)], first)
            journal.add_scores(scores)
            show(last, f"loss {scores[-1][0]:.3f}")
            if last % validate_every == 0 or last == steps:
                trainer.align_ranks()
                result = validation(trainer.encoder, last) if validation else None
                say(_summary(journal.record(result), steps), progress)
                journal.keep_if_best(result)
                journal.save()
                continue
            if last % RECORD_EVERY == 0:
                journal.record(None)
            if journal.unsaved_seconds >= SAVE_SECONDS:
                journal.save()


def _read_scores(on_device: list[Tensor], first: int) -> list[list[float]]:
    scores = torch.stack(on_device).tolist()
    for step, (loss, _) in enumerate(scores, first + 1):
        if not math.isfinite(loss):
            raise DivergedError(f"the loss ({loss}) is", step)
    return scores


def _summary(record: dict[str, Any], steps: int) -> str:
    line = f"step {record['step']:,} of {steps:,}: loss {record['loss']:.4f}"
    line += f", accuracy {percent(record['accuracy'])}%"
    if "val_accuracy" in record:
        line += f", validation {percent(record['val_accuracy'], record['val_ci95'])}%"
    return line
