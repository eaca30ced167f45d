"""A case's peak memory, its largest batch and the bytes that it sends."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from epochbench import locations, tasks
from epochbench.accelerator import ACCELERATORS, accelerator_for, torch_private
from epochbench.engines.footprint import ModelSize, Parts, Traced
from epochbench.engines.strategy import Strategy
from epochbench.errors import InputError
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.launch.network import LOOPBACK
from epochbench.plan.case import Case
from epochbench.plan.layout import RankInfo
from epochbench.worker import group, loading
from epochbench.worker.data.batches import every_tensor, open_batches
from epochbench.worker.memory.fake import Faked
from epochbench.worker.memory.steps import FakeTraining
from epochbench.worker.memory.timeline import total

_LARGEST_BATCH_GIB = 4  # a batch is really read, and then another of twice its size
_INDEX_BYTES = 8


def forecast(task: tasks.ForecastMemory, heartbeat: Heartbeat) -> tasks.MemoryForecasts:
    heartbeat.enter(Stage.SETTING_UP)
    case = task.cases[0]
    before = set(sys.modules)
    engine, device = loading.load_strategy(case.strategy.path), ACCELERATORS[case.device]
    footprint_class = Traced if case.is_baseline else engine.footprint
    if footprint_class is None:
        return tasks.MemoryForecasts(reason="its engine can be neither traced nor worked out")

    if engine.forward_backward is not Strategy.forward_backward:
        return tasks.MemoryForecasts(reason="its own forward_backward() cannot be traced")

    is_traced = footprint_class.is_traced
    strategy, faked, read = _start(task, engine if is_traced else None)
    training = FakeTraining(case, strategy, faked, heartbeat)
    sizes = sorted({other.micro_batch for other in task.cases})
    _refuse_huge_batch(sizes[-1], read(1))
    if len(sizes) == 1:  # it takes two sizes to show how memory grows with the batch
        sizes.append(2 * sizes[0])
    batches = list(map(read, sizes))
    with (
        device.imitated(is_elsewhere=task.is_elsewhere),
        training.set_up(in_bf16=engine.in_bf16(case)) as model,
    ):
        steps = dict(zip(sizes, map(training.step, batches), strict=True))
    footprint = footprint_class(case, engine, ModelSize.of(model))
    others = device.other_bytes(
        task.data.file.stat().st_size if task.data.file else 0, task.capacity_bytes
    )

    def peaks(size: int) -> list[Parts]:
        segments = training.timeline.peaks(steps[size].segments, footprint.adjust)
        return [parts | {"buffers": parts["buffers"] + others} for parts in segments]

    def needed(parts: Parts) -> float:
        return device.needed_bytes(total(parts), is_limited=bool(case.memory_limit))

    by_size = {size: peaks(size) for size in sizes}
    needed_by_size = {size: list(map(needed, by_size[size])) for size in sizes[-2:]}
    limit = _largest(needed_by_size, task.capacity_bytes)
    largest = task.data.samples // case.batch_parts if limit == math.inf else int(max(0, limit))

    def forecast_of(case: Case) -> tasks.MemoryForecast:
        parts = max(by_size[case.micro_batch], key=total)
        fits = largest >= task.cases[0].recipe.min_batch_size
        return tasks.MemoryForecast(
            parts={kind: round(size) for kind, size in parts.items()},
            needed_bytes=round(needed(parts)),
            largest_batch=case.batch * largest // case.micro_batch if fits else None,
            sent_bytes=round(steps[case.micro_batch].sent_bytes + footprint.sent_bytes()),
            method="traced" if is_traced else "arithmetic",
        )

    libraries = loading.libraries_since(before)
    forecasts = tuple(map(forecast_of, task.cases))
    return tasks.MemoryForecasts(forecasts=forecasts, libraries=libraries)


def _refuse_huge_batch(size: int, one_sample: Any) -> None:
    sample_bytes = _INDEX_BYTES + sum(tensor.nbytes for tensor in every_tensor(one_sample))
    if size * sample_bytes > _LARGEST_BATCH_GIB * 2**30:
        raise InputError(
            f"a micro-batch of {size:,} samples is past the limit of {_LARGEST_BATCH_GIB} GiB of "
            "data. Use a smaller --batch: the forecast gives the largest that fits."
        )


def _start(
    task: tasks.ForecastMemory, engine: type[Strategy] | None
) -> tuple[Strategy, Faked, Callable[[int], Any]]:
    """With no `engine`, the steps are one process's. The last result reads a batch of any size."""
    case = task.cases[0] if engine else task.cases[0].baseline()
    # A loss scaler asks for values, and bf16 takes the memory that fp16 does.
    precision = "bf16" if case.numerics.scales_loss else case.precision
    case = case.model_copy(update={"device": "cpu", "precision": precision})
    info = RankInfo(
        rank=0, ranks=case.ranks, local_rank=0, device="cpu", gpus=(), gpu_uuids=(), threads=1,
        address=LOOPBACK, port=0,
    )  # fmt: skip
    accelerator = accelerator_for(info)
    group.export(info, accelerator.device)
    torch_private.join_fake_group(case.ranks)
    workload = loading.load_workload(case.model.path, case.context)
    source = open_batches(task.data, workload.dataset, workload, accelerator)
    faked = Faked(workload)
    engine = engine or loading.load_strategy(locations.STRATEGIES / "single.py")
    strategy = engine(case, faked.workload, info, accelerator.device)
    strategy.start()

    def read(size: int) -> Any:
        indices = torch.arange(size) % task.data.samples
        return next(source.read(indices[None]))

    return strategy, faked, read


def _largest(needed: dict[int, list[float]], capacity: int) -> float:
    """The largest micro-batch that fits. Within each segment of a step, memory is linear in it."""
    (small, lower), (large, upper) = needed.items()
    if len(lower) != len(upper):  # the model takes another path at the other batch
        lower = [max(lower)]
        upper = [max(upper)]
    limits = []
    for low, high in zip(lower, upper, strict=True):
        if high > low:
            limits.append(small + (capacity - low) * (large - small) / (high - low))
        else:
            limits.append(math.inf if low <= capacity else -math.inf)
    return min(limits)
