"""The files that `evaluate`, `compare` and `diagnose` read, and how to read them."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from fastproto.cli.common import describe
from fastproto.cli.file_options import FileOptions

if TYPE_CHECKING:
    from fastproto.results.comparison import Comparison


class Inputs(NamedTuple):
    """Each field but the first is the option of that name."""

    files: list[Path]  # one for each model
    labels: Path | None
    groups: str | None
    base: Path | None
    base_labels: Path | None
    query_pool: Path | None
    query_labels: Path | None
    query_groups: str | None
    min_rows: int | None
    reading: FileOptions

    def paths(self) -> list[str | Path]:
        return [*self.files, *(value for value in self if isinstance(value, str | Path))]

    def models(self) -> dict[str, Path]:
        """Return the files by their stems, or by their paths if two share a stem."""
        for name in (lambda file: file.stem, str):
            if len(models := {name(file): file for file in self.files}) == len(self.files):
                return models
        raise ValueError("a file is named twice; each must hold another model's features")

    def load(self) -> tuple[dict[str, Any], str]:
        """Return the banks, as the call's arguments, and a line on each tested one."""
        from fastproto.data.inputs import as_bank, load, names_column

        self._check()
        banks, lines = {}, []
        for model, file in self.models().items():
            whole = load(file, self.labels, groups=self.groups, **self.reading)
            banks[model] = (
                whole if self.min_rows is None else whole.drop_small_classes(self.min_rows)
            )
            dropped = len(whole.classes) - len(banks[model].classes)
            note = f"; small classes left out: {dropped}" if dropped else ""
            lines.append(describe(file, banks[model]) + note)
        arguments: dict[str, Any] = {"features": banks if len(banks) > 1 else banks[model]}
        columns = banks[model].columns  # which settle those of the other files
        if self.base is not None:
            arguments["base"] = as_bank(self.base, self.base_labels, None, columns, **self.reading)
        if self.query_pool is not None:
            groups = self.query_groups or (self.groups if names_column(self.groups) else None)
            pool = as_bank(self.query_pool, self.query_labels, groups, columns, **self.reading)
            arguments["query_pool"] = pool
            lines.append(describe(self.query_pool, pool))
        return arguments, "\n".join(lines)

    def _check(self) -> None:
        if self.query_pool is None and (self.query_labels or self.query_groups):
            raise ValueError(
                "--query-labels and --query-groups describe --query-pool, which is missing"
            )
        if self.base is None and self.base_labels:
            raise ValueError("--base-labels describes --base, which is missing")
        if len(self.files) > 1 and (self.base or self.query_pool):
            raise ValueError(
                "--base and --query-pool hold one model's features, so take one file; for several "
                "models use banks with a class split, or fp.compare_models"
            )

    def fit_command(self, table: "Comparison", class_embeddings: bool | None) -> str | None:
        """Return the command that fits the table's winner to its file, read in the same way."""
        from fastproto.data.inputs import names_column
        from fastproto.methods.method import make_method

        if (winner := table.best_inductive) is None:
            return None
        *model, _ = table._labels(winner)
        method = table[winner].method
        options = {"method": method, "labels": self.labels, **self.reading}
        if names_column(self.groups) and not (self.labels or options["id_column"]):
            options["id_column"] = self.groups  # fit has no groups, and this keeps them no feature
        if not make_method(method).transform.is_fitted:
            options |= {"base": self.base, "base_labels": self.base_labels}
        options |= {"class_embeddings": class_embeddings, "out": "model.npz"}
        words = ["fastproto", "fit", str(self.models()[model[0]] if model else self.files[0])]
        for name, value in options.items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            elif value is not None:
                words += [f"--{flag}", ",".join(value) if isinstance(value, list) else str(value)]
        return shlex.join(words)
