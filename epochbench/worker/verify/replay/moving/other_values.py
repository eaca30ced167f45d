"""Makes up values for the trials: a counter's later in the run, and others far from their own."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epochbench.worker.verify.state import Variables, changed, only, values
from epochbench.worker.verify.state.values import TensorCopy


def is_counter(value: Any) -> bool:
    """A number, or a container of numbers."""
    numbers = _numbers(value)
    return bool(numbers) and all(number is not None for number in numbers)


def is_filling(early: Any, late: Any) -> bool:
    """Whether it has grown, or is a table of whole numbers of which none has fallen."""
    before, after = values.tensors(early), values.tensors(late)
    if sum(map(Tensor.numel, after)) > sum(map(Tensor.numel, before)):
        return True
    pairs = zip(before, after, strict=False)
    return any(_are_counts(*pair) for pair in pairs)


def _are_counts(early: Tensor, late: Tensor) -> bool:
    is_table = late.layout == torch.strided and late.numel() > 1 and early.shape == late.shape
    if not is_table or late.is_floating_point() or late.is_complex():
        return False
    return bool((late >= early).all() and (late > early).any())


def extrapolated(start: Variables, now: Variables, names: Iterable[str], times: float) -> Variables:
    """`now`, with these counters `times` as far from their `start`."""
    return now | {name: _extrapolated(start.get(name), now[name], times) for name in names}


def _extrapolated(start: Any, now: Any, times: float) -> Any:
    origins = _numbers(start)
    if len(origins) != len(_numbers(now)):
        origins = []
    remaining = iter(origins)

    def further(leaf: Any) -> Any:
        origin = next(remaining, None) or 0
        (own,) = _numbers(leaf)
        assert own is not None
        number = type(own)(origin + (own - origin) * times)
        if isinstance(leaf, TensorCopy):
            further_on = torch.tensor(number).to(leaf.on_host).view_as(leaf.on_host)
            return replace(leaf, on_host=further_on)
        return np.full_like(leaf, number) if isinstance(leaf, np.ndarray) else number

    return values.mapped(further, now)


def _numbers(value: Any) -> list[float | None]:
    """One for each leaf. It is None unless the leaf is a single number."""
    found: list[float | None] = []

    def note(leaf: Any) -> Any:
        tensor = values.as_tensor(leaf)
        is_number = tensor is not None and tensor.numel() == 1 and tensor.dtype != torch.bool
        found.append(tensor.item() if tensor is not None and is_number else None)
        return leaf

    values.mapped(note, value)
    return found


def counts_calls(start: Any, now: Any, most: int) -> bool:
    """Whether it is a whole number that has moved by less than `most`."""
    numbers = _numbers(now)
    origins = _numbers(start) if len(_numbers(start)) == len(numbers) else [0] * len(numbers)
    pairs = zip(origins, numbers, strict=True)
    return all(isinstance(own, int) and abs(own - (origin or 0)) < most for origin, own in pairs)


def disturbed(start: Variables, now: Variables, names: Iterable[str], times: float) -> Variables:
    """`now`, with these variables changed. Counters are extrapolated."""
    present = [name for name in names if name in now]
    counters = [name for name in changed(start, only(now, present)) if is_counter(now.get(name))]
    others = {n: values.mapped(_disturbed, now[n]) for n in present if n not in counters}
    return extrapolated(start, now, counters, times) | others


def _disturbed(leaf: Any) -> Any:
    if isinstance(leaf, TensorCopy):
        return replace(leaf, on_host=_disturbed_tensor(leaf.on_host))
    if isinstance(leaf, np.ndarray):
        return _disturbed_tensor(torch.from_numpy(leaf)).numpy()
    if isinstance(leaf, bool):
        return not leaf
    if isinstance(leaf, int):
        return leaf + 1
    return 1.5 * leaf + 0.37 if isinstance(leaf, float) else leaf


def _disturbed_tensor(tensor: Tensor) -> Tensor:
    if tensor.layout != torch.strided:
        return 2 * tensor
    if tensor.dtype == torch.bool:
        return ~tensor
    # Whole numbers may be indices, and one far out of range would end a GPU's context.
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return torch.where(tensor == 0, 1, tensor // 2)
    # Not alike for all elements, as a softmax or a norm would cancel that.
    shifts = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))
    return (1.5 * tensor + shifts).to(tensor.dtype)
