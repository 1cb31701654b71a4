"""Fitting transforms on the base classes, and applying them to the rows under test."""

from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from fastproto.data.inputs import Banks, as_second_bank
from fastproto.data.stats import Moments
from fastproto.episodes.source import EpisodeSource
from fastproto.transforms import Chain, Transform
from fastproto.transforms.leaks import check_not_fitted_on


class BankTransforms:
    """Applies transforms to a bank's tested rows, fitting them on the base where they need it."""

    def __init__(self, banks: Banks, source: EpisodeSource, base: Any) -> None:
        self._banks, self._bank, self._source, self._given_base = banks, banks.support, source, base
        self._fitted: dict[str, Transform] = {}

    @property
    def has_base(self) -> bool:
        return self._given_base is not None or "train" in (self._bank.split or {}).values()

    def fit(self, chain: Chain) -> tuple[Chain, str | None]:
        """Return the chain with every step fitted, on other rows, and a note on any fitting."""
        self._check(chain, Chain())
        fitted, note = (chain, None) if chain.is_fitted else self._fit(chain)
        for place, step in enumerate(chain.steps):
            self._check(step, Chain(*fitted.steps[:place]))
        return fitted, note

    def apply(self, chain: Chain) -> Banks:
        if not chain.steps:
            return self._banks
        bank, *pools = (
            bank.map_rows(chain, rows)
            for bank, rows in zip(self._banks, self._tested, strict=False)
            if bank
        )
        return Banks(bank, pools[0] if pools else None)

    def _fit(self, chain: Chain) -> tuple[Chain, str]:
        if not self.has_base:
            raise ValueError(
                f"{chain.name} must be fitted on other classes than those it is tested on, and "
                "there is no base. Pass base= (--base), a fitted transform or a bank with a split; "
                "l2, episode-est and episode-lda need none"
            )
        base = self._base
        for hashes in self._hashes:
            check_not_fitted_on(chain.name, base.hashes.unique(), hashes)
        origin = "base" if self._given_base is not None else "train"
        note = f"Fitted on {base.classes:,} {origin} classes, by {base.algebra.name}."
        return chain.completed(base, self._fitted), note

    @cached_property
    def _base(self) -> Moments:
        given = self._bank if self._given_base is None else self._given_base
        return Moments(
            as_second_bank("base", given, self._bank).as_base(), device=self._bank.device
        )

    @cached_property
    def _tested(self) -> list[np.ndarray]:
        """The rows under test in each bank."""
        supports, queries = self._source.rows_used()
        if self._banks.pool is not None:
            return [supports, queries]
        return [supports if supports is queries else np.union1d(supports, queries)]

    @cached_property
    def _hashes(self) -> list[Tensor]:
        return self._hash(self._banks)

    def _hash(self, banks: Banks) -> list[Tensor]:
        return [
            bank.hash_rows(rows) for bank, rows in zip(banks, self._tested, strict=False) if bank
        ]

    def _check(self, transform: Transform, before: Chain) -> None:
        if len(transform.fitted_rows):
            for hashes in self._hash(self.apply(before)) if before.steps else self._hashes:
                check_not_fitted_on(transform.name, transform.fitted_rows, hashes)
