"""fastproto fit, predict and suggest"""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from fastproto.cli.common import check_outputs, describe, option
from fastproto.cli.devices import run_on_device
from fastproto.cli.file_options import FILE, FileOptions, file_options
from fastproto.cli.options import OUTPUT, AsJson, BaseLabels, Device, File, Labels
from fastproto.io.atomic import locked
from fastproto.utils.progress import showing_progress

if TYPE_CHECKING:
    import torch

    from fastproto.classifier.model import Model
    from fastproto.classifier.storage import Saved
    from fastproto.data.bank import FeatureBank
    from fastproto.data.inputs import Rows
    from fastproto.methods.method import Method

Unlabelled = Annotated[
    Path,
    Argument(help="Embeddings; or text or images, if the classifier knows the embedding model."),
]
TextColumn = Annotated[str | None, option("The column of text to embed.", FILE)]
Reject = Annotated[
    float | None, option("Turn away the least familiar rows: this share of in-scope ones, as 0.05.")
]
Table = Annotated[Path | None, option("Where to write the CSV table.", OUTPUT)]


@file_options()
def fit(
    file: File,
    out: Annotated[Path, option("Where to save the classifier, such as model.npz.")],
    method: Annotated[str | None, option("Any inductive method; by default, auto.")] = None,
    transform: Annotated[
        str | None, option("In place of --method: prototypes after this transform, then frozen.")
    ] = None,
    base: Annotated[Path | None, option("Other classes to fit the method's transforms on.")] = None,
    class_embeddings: Annotated[
        bool | None, option("Whether the names' embeddings are a prior; by default, if recorded.")
    ] = None,
    reject: Reject = None,
    update: Annotated[bool, Option("--update", help="Add these rows to the one at --out.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file at --out.")] = False,
    split: Annotated[str, Option(help="The classes to learn: train, val, test or all.")] = "all",
    labels: Labels = None, base_labels: BaseLabels = None, text_column: TextColumn = None,
    device: Device = None, *, reading: FileOptions,
) -> None:  # fmt: skip
    """Fit a classifier to labelled embeddings, say how accurate it should be, and save it."""
    check_outputs([file, labels, base, base_labels], out, overwrite=True)
    if update and (overwrite or method or transform or base):
        raise ValueError(
            "--update keeps the classifier's method, so takes no --method, --transform, --base "
            "or --overwrite"
        )
    if method and transform:
        raise ValueError("give --method or --transform, not both")
    from fastproto.classifier import storage
    from fastproto.classifier.calibration import checked_share
    from fastproto.classifier.model import Model

    def learn(on: "torch.device") -> "Model":
        if old is not None:
            model = old.model.extended(bank, None, class_embeddings)
        else:
            chosen = _method(method or transform or "auto", bank, base, base_labels, reading)
            frozen = transform is not None and chosen.is_fused and not class_embeddings
            model = Model.fit(bank.to(on), chosen, None, not frozen and class_embeddings, frozen)
        return model.calibrated(share)

    with locked(out), showing_progress(f"reading {file.name}"):
        if out.is_file() and not (update or overwrite):
            raise FileExistsError(
                f"{out} exists; add to it with --update, or replace it with --overwrite"
            )
        old = storage.load(out) if update else None
        share = old.reject if old and reject is None else checked_share(reject)
        bank = _labelled(
            file, labels, old.model if old else None, text_column, device, reading
        ).select(split)
        asked = old.asked if old else None if base else method or transform or "auto"
        saved = storage.Saved(run_on_device(device, learn), asked, share)
        storage.save(out, saved)
    typer.echo("\n".join([describe(file, bank), *_summary(out, saved)]))


@file_options()
def predict(
    classifier: Annotated[Path, Argument(help="What fit saved.")],
    file: Unlabelled,
    out: Table = None, reject: Reject = None, as_json: AsJson = False,
    text_column: TextColumn = None, device: Device = None, *, reading: FileOptions,
) -> None:  # fmt: skip
    """Give each row of a file, in order, a label and its probability."""
    check_outputs([classifier, file], out)
    from fastproto.classifier import storage
    from fastproto.classifier.calibration import checked_share

    def label(on: "torch.device") -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {"label": [], "probability": []}
        for _, probabilities in model.probabilities(features, on):
            top, places = (x.cpu() for x in probabilities.max(1))
            columns["label"] += model.classes[places.numpy()].tolist()
            columns["probability"] += top.double().round(decimals=6).tolist()
        if threshold is not None:
            novelty = model.novelty(features, on)
            pairs = zip(columns["label"], novelty > threshold, strict=True)
            columns["label"] = [None if is_rejected else name for name, is_rejected in pairs]
            columns["novelty"] = novelty.tolist()
        return columns

    with showing_progress(f"reading {file.name}"):
        model, _, share = storage.load(classifier)
        share = checked_share(share if reject is None else reject)
        threshold = None if share is None else model.learner.calibration.threshold(share)
        rows, carried = _unlabelled(file, model, text_column, device, reading)
        features = model.checked(rows)
        found = run_on_device(device, label)
    _write({"row": [*range(len(features))], **carried, **found}, out, as_json)


