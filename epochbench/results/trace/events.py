"""Streams a PyTorch trace, and keeps two numbers of each event that a breakdown needs."""

import codecs
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal

import ijson
import numpy as np

from epochbench import files, text
from epochbench.errors import InputError

Kind = Literal["compute", "communication", "copy", "data", "step"]

_HEAD_BYTES = 2**16
_MEANT_FOR_CUDA = re.compile(rb'"deviceProperties"\s*:\s*\[\s*\{|"backend"\s*:\s*"nccl"')
_COPIES = {"gpu_memcpy", "gpu_memset", "memcpy", "memset"}  # the last two are older names
_LABELS = {"user_annotation", "cpu_op", "operator", "cpu functions"}
_HOST = {*_LABELS, "python_function", "trace", "overhead", "fwdbwd", "external_correlation", "none"}
_CUDA = {"cuda_runtime", "cuda_driver", "runtime", "gpu_user_annotation"}
_OTHER_RUNTIME = re.compile(r"(xpu|mtia|hpu|privateuse1|glow)_")
_COLLECTIVE = re.compile(
    r"[nr]ccl|mscc|nvshmem|deep_ep|userbuffers|multimem|cross_device_reduce|^barrier_kernel"
    r"|(?<!sm)all_?(reduce|gather|to_?all|2all)|reduce_?scatter"
)
_DAY_US, _SECOND_US = 86_400e6, 1e6
_LATEST_US = 1e16  # centuries after 1970


class Intervals:
    def __init__(self) -> None:
        self.starts, self.ends = array("d"), array("d")

    def add(self, start: float, end: float) -> None:
        self.starts.append(start)
        self.ends.append(end)


Timeline = defaultdict[Kind, Intervals]


class Events:
    def __init__(self, path: Path) -> None:
        self.host: Timeline = defaultdict(Intervals)
        self.gpus: defaultdict[str, Timeline] = defaultdict(partial(defaultdict, Intervals))
        self.categories: set[str] = set()
        self.count = self.dropped = 0
        self._origin: Decimal | int | None = None
        at_zero: list[tuple[Intervals, float]] = []
        for event in _events(path):
            if (intervals := self._place_of(event)) is None:
                continue
            start, length = _number(event, "ts", path), _number(event, "dur", path)
            self.count += 1
            if not (0 <= length <= _DAY_US and -_LATEST_US < start < _LATEST_US):
                self.dropped += 1
            elif start == 0:
                at_zero.append((intervals, float(length)))
            else:
                # A float cannot hold microseconds since 1970 to the nanosecond.
                self._origin = origin = self._origin or start
                intervals.add(float(start - origin), float(start - origin + length))
        self._drop_strays()
        self._admit(at_zero)

    @property
    def used_cuda(self) -> bool:
        return bool(self.gpus or self.categories & _CUDA)

    @property
    def foreign(self) -> list[str]:
        """The categories that show an accelerator which is no CUDA GPU."""
        if self.used_cuda:
            return sorted(filter(_OTHER_RUNTIME.match, self.categories))
        return sorted(self.categories - _HOST)

    def _place_of(self, event: dict[str, Any]) -> Intervals | None:
        name, pid = str(event.get("name")), event.get("pid")
        # torch.autograd.profiler's old format has no categories, and names its processes.
        category = str(event.get("cat") or (pid if str(pid).endswith(" functions") else None))
        self.categories.add(category := category.lower())
        if name.startswith("nccl:"):
            self.categories.add("cuda_runtime")
        if category == "kernel" or category in _COPIES:
            details = event.get("args")
            gpu = self.gpus[str(details.get("device", pid) if isinstance(details, dict) else pid)]
            return gpu["copy" if category in _COPIES else _kernel_kind(name)]
        kind = _host_kind(name) if category in _LABELS else None
        return self.host[kind] if kind else None

    def _filled(self) -> list[Intervals]:
        timelines = self.host, *self.gpus.values()
        return [one for timeline in timelines for one in timeline.values() if one.starts]

    def _drop_strays(self) -> None:
        """Those over a day from the median. The profiler gives some events a wrong clock."""
        stride, filled = 1 + self.count // 10_000, self._filled()
        sample = sorted(start for one in filled for start in one.starts[::stride])
        for one in filled:
            starts, middle = np.frombuffer(one.starts), sample[len(sample) // 2]
            is_near = (starts >= middle - _DAY_US) & (starts <= middle + _DAY_US)
            if strays := len(starts) - int(is_near.sum()):
                self.dropped += strays
                one.starts = array("d", starts[is_near].tobytes())
                one.ends = array("d", np.frombuffer(one.ends)[is_near].tobytes())

    def _admit(self, at_zero: list[tuple[Intervals, float]]) -> None:
        """A time of 0 is the start of a trace that counts from there, or else a missing time."""
        zero, filled = -float(self._origin or 0), self._filled()
        first, last = extent(*filled) if filled and at_zero else (zero, zero)
        for intervals, length in at_zero:
            if first - zero - length <= max(_SECOND_US, last - first):
                intervals.add(zero, zero + length)
            else:
                self.dropped += 1


def extent(*groups: Intervals) -> tuple[float, float]:
    filled = [group for group in groups if group.starts]
    first = min(np.frombuffer(group.starts).min() for group in filled)
    return float(first), float(max(np.frombuffer(group.ends).max() for group in filled))


@lru_cache(maxsize=4096)
def _kernel_kind(name: str) -> Kind:
    """By the function's own name. Its template's arguments, and Triton's names, mention others."""
    function = re.split(r"[<(]", name.lower().replace("(anonymous namespace)::", ""))[0]
    function = function.removeprefix("void ")
    is_collective = _COLLECTIVE.search(function) and not function.startswith("triton_")
    return "communication" if is_collective else "compute"


def _host_kind(name: str) -> Kind | None:
    if name.startswith("aten::"):
        return "compute"
    if name.startswith(("gloo:", "mpi:", "ucc:", "oneccl_bindings_for_pytorch::")):
        return "communication"
    if name == "data" or name.startswith("enumerate(DataLoader)"):
        return "data"
    return "step" if name.startswith("ProfilerStep#") else None


def _number(event: dict[str, Any], key: str, path: Path) -> Decimal | int:
    value = event.get(key)
    if not isinstance(value, int | Decimal) or not -1e20 < value < 1e20:
        raise InputError(f"{path}: the event {event.get('name')!r} has {value!r} for its {key}.")
    return value


def _events(path: Path) -> Iterator[Any]:
    """The events that have a duration, after a made-up one if the header shows a CUDA run."""
    try:
        with files.unpacked(path) as file:
            head = codecs.EncodedFile(file, "utf-8", "utf-8-sig").read(_HEAD_BYTES)
            file.seek(0)
            if _MEANT_FOR_CUDA.search(head):
                yield {"cat": "cuda_runtime"}
            prefix = "item" if head.lstrip().startswith(b"[") else "traceEvents.item"
            for event in ijson.items(codecs.EncodedFile(file, "utf-8", "utf-8-sig"), prefix):
                if isinstance(event, dict) and event.get("ph") == "X":
                    yield event
    except (ijson.JSONError, EOFError, ValueError) as error:
        place = text.plain(" ".join(str(error).partition("(right here)")[0].split()))[:200]
        raise InputError(
            f"{path} is truncated, or is not a trace in Chrome's JSON format ({place}). torch "
            "writes such a file if a label or a source file has a quote in its name."
        ) from error
