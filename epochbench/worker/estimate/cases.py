"""Each case's peak memory, its largest batch and its work, from its engine's `Footprint`."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from functools import cache
from pathlib import Path

import numpy as np

from epochbench import tasks
from epochbench.accelerator import ACCELERATORS
from epochbench.engines.footprint import Footprint, Kind
from epochbench.engines.strategy import Strategy
from epochbench.engines.trace import Floats, Trace
from epochbench.errors import InputError
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.plan import cards, speed
from epochbench.plan.case import ENDLESS, Case
from epochbench.worker import loading
from epochbench.worker.estimate.samples import Samples
from epochbench.worker.estimate.tracing import Tracer
from epochbench.workload import Context, Workload

_engine = cache(loading.load_strategy)


def estimate(task: tasks.EstimateCases, heartbeat: Heartbeat) -> tasks.Estimates:
    heartbeat.enter(Stage.SETTING_UP)
    answers = Estimator(heartbeat.tick).of(dict(zip(task.cases, task.targets, strict=True)))
    return tasks.Estimates(answers=tuple(answers[case] for case in task.cases))


class Estimator:
    """Keeps its traces, which cases of any strategy, topology and batch can share."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick
        self._load = cache(_load)
        self._tracers: dict[Hashable, Tracer] = {}
        self._traces: dict[Hashable, Trace] = {}

    def of(self, targets: Mapping[Case, tasks.Target]) -> dict[Case, tasks.Estimate | str]:
        """For each case its estimate, or why there is none."""
        answers: dict[Case, tasks.Estimate | str] = {}
        sharing_a_trace: defaultdict[Hashable, list[Case]] = defaultdict(list)
        for case in targets:
            engine = _engine(case.strategy.path)
            reason = _why_no_footprint(case, engine)
            if reason:
                answers[case] = reason
                continue
            sharing_a_trace[_model_key(case), case.activation_checkpointing].append(case)

        for key, cases in sharing_a_trace.items():
            try:
                _, samples = self._load(cases[0].model.path, cases[0].context)
                if key not in self._traces:
                    self._traces[key] = self._trace(cases, targets[cases[0]])
            except InputError as error:
                answers |= dict.fromkeys(cases, f"its step could not be traced: {error}")
                continue
            for case in cases:
                self._tick()
                answers[case] = _estimate(case, self._traces[key], samples, targets[case])
        return answers

    def _trace(self, cases: list[Case], target: tasks.Target) -> Trace:
        case = cases[0]
        workload, samples = self._load(case.model.path, case.context)
        with (
            loading.blaming(case.model.path, "taking a step on fake tensors"),
            ACCELERATORS[case.device].imitated(is_elsewhere=target.is_elsewhere),
        ):
            batches = samples.batches({case.micro_batch for case in cases})
            # A large model takes longer to build than to trace, so it is built once if it can be.
            tracer = self._tracers.get(_model_key(case))
            if not tracer or tracer.is_checkpointed:
                in_bf16 = _engine(case.strategy.path).in_bf16(case)
                tracer = Tracer(case, workload, self._tick, in_bf16=in_bf16)
                self._tracers[_model_key(case)] = tracer
            if case.activation_checkpointing:
                tracer.checkpoint_blocks()
            return tracer.trace(batches)


def _model_key(case: Case) -> Hashable:
    in_bf16 = _engine(case.strategy.path).in_bf16(case)
    return case.model.path, case.context, case.device, case.precision, in_bf16


def _footprint_class(case: Case, engine: type[Strategy]) -> type[Footprint] | None:
    return Footprint if case.is_baseline else engine.footprint


def _why_no_footprint(case: Case, engine: type[Strategy]) -> str | None:
    footprint_class = _footprint_class(case, engine)
    axes = {name for name, size in case.axis_sizes.items() if size > 1}
    if footprint_class is None or axes - footprint_class.axes:
        return "its engine does not state its memory"
    # The footprint must come from the class that orders the passes, or from a subclass.
    for base in engine.__mro__:
        if "footprint" in vars(base):
            break
        if "forward_backward" in vars(base):
            return "its own forward_backward() cannot be traced"
    return None


def _load(path: Path, context: Context) -> tuple[Workload, Samples]:
    workload = loading.load_workload(path, context)
    with loading.blaming(path, "building its data set"):
        return workload, Samples(workload)


def _estimate(case: Case, trace: Trace, samples: Samples, target: tasks.Target) -> tasks.Estimate:
    engine, device = _engine(case.strategy.path), ACCELERATORS[case.device]
    footprint_class = _footprint_class(case, engine)
    assert footprint_class
    footprints = footprint_class(case, engine, trace).of_each_rank()
    other_bytes = device.other_bytes(samples.prepared_bytes, target.capacity_bytes)

    def needed(parts: dict[Kind, Floats]) -> Floats:
        totals = sum(parts.values()) + other_bytes
        fixed_bytes = device.needed_bytes(0, is_limited=bool(case.memory_limit))
        return np.asarray(fixed_bytes + totals * device.needed_bytes(1, is_limited=True))

    parts = _through_a_step(footprints, case.micro_batch)
    peak = int(needed(parts).argmax())
    at_peak = {str(kind): round(sizes[peak]) for kind, sizes in parts.items()}
    at_peak["buffers"] += other_bytes

    sizes = max(trace.passes), 2 * max(trace.passes)
    by_size = {size: needed(_through_a_step(footprints, size)) for size in sizes}
    limit = largest_micro_batch(by_size, target.capacity_bytes)
    largest = samples.count // case.batch_parts if limit == math.inf else int(max(0, limit))
    has_batch = largest >= case.recipe.min_batch_size

    card = cards.named(target.hardware) or (speed.ANY_GPU if device.has_streams else speed.ANY_CPU)
    loads = (footprint.load(footprint.trace.at(case.micro_batch)) for footprint in footprints)
    load = max(loads, key=lambda load: speed.step_seconds(load, card, case.number_format))
    return tasks.Estimate(
        parts=at_peak,
        needed_bytes=round(needed(parts)[peak]),
        capacity_bytes=target.capacity_bytes,
        largest_batch=case.batch * largest // case.micro_batch if has_batch else None,
        load=load,
        step_seconds=speed.step_seconds(load, card, case.number_format),
        samples=None if samples.count == ENDLESS else samples.count,
        tokens_per_sample=samples.tokens_per_sample,
    )


def _through_a_step(footprints: list[Footprint], micro_batch: int) -> dict[Kind, Floats]:
    """Each part's bytes at each moment of a pass and then in the update, one rank after another."""
    pieces: defaultdict[Kind, list[Floats]] = defaultdict(list)
    for footprint in footprints:
        moments = footprint.trace.at(micro_batch)
        update = footprint.in_update()
        for kind, sizes in footprint.in_passes(moments).items():
            in_passes = np.broadcast_to(sizes, moments.block.shape)
            pieces[kind].append(np.append(in_passes, update[kind]))
    return {kind: np.concatenate(pieces[kind]) for kind in pieces}


def largest_micro_batch(needed: dict[int, Floats], capacity_bytes: int) -> float:
    """From the bytes needed at two sizes. At each moment of a step, they are linear in the size."""
    (small, lower), (large, upper) = needed.items()
    grows = upper - lower >= 1
    if (lower[~grows] > capacity_bytes).any():
        return -math.inf
    room = (capacity_bytes - lower[grows]) * (large - small) / (upper - lower)[grows]
    return float(small + room.min(initial=math.inf))
