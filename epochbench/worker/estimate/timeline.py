"""Notes when each tensor's memory is taken and freed, and the work that is done in between."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, UntypedStorage

from epochbench.accelerator import torch_private
from epochbench.worker.estimate import work
from epochbench.worker.estimate.values import Values, tensors_in

# What tensor parallelism does to a tensor. The first two are weights, and their copies.
Split = Literal["colwise", "rowwise", "split"]

_LINEAR = torch.ops.aten.mm.default, torch.ops.aten.addmm.default


@dataclass
class Allocation:
    # It may be given later, and then holds for the allocation's whole life.
    kind: Literal["activation", "gradient", "lasting"] = "activation"
    split: Split | None = None
    size: int = 0


@dataclass
class Stretch:
    """It ends after a matrix product, or where `Timeline.enter` is called."""

    place: Any
    changes: list[tuple[Allocation, int]] = field(default_factory=list)
    work: Counter[str] = field(default_factory=Counter)  # by the names in `Moments`


class Timeline(torch_private.TorchDispatchMode):
    def __init__(self, values: Values, tick: Callable[[], None], *, is_causal: bool) -> None:
        super().__init__()
        self.stretches = [Stretch(place=None)]
        self._values = values
        self._tick = tick
        self._attention_share = 0.5 if is_causal else 1  # the kernel skips what is masked
        self._alive: dict[int, Allocation] = {}

    def enter(self, place: Any) -> None:
        self.stretches.append(Stretch(place))

    def allocations(self, tensors: Iterable[Tensor]) -> list[Allocation]:
        parts = (part for tensor in tensors for part in torch_private.dense_parts(tensor))
        return [self._allocation(part.untyped_storage()) for part in parts]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs)
        self._tick()
        inputs = tensors_in(args, kwargs)
        outputs = self._values.call(func, args, kwargs, inputs)
        if func.is_view:
            return outputs
        results = tensors_in(outputs)
        stretch = self.stretches[-1]
        stretch.work["operators"] += 1
        split, is_partial_sum = self._split_of_result(func, inputs)
        for allocation in self.allocations(results):
            allocation.split = allocation.split or split
        if is_partial_sum:
            stretch.work["reduced_bytes"] += results[0].nbytes
        flops = work.flops(func, args, kwargs, outputs)
        if flops:
            self._end_product(func, flops, inputs, results)
        return outputs

    def _end_product(
        self, func: Any, flops: float, inputs: list[Tensor], results: list[Tensor]
    ) -> None:
        stretch = self.stretches[-1]
        operands = [*inputs, *results]
        if func.overloadpacket in work.ATTENTION:
            stretch.work["attention_flops"] += round(flops * self._attention_share)
            # A mask is small beside the scores, and is not read between two products.
            operands = [tensor for tensor in operands if tensor.size(-1) == inputs[0].size(-1)]
        else:
            stretch.work["half_flops" if inputs[0].itemsize == 2 else "full_flops"] += round(flops)
        stretch.work["operand_bytes"] += sum(tensor.nbytes for tensor in operands)
        self.enter(stretch.place)

    def _split_of_result(self, func: Any, inputs: list[Tensor]) -> tuple[Split | None, bool]:
        """Also whether each rank would have only a part of a sum, which is then all-reduced."""
        splits = [allocation.split for allocation in self.allocations(inputs)]
        if func in _LINEAR and splits[-1] in ("colwise", "rowwise"):
            is_forward = inputs[-1].stride(0) == 1  # x @ weight.T, and not gradient @ weight
            has_split_result = (splits[-1] == "colwise") == is_forward
            return ("split", False) if has_split_result else (None, True)
        return next(filter(None, splits), None), False

    def _allocation(self, storage: UntypedStorage) -> Allocation:
        key = id(storage)
        if key not in self._alive:
            self._alive[key] = Allocation()
            self._resize(self._alive[key], storage.nbytes())
            weakref.finalize(storage, lambda: self._resize(self._alive.pop(key), 0))
        return self._alive[key]

    def _resize(self, allocation: Allocation, size: int) -> None:
        self.stretches[-1].changes.append((allocation, size - allocation.size))
        allocation.size = size
