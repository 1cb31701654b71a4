"""fastproto check"""

import json
from typing import Annotated

import typer

from fastproto.cli.common import option


def check(
    device: Annotated[str | None, option("cpu, cuda or cuda:1. By default a GPU, if any.")] = None,
    only: Annotated[list[str] | None, option("Run only the cases whose names hold this.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for a bug report.")] = False,
) -> None:
    """Check every kernel on this machine against float64, and time the main call."""
    from fastproto.selftest.run import MAIN_CALL, describe, run_cases, time_main_call
    from fastproto.utils.distributed import choose_device

    def show(name: str, text: str) -> None:
        if not as_json:
            typer.echo(f"{name:32}{text}".rstrip())

    chosen = choose_device(device)
    machine, outcomes = describe(chosen), []
    for name, value in machine.items():
        show(name, value)
    show("\nRelative errors against float64", "")
    for outcome in run_cases(chosen, only or [""]):
        outcomes.append(outcome)
        if outcome.error is not None:
            detail = f"{outcome.error:.0e}"
        else:
            detail = outcome.traceback.splitlines()[-1] if outcome.traceback else "not finite"
        show(outcome.case, f"{'ok' if outcome.passed else 'FAILED':8}{detail}")
    if not outcomes:
        raise ValueError(f"no case has {' or '.join(only or [])} in its name")

    failures = sum(not outcome.passed for outcome in outcomes)
    seconds = None if failures or only else time_main_call(chosen)
    if as_json:
        cases = [outcome._asdict() for outcome in outcomes]
        report = {"passed": not failures, "machine": machine, "cases": cases}
        typer.echo(json.dumps(report | {"evaluate_seconds": seconds}, indent=2))
    elif failures:
        typer.echo(f"\n{failures} of {len(outcomes)} failed. Run with --json for a bug report.")
    elif seconds is not None:
        typer.echo(f"\n{MAIN_CALL}: {seconds * 1e3:,.1f} ms")
    if failures:
        raise typer.Exit(1)
