"""A rank's memory: what it has room for, its peak, and its limit."""

import ctypes
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from epochbench.errors import InputError
from epochbench.files import MIB
from epochbench.launch.tasks import Seat

_DATA_SHARE_OF_FREE_MEMORY = 0.1
# Address space that is reserved and hardly touched: threads' stacks, libraries' buffers.
_UNTOUCHED_BYTES, _UNTOUCHED_BYTES_A_THREAD = 512 * MIB, 32 * MIB


def has_room_for(size_bytes: int, device: torch.device, limit: int | None) -> bool:
    """Whether a data set can stay on the device and still leave its memory to the model."""
    if device.type == "cpu":
        return True
    free = torch.cuda.mem_get_info(device)[0]
    return size_bytes <= _DATA_SHARE_OF_FREE_MEMORY * min(free, limit or free)


def in_use(device: torch.device) -> dict[str, int]:
    """Bytes in use at this moment, and at most so far."""
    sizes = {"resident": _status_bytes("VmRSS"), "peak resident": _status_bytes("VmHWM")}
    if device.type == "cuda":
        sizes["allocated on the GPU"] = torch.cuda.memory_allocated(device)
        sizes["peak allocated"] = torch.cuda.max_memory_allocated(device)
        sizes["reserved"] = torch.cuda.memory_reserved(device)
    return sizes


class PeakMemory:
    """On CUDA, the most that tensors held. On a CPU, the most that the process grew by."""

    # mallopt(3): the parameters, the initial threshold, and the most that glibc raises it to.
    _TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
    _EAGER_BYTES, _LAZY_BYTES = 128 * 2**10, 32 * 2**20

    def __init__(self, seat: Seat) -> None:
        self._gpus = seat.gpus
        self._seat = seat
        self._growth: int | None = None
        for gpu in seat.gpus if seat.memory_limit else ():
            whole = torch.cuda.get_device_properties(gpu).total_memory
            torch.cuda.set_per_process_memory_fraction((seat.memory_limit or whole) / whole, gpu)

    @contextmanager
    def watching_host(self) -> Iterator[None]:
        """Measure a CPU rank, and hold it to its limit.

        This slows allocation, so the timed epochs must be outside it: glibc is made to return
        freed buffers, which would otherwise hide what sharding saves.
        """
        libc, limit = ctypes.CDLL(None), self._seat.memory_limit
        if self._gpus or not hasattr(libc, "mallopt") or not _reset_high_water_mark():
            if limit and not self._gpus:
                raise InputError("a CPU rank's memory cannot be measured here, so it has no limit.")
            yield
            return
        libc.mallopt(self._MMAP_THRESHOLD, self._EAGER_BYTES)
        libc.mallopt(self._TRIM_THRESHOLD, self._EAGER_BYTES)
        before = _status_bytes("VmRSS")
        with self._guarded():
            yield
        self._growth = _status_bytes("VmHWM") - before
        if limit and self._growth > limit:
            raise MemoryError(
                f"it took {self._growth / MIB:,.0f} MiB, and its limit is {limit / MIB:,.0f} MiB"
            )
        libc.mallopt(self._MMAP_THRESHOLD, self._LAZY_BYTES)
        libc.mallopt(self._TRIM_THRESHOLD, 2 * self._LAZY_BYTES)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Refuse allocations far beyond the limit, before they can exhaust the machine."""
        usual = resource.getrlimit(resource.RLIMIT_DATA)
        if (limit := self._seat.memory_limit) and usual[0] == resource.RLIM_INFINITY:
            untouched = _UNTOUCHED_BYTES + self._seat.threads * _UNTOUCHED_BYTES_A_THREAD
            most = _status_bytes("VmData") + limit + untouched
            resource.setrlimit(resource.RLIMIT_DATA, (most, usual[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, usual)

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
