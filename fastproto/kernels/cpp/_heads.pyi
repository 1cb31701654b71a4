from collections.abc import Sequence

from fastproto.kernels.cpp._core import ScoreJob

class Method:
    def __init__(
        self, steps: Sequence[tuple[int, Sequence[float]]], centres: bool, defers_queries: bool
    ) -> None: ...

class Kernels:
    name: str
    def score_method(self, job: ScoreJob, method: Method, threads: int) -> None: ...

def instruction_sets() -> list[Kernels]: ...
