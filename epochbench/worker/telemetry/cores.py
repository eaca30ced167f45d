"""The cores that this process may use, and how much of them others take."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CPU_FOLDER = Path("/sys/devices/system/cpu")
_TICK_SECONDS = 1 / os.sysconf("SC_CLK_TCK")


def usable() -> tuple[int, ...]:
    """Sorted by socket and physical core, so that neighbours in the list share their caches."""

    def position(core: int) -> tuple[int, ...]:
        folder = CPU_FOLDER / f"cpu{core}/topology"
        with suppress(OSError, ValueError):
            socket = int((folder / "physical_package_id").read_text())
            return socket, int((folder / "core_id").read_text()), core
        return 0, 0, core

    return tuple(sorted(os.sched_getaffinity(0), key=position))


def seconds_queued() -> float:
    """How long this thread has waited for a core. Some kernels do not count it."""
    with suppress(OSError):
        return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return 0


class _Seconds(NamedTuple):
    wall: float
    counted: float  # all that the kernel has counted for the rank's cores
    available: float  # idle, or used by the rank and its children


class OtherLoad:
    """Measures what other processes, and other guests of a hypervisor, take of a rank's cores."""

    def __init__(self, cores: Sequence[int], needed: int) -> None:
        # psutil lists the online cores in order, without their numbers.
        offline = _offline()
        self._positions = {core - sum(other < core for other in offline) for core in cores}
        self._needed = min(needed, len(cores))
        self._taken_seconds = 0.0
        self._needed_seconds = 0.0

    @contextmanager
    def window(self) -> Iterator[None]:
        before = self._read()
        yield
        after = self._read()
        if after.counted == before.counted:  # some sandboxes count nothing
            return
        # Others are welcome to the spare cores. The kernel rounds each core to a tick.
        needed = self._needed * (after.wall - before.wall)
        available = after.available - before.available
        rounding = len(self._positions) * _TICK_SECONDS
        self._taken_seconds += max(0, needed - available - rounding)
        self._needed_seconds += needed

    def share(self) -> float | None:
        if not self._needed_seconds:
            return None
        return min(1, self._taken_seconds / self._needed_seconds)

    def _read(self) -> _Seconds:
        process = psutil.Process()
        own_times = process.cpu_times()
        children = own_times.children_user + own_times.children_system  # those that have ended
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                times = child.cpu_times()
                children += times.user + times.system + times.children_user + times.children_system

        every_core = psutil.cpu_times(percpu=True)
        cores = [core for position, core in enumerate(every_core) if position in self._positions]
        # Soft interrupts are mostly the rank's own network traffic.
        unused = sum(core.idle + core.iowait + core.irq + core.softirq for core in cores)
        return _Seconds(
            wall=time.monotonic(),
            counted=sum(sum(core) for core in cores),
            available=unused + time.process_time() + children,
        )


def _offline() -> list[int]:
    offline = []
    for switch in CPU_FOLDER.glob("cpu[0-9]*/online"):
        with suppress(OSError):
            if switch.read_text().strip() == "0":
                offline.append(int(switch.parent.name.removeprefix("cpu")))
    return offline
