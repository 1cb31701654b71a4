"""The set-up that `evaluate`, `compare` and `diagnose` share: banks, episodes and a base."""

import copy
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from fastproto.data.arrays import Array, ClassEmbeddings, Labels
from fastproto.data.bank import stack_class_embeddings, transformed
from fastproto.data.inputs import Banks, Features, SecondFeatures
from fastproto.data.labels import label_array, match_labels
from fastproto.episodes.options import ProtocolOptions
from fastproto.episodes.request import make_protocol
from fastproto.episodes.source import Episodes
from fastproto.evaluation.bank_transforms import BankTransforms, Base
from fastproto.evaluation.leaks import check_queries_are_new
from fastproto.evaluation.pairing import renumbered
from fastproto.evaluation.runner import Extras, Runner
from fastproto.io.layouts import Path
from fastproto.methods.method import Method
from fastproto.results.result import Result
from fastproto.transforms import Center, Chain
from fastproto.utils.checks import first_few


class Options(ProtocolOptions, total=False):
    """The protocol's options, and those that hold data or say how to compute.

    Quoted types keep their short names in `help`.
    """

    base: Annotated[
        "SecondFeatures | None",
        "Other classes, to fit transforms on, in any form that `features` takes or as (features, "
        "labels). The default is the bank's own train classes, if it has a split.",
    ]
    query_pool: Annotated[
        "SecondFeatures | None",
        "Other rows of the same classes, from which all the queries come. It takes what `base` "
        "takes, or (features, labels, groups).",
    ]
    groups: Annotated[
        "Labels | Path | Mapping[Any, Array] | None",
        "Each row's patient, speaker or the like; for a table, a column's name. No group has both "
        "a support and a query in one episode.",
    ]
    class_embeddings: Annotated[
        "ClassEmbeddings | bool | None",
        "{label: [D]}, such as the embeddings of the classes' names, as a prior for every head. "
        "True takes those that the bank records.",
    ]
    replay: Annotated[
        Result | Episodes | None, "An earlier result, or row numbers, whose episodes to use."
    ]
    interval: Annotated[
        Literal["fresh", "episodes"] | None,
        "'fresh' adds the interval for fresh rows of these classes, and shows it; 'episodes' is "
        "the papers' interval.",
    ]
    device: Annotated[
        str | torch.device | None, "Where to compute. The default is where the features are."
    ]


class Experiment:
    """A bank and its episodes, on which any number of methods can be run."""

    def __init__(
        self,
        features: Features,
        labels: Labels | Path | None,
        options: Options,
        by_class: bool = False,
    ) -> None:
        interval: str | None = options.get("interval")
        if interval is None:
            interval = getattr(options.get("replay"), "interval", "episodes")
        self._extras, self.options = Extras.checked(interval, by_class), options
        self.banks = _read_banks(features, labels, options)
        self.base = Base(self.banks.support, options.get("base"))
        self._draw_episodes()
        self._prepare_banks()

    def with_protocol(self, **changes: Any) -> Self:
        """Return the same banks and fitted transforms, on other episodes at the same shots."""
        other, drawn = copy.copy(self), self.protocol.to_dict()
        kept = ["shots"] * (self.options.get("protocol") is None)
        if self.options.get("replay") is not None:
            kept += ["ways", "queries", "episodes", "min_shots", "split"]
        settings = {name: drawn[name] for name in kept} | {"replay": None} | changes
        other.options = with_values(self.options, **settings)
        other._draw_episodes()
        other._prepare_banks()
        return other

    def with_features(self, features: Features, labels: Labels | Path | None, **own: Any) -> Self:
        """Return the same episodes, on another model's features of the same rows."""
        other = copy.copy(self)
        other.options = with_values(self.options, **own)
        banks = _read_banks(features, labels, other.options)
        other.base = Base(banks.support, other.options.get("base"))
        bank, *pools = (
            renumbered(each, first, self.protocol.split)
            for each, first in zip(filter(None, banks), filter(None, self.banks), strict=True)
        )
        other.banks = Banks(bank, pools[0] if pools else None)
        other._prepare_banks()
        return other

    def run(self, methods: Sequence[Method]) -> list[Result]:
        # Fitting everything first finds a bad method before any time goes into episodes.
        fitted = [self.transforms.fit(method.transform) for method in methods]
        results: list[Result] = []
        plain = None
        for method, (chain, note) in zip(methods, fitted, strict=True):
            is_plain = method.is_fused and self._class_embeddings is None
            if is_plain and plain and [type(step) for step in chain.steps] == [Center]:
                # A shift changes no distance, so centring alone has the plain classifier's figures.
                results.append(copy.copy(plain))
                results[-1].method = method.name
                results[-1].remarks = [*plain.remarks, *filter(None, [note])]
            else:
                results.append(self.score(method, chain, note))
            plain = results[-1] if is_plain and not chain.steps else plain
        return results

    def score(self, method: Method, chain: Chain, note: str | None) -> Result:
        """Run a method whose transform has been fitted, as `chain`."""
        banks, embeddings = self.transforms.apply(chain), self._class_embeddings
        if embeddings is not None and chain.steps:
            dtype = torch.promote_types(self.banks.support.table.rows.dtype, torch.float32)
            embeddings = transformed(chain, embeddings.to(banks.support.device, dtype)).rows
        return self._runner.score(banks, method, note, embeddings)

    def _draw_episodes(self) -> None:
        replay = self.options.get("replay")
        if not isinstance(replay, Result | Episodes | None):
            raise TypeError(f"replay must be a result or Episodes, not {type(replay).__name__}")
        earlier = replay.protocol if isinstance(replay, Result) else replay
        self.protocol = make_protocol(self.banks, self.options, earlier)
        self._runner = Runner(self.protocol, self._extras)

    def _prepare_banks(self) -> None:
        check_queries_are_new(self.banks, self.protocol.population)
        self.transforms = BankTransforms(self.banks, self.protocol.source, self.base)
        self._class_embeddings = self._read_class_embeddings()

    def _read_class_embeddings(self) -> Tensor | None:
        """Return the vectors [classes, D] of the classes that episodes draw from."""
        given, bank = self.options.get("class_embeddings"), self.banks.support
        if given is None or given is False:
            return None
        embeddings = bank.class_embeddings if given is True else given
        if embeddings is None:
            raise ValueError(
                "the bank records no class embeddings; make it with embed and a model that reads "
                "text, or pass class_embeddings={label: vector}"
            )
        classes = self.protocol.population.support.classes.names
        vectors = stack_class_embeddings(embeddings, classes, bank.dim)
        # A bank that was cut down has forgotten its other classes, whose names are no mistake.
        if given is not True and len(bank) == len(bank.table.rows):
            labels = label_array(list(embeddings))
            known = label_array(list(dict.fromkeys(bank.classes.tolist())))
            if unknown := labels[np.flatnonzero(match_labels(labels, known) < 0)].tolist():
                names = first_few(map(repr, unknown), len(unknown))
                raise ValueError(f"class_embeddings names classes that have no rows: {names}")
        return vectors


def _read_banks(features: Features, labels: Labels | Path | None, options: Options) -> Banks:
    return Banks.of(features, labels, *map(options.get, ("groups", "query_pool", "device")))


def with_values(options: Options, **values: Any) -> Options:
    changed: Any = dict(options) | values
    return changed


def with_defaults(options: Options, **defaults: Any) -> Options:
    """Return the options, with `defaults` in place of those that are missing or None."""
    return with_values(options, **{k: v for k, v in defaults.items() if options.get(k) is None})
