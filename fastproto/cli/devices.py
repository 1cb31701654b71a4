"""Where a command runs."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import typer

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


def run_on_device(asked: str | None, job: Callable[["torch.device"], T]) -> T:
    """Return job(device), on the device asked for or else on a GPU if there is one.

    If a GPU that nobody asked for runs out of memory, the job is run again on the CPU. So it should
    move its own data to the device, and leave printing and writing to its caller.
    """
    import torch

    from fastproto.utils.distributed import choose_device, rank_and_world_size

    device = choose_device(asked)
    try:
        return job(device)
    except torch.OutOfMemoryError:
        problem = f"these features need more memory than {device} has free"
        # Other ranks would be left waiting in the middle of the job.
        if asked is not None or rank_and_world_size()[1] > 1:
            raise ValueError(f"{problem}; pass --device cpu") from None
    typer.echo(f"Using the CPU: {problem}.", err=True)
    return job(torch.device("cpu"))
