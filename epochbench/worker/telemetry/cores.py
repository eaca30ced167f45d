"""The cores that this process may use, and how much of them others take."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

_TICK_SECONDS = 1 / os.sysconf("SC_CLK_TCK")


def usable() -> tuple[int, ...]:
    """By socket and physical core, so that a run of them shares its caches with no other run."""

    def position(core: int) -> tuple[int, ...]:
        folder = Path(f"/sys/devices/system/cpu/cpu{core}/topology")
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


class OtherLoad:
    """Measures what other processes, and other guests of a hypervisor, take of a rank's cores."""

    def __init__(self, cores: Sequence[int], needed: int) -> None:
        self._names = {f"cpu{core}" for core in cores}
        self._needed = min(needed, len(cores))
        self._taken = self._wanted = 0.0

    @contextmanager
    def window(self) -> Iterator[None]:
        before = self._read()
        yield
        wall, counted, innocent = (
            now - then for now, then in zip(self._read(), before, strict=True)
        )
        if counted:  # some sandboxes count nothing
            # Others are welcome to the spare cores. The kernel rounds each core to a tick.
            rounding = len(self._names) * _TICK_SECONDS
            self._taken += max(0, self._needed * wall - innocent - rounding)
            self._wanted += self._needed * wall

    def share(self) -> float | None:
        return min(1, self._taken / self._wanted) if self._wanted else None

    def _read(self) -> tuple[float, float, float]:
        """Seconds: on the wall, counted for these cores at all, and counted for no stranger."""
        own = psutil.Process()
        workers = sum(own.cpu_times()[2:4])  # those that have ended
        for child in own.children(recursive=True):
            with suppress(psutil.Error):
                workers += sum(child.cpu_times()[:4])
        rows = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
        ticks = [list(map(int, row[1:])) for row in rows if row[0] in self._names]
        # The fields are idle, iowait, irq and softirq. The last is mostly the rank's own traffic.
        unused = sum(sum(row[3:7]) for row in ticks) * _TICK_SECONDS
        counted = sum(map(sum, ticks)) * _TICK_SECONDS
        return time.monotonic(), counted, unused + time.process_time() + workers
