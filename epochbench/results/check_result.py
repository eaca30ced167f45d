"""How one device or link compares with its peers. docs/health.md has the method."""

import re
from collections.abc import Iterable
from statistics import median_low
from typing import Annotated, Any, Literal

from pydantic import Field, computed_field

from epochbench.plan.case import Device
from epochbench.record import Record

Collective = Literal["all-reduce", "all-gather", "reduce-scatter"]
Seconds = Annotated[float, Field(ge=1e-12, le=1e12)]


class Transfer(Record):
    collective: Collective
    ranks: int = Field(gt=1)
    size_bytes: int = Field(gt=0)  # of the whole buffer, as nccl-tests counts it
    seconds: Seconds

    @computed_field  # type: ignore[prop-decorator]
    @property
    def bus_gb_per_second(self) -> float:
        """What each link must carry, so that it does not depend on the number of ranks."""
        passes = 2 if self.collective == "all-reduce" else 1
        return self.size_bytes / self.seconds * passes * (self.ranks - 1) / self.ranks / 1e9


def best_at_largest(transfers: Iterable[Transfer]) -> Transfer:
    """The one that comes nearest to what the link can carry."""
    return max(transfers, key=lambda t: (t.size_bytes, t.bus_gb_per_second))


class Bandwidths(Record):
    write_gb_per_second: float = Field(gt=0, allow_inf_nan=False)
    read_gb_per_second: float = Field(gt=0, allow_inf_nan=False)


class Component(Record):
    """A device, the links within a node, a node's link or storage, or those of all at once."""

    kind: Literal["device", "within", "between", "whole", "storage", "all-storage"] = Field(
        alias="part"
    )
    device: Device
    host: str | None = None
    index: int | None = None
    uuid: str | None = None
    hardware: str | None = None

    @property
    def id(self) -> str:
        fields = self.kind, self.device, self.host, self.index
        return re.sub(r"[^\w.-]", "_", "-".join(str(x) for x in fields if x is not None))

    @property
    def name(self) -> str:
        if self.kind == "device" and self.index is not None:
            kind = "GPU" if self.device == "cuda" else "CPU device"
            return f"{kind} {self.index} on {self.host}" + (f" ({self.uuid})" if self.uuid else "")
        return {
            "device": f"{self.host}",
            "within": f"the links within {self.host}",
            "between": f"{self.host}'s link",
            "whole": "all links at once",
            "storage": f"{self.host}'s storage",
            "all-storage": "all nodes' storage at once",
        }[self.kind]

    @property
    def is_storage(self) -> bool:
        return self.kind in ("storage", "all-storage")


class CheckResult(Component):
    status: str = "passed"
    reason: str | None = None
    work: str | None = None
    # For each attempt: a device's mean step, the time of a link's `best_at_largest`, or a write's.
    rounds: tuple[Seconds, ...] = ()
    transfers: tuple[Transfer, ...] = ()  # of a link's best attempt
    write_gb_per_second: float | None = None  # of storage, at its best
    read_gb_per_second: float | None = None
    with_all_nodes: Bandwidths | None = None  # a node's storage, while the others use theirs
    peers: int = 0
    slowdown_percent: float | None = None  # in its best attempt. None: it has no peers
    disturbed: bool = False  # by other load, in any attempt
    evidence: dict[str, str] = Field(default_factory=dict)

    def stored(self) -> dict[str, Any]:
        """As pytest-benchmark's `extra_info`."""
        derived = ("id", "step_seconds", "bus_gb_per_second", "latency_seconds")
        figures = {name: getattr(self, name) for name in derived}
        return self.model_dump(mode="json", by_alias=True) | figures

    @property
    def step_seconds(self) -> float | None:
        return min(self.rounds) if self.kind == "device" and self.rounds else None

    @property
    def bus_gb_per_second(self) -> float | None:
        return best_at_largest(self.transfers).bus_gb_per_second if self.transfers else None

    @property
    def latency_seconds(self) -> float | None:
        """Of the smallest all-reduce."""
        reductions = [t for t in self.transfers if t.collective == "all-reduce"]
        return min(reductions, key=lambda t: t.size_bytes).seconds if reductions else None


def slowdowns(times: dict[Component, float]) -> dict[Component, float]:
    """The percentage by which each takes longer than the median of the others of its hardware."""
    alike: dict[str | None, list[Component]] = {}
    for one in sorted(times, key=times.__getitem__):
        alike.setdefault(one.hardware, []).append(one)
    found = {}
    for peers in (peers for peers in alike.values() if len(peers) > 1):
        middle = median_low(range(len(peers) - 1))
        for place, one in enumerate(peers):
            peer = peers[middle + (place <= middle)]  # the median, with itself left out
            found[one] = 100 * (times[one] / times[peer] - 1)
    return found
