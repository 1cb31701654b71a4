"""fastproto embed"""

from typing import Annotated

from typer import Argument, Option

from fastproto.cli.common import describe, echo_once, option
from fastproto.cli.file_options import FILE, FileOptions, file_options
from fastproto.cli.training import (
    HARDWARE,
    BankOut,
    Bits,
    Device,
    Overwrite,
    Precision,
    Progress,
    write_bank,
)


@file_options("label_column", "id_column", "encoding")
def embed(
    data: Annotated[
        str,
        Argument(
            help="A table with a text column, a .txt file with a text on each line, a folder of "
            "images (with a folder for each class, or without), or an image set."
        ),
    ],
    model: Annotated[str, option("A Hugging Face name, or a folder that holds a model.")],
    out: BankOut,
    labels: Annotated[bool, Option(help="Read the label column or the class folders.")] = True,
    prompt: Annotated[str | None, option("Goes before each text, in place of the model's.")] = None,
    text_column: Annotated[str | None, option("The column of texts.", FILE)] = None,
    bits: Bits = None,
    batch_size: Annotated[int | None, option("The most rows at once.", HARDWARE)] = None,
    precision: Precision = "float32",
    device: Device = None,
    overwrite: Overwrite = False,
    progress: Progress = True,
    *,
    reading: FileOptions,
) -> None:
    """Compute the features of texts or images with a pretrained model."""
    options = {**locals(), **reading, "labels": None if labels else False}
    del options["out"], options["overwrite"], options["reading"]
    from fastproto.embedding.embed import embed as compute

    bank = write_bank(lambda: compute(**options), [data], out, overwrite, device)
    echo_once(f"{describe(out, bank)}, from {bank.model}")
