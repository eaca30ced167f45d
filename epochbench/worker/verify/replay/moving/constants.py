"""Finds a tensor that the ranks build otherwise, and that the loss reads only later in the run.

An example is a teacher that only rank 0 loads. One that acts at once shows in the replay.
"""

from epochbench.results.findings import Finding
from epochbench.worker.verify.replay.moving.courses import Courses
from epochbench.worker.verify.replay.moving.other_values import extrapolated, is_counter
from epochbench.worker.verify.state import changed, only, values

_ACTS_LATER = (
    "it starts from other values than one process: {name} differs on rank {rank}, and feeds the "
    "loss later in the run. Build and load the same on every rank."
)


def check(courses: Courses) -> Finding | None:
    """All ranks call this together."""
    first, start, group = courses.steps[0].state, courses.start, courses.group
    unmoved = [name for name in changed(start, first) if name not in courses.names]
    arrays = [name for name in unmoved if _has_floats(start.get(name)) and name in first]
    names = courses.differing([only(first, arrays)], [only(start, arrays)], among=arrays)
    last = courses.on_ranks[-1]
    counters = [name for name in courses.names if is_counter(last.get(name))]
    if not (group.largest(bool(names and counters)) and not courses.recording.communicates):
        return None
    trials = courses.trials(courses.early_step, courses.early_step.passes)
    late = extrapolated(start, start | only(last, courses.names), counters, courses.to_the_end)
    acting = (name for name in names if trials.surely_differ(late, late | only(first, [name])))
    name = next(acting, None)
    fault = Finding.wrong("another start", _ACTS_LATER, name=name or "", rank=group.rank)
    return group.first_finding(fault if name else None)


def _has_floats(value: object) -> bool:
    return any(t.is_floating_point() and t.numel() > 1 for t in values.tensors(value))
