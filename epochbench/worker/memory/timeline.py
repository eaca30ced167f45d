"""Notes when each tensor's memory is taken and freed, and what each collective sends."""

import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, get_args
from unittest.mock import patch

from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor

from epochbench.accelerator import torch_private
from epochbench.engines.footprint import Kind, Parts, Phase
from epochbench.plan.traffic import ring_share

KINDS: tuple[Kind, ...] = get_args(Kind)

# In a ring, bytes sent = trips * size * (ranks - 1) / ranks. The keys occur in operators' names.
_TRIPS = {"allreduce": 2, "all_reduce": 2, "gather": 1, "reduce_scatter": 1, "all_to_all": 1}


@dataclass
class _Allocation:
    kind: Kind
    size: int = 0


@dataclass
class Segment:
    """From one gradient to the next. A step has the same segments at every batch size."""

    phase: Phase
    start: int  # an index into the timeline's changes


class Timeline(torch_private.TorchDispatchMode):
    """A tensor may be labelled with its kind later. The label then holds for its whole life."""

    def __init__(self, tick: Callable[[], None]) -> None:
        super().__init__()
        self.segments: list[Segment] = []
        self.sent_bytes = 0.0
        self._tick = tick
        self._alive: dict[int, _Allocation] = {}
        self._changes: list[tuple[_Allocation, int]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        resize = UntypedStorage.resize_

        def resize_and_note(storage: UntypedStorage, size: int) -> UntypedStorage:
            resize(storage, size)  # this is how FSDP gathers and frees its whole weights
            self._note(storage).kind = "buffers"
            return storage

        with patch.object(UntypedStorage, "resize_", resize_and_note), self:
            yield

    def begin(self, phase: Phase) -> None:
        self.segments.append(Segment(phase, len(self._changes)))

    def label(self, kind: Kind, tensors: Iterable[object]) -> None:
        for tensor in tensors:
            if isinstance(tensor, Tensor):
                for part in torch_private.dense_parts(torch_private.local(tensor)):
                    self._note(part.untyped_storage()).kind = kind

    def peaks(self, segments: slice, adjust: Callable[[Phase, Parts], Parts]) -> list[Parts]:
        """Each segment's peak. Optimizer state counts from the start, as it does in later steps."""
        held: Counter[Kind] = Counter()
        held["optimizer_state"] = sum(
            allocation.size
            for allocation in self._alive.values()
            if allocation.kind == "optimizer_state"
        )
        changes = iter(self._changes)
        peaks = []
        ends = [*(segment.start for segment in self.segments), len(self._changes)]
        phases: list[Phase] = ["passes", *(segment.phase for segment in self.segments)]
        for phase, (start, end) in zip(phases, itertools.pairwise([0, *ends]), strict=True):
            moments = [adjust(phase, {kind: held[kind] for kind in KINDS})]
            for allocation, change in itertools.islice(changes, end - start):
                if allocation.kind != "optimizer_state":
                    held[allocation.kind] += change
                    moments.append(adjust(phase, {kind: held[kind] for kind in KINDS}))
            peaks.append(max(moments, key=total))
        return peaks[1:][segments]  # the first is of the set-up, before any segment

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor calls again with this rank's shard
        outputs = func(*args, **(kwargs or {}))
        if func.namespace == "prim" or torch_private.is_planning():
            return outputs
        self._tick()
        if func.__name__.startswith("wait_tensor"):
            return args[0]  # as the real operator does
        for tensor in torch_private.tree_leaves(outputs):
            if isinstance(tensor, Tensor):
                for part in torch_private.dense_parts(tensor):
                    self._note(part.untyped_storage())
        if "c10d" in func.namespace:
            self._note_collective(func, args, outputs)
        return outputs

    def _note(self, storage: UntypedStorage) -> _Allocation:
        key = id(storage)
        if key not in self._alive:
            in_passes = self.segments and self.segments[-1].phase == "passes"
            self._alive[key] = _Allocation("activations" if in_passes else "buffers")
            weakref.finalize(storage, lambda: self._resize(self._alive.pop(key), 0))
        allocation = self._alive[key]
        self._resize(allocation, storage.nbytes())
        return allocation

    def _resize(self, allocation: _Allocation, size: int) -> None:
        if size != allocation.size:
            self._changes.append((allocation, size - allocation.size))
            allocation.size = size

    def _note_collective(self, func: Any, args: Any, outputs: Any) -> None:
        trips = next((trips for name, trips in _TRIPS.items() if name in func.__name__), 0)
        if not trips:
            return
        named = torch_private.arguments_of(func, args)
        ranks = torch_private.group_size(named.get("process_group", named.get("group_name")))
        leaves = torch_private.tree_leaves([args, outputs])
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        size = max(tensor.nbytes for tensor in tensors)
        self.sent_bytes += trips * size * ring_share(ranks)
        if func.namespace == "c10d":  # FSDP's. A tensor-parallel collective is on activations
            self.label("buffers", tensors)


def total(parts: Parts) -> float:
    return sum(parts.values())
