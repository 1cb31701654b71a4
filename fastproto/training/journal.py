"""Keeping a run's log and checkpoints in step, so that it can be killed at any moment."""

import json
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from fastproto.io.atomic import atomic_write
from fastproto.results.result import Result
from fastproto.training.runs import (
    BEST,
    LAST,
    METRICS,
    Checkpoint,
    read_checkpoint,
    write_checkpoint,
)
from fastproto.training.trainer import Trainer
from fastproto.utils.distributed import rank_and_world_size


class DivergedError(FloatingPointError, ValueError):
    """Training has produced NaN or infinite values."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} no longer finite at step {step:,}, so training stopped; the checkpoints are "
            "from before that. Try a lower learning rate"
        )


class Journal:
    """last.pt is the truth: it is written last and holds the log, which a resumed run restores.

    Only the first rank writes.

    Args:
        about: what each checkpoint records of the images.
        stored: the checkpoint to carry on from.
    """

    def __init__(
        self, folder: Path, trainer: Trainer, about: dict[str, Any], stored: Checkpoint | None
    ) -> None:
        self._folder, self._trainer, self._about = folder, trainer, about
        self._writes = rank_and_world_size()[0] == 0
        earlier = stored or {"step": 0, "log": "", "scores": [], "seconds": 0.0}
        self.step: int = earlier["step"]
        self._log: list[str] = [earlier["log"]]
        self._scores: list[list[float]] = earlier["scores"]  # of the steps since the last record
        self._saved = time.monotonic()
        self._began = self._saved - earlier["seconds"]
        self._best: float | None = None
        if self._writes and (folder / BEST).exists():  # which may be newer than last.pt
            self._best = read_checkpoint(folder / BEST)["val_accuracy"]
        if stored is None:
            self.save()
        if self._writes:
            with atomic_write(folder / METRICS) as file:
                file.write(earlier["log"].encode())

    @property
    def unsaved_seconds(self) -> float:
        return time.monotonic() - self._saved

    def add_scores(self, scores: list[list[float]]) -> None:
        """Note the loss and the accuracy of further steps."""
        self._scores += scores
        self.step += len(scores)

    def record(self, validation: Result | None) -> dict[str, Any]:
        """Log the means of the steps since the last record."""
        loss, accuracy = map(fmean, zip(*self._scores, strict=True))
        record = {
            "step": self.step,
            "loss": loss,
            "accuracy": accuracy,
            "learning_rate": self._trainer.learning_rate(self.step - 1),
            "seconds": round(time.monotonic() - self._began, 3),
        }
        if validation is not None:
            record |= {"val_accuracy": validation.average, "val_ci95": validation.average_ci95}
        self._scores = []
        self._log.append(json.dumps(record) + "\n")
        if self._writes:
            with open(self._folder / METRICS, "a") as file:
                file.write(self._log[-1])
        return record

    def keep_if_best(self, validation: Result | None) -> None:
        """With no validation classes, the latest weights count as the best."""
        accuracy = None if validation is None else validation.average
        if accuracy is None or self._best is None or accuracy > self._best:
            self._best = accuracy
            self._write(BEST, weights=self._trainer.state()["weights"], val_accuracy=accuracy)

    def save(self) -> None:
        self._saved = time.monotonic()
        progress = {"log": "".join(self._log), "scores": self._scores}
        self._write(LAST, **self._trainer.state(), **progress, seconds=self._saved - self._began)

    def _write(self, name: str, **contents: Any) -> None:
        if not self._trainer.weights_are_finite():
            raise DivergedError("the weights are", self.step)
        if self._writes:
            recipe = self._trainer.recipe
            write_checkpoint(self._folder / name, recipe, step=self.step, **self._about, **contents)
