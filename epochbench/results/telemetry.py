"""What the devices' sensors read during the timed epochs, and the figures that follow from it."""

import re
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from epochbench.record import Record

# NVML averages utilisation and power over as much as a second.
SHORTEST_WINDOW_SECONDS = 1.0

# The share of a rank's cores or GPU that other processes may take before its case is disturbed.
HARMLESS_LOAD = 0.1

PeakSource = Literal["given", "published", "measured"]

# Dense TFLOP/s with fp32 accumulation, as NVIDIA publishes them.
_PEAK_TFLOPS: dict[str, dict[str, float]] = {
    r"NVIDIA A100[ -]": {"fp32": 19.5, "tf32": 156, "bf16": 312, "fp16": 312},
    r"NVIDIA H100 80GB HBM3": {"fp32": 66.9, "tf32": 494.7, "bf16": 989.4, "fp16": 989.4},
    r"NVIDIA GeForce RTX 5070$": {"fp32": 30.9, "bf16": 61.7, "fp16": 61.7},
    r"Tesla T4$": {"fp32": 8.1, "fp16": 65},
}


class Sensor(Record):
    """One GPU, or one CPU package."""

    kind: Literal["gpu", "cpu"]
    id: str
    host: str
    utilisation_percent: float | None = None
    mean_power_watts: float | None = None
    energy_wh: float | None = None
    energy_method: Literal["counter", "integrated power"] | None = None
    throttling: tuple[str, ...] | None = None
    other_processes: int | None = None
    other_utilisation_percent: float | None = None  # theirs, in the worst epoch
    state: dict[str, str] = Field(default_factory=dict)  # clocks and the like, as read under load
    null_reasons: dict[str, str] = Field(default_factory=dict)

    @property
    def was_shared(self) -> bool:
        """Where NVML cannot tell whether another process was idle, it counts as busy."""
        if self.other_utilisation_percent is None:
            return bool(self.other_processes)
        return self.other_utilisation_percent > 100 * HARMLESS_LOAD


class Measurement(Record):
    """A value, or the reason that there is none."""

    value: float | None = None
    reason: str | None = None

    def times(self, factor: float) -> "Measurement":
        return self if self.value is None else Measurement(value=self.value * factor)


def total(sensors: Sequence[Sensor], field: str, absent: str) -> Measurement:
    """The sum over all sensors. A sum over some of them would pass for the whole."""
    for sensor in sensors:
        if getattr(sensor, field) is None:
            return Measurement(reason=sensor.null_reasons[field])
    if not sensors:
        return Measurement(reason=absent)
    return Measurement(value=sum(getattr(sensor, field) for sensor in sensors))


def peak_tflops(hardware: str, precision: str) -> float | None:
    if "MIG" in hardware:  # a slice of a card
        return None
    return next(
        (p.get(precision) for name, p in _PEAK_TFLOPS.items() if re.match(name, hardware)), None
    )
