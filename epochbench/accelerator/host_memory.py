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


def in_use() -> dict[str, int]:
    return {"resident": _status_bytes("VmRSS"), "peak resident": _status_bytes("VmHWM")}


class Meter:
    """The peak is the most that the process grew by."""

    # mallopt(3): the parameters, the initial threshold, and the most that glibc raises it to.
    _TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
    _EAGER_BYTES, _LAZY_BYTES = 128 * 2**10, 32 * 2**20

    def __init__(self, rank_info: RankInfo) -> None:
        self._rank_info = rank_info
        self._growth: int | None = None

    @contextmanager
    def first_steps(self) -> Iterator[None]:
        """The timed epochs must be outside this, as it slows allocation.

        glibc is made to return freed buffers, which would otherwise hide what sharding saves.
        """
        libc, limit = ctypes.CDLL(None), self._rank_info.memory_limit
        if not hasattr(libc, "mallopt") or not _reset_high_water_mark():
            if limit:
                raise InputError("a CPU rank's memory cannot be measured here. Remove the limit.")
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


def _reset_high_water_mark() -> bool:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _status_bytes(field: str) -> int:
    (kib,) = re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(kib) * 1024
