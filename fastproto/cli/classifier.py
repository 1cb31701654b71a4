"""fastproto fit and predict"""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from fastproto.cli.common import check_outputs, describe, file_layout, option
from fastproto.cli.options import (
    OUTPUT,
    AsJson,
    Decimal,
    Device,
    FeatureColumns,
    File,
    LabelColumn,
    Labels,
)
from fastproto.utils.progress import showing_progress


def fit(
    file: File,
    out: Annotated[Path, option("Where to save the classifier, such as model.npz.")],
    transform: Annotated[str | None, option("l2, center, pca, est or lda, joined by +.")] = None,
    update: Annotated[bool, Option("--update", help="Add these rows to the one at --out.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the file at --out.")] = False,
    split: Annotated[str, Option(help="The classes to learn: train, val, test or all.")] = "all",
    labels: Labels = None, label_column: LabelColumn = None, feature_columns: FeatureColumns = None,
    decimal: Decimal = None, device: Device = None,
) -> None:  # fmt: skip
    """Fit a prototype classifier to labelled embeddings, and save it."""
    check_outputs([file, labels], out)
    if update and (overwrite or transform is not None):
        raise ValueError(
            "--update keeps the classifier's transform, so takes no --transform or --overwrite"
        )
    if out.exists() and not (update or overwrite):
        raise FileExistsError(
            f"{out} exists; add to it with --update, or replace it with --overwrite"
        )
    from fastproto.classifier.model import Model
    from fastproto.data.inputs import load
    from fastproto.utils.distributed import choose_device

    with showing_progress(f"reading {file.name}"):
        layout = file_layout(label_column, feature_columns, decimal)
        bank = load(file, labels, **layout).select(split).to(choose_device(device))
        if update:
            model, transform = Model.load(out)
            model = model.extended(bank.with_columns(model.columns))
        else:
            model = Model.fit(bank, transform)
        model.save(out, transform)
    calibration = "" if model.is_calibrated else " (a guess: no class has two different rows)"
    typer.echo(
        f"{describe(file, bank)}\n{out}: {len(model.classes):,} classes from "
        f"{int(model.centroids.counts.sum()):,} rows; transform {model.transform.name}; "
        f"temperature {model.temperature:.3g}{calibration}"
    )


def predict(
    classifier: Annotated[Path, Argument(help="What fit saved.")],
    file: Annotated[Path, Argument(help="Embeddings to label, in any format that fit reads.")],
    out: Annotated[Path | None, option("Where to write the CSV table.", OUTPUT)] = None,
    as_json: AsJson = False, feature_columns: FeatureColumns = None, decimal: Decimal = None,
    device: Device = None,
) -> None:  # fmt: skip
    """Give each row of a file, in order, a label and its probability."""
    check_outputs([classifier, file], out)
    from fastproto.classifier.model import Model
    from fastproto.data.inputs import load_rows
    from fastproto.results.report import as_csv, write_csv
    from fastproto.utils.distributed import choose_device

    with showing_progress(f"reading {file.name}"):
        model, _ = Model.load(classifier)
        rows = load_rows(file, model.columns, **file_layout(None, feature_columns, decimal))
        records: list[dict[str, Any]] = []
        for span, shares in model.probabilities(rows, choose_device(device)):
            top, places = (x.cpu() for x in shares.max(1))
            each = zip(model.classes[places.numpy()].tolist(), top.tolist(), strict=True)
            records += [
                {"row": row, "label": label, "probability": round(share, 6)}
                for row, (label, share) in enumerate(each, span.start)
            ]
    if out is not None:
        write_csv(out, records)
    if as_json:
        typer.echo(json.dumps(records, default=bytes.decode))
    elif out is None:
        sys.stdout.write(as_csv(records, "\n"))
