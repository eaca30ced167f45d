"""Speedup and efficiency, for a result that was just measured and for a saved record alike."""

from typing import Protocol

from epochbench.results.spread import Spread, ratio_interval


class Timed(Protocol):
    """A `Result` or a `CaseRecord`."""

    @property
    def epoch_seconds(self) -> float | None: ...

    @property
    def samples_per_epoch(self) -> int | None: ...

    @property
    def spread(self) -> Spread: ...


def speedup(case: Timed, baseline: Timed) -> float:
    """speedup = the case's samples per second / the baseline's samples per second"""
    assert case.epoch_seconds
    assert baseline.epoch_seconds
    return baseline.epoch_seconds / case.epoch_seconds * sample_ratio(case, baseline)


def speedup_interval(case: Timed, baseline: Timed) -> tuple[float, float] | None:
    """None if either has only one time."""
    return ratio_interval(baseline.spread, case.spread, sample_ratio(case, baseline))


def efficiency(speedup: float, devices: int, baseline_devices: int) -> float:
    """efficiency = speedup / (devices / baseline devices)"""
    return speedup / (devices / baseline_devices)


def sample_ratio(case: Timed, baseline: Timed) -> float:
    """An imported table may give no samples. Its epochs then count as equally long."""
    if case.samples_per_epoch and baseline.samples_per_epoch:
        return case.samples_per_epoch / baseline.samples_per_epoch
    return 1
