"""What a rank may ask of its device."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar, Protocol

import torch
from torch.profiler import ProfilerActivity

from epochbench.accelerator import switches
from epochbench.plan.layout import RankInfo
from epochbench.plan.precision import Precision


class StepClock(Protocol):
    def mark(self) -> None:
        """Note the moment at which the device finishes all that it has been given so far."""

    def intervals(self) -> list[float]:
        """The seconds between marks. The device must have been synchronised."""


class MemoryMeter(Protocol):
    def first_steps(self) -> AbstractContextManager[None]:
        """Surrounds set-up and two steps, and holds them to the rank's limit."""

    def uncounted(self) -> AbstractContextManager[None]:
        """Surrounds steps that take memory which no timed step needs."""

    def readings(self) -> dict[str, int]:
        """peak_memory_bytes if it can be measured, and on a GPU more."""


class Accelerator(ABC):
    """Holds no state of its own, so that any part of a rank can make one from its `RankInfo`."""

    backend: ClassVar[str]  # of torch.distributed
    has_own_memory: ClassVar[bool]  # else its tensors take the host's
    # Work is queued, in a memory of its own: copies need pinned memory, and overlap with compute.
    has_streams: ClassVar[bool]
    profiler_activities: ClassVar[tuple[ProfilerActivity, ...]]
    link_test_bytes: ClassVar[int]  # a transfer large enough to fill a link
    precision_switches: ClassVar[Mapping[str, switches.Reader]]
    waiting_calls: ClassVar[tuple[tuple[object, str], ...]] = ()  # besides a tensor's own methods

    def __init__(self, rank_info: RankInfo) -> None:
        self.rank_info = rank_info

    @property
    @abstractmethod
    def device(self) -> torch.device: ...

    def claim(self, precision: Precision) -> None:
        """Take this rank's cores and device, before any other use of torch."""
        self.claim_cores()
        switches.set_precision(precision)

    def claim_cores(self) -> None:
        cores, threads = self.rank_info.cores, self.rank_info.threads
        if cores:
            os.sched_setaffinity(0, cores)  # threads inherit this, and none has started
        os.environ["OMP_NUM_THREADS"] = str(threads)  # or Fabric picks its own number
        torch.set_num_threads(threads)

    def uses_tf32(self) -> bool:
        return self.has_streams and self.precision_switches["matrix products"]() == "tf32"

    def restore_precision(self, precision: Precision) -> list[str]:
        """Undo what other code did to torch's switches. Returns what that had changed here."""
        found = {name: read() for name, read in self.precision_switches.items()}
        switches.set_precision(precision)
        return [name for name, read in self.precision_switches.items() if read() != found[name]]

    @staticmethod
    def imitated(*, is_elsewhere: bool) -> AbstractContextManager[object]:
        """Within it, CPU operators keep for the backward pass what this device's would."""
        return nullcontext()

    @staticmethod
    @abstractmethod
    def other_bytes(data_bytes: int, capacity_bytes: int) -> int:
        """What the measured peak holds besides a step's tensors."""

    @staticmethod
    def needed_bytes(peak_bytes: float, *, is_limited: bool) -> float:
        """The device's memory, or its limit, in which such a peak fits."""
        return peak_bytes

    @abstractmethod
    def precision_code(self, precision: Precision) -> list[str]:
        """Python that sets this precision's switches in a user's own script."""

    @abstractmethod
    def stop_tuning(self, *, repeatable: bool = False) -> None:
        """Try out no more kernels. `repeatable` ones round alike in every process."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def step_clock(self) -> StepClock: ...

    @abstractmethod
    def random_state(self) -> bytes:
        """Of every generator of torch's that a model may draw from."""

    @abstractmethod
    def generators(self) -> list[torch.Generator]:
        """Those same generators."""

    @abstractmethod
    def memory_meter(self) -> MemoryMeter: ...

    @abstractmethod
    def memory_in_use(self) -> dict[str, int]:
        """Bytes in use at this moment and at most so far, by name."""

    @abstractmethod
    def has_room_for(self, size_bytes: int) -> bool:
        """Whether a data set can stay on the device and still leave its memory to the model."""

    @abstractmethod
    def prefetched(self, batches: Iterable[Any]) -> Iterator[Any]:
        """The host's batches, on the device."""
