"""What a case measured. docs/measurements.md defines each figure."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal, Self

from epochbench.plan.case import Case
from epochbench.record import Record

# Below this, one hiccup of the machine is a large part of an epoch.
TRUSTED_EPOCH_SECONDS = 1.0


class RankEpoch(Record):
    seconds: float
    sum_of_steps_seconds: float
    median_step_seconds: float
    data_wait_seconds: float
    mean_loss: float


class RankReport(Record):
    startup_seconds: float
    starting_loss: float
    epochs: tuple[RankEpoch, ...]
    peak_memory_bytes: int | None
    wrong: str | None


class Verification(Record):
    verdict: Literal["baseline", "verified", "not verified", "wrong"]
    difference: float | None = None
    reason: str | None = None


class Result(Record):
    case: Case
    data_id: str
    dataset_size: int
    hosts: tuple[str, ...]
    hardware: str
    oversubscribed: bool
    verification: Verification
    check_seconds: float
    startup_seconds: float
    starting_loss: float
    epochs: tuple[RankEpoch, ...]
    rank_peak_memory_bytes: tuple[int | None, ...]

    @classmethod
    def of_ranks(cls, reports: Sequence[RankReport], **known: Any) -> Self:
        return cls(
            startup_seconds=max(report.startup_seconds for report in reports),
            starting_loss=_mean([report.starting_loss for report in reports]),
            epochs=tuple(map(_over_ranks, zip(*(r.epochs for r in reports), strict=True))),
            rank_peak_memory_bytes=tuple(report.peak_memory_bytes for report in reports),
            **known,
        )

    @property
    def work(self) -> str:
        return work_name(self.case, self.data_id, self.dataset_size)

    @property
    def epoch_seconds(self) -> float:
        return fmean(epoch.seconds for epoch in self.epochs)

    @property
    def total_seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.epochs)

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
        return self.case.steps_per_epoch(self.dataset_size)

    @property
    def samples_per_epoch(self) -> int:
        return self.steps_per_epoch * self.case.global_batch

    @property
    def samples_per_second(self) -> float:
        return self.samples_per_epoch / self.epoch_seconds

    @property
    def final_loss(self) -> float:
        return self.epochs[-1].mean_loss

    @property
    def peak_memory_bytes(self) -> int | None:
        peaks = [peak for peak in self.rank_peak_memory_bytes if peak is not None]
        return max(peaks) if len(peaks) == len(self.rank_peak_memory_bytes) else None

    def speedup_over(self, baseline: "Baseline") -> float | None:
        if self.case.is_baseline:
            return 1.0
        if isinstance(baseline, NoBaseline):
            return None
        return self.samples_per_second / baseline.samples_per_second

    def efficiency_over(self, baseline: "Baseline") -> float | None:
        speedup = self.speedup_over(baseline)
        return None if speedup is None else speedup / self.case.topology.devices


class NoBaseline(Record):
    reason: str


Baseline = Result | NoBaseline


def work_name(case: Case, data_id: str, dataset_size: int) -> str:
    """Equal for two cases exactly when their times can be set in one ratio, on any hardware."""
    return (
        f"{case.model.name} {case.preset} data={data_id} "
        f"samples={case.samples_offered(dataset_size)} epochs={case.epochs} {case.precision} "
        f"batch={case.batch} {case.batch_mode}"
    )


def _over_ranks(ranks: Sequence[RankEpoch]) -> RankEpoch:
    """The slowest rank's times, the longest wait for data, and everyone's loss."""
    return max(ranks, key=lambda rank: rank.seconds).model_copy(
        update={
            "data_wait_seconds": max(rank.data_wait_seconds for rank in ranks),
            "mean_loss": _mean([rank.mean_loss for rank in ranks]),
        }
    )


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)  # fmean raises where +inf meets -inf
