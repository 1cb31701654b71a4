# csrc/core/bindings.cpp. Arrays are passed as addresses.

class Table:
    def __init__(self, data: int, dtype: int, rows: int, dim: int, stride: int, /) -> None: ...

class Classes:
    def __init__(self, members: int, starts: int, sizes: int, count: int, /) -> None: ...

class ScoreJob:
    def __init__(
        self,
        table: Table,
        pool: Table,
        support: int,
        query: int,
        episodes: int,
        ways: int,
        queries: int,
        shots: tuple[int, ...],
        correct: int,
        loss: int,
        predictions: int,
        truth: int,
        /,
    ) -> None: ...

class SpanJob:
    def __init__(
        self, table: Table, episodes: int, given: int, count: int, output: int, /
    ) -> None: ...

class Kernels:
    @property
    def name(self) -> str: ...
    def peak_magnitude(self, table: Table, threads: int, /) -> float: ...
    def forward(
        self,
        batch: tuple[int, ...],
        temperature: float,
        output: int,
        accuracy: int,
        threads: int,
        /,
    ) -> None: ...
    def backward(
        self,
        batch: tuple[int, ...],
        temperature: float,
        output: int,
        of_support: int,
        of_query: int,
        of_temperature: int,
        threads: int,
        /,
    ) -> None: ...
    def add_class_sums(self, table: Table, classes: int, sums: int, threads: int, /) -> None: ...
    def add_scatter(
        self,
        table: Table,
        classes: int,
        centres: int,
        scales: int,
        total: int,
        is_wide: bool,
        threads: int,
        /,
    ) -> None: ...
    def hash_rows(self, table: Table, multipliers: int, hashes: int, threads: int, /) -> None: ...
    def score_linear(
        self,
        job: ScoreJob,
        weight: int,
        bias: int,
        centre: int,
        length_offset: float,
        part_slots: int,
        threads: int,
        /,
    ) -> None: ...
    def train_heads(
        self,
        features: int,
        weights: int,
        order: int,
        labels: int,
        sizes: tuple[int, ...],
        descent: tuple[float, ...],
        threads: int,
        /,
    ) -> None: ...
    def multiply_supports(self, job: SpanJob, threads: int, /) -> None: ...
    def mix_supports(self, job: SpanJob, threads: int, /) -> None: ...
    def score_episodes(self, job: ScoreJob, threads: int, /) -> None: ...
    def score_by_table(
        self, job: ScoreJob, classes: Classes, pool_classes: Classes, centre: int, threads: int, /
    ) -> None: ...

def instruction_sets() -> list[Kernels]: ...
def renumber(episodes: int, labels: int, supports: int, asked: int, queries: int, /) -> int: ...
