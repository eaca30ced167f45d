"""What a case measured. docs/measurements.md defines each figure."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal, Self

from pydantic import Field

from epochbench.plan.case import ENDLESS, Case
from epochbench.plan.script_case import AnyCase, ScriptCase
from epochbench.record import Record
from epochbench.results import segments
from epochbench.results.breakdown import Breakdown
from epochbench.results.engine_settings import EngineSettings
from epochbench.results.findings import Findings
from epochbench.results.fingerprint import Fingerprint
from epochbench.results.inputs import FileState
from epochbench.results.script import Observation, Reads
from epochbench.results.search import Search
from epochbench.results.segments import Projection, Segment
from epochbench.results.speedup import efficiency, speedup, speedup_interval
from epochbench.results.split import Slowdown, StepSplit
from epochbench.results.spread import Spread
from epochbench.results.telemetry import (
    HARMLESS_LOAD,
    SHORTEST_WINDOW_SECONDS,
    Measurement,
    PeakSource,
    Sensor,
)
from epochbench.results.verification import Verification

NOT_COUNTED = Measurement(reason="they were not counted")


class RankEpoch(Record):
    seconds: float
    sum_of_steps_seconds: float
    median_step_seconds: float
    data_wait_seconds: float
    mean_loss: float
    loss_error: float = 0  # the standard error of that mean
    tokens: int | None = None  # of all ranks
    segments: tuple[Segment, ...] = Field((), alias="stretches")


class Evaluation(Record):
    values: dict[str, float] = Field(default_factory=dict)
    reason: str | None = None  # why a workload that asks for one has none


class _Training(Record):
    startup_seconds: float
    starting_loss: float
    closing_loss: float | None = None  # on the same batch, after the last epoch
    skipped_steps: int | None = None
    evaluation: Evaluation = Evaluation()
    script: Observation | None = None
    epochs: tuple[RankEpoch, ...]
    cpu_seconds: float
    other_load: float | None = None
    sensors: tuple[Sensor, ...]
    board_error: str | None = None
    setup_code: str | None = None
    engine_settings: EngineSettings | None = None
    has_batch_norm: bool = False
    remarks: tuple[str, ...] = ()
    slowdowns: tuple[Slowdown, ...] = ()


class RankReport(_Training):
    step_split: StepSplit | None = None
    readings: dict[str, int | float]  # by name, such as peak_memory_bytes
    findings: Findings
    files: dict[Path, str | None] = Field(default_factory=dict)  # the user's, with their digests
    modules: tuple[str, ...] = ()  # rank 0's, at the top level
    reads: Reads = Reads()  # a script's


class Run(_Training):
    """One repeat of a case, over all of its ranks."""

    rank_peak_memory_bytes: tuple[int | None, ...]
    readings: tuple[dict[str, int | float], ...] = ()  # each rank's
    step_split: tuple[StepSplit, ...] = ()  # likewise

    @classmethod
    def of_ranks(cls, reports: Sequence[RankReport]) -> Self:
        readings = tuple(report.readings for report in reports)
        peaks = (own.get("peak_memory_bytes") for own in readings)
        return cls(
            startup_seconds=max(report.startup_seconds for report in reports),
            starting_loss=_mean([report.starting_loss for report in reports]),
            closing_loss=_mean([report.closing_loss or 0 for report in reports]),
            skipped_steps=reports[0].skipped_steps,
            evaluation=reports[0].evaluation,
            script=reports[0].script,
            epochs=tuple(map(_over_ranks, zip(*(r.epochs for r in reports), strict=True))),
            rank_peak_memory_bytes=tuple(None if peak is None else int(peak) for peak in peaks),
            readings=readings,
            remarks=tuple(dict.fromkeys(line for report in reports for line in report.remarks)),
            step_split=tuple(report.step_split for report in reports if report.step_split),
            slowdowns=reports[0].slowdowns,
            board_error=reports[0].board_error,
            setup_code=reports[0].setup_code,
            engine_settings=reports[0].engine_settings,
            has_batch_norm=reports[0].has_batch_norm,
            cpu_seconds=sum(report.cpu_seconds for report in reports),
            other_load=_largest(report.other_load for report in reports),
            sensors=tuple(sensor for report in reports for sensor in report.sensors),
        )

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.epochs)


class Profile(Record):
    folder: Path | None = None
    breakdown: Breakdown | None = None
    unavailable: str | None = None  # why a trace gave no breakdown
    error: str | None = None

    @classmethod
    def of_ranks(cls, ranks: Sequence[Self], folder: Path) -> Self:
        parts = [rank.breakdown for rank in ranks if rank.breakdown]
        unavailable = next((rank.unavailable for rank in ranks if rank.unavailable), None)
        whole = Breakdown.mean(parts) if parts and not unavailable else None
        return cls(folder=folder, breakdown=whole, unavailable=unavailable)


class Result(Record):
    """Times are over all repeats. As repeats share a seed, the rest is the first one's."""

    case: AnyCase
    data_id: str
    dataset_size: int
    hosts: tuple[str, ...]
    hardware: str
    oversubscribed: bool
    verification: Verification
    check_seconds: float
    runs: tuple[Run, ...]
    fingerprint: Fingerprint | None = None
    files: dict[Path, str | None] = Field(default_factory=dict)
    inputs: dict[str, FileState] | None = None  # what a script read
    libraries: dict[str, str] = Field(default_factory=dict)
    flops_per_sample: Measurement = NOT_COUNTED
    peak_tflops: float | None = None  # of one device
    peak_tflops_source: PeakSource | None = None
    memory_capacity_bytes: int | None = None  # of one device, or its limit
    profile: Profile = Profile()
    search: Search | None = None  # of --strategy auto, whose winner made the runs

    @property
    def epochs(self) -> list[RankEpoch]:
        return [epoch for run in self.runs for epoch in run.epochs]

    @property
    def repeat_epoch_seconds(self) -> list[float]:
        return [run.seconds / len(run.epochs) for run in self.runs]

    @property
    def composite_epoch_seconds(self) -> list[float]:
        epochs = len(self.runs[0].epochs)
        return [seconds / epochs for seconds in segments.composites(self._segments)]

    @property
    def projection(self) -> Projection | None:
        """Of the workload's whole recipe, where --steps has cut it short."""
        case = self.case
        if isinstance(case, ScriptCase):
            return None
        steps = self.dataset_size // case.global_batch
        if steps == self.steps_per_epoch or self.dataset_size == ENDLESS or not all(self._segments):
            return None
        return segments.project(self._segments, steps=steps, epochs=case.recipe.epochs)

    @property
    def _segments(self) -> list[list[Segment]]:
        return [[part for epoch in run.epochs for part in epoch.segments] for run in self.runs]

    @property
    def other_load(self) -> float | None:
        return _largest(run.other_load for run in self.runs)

    @property
    def disturbances(self) -> list[str]:
        """What else used the case's devices while it was timed."""
        load, found = self.other_load or 0, []
        if load > HARMLESS_LOAD:
            found.append(f"other processes took {load:.0%} of a rank's cores")
        shared = {s.host for run in self.runs for s in run.sensors if s.was_shared}
        if shared:
            found.append(f"another process used a GPU on {', '.join(sorted(shared))}")
        return found

    @property
    def startup_seconds(self) -> float:
        return fmean(run.startup_seconds for run in self.runs)

    @property
    def starting_loss(self) -> float:
        return self.runs[0].starting_loss

    @property
    def epoch_losses(self) -> list[float]:
        return [epoch.mean_loss for epoch in self.runs[0].epochs]

    @property
    def rank_peak_memory_bytes(self) -> tuple[int | None, ...]:
        return self.runs[0].rank_peak_memory_bytes

    @property
    def work(self) -> str:
        return self.case.work(self.data_id, self.dataset_size)

    @property
    def epoch_seconds(self) -> float:
        return fmean(epoch.seconds for epoch in self.epochs)

    @property
    def total_seconds(self) -> float:
        return fmean(run.seconds for run in self.runs)

    @property
    def seconds_outside_steps(self) -> float:
        """In the average epoch: how far its steps are from adding up to it."""
        return fmean(abs(epoch.seconds - epoch.sum_of_steps_seconds) for epoch in self.epochs)

    @property
    def step_seconds(self) -> float:
        return fmean(epoch.median_step_seconds for epoch in self.epochs)

    @property
    def data_wait_seconds(self) -> float:
        return fmean(epoch.data_wait_seconds for epoch in self.epochs)

    @property
    def steps_per_epoch(self) -> int:
        if isinstance(self.case, ScriptCase):
            return self.case.steps
        return self.case.steps_per_epoch(self.dataset_size)

    @property
    def samples_per_epoch(self) -> int:
        if isinstance(self.case, ScriptCase):
            return round(fmean(run.script.samples for run in self.runs if run.script))
        return self.steps_per_epoch * self.case.global_batch

    @property
    def samples_offered(self) -> int:
        if isinstance(self.case, ScriptCase):
            return self.samples_per_epoch
        return self.case.samples_offered(self.dataset_size)

    @property
    def recipe_samples(self) -> int | None:
        if isinstance(self.case, ScriptCase) or self.dataset_size == ENDLESS:
            return None
        return self.dataset_size * self.case.recipe.epochs

    @property
    def script(self) -> Observation | None:
        return self.runs[0].script

    @property
    def batch_bound(self) -> Literal["memory", "data"] | None:
        """What kept the largest batch from being larger."""
        case = self.case
        if not (isinstance(case, Case) and case.largest_batch):
            return None
        has_more_data = self.dataset_size - case.global_batch >= case.batch_parts
        return "memory" if has_more_data else "data"

    @property
    def samples_per_second(self) -> float:
        return self.samples_per_epoch / self.epoch_seconds

    @property
    def tokens_per_second(self) -> float | None:
        counts = [epoch.tokens for epoch in self.epochs if epoch.tokens is not None]
        return fmean(counts) / self.epoch_seconds if counts else None

    @property
    def evaluation(self) -> dict[str, float]:
        return self.runs[0].evaluation.values

    @property
    def final_loss(self) -> float:
        return self.epoch_losses[-1]

    @property
    def lowest_late_loss(self) -> float:
        """One batch may be far from an epoch's mean, so the first batch is measured again."""
        closing = self.runs[0].closing_loss
        return self.final_loss if closing is None else min(self.final_loss, closing)

    @property
    def peak_memory_bytes(self) -> int | None:
        peaks = [peak for peak in self.rank_peak_memory_bytes if peak is not None]
        return max(peaks) if len(peaks) == len(self.rank_peak_memory_bytes) else None

    def reading(self, name: str, over_ranks: Callable[[list[float]], float]) -> float | None:
        """What the ranks reported under this name."""
        found = [own[name] for own in self.runs[0].readings if name in own]
        return over_ranks(found) if found else None

    def sensors(self, kind: str) -> list[Sensor]:
        return [sensor for sensor in self.runs[0].sensors if sensor.kind == kind]

    @property
    def short_sensor_window(self) -> bool:
        return self.epoch_seconds < SHORTEST_WINDOW_SECONDS

    @property
    def memory_headroom_bytes(self) -> int | None:
        peak, capacity = self.peak_memory_bytes, self.memory_capacity_bytes
        if peak is None or capacity is None:
            return None
        free = self.reading("free_memory_bytes", min)
        return capacity - peak if free is None else min(int(free), capacity - peak)

    @property
    def remarks(self) -> tuple[str, ...]:
        of_recipe = self.case.recipe.remark if isinstance(self.case, Case) else None
        return *filter(None, [of_recipe]), *self.runs[0].remarks, *self.verification.remarks

    @property
    def spread(self) -> Spread:
        return Spread.of(self.repeat_epoch_seconds)

    def speedup_over(self, baseline: "Baseline") -> float | None:
        if self.case.is_baseline:
            return 1.0
        if isinstance(baseline, NoBaseline):
            return None
        return speedup(self, baseline)

    def speedup_interval(self, baseline: "Baseline") -> tuple[float, float] | None:
        if isinstance(baseline, NoBaseline) or baseline.case == self.case:
            return None
        return speedup_interval(self, baseline)

    def efficiency_over(self, baseline: "Baseline") -> float | None:
        ratio = self.speedup_over(baseline)
        if ratio is None:
            return None
        baseline_devices = baseline.case.topology.devices if isinstance(baseline, Result) else 1
        return efficiency(ratio, self.case.topology.devices, baseline_devices)


class NoBaseline(Record):
    reason: str


Baseline = Result | NoBaseline


def _over_ranks(ranks: Sequence[RankEpoch]) -> RankEpoch:
    """The slowest rank's times, the longest wait for data, and everyone's loss."""
    return max(ranks, key=lambda rank: rank.seconds).model_copy(
        update={
            "data_wait_seconds": max(rank.data_wait_seconds for rank in ranks),
            "mean_loss": _mean([rank.mean_loss for rank in ranks]),
            "loss_error": math.hypot(*(rank.loss_error for rank in ranks)) / len(ranks),
        }
    )


def _largest(values: Iterable[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)  # fmean raises where +inf meets -inf
