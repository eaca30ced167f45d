"""Asks a worker for cases' estimated memory and speed, on the hardware of this run."""

from collections.abc import Sequence
from functools import cache

from epochbench import tasks
from epochbench.errors import CaseFailure
from epochbench.plan.allocation import Allocation, memory_per_device
from epochbench.plan.case import Case, Device
from epochbench.plan.topology import Topology
from epochbench.runner.context import RunContext


def of(run: RunContext, cases: Sequence[Case]) -> list[tasks.Estimate | str]:
    """For each case its estimate, or why there is none."""
    if not cases:
        return []
    by_case = targets(cases, run.nodes.allocation)
    task = tasks.EstimateCases(cases=tuple(cases), targets=tuple(by_case[case] for case in cases))
    try:
        return list(run.nodes.run_anywhere(task, tasks.Estimates, cases[0].device).answers)
    except CaseFailure as failure:
        return [f"its step could not be traced: {failure.reason}"] * len(cases)


def targets(
    cases: Sequence[Case], allocation: Allocation, *, is_elsewhere: bool = False
) -> dict[Case, tasks.Target]:
    @cache
    def target(device: Device, topology: Topology, memory_limit: int | None) -> tasks.Target:
        placements = allocation.place(device, topology)
        first = placements[0]
        return tasks.Target(
            hardware=first.gpus[0].name if first.gpus else first.node.cpu,
            capacity_bytes=memory_limit or memory_per_device(placements),
            is_elsewhere=is_elsewhere,
        )

    return {case: target(case.device, case.topology, case.memory_limit) for case in cases}