@file_options()
def suggest(
    file: Unlabelled,
    n: Annotated[int, Option("-n", "--rows", help="How many rows to suggest.")],
    model: Annotated[Path | None, option("What fit saved, to build on what it knows.")] = None,
    seed: Annotated[int, Option(help="Of the clustering.")] = 0,
    out: Table = None, as_json: AsJson = False, text_column: TextColumn = None,
    device: Device = None, *, reading: FileOptions,
) -> None:  # fmt: skip
    """Say which rows of a file to label next, the most useful first."""
    check_outputs([model, file], out)
    from fastproto.classifier import storage
    from fastproto.classifier.suggestion import choose_rows

    with showing_progress(f"reading {file.name}"):
        fitted = None if model is None else storage.load(model).model
        rows, carried = _unlabelled(file, fitted, text_column, device, reading)
        features = fitted.checked(rows) if fitted else rows.features
        chosen = run_on_device(device, lambda on: choose_rows(features.to(on), n, fitted, seed))
    columns = {name: [values[row] for row in chosen] for name, values in carried.items()}
    _write({"row": chosen.tolist(), **columns}, out, as_json)


def _method(
    name: str, bank: "FeatureBank", base: Path | None, labels: Path | None, reading: FileOptions
) -> "Method":
    """Return the method, with its transforms fitted on the base if there is one."""
    from fastproto.data.inputs import load
    from fastproto.evaluation.bank_transforms import Base
    from fastproto.methods.method import Method, make_method

    method = make_method(name)
    if base is None or method.transform.is_fitted:
        return method
    chain, _ = Base(bank, load(base, labels, **reading)).complete(method.transform)
    return Method(chain, method.head)


def _labelled(
    file: Path, labels: Path | None, model: "Model | None", text_column: str | None,
    device: str | None, reading: FileOptions,
) -> "FeatureBank":  # fmt: skip
    from fastproto.data.inputs import as_bank

    if labels is None and (found := _embedded(file, model, True, text_column, device, reading)):
        return found[0]
    return as_bank(file, labels, None, model.columns if model else None, **reading)


def _unlabelled(
    file: Path, model: "Model | None", text_column: str | None, device: str | None,
    reading: FileOptions,
) -> tuple["Rows", dict[str, list[Any]]]:  # fmt: skip
    """Return a file's rows, and the columns that tell a reader which is which."""
    from fastproto.data.inputs import as_rows

    if found := _embedded(file, model, False, text_column, device, reading):
        rows, texts = as_rows(found[0]), found[1]
    else:
        rows, texts = as_rows(file, model.columns if model else None, **reading), None
    ids = None if rows.ids is None else rows.ids.tolist()
    return rows, {name: x for name, x in (("id", ids), ("text", texts)) if x is not None}


def _embedded(
    file: Path, model: "Model | None", labelled: bool, text_column: str | None, device: str | None,
    reading: FileOptions,
) -> tuple["FeatureBank", list[str] | None] | None:  # fmt: skip
    """Return text or images through the classifier's own model, and any text; else None."""
    from fastproto.embedding.embed import embed
    from fastproto.embedding.inputs import is_raw, read_inputs

    if model is None or model.embedding_model is None:
        if text_column or file.is_dir():
            raise ValueError(
                f"no embedding model is known for {file.name}; run fastproto embed on it first"
            )
        return None
    if not (text_column or is_raw(file, model.width, reading["encoding"])):
        return None
    inputs = read_inputs(
        file, labels=None if labelled else False, text_column=text_column,
        **{name: reading[name] for name in ("label_column", "id_column", "encoding")},
    )  # fmt: skip
    texts = list(inputs.items) if inputs.modality == "text" else None
    return embed(inputs, model.embedding_model, device=device), texts


def _summary(out: Path, saved: "Saved") -> list[str]:
    from fastproto.classifier.storage import describe_rows

    model, learner = saved.model, saved.model.learner
    prior = "" if learner.class_embeddings is None else ", with the class embeddings as its prior"
    size = f"{len(model.classes):,} classes from {learner.counts.sum():,} rows"
    lines = [f"{out}: {size}; method {model.name}{prior}. It holds {describe_rows(model)}."]
    if (accuracy := learner.calibration.accuracy) is None:
        return [*lines, "No row can be left out, so the probabilities are not calibrated."]
    lines.append(f"Cross-validated accuracy to expect: {accuracy:.1%}.")
    if saved.reject is not None:
        lines.append(f"predict will turn away about {100 * saved.reject:g}% of rows like these.")
    return lines


def _write(columns: dict[str, list[Any]], out: Path | None, as_json: bool) -> None:
    from fastproto.results.report import as_csv, write_csv

    records = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if out is not None:
        write_csv(out, records)
    if as_json:
        typer.echo(json.dumps(records, default=bytes.decode))
    elif out is None:
        sys.stdout.write(as_csv(records, "\n"))
