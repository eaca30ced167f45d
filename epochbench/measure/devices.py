"""All that differs between a CPU rank and a CUDA rank, apart from the process group's backend."""

import ctypes
import itertools
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

import torch

from epochbench.launch.tasks import Seat
from epochbench.plan.case import Precision

_DATA_SHARE_OF_FREE_MEMORY = 0.1


def claim(seat: Seat, precision: Precision, *, repeatable: bool = False) -> torch.device:
    """`repeatable` gives up speed for kernels that round alike in every process."""
    if seat.cores:
        os.sched_setaffinity(0, seat.cores)  # threads inherit this, and none has been started
    os.environ["OMP_NUM_THREADS"] = str(seat.threads)  # or Fabric picks a number of its own
    torch.set_num_threads(seat.threads)
    if seat.device == "cpu":
        return torch.device("cpu")
    torch.cuda.set_device(seat.gpus[0])
    # cuDNN uses TF32 unless it is told not to.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    # Tuned in the warm-up. The choice is kept by thread, and DataParallel's last for one step.
    torch.backends.cudnn.benchmark = not repeatable and len(seat.gpus) == 1
    torch.backends.cudnn.deterministic = repeatable
    return torch.device("cuda", seat.gpus[0])


def synchronize(seat: Seat) -> None:
    for gpu in seat.gpus:
        torch.cuda.synchronize(gpu)


def flush_profiler(seat: Seat) -> None:
    """A rank ends without running exit handlers, in which Nsight would collect its last kernels."""
    if seat.gpus:
        synchronize(seat)
        torch.cuda.profiler.stop()


def has_room_for(size_bytes: int, device: torch.device) -> bool:
    """Whether a data set can stay on the device and still leave its memory to the model."""
    if device.type == "cpu":
        return True
    return size_bytes <= _DATA_SHARE_OF_FREE_MEMORY * torch.cuda.mem_get_info(device)[0]


def random_state(device: torch.device) -> bytes:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return torch.cat(states).numpy().tobytes()


def memory(device: torch.device) -> dict[str, int]:
    """Bytes in use at this moment, and at most so far."""
    sizes = {"resident": _status_bytes("VmRSS"), "peak resident": _status_bytes("VmHWM")}
    if device.type == "cuda":
        sizes["allocated on the GPU"] = torch.cuda.memory_allocated(device)
        sizes["peak allocated"] = torch.cuda.max_memory_allocated(device)
        sizes["reserved"] = torch.cuda.memory_reserved(device)
    return sizes


class StepClock(Protocol):
    def mark(self) -> None:
        """Note the moment at which the device finishes all that it has been given so far."""

    def intervals(self) -> list[float]:
        """The seconds between marks. The device must have been synchronised."""


class _HostClock:
    def __init__(self) -> None:
        self._marks: list[float] = []

    def mark(self) -> None:
        self._marks.append(time.perf_counter())

    def intervals(self) -> list[float]:
        return [end - start for start, end in itertools.pairwise(self._marks)]


class _EventClock:
    """Reads its events after the epoch, so that the loop never waits for the GPU."""

    def __init__(self) -> None:
        self._marks: list[torch.cuda.Event] = []

    def mark(self) -> None:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        self._marks.append(event)

    def intervals(self) -> list[float]:
        return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(self._marks)]


def step_clock(device: torch.device) -> StepClock:
    return _EventClock() if device.type == "cuda" else _HostClock()


class PeakMemory:
    """On CUDA, the most that tensors held. On a CPU, the most that the process grew by."""

    # mallopt(3): the parameters, the initial threshold, and the most that glibc raises it to.
    _TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
    _EAGER_BYTES, _LAZY_BYTES = 128 * 2**10, 32 * 2**20

    def __init__(self, seat: Seat) -> None:
        self._gpus = seat.gpus
        self._growth: int | None = None

    @contextmanager
    def watching_host(self) -> Iterator[None]:
        """Measure a CPU rank. It slows allocation, so the timed epochs must be outside it.

        glibc keeps freed buffers, which would hide what sharding saves.
        """
        libc = ctypes.CDLL(None)
        if self._gpus or not hasattr(libc, "mallopt") or not _reset_high_water_mark():
            yield
            return
        libc.mallopt(self._MMAP_THRESHOLD, self._EAGER_BYTES)
        libc.mallopt(self._TRIM_THRESHOLD, self._EAGER_BYTES)
        before = _status_bytes("VmRSS")
        yield
        self._growth = _status_bytes("VmHWM") - before
        libc.mallopt(self._MMAP_THRESHOLD, self._LAZY_BYTES)
        libc.mallopt(self._TRIM_THRESHOLD, 2 * self._LAZY_BYTES)

    def forget_tuning(self) -> None:
        """cuDNN tries its algorithms out in whatever memory is free, which no later step needs."""
        for gpu in self._gpus:
            torch.cuda.reset_peak_memory_stats(gpu)

    def bytes(self) -> int | None:
        if self._gpus:
            return max(torch.cuda.max_memory_allocated(gpu) for gpu in self._gpus)
        return self._growth


def _reset_high_water_mark() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _status_bytes(field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) * 1024
