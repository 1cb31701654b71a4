# csrc/transductive/bindings.cpp. Arrays are passed as addresses.

from typing import TypeAlias

from fastproto.kernels.cpp._core import ScoreJob

class SoftKMeans:
    def __init__(self, tau: float, steps: int) -> None: ...

class BDCSPN:
    def __init__(self, tau: float) -> None: ...

class LaplacianShot:
    def __init__(self, lam: float, neighbours: int, steps: int, tau: float) -> None: ...

class TIM:
    def __init__(
        self, tau: float, cross_entropy: float, marginal: float, conditional: float, steps: int
    ) -> None: ...

class AlphaTIM:
    def __init__(self, alpha: float | None, tau: float, rate: float, steps: int) -> None: ...

class PTMAP:
    def __init__(self, beta: float, lam: float, rate: float, steps: int, sweeps: int) -> None: ...

class OSLO:
    def __init__(self, lam_xi: float, lam_z: float, steps: int) -> None: ...

Head: TypeAlias = SoftKMeans | BDCSPN | LaplacianShot | TIM | AlphaTIM | PTMAP | OSLO

class Kernels:
    name: str
    def score_episodes(
        self, job: ScoreJob, head: Head, outliers: int, count: int, novelty: int, threads: int, /
    ) -> None: ...

def instruction_sets() -> list[Kernels]: ...
