# csrc/regression/bindings.cpp. Arrays are passed as addresses.

class Kernels:
    @property
    def name(self) -> str: ...
    def solve(
        self,
        rows: int,
        labels: int,
        weights: int,
        sizes: tuple[int, ...],
        penalty: float,
        tolerance: float,
        iterations: int,
        rank: int,
        threads: int,
        /,
    ) -> bool: ...

def instruction_sets() -> list[Kernels]: ...
