"""How a case of bench/test_checkpoints.py ended. docs/format.md describes the fields."""

from statistics import fmean
from typing import Any, Literal, Self

from pydantic import Field

from epochbench.plan.script_case import AnyCase
from epochbench.record import Record
from epochbench.results.check_result import Seconds
from epochbench.results.verification import Verdict


class OtherDevices(Record):
    topology: str
    resumes: bool | None  # None: it could not be told
    reason: str | None = None


class CheckpointRecord(Record):
    test: Literal["checkpoint"] = "checkpoint"  # tells it from the other entries of a saved run
    id: str
    model: str
    strategy: str
    device: str
    topology: str
    status: str = "passed"
    reason: str | None = None
    work: str | None = None
    hardware: str | None = None

    verification: Verdict | None = None
    verification_kind: str | None = None
    verification_reason: str | None = None
    lost: tuple[str, ...] = ()
    update_difference: float | None = Field(None, allow_inf_nan=False)
    other_devices: OtherDevices | None = None

    rounds: tuple[Seconds, ...] = ()  # the save of each repeat
    load_seconds: Seconds | None = None
    stall_seconds: Seconds | None = None
    checkpoint_bytes: int | None = Field(None, ge=0)
    load_may_be_cached: bool | None = None
    file_system: str | None = None

    remarks: tuple[str, ...] = ()
    null_reasons: dict[str, str] = Field(default_factory=dict)

    @classmethod
    def of(cls, case: AnyCase, **fields: Any) -> Self:
        return cls(
            id=case.id,
            model=case.model.name,
            strategy=case.strategy.name,
            device=case.device,
            topology=str(case.topology),
            **fields,
        )

    @property
    def save_seconds(self) -> float | None:
        return fmean(self.rounds) if self.rounds else None

    def stored(self) -> dict[str, Any]:
        """As pytest-benchmark's `extra_info`."""
        return self.model_dump(mode="json") | {"save_seconds": self.save_seconds}
