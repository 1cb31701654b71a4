# csrc/interval/bindings.cpp. Arrays are passed as addresses.

from collections.abc import Sequence

class Side:
    def __init__(self, groups: int, first_unit: int, first_stratum: int, /) -> None: ...

class Visits:
    def __init__(
        self,
        support_side: Side,
        query_side: Side,
        shots: Sequence[int],
        most_cells: int,
        rows: int,
        /,
    ) -> None: ...
    def add(
        self,
        sizes: Sequence[int],
        numbers: int,
        classes: int,
        support: int,
        query: int,
        truth: int,
        threads: int,
        /,
    ) -> None: ...
    def queries(self, half: int, /) -> int: ...
    def cells(self, half: int, /) -> int: ...
    def list_units(self, half: int, to: int, /) -> None: ...
    def mark_hits(
        self, first: int, count: int, slots: int, predictions: int, is_bytes: bool, hits: int, /
    ) -> None: ...
    def sum_effects(
        self,
        hits: int,
        guesses: int,
        sizes: Sequence[int],
        stratum_rows: int,
        stratum_cells: int,
        even_places: int,
        odd_places: int,
        effects: int,
        threads: int,
        /,
    ) -> None: ...
