"""Calls into the kernels of csrc/heads/."""

from fastproto.kernels.operands import Plan, Step, Workload


def plan(instruction_set: str, steps: tuple[Step, ...], work: Workload, dim: int) -> Plan | None:
    """`Backend.plan_method`, for the methods that this family runs."""
    return None
