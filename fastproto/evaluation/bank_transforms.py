"""Fitting transforms on the base classes, and applying them to the rows under test."""

import copy
from functools import cached_property

import numpy as np
from torch import Tensor

from fastproto.data.bank import FeatureBank
from fastproto.data.fingerprints import fingerprint, shared_share
from fastproto.data.inputs import Banks, SecondFeatures, as_second_bank, check_same_model
from fastproto.data.stats import Moments
from fastproto.episodes.source import EpisodeSource
from fastproto.evaluation.leaks import refuse_fitted_on
from fastproto.io.names import column_order
from fastproto.transforms import Chain, Transform
from fastproto.transforms.base import as_one_class
from fastproto.transforms.leaks import fitted_share


class Base:
    """The classes that transforms are fitted on: those given, or else the bank's train classes."""

    def __init__(self, bank: FeatureBank, given: SecondFeatures | None) -> None:
        self._bank, self._given = bank, given
        self.exists = given is not None or "train" in (bank.split or {}).values()
        self._fitted: dict[str, Transform] = {}

    @cached_property
    def moments(self) -> Moments:
        base = as_second_bank(
            "base", self._bank if self._given is None else self._given, self._bank
        )
        base = base.as_base() if base.has_labels else as_one_class(base)
        return Moments(base, device=self._bank.device)

    def complete(self, chain: Chain) -> tuple[Chain, str]:
        """Return the chain with its unfitted steps fitted, and a note that says on what."""
        if self.moments.classes == 1 and any(
            s.needs_labels and not s.is_fitted for s in chain.steps
        ):
            raise ValueError(
                f"fitting {chain.name} needs a base with labels, of two classes or more"
            )
        origin = "train" if self._given is None else "base"
        note = (
            f"Fitted on {self.moments.classes:,} {origin} classes, by {self.moments.algebra.name}."
        )
        return chain.completed(self.moments, self._fitted), note


class BankTransforms:
    """Applies transforms to a bank's tested rows, fitting them on the base where they need it."""

    def __init__(self, banks: Banks, source: EpisodeSource, base: Base) -> None:
        self._banks, self._source, self._base = banks, source, base
        # The last chain's steps and output, from which a longer one, such as est+l2, can go on.
        self._last: tuple[list[Transform], Banks] = [], banks

    def fit(self, given: Chain) -> tuple[Chain, str | None]:
        """Return the chain with every step fitted, on other rows, and a note on any fitting."""
        if not given.steps:
            return given, None
        chain, note = self._adapt(given), None
        if not chain.is_fitted:
            if not self._base.exists:
                raise ValueError(
                    f"{given.name} must be fitted on other classes than those it is tested on, and "
                    "there is no base. Pass base= (--base), a fitted transform or a bank with a "
                    "split; l2 and the episode- transforms need none"
                )
            refuse_fitted_on(given.name, self._share_in_base)
            chain, note = self._base.complete(chain)
        if any(len(step.fitted_rows) for step in given.steps):
            shares = [fitted_share(chain, bank, rows) for bank, rows in self._tested]
            refuse_fitted_on(given.name, max(shares))
        return chain, note

    def apply(self, chain: Chain) -> Banks:
        steps, (done, banks) = chain.active_steps, self._last
        if not steps:
            return self._banks
        if steps[: len(done)] != done:
            done, banks = [], self._banks
        self._last = [], self._banks  # frees rows that are no longer needed
        if rest := steps[len(done) :]:
            bank, *pools = (
                bank.map_rows(Chain(*rest), rows)
                for bank, (_, rows) in zip(filter(None, banks), self._tested, strict=True)
            )
            banks = Banks(bank, pools[0] if pools else None)
        self._last = steps, banks
        return banks

    def _adapt(self, chain: Chain) -> Chain:
        """Return the chain for this bank's order of columns and its device."""
        bank, steps = self._banks.support, list[Transform]()
        if (order := column_order(bank.columns, chain.columns)) is not None:
            steps.append(_Columns(order))
        for step in chain.steps:
            check_same_model("the features", bank.model, step.model)
            # A user's step may hold parameters or dropout, and must be left as it was.
            steps.append(step if step.is_built_in else copy.deepcopy(step).to(bank.device).eval())
        return Chain(*steps)

    @cached_property
    def _tested(self) -> list[tuple[FeatureBank, np.ndarray]]:
        """Each bank, with its rows under test."""
        (bank, pool), (supports, queries) = self._banks, self._source.rows_used()
        if pool is not None:
            return [(bank, supports), (pool, queries)]
        return [(bank, supports if supports is queries else np.union1d(supports, queries))]

    @cached_property
    def _share_in_base(self) -> float:
        seen = self._base.moments.fingerprints
        return max(shared_share(seen, fingerprint(*each, tested=True)) for each in self._tested)


class _Columns(Transform):
    """Puts a table's columns in the order that the following steps were fitted on."""

    def __init__(self, order: list[int]) -> None:
        super().__init__()
        self.order = order

    @property
    def name(self) -> str:
        return f"columns({self.order})"

    def forward(self, rows: Tensor) -> Tensor:
        return rows[..., self.order]
