"""The name that a bank records: a model, with any option that changes its features."""

import ast
import os
import re
from typing import NamedTuple, Self

_WITH_OPTION = re.compile(r"(.+?)\((prompt|bits)=(.+)\)", re.DOTALL)


class ModelName(NamedTuple):
    """Prints as "owner/model", "/a/folder(bits=12)" or "owner/model(prompt='topic: ')"."""

    source: str
    prompt: str | None = None  # for text
    bits: int | None = None  # for 16-bit images

    @classmethod
    def parse(cls, name: str | os.PathLike[str]) -> Self:
        """A folder's path is made absolute, so that it is found from any working directory."""
        source, options = os.fspath(name), {}
        if not os.path.exists(source) and (match := _WITH_OPTION.fullmatch(source)):
            try:
                source, options = match[1], {match[2]: ast.literal_eval(match[3])}
            except (SyntaxError, ValueError):
                raise ValueError(f"{source!r} must look like model(prompt='topic: ')") from None
        is_local = os.path.exists(source) or isinstance(name, os.PathLike)
        return cls(os.path.abspath(source) if is_local else source, **options)

    def __str__(self) -> str:
        if self.prompt is not None:
            return f"{self.source}(prompt={self.prompt!r})"
        return self.source if self.bits is None else f"{self.source}(bits={self.bits})"
