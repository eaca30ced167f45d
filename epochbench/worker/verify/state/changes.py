"""Which of a workload's variables moved, and which of those differ between the ranks."""

from collections.abc import Mapping, Sequence

from epochbench.results.findings import StateChange
from epochbench.worker.group import Group
from epochbench.worker.verify.state import values


def over(
    start: Mapping[str, int], later: Sequence[Mapping[str, int]], group: Group
) -> set[StateChange]:
    """From the variables' digests. All ranks call this together, and get the same answer."""
    courses = {name: [digests.get(name) for digests in later] for name in set().union(*later)}
    moved = {
        name: values.digest(course)
        for name, course in courses.items()
        if set(course) != {start.get(name)}
    }
    by_rank = group.gather(moved, dict[str, int])
    changes = set()
    for name in set().union(*by_rank):
        changes.add(StateChange(name, "moved"))
        if len({own.get(name) for own in by_rank}) > 1:
            changes.add(StateChange(name, "differs between ranks"))
    return changes
