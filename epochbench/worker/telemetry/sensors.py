"""Reads GPUs through NVML and CPU packages through RAPL, during timed epochs only."""

import os
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import pynvml

from epochbench.results.telemetry import Sensor

POWERCAP = Path("/sys/class/powercap")
_SAMPLE_SECONDS = 0.1
_JOULES_PER_WH = 3600

# nvml.h's clock event reasons, less those that are a setting or idleness.
_THROTTLING = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "thermal",
    0x40: "hardware thermal",
    0x80: "power brake",
}

# What tells a slow card from its peers. Idle cards lower their clocks and their PCIe link.
_STATE: dict[str, Callable[[Any], str]] = {
    "SM clock": lambda card: _clock(card, pynvml.NVML_CLOCK_SM),
    "memory clock": lambda card: _clock(card, pynvml.NVML_CLOCK_MEM),
    "temperature": lambda card: (
        f"{_newest('TemperatureV', 'Temperature', card, pynvml.NVML_TEMPERATURE_GPU)} C"
    ),
    "power limit": lambda card: f"{pynvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1e3:.0f} W",
    "PCIe link": lambda card: (
        f"gen {pynvml.nvmlDeviceGetCurrPcieLinkGeneration(card)} "
        f"x{pynvml.nvmlDeviceGetCurrPcieLinkWidth(card)}"
    ),
}


class Sensors:
    def __init__(self, gpu_uuids: Sequence[str], *, cpu_packages: bool) -> None:
        self._gpus = [_Gpu(uuid) for uuid in gpu_uuids]
        self._sources: list[_Gpu | _Package] = [*self._gpus]
        if cpu_packages:
            self._sources += _readable_packages()

    @contextmanager
    def window(self) -> Iterator[None]:
        """Sample on a thread of its own. The first and last readings fall outside the clock."""
        closed = threading.Event()

        def keep_sampling() -> None:
            while self._sources and not closed.wait(_SAMPLE_SECONDS):
                self._sample(opens_window=False)

        self._sample(opens_window=True)
        thread = threading.Thread(target=keep_sampling, daemon=True)
        thread.start()
        try:
            yield
        finally:
            closed.set()
            thread.join()
        self._sample(opens_window=False)
        for gpu in self._gpus:
            gpu.note_state()

    def summaries(self) -> tuple[Sensor, ...]:
        return tuple(source.summary() for source in self._sources)

    def _sample(self, *, opens_window: bool) -> None:
        for source in self._sources:
            source.sample(opens_window=opens_window)


class _Gpu:
    def __init__(self, uuid: str) -> None:
        self._uuid = uuid
        self._failures: dict[str, str] = {}
        self._last: dict[str, tuple[float, float]] = {}  # each reading's time and value
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._throttle_bits = 0
        self._state: dict[str, str] = {}
        self._other_processes: int | None = None
        self._other_utilisation: list[float] = []
        self._opened_us = 0
        self._readers: dict[str, Callable[[Any], float]] = {
            "utilisation": lambda card: pynvml.nvmlDeviceGetUtilizationRates(card).gpu,
            "power": lambda card: pynvml.nvmlDeviceGetPowerUsage(card) / 1e3,
            "energy": lambda card: pynvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1e3,
            "throttling": partial(
                _newest, "CurrentClocksEventReasons", "CurrentClocksThrottleReasons"
            ),
        }
        self._card = None
        try:
            self._card = _find(uuid)
        except (pynvml.NVMLError, LookupError) as error:
            self._failures = dict.fromkeys(self._readers, f"NVML cannot read this GPU: {error}")

    def sample(self, *, opens_window: bool) -> None:
        if opens_window:
            self._opened_us = time.time_ns() // 1000
        for name in self._readers.keys() - self._failures.keys():
            try:
                value = self._readers[name](self._card)
            except pynvml.NVMLError as error:
                self._failures[name] = f"NVML gives no {name} for this GPU: {error}"
                continue
            now = time.monotonic()
            if name == "throttling":
                if not opens_window:
                    self._throttle_bits |= int(value)
            elif not opens_window:
                then, before = self._last[name]
                self._seconds[name] += now - then
                if name == "energy":  # a counter
                    self._sums[name] += value - before
                else:  # the trapezoid rule, over the real time between samples
                    self._sums[name] += (value + before) / 2 * (now - then)
            self._last[name] = now, value

    def note_state(self) -> None:
        """Once an epoch, the moment it ends: these calls are too slow to make during it."""
        if self._card is None:
            return
        for name, read in _STATE.items():
            with suppress(pynvml.NVMLError):
                self._state[name] = read(self._card)
        with suppress(pynvml.NVMLError):
            # Counted, because NVML's process ids are the host's and not a container's.
            others = len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._card)) - 1
            self._other_processes = max(others, self._other_processes or 0)
        with suppress(pynvml.NVMLError):
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._card, self._opened_us)
            self._other_utilisation.append(_used_by_others(samples))

    def summary(self) -> Sensor:
        failed = self._failures
        values: dict[str, Any] = {
            "state": self._state,
            "other_processes": self._other_processes,
            "other_utilisation_percent": max(self._other_utilisation, default=None),
        }
        reasons = {}

        if "utilisation" in failed:
            reasons["utilisation_percent"] = failed["utilisation"]
        else:
            values["utilisation_percent"] = self._sums["utilisation"] / self._seconds["utilisation"]

        # A counter that stood still has not been updated within so short a window.
        has_counter = "energy" not in failed and self._sums["energy"] > 0
        if has_counter or "power" not in failed:
            source = "energy" if has_counter else "power"
            values["energy_wh"] = self._sums[source] / _JOULES_PER_WH
            values["mean_power_watts"] = self._sums[source] / self._seconds[source]
            values["energy_method"] = "counter" if has_counter else "integrated power"
        else:
            reasons["energy_wh"] = failed["power"]
            reasons["mean_power_watts"] = failed["power"]

        if "throttling" in failed:
            reasons["throttling"] = failed["throttling"]
        else:
            values["throttling"] = [
                cause for bit, cause in _THROTTLING.items() if self._throttle_bits & bit
            ]
        return Sensor(
            kind="gpu", id=self._uuid, host=socket.gethostname(), null_reasons=reasons, **values
        )


