"""The options that say how to read a file, which a command takes with one decorator."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from fastproto.cli.common import option

FILE = "Reading the file"
FORMATS = ".csv, .tsv, .jsonl, .parquet, .feather, .npz, .npy, .pt, .safetensors, .h5, .mat or .pkl"
FileOptions = dict[str, Any]  # keyword arguments of `load` and `as_rows`

_HELP = {
    "label_column": "The column or array of labels.",
    "feature_columns": "Names or patterns, such as emb_* or a,b,c; or +a,-b to add and leave out.",
    "id_column": "The column or array that identifies the rows.",
    "decimal": "A CSV file's decimal mark: . or ,",
    "header": "Whether a CSV file's first row names its columns, if that is unclear.",
    "encoding": "A text file's encoding, such as cp1252 or utf-16; UTF-8 by default.",
}


def file_options(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command these options, or all, in place of its parameter `reading: FileOptions`."""
    names = names or tuple(_HELP)

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def expanded(**options: Any) -> None:
            reading = {name: options.pop(name) for name in names}
            if columns := reading.get("feature_columns"):
                reading["feature_columns"] = [name.strip() for name in columns.split(",")]
            command(**options, reading=reading)

        signature = inspect.signature(command)
        parameters = [each for each in signature.parameters.values() if each.name != "reading"]
        parameters += map(_parameter, names)
        # Typer reads both.
        vars(expanded)["__signature__"] = signature.replace(parameters=parameters)
        expanded.__annotations__ = {each.name: each.annotation for each in parameters}
        return expanded

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    value = bool | None if name == "header" else str | None
    annotation = Annotated[value, option(_HELP[name], FILE)]  # type: ignore[valid-type]
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)
