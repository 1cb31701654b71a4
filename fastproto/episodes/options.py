"""The protocol's arguments, declared once for `evaluate`, `compare`, `diagnose` and the commands.

The commands' help reads this module, so it must not import torch.
"""

import difflib
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, TypeVar, get_args

Call = TypeVar("Call", bound=Callable[..., Any])


class ProtocolOptions(TypedDict, total=False):
    """How episodes are drawn. Each entry is a type, its help, and its default if not None."""

    shots: Annotated[
        int | Iterable[int | Literal["all"]] | Literal["all"] | None,
        "Labelled rows a class: one count or several, 1 to 10 by default. 'all' takes every row "
        "that is not a query, and 0 classifies by the class embeddings alone.",
    ]
    min_shots: Annotated[
        int | None, "Gives each class of an episode its own number of shots, from this upwards."
    ]
    ways: Annotated[
        int | range | Literal["all"] | None,
        "Classes an episode: a count, 'all', or a range from which each episode draws its own. The "
        "default is 5, or 2 to diagnose.",
    ]
    queries: Annotated[
        int | Literal["all"] | None, "Test rows a class: a count, 15 by default, or 'all'."
    ]
    dirichlet: Annotated[
        float | None,
        "Unbalances the queries: the classes' proportions are drawn from a Dirichlet distribution "
        "of this concentration. The papers use 2.",
    ]
    outliers: Annotated[
        int | None,
        "Adds queries from this many classes that have no support, and reports the AUROC of "
        "telling them from the rest.",
    ]
    protocol: Annotated[
        Literal["meta-dataset"] | None,
        "'meta-dataset' draws each episode's ways, shots and queries as that benchmark does.",
    ]
    episodes: Annotated[
        int | None,
        "How many to draw: 10,000 by default, or 100 if ways and also queries or shots are 'all'.",
    ]
    seed: Annotated[int, "Gives the same episodes on every device.", 0]
    split: Annotated[
        str | None, "'train', 'val', 'test' or 'all'. The default is 'test' if there is a split."
    ]


class Option(NamedTuple):
    annotation: Any
    help: str
    default: Any = None


def options_of(declaration: type) -> dict[str, Option]:
    """Return the entries of a TypedDict that is written like `ProtocolOptions`."""
    return {name: Option(*get_args(hint)) for name, hint in declaration.__annotations__.items()}


def keyword(name: str, hint: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)


def lists_options(declaration: type) -> Callable[[Call], Call]:
    """Spell out a function's `**options` for `help` and `inspect.signature`.

    Type checkers read the same declaration, through `**options: Unpack[declaration]`.
    """

    def describe(function: Call) -> Call:
        options, signature = options_of(declaration), inspect.signature(function)
        *own, _ = signature.parameters.values()
        shared = [
            keyword(name, getattr(hint, "__forward_arg__", hint), default)
            for name, (hint, _, default) in options.items()
        ]
        function.__dict__["__signature__"] = signature.replace(parameters=[*own, *shared])
        entries = [
            textwrap.fill(f"{name}: {text}", 92, initial_indent=" " * 4, subsequent_indent=" " * 8)
            for name, (_, text, _) in options.items()
        ]
        function.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Options:", *entries])
        return function

    return describe


def check_names(function: Callable[..., Any], options: Mapping[str, object]) -> None:
    """Raise TypeError for an option that the signature from `lists_options` does not have."""
    known = inspect.signature(function).parameters
    for name in options:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(known)}"
            raise TypeError(f"{function.__name__}() has no argument {name!r}; {hint}")