def _used_by_others(samples: Sequence[Any]) -> float:
    """In percent. Only a process that ran kernels has samples."""
    by_process: defaultdict[int, list[int]] = defaultdict(list)
    for sample in samples:
        by_process[sample.pid].append(sample.smUtil)
    usage = {pid: fmean(percents) for pid, percents in by_process.items()}
    # In a container this process has another id. The least busy process then stands for it, which
    # hides no disturbance.
    own = usage.get(os.getpid(), min(usage.values(), default=0))
    return sum(usage.values()) - own


def _newest(new: str, old: str, *arguments: Any) -> Any:
    """Older drivers lack the new call, and CUDA 14 drops the old one."""
    for name in (new, old):
        with suppress(AttributeError, pynvml.NVMLError_FunctionNotFound):
            return getattr(pynvml, f"nvmlDeviceGet{name}")(*arguments)
    raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def _clock(card: Any, kind: int) -> str:
    now = pynvml.nvmlDeviceGetClockInfo(card, kind)
    most = pynvml.nvmlDeviceGetMaxClockInfo(card, kind)
    return f"{now} of {most} MHz"


def _find(uuid: str) -> Any:
    """By UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES."""
    pynvml.nvmlInit()
    with suppress(pynvml.NVMLError):
        pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        raise LookupError("it is a MIG slice, and the sensors belong to the whole card")
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")


class _Package:
    """A CPU socket's energy counter, which counts all that runs on it."""

    def __init__(self, zone: Path) -> None:
        self._zone = zone
        self._wraps_at = int((zone / "max_energy_range_uj").read_text())
        self._last = self._read()
        self._microjoules = 0
        self._seconds = 0.0

    def _read(self) -> tuple[float, int]:
        return time.monotonic(), int((self._zone / "energy_uj").read_text())

    def sample(self, *, opens_window: bool) -> None:
        then, before = self._last
        now, value = self._read()
        self._last = now, value
        if not opens_window:
            self._seconds += now - then
            self._microjoules += (value - before) % self._wraps_at

    def summary(self) -> Sensor:
        known: dict[str, Any] = {"kind": "cpu", "id": self._zone.name, "host": socket.gethostname()}
        if not self._microjoules:  # virtual machines show a counter that never moves
            return Sensor(**known, null_reasons={"energy_wh": "the RAPL counter stands still"})
        joules = self._microjoules / 1e6
        return Sensor(
            **known,
            energy_wh=joules / _JOULES_PER_WH,
            mean_power_watts=joules / self._seconds,
            energy_method="counter",
        )


def _readable_packages() -> list[_Package]:
    try:
        zones = sorted(POWERCAP.glob("intel-rapl:*"))
        packages = [zone for zone in zones if (zone / "name").read_text().startswith("package")]
        return [_Package(zone) for zone in packages]
    except (OSError, ValueError):  # since Linux 5.10, only root may read the counters by default
        return []
