# csrc/sampling/bindings.cpp. Arrays are passed as addresses.

from fastproto.kernels.cpp._core import Classes

class SampleJob:
    def __init__(
        self,
        classes: Classes,
        key: int,
        first: int,
        episodes: int,
        ways: int,
        shots: int,
        queries: int,
        support: int,
        query: int,
        numbers: int,
        support_counts: int,
        query_counts: int,
        /,
    ) -> None: ...

class Groups:
    def __init__(
        self,
        pool: Classes,
        of_supports: int,
        of_queries: int,
        first_cells: int,
        cells: int,
        by_cell: int,
        count: int,
        /,
    ) -> None: ...

def sample_episodes(job: SampleJob, stream: int, threads: int, /) -> None: ...
def sample_apart(
    job: SampleJob, groups: Groups, least_shots: int, attempts: int, threads: int, /
) -> int: ...
