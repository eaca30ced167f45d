"""A CPU rank's peak memory, and its limit."""

import ctypes
import re
import resource
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from epochbench.errors import InputError
from epochbench.files import MIB
from epochbench.plan.layout import RankInfo

# Address space that is reserved and hardly touched: threads' stacks, libraries' buffers.
_UNTOUCHED_BYTES, _UNTOUCHED_BYTES_A_THREAD = 512 * MIB, 32 * MIB

# mallopt(3): the parameters, the initial threshold, and the most that glibc raises it to.
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_EAGER_BYTES, _LAZY_BYTES = 128 * 2**10, 32 * 2**20


def return_freed_buffers() -> bool:
    """From now on glibc keeps none, which slows allocation. False with another C library."""
    return _set_thresholds(mmap_bytes=_EAGER_BYTES, trim_bytes=_EAGER_BYTES)


def trim() -> None:
    """Returns the freed buffers that glibc keeps now."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def anonymous_bytes() -> int:
    """What the process holds that no file backs."""
    return _status_bytes("RssAnon")


def in_use() -> dict[str, int]:
    return {"resident": _status_bytes("VmRSS"), "peak resident": _status_bytes("VmHWM")}


class Meter:
    """The peak is the most that the process grew by."""

    def __init__(self, rank_info: RankInfo) -> None:
        self._rank_info = rank_info
        self._growth: int | None = None

    @contextmanager
    def first_steps(self) -> Iterator[None]:
        """The timed epochs must be outside this, as it slows allocation.

        glibc is made to return freed buffers, which would otherwise hide what sharding saves.
        """
        limit = self._rank_info.memory_limit
        if not (_reset_high_water_mark() and return_freed_buffers()):
            if limit:
                raise InputError("a CPU rank's memory cannot be measured here. Remove the limit.")
            yield
            return
        before = _status_bytes("VmRSS")
        with self._guarded():
            yield
        self._growth = _status_bytes("VmHWM") - before
        if limit and self._growth > limit:
            raise MemoryError(
                f"it took {self._growth / MIB:,.0f} MiB, and its limit is {limit / MIB:,.0f} MiB"
            )
        _set_thresholds(mmap_bytes=_LAZY_BYTES, trim_bytes=2 * _LAZY_BYTES)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Refuse allocations far beyond the limit, before they can exhaust the machine."""
        usual = resource.getrlimit(resource.RLIMIT_DATA)
        if (limit := self._rank_info.memory_limit) and usual[0] == resource.RLIM_INFINITY:
            untouched = _UNTOUCHED_BYTES + self._rank_info.threads * _UNTOUCHED_BYTES_A_THREAD
            most = _status_bytes("VmData") + limit + untouched
            resource.setrlimit(resource.RLIMIT_DATA, (most, usual[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, usual)

    def uncounted(self) -> AbstractContextManager[None]:
        return nullcontext()

    def readings(self) -> dict[str, int]:
        return {} if self._growth is None else {"peak_memory_bytes": self._growth}


def _set_thresholds(*, mmap_bytes: int, trim_bytes: int) -> bool:
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallopt"):
        return False
    libc.mallopt(_MMAP_THRESHOLD, mmap_bytes)
    libc.mallopt(_TRIM_THRESHOLD, trim_bytes)
    return True


def _reset_high_water_mark() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _status_bytes(field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) * 1024
