from collections.abc import Sequence

from fastproto.kernels.cpp._core import ScoreJob

class Method:
    def __init__(
        self,
        steps: Sequence[tuple[int, Sequence[float]]],
        centres: bool,
        needs: int,
        most_supports: int,
    ) -> None: ...

class Kernels:
    name: str
    def score_method(
        self, job: ScoreJob, method: Method, outliers: int, count: int, novelty: int, threads: int
    ) -> None: ...

def instruction_sets() -> list[Kernels]: ...
