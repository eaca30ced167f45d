"""Divides the time of a PyTorch trace, for each GPU in it or for the CPU."""

from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from epochbench import text
from epochbench.errors import InputError
from epochbench.results.breakdown import Breakdown
from epochbench.results.trace.events import Events, Intervals, Timeline, extent

# With more than both of these dropped, what is left no longer stands for the run.
_MOST_DROPPED, _MOST_DROPPED_SHARE = 10, 0.1


class Unavailable(Exception):
    """The trace is sound, and lacks what a breakdown needs."""


class Reading(NamedTuple):
    breakdowns: dict[str | None, Breakdown]  # by GPU, or the CPU's under None
    note: str | None


def breakdown(path: Path, *, on_cuda: bool = False) -> Breakdown:
    """The mean over its GPUs."""
    return Breakdown.mean(list(read(path, on_cuda=on_cuda).breakdowns.values()))


def read(path: Path, *, on_cuda: bool = False) -> Reading:
    events = Events(path)
    dropped = f"{text.count(events.dropped, 'event')} of {events.count:,} had an impossible time"
    if events.dropped > max(_MOST_DROPPED, _MOST_DROPPED_SHARE * events.count):
        raise Unavailable(dropped)
    note = f"dropped: {dropped}" if events.dropped else None
    has_operators = bool(events.host["compute"].starts)
    gpus = {
        name: gpu
        for name, gpu in sorted(events.gpus.items(), key=lambda entry: entry[0].zfill(9))
        if gpu["compute"].starts or gpu["communication"].starts
    }
    if "cuda functions" in events.categories:
        raise Unavailable("torch.autograd.profiler's old format has no kernels. Use torch.profiler")
    if events.foreign and (gpus or has_operators):
        found = ", ".join(events.foreign[:5])
        raise Unavailable(f"it has events of an accelerator that epochbench does not know: {found}")
    if gpus:
        span = extent(*(intervals for gpu in gpus.values() for intervals in gpu.values()))
        data = _within(events.host["data"], *span)
        return Reading({name: _of_gpu(gpu, span, data) for name, gpu in gpus.items()}, note)
    if on_cuda or events.used_cuda:
        raise Unavailable(
            "the run used CUDA but its trace has no kernels. CUPTI may lack permission, or be "
            "held by another profiler"
        )
    if not has_operators:
        raise InputError(
            f"{path} has no PyTorch operators or kernels. Use a trace from torch.profiler."
        )
    return Reading({None: _of_cpu(events.host)}, note)


def union_length(*groups: Intervals) -> float:
    """Starts and ends can be sorted apart: a gap is wherever a start follows the end before it."""
    starts = np.concatenate([np.frombuffer(group.starts) for group in groups])
    ends = np.concatenate([np.frombuffer(group.ends) for group in groups])
    starts.sort()
    ends.sort()
    np.maximum(starts[1:], ends[:-1], out=starts[1:])
    return float(np.subtract(ends, starts, out=ends).sum())


def _of_gpu(gpu: Timeline, span: tuple[float, float], data: Intervals) -> Breakdown:
    starved = union_length(*gpu.values(), data) - union_length(*gpu.values())
    return _measure("cuda", span[1] - span[0], gpu, starved)


def _of_cpu(host: Timeline) -> Breakdown:
    steps, data = host.pop("step", Intervals()), host.pop("data", Intervals())
    first, last = extent(steps) if steps.starts else extent(*host.values())
    for intervals in host.values():
        _within(intervals, first, last)
    return _measure("cpu", last - first, host, union_length(_within(data, first, last)))


def _measure(device: Literal["cpu", "cuda"], span: float, busy: Timeline, data: float) -> Breakdown:
    if span <= 0:
        raise Unavailable("its events take no time")
    compute, communication = union_length(busy["compute"]), union_length(busy["communication"])
    exposed = union_length(busy["compute"], busy["communication"]) - compute
    return Breakdown(
        device=device,
        span_us=span,
        idle_us=max(0, span - union_length(*busy.values())),
        compute_us=compute,
        communication_us=communication,
        exposed_communication_us=min(max(0, exposed), communication),  # whatever the rounding
        data_us=max(0, data),
    )


def _within(intervals: Intervals, first: float, last: float) -> Intervals:
    for values in map(np.frombuffer, (intervals.starts, intervals.ends)):
        values.clip(first, last, out=values)
    return intervals
