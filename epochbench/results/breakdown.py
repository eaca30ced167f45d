"""Profiled time, divided into its parts. docs/profiling.md has the definitions."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field

from epochbench.record import Record


class Breakdown(Record):
    device: Literal["cpu", "cuda"]
    span_us: float = Field(gt=0)
    idle_us: float
    compute_us: float
    communication_us: float
    exposed_communication_us: float
    data_us: float

    @classmethod
    def mean(cls, parts: Sequence[Self]) -> Self:
        names = cls.model_fields.keys() - {"device"}
        means = {name: sum(getattr(part, name) for part in parts) / len(parts) for name in names}
        return cls(device=parts[0].device, **means)

    @property
    def overlap_percent(self) -> float | None:
        hidden = self.communication_us - self.exposed_communication_us
        return 100 * hidden / self.communication_us if self.communication_us else None

    @property
    def computation_fraction(self) -> float:
        return self.compute_us / self.span_us

    @property
    def bottleneck(self) -> str:
        """The largest part of the span. `overhead` is idle time that no wait for data explains."""
        parts = {
            "compute": self.compute_us,
            "communication": self.exposed_communication_us,
            "data": self.data_us,
            "overhead": self.idle_us - self.data_us,
        }
        if self.device == "cpu":  # where operators that prepare data count as compute too
            parts["compute"] = min(self.compute_us, self.span_us - self.data_us)
        return max(parts, key=parts.__getitem__)

    def figures(self) -> dict[str, Any]:
        return self.model_dump() | {
            "overlap_percent": self.overlap_percent,
            "computation_fraction": self.computation_fraction,
            "bottleneck": self.bottleneck,
        }
