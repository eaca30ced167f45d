"""Finds out whether variables feed the loss, by taking the same step with other values of them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from epochbench.worker import fingerprint, loading
from epochbench.worker.data import identity
from epochbench.worker.verify.replay.recording import Pass, Step
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.state import Variables, changed, only, values
from epochbench.worker.verify.state.values import TensorCopy

FAR = 2**20  # times as many steps as were taken

# The two trials run the same kernels on the same numbers, so little rounding comes between them.
_TOLERANCE = 1e-5
_TIMES_NOISE = 5


class Trials:
    """Each rank makes its own, with no collective. They start from the reference's weights."""

    def __init__(
        self, reference: Reference, step: Step, passes: Sequence[Pass], edited: Iterable[str]
    ) -> None:
        self._reference, self._step = reference, step
        self._passes = [replace(passes[0], state=None)]
        self._weights = reference.copy_weights(
            reference.weights if reference.workload.after_step else edited
        )
        self._known: list[tuple[Variables, list[Tensor]]] = []

    def differ(self, expected: Variables, other: Variables) -> bool:
        """Both are whole copies of the state. An exception of the workload's is passed on."""
        first, second = self._known_outcome(expected), self._known_outcome(other)
        if _are_close(first, second, [0.0] * len(first)):
            return False
        # Kernels that do not repeat themselves, or a generator that is out of reach
        noise = [_gap(*pair) for pair in zip(first, self._outcome(expected), strict=True)]
        return not _are_close(first, second, noise)

    def may_differ(self, expected: Variables, other: Variables) -> bool:
        """A workload that raises with other values has read them."""
        try:
            return self.differ(expected, other)
        except Exception:
            return True

    def surely_differ(self, expected: Variables, other: Variables) -> bool:
        """A value that was made up may be out of range, which shows nothing."""
        try:
            return self.differ(expected, other)
        except Exception:
            return False

    def _known_outcome(self, variables: Variables) -> list[Tensor]:
        for known, outcome in self._known:
            if known is variables:
                return outcome
        self._known.append((variables, self._outcome(variables)))
        return self._known[-1][1]

    def _outcome(self, variables: Variables) -> list[Tensor]:
        """The batch, the schedule, the loss and the gradient."""
        reference, step, parts = self._reference, self._step, []
        reference.put_weights(self._weights)
        reference.reset(variables)
        if reference.batches.dataset is not None:
            loading.seed_everything(0)
            batch = reference.fetch(self._passes[0].indices)
            parts.append(torch.tensor(identity.signature_of(batch)))
        outcomes = [reference.run_alone(step, self._passes)]
        if reference.workload.after_step:  # what it does shows in the pass that follows it
            reference.after_step(step)
            outcomes.append(reference.run_alone(step, self._passes))
        for outcome in outcomes:
            parts += [torch.tensor(outcome.loss), outcome.gradient.rows]
        schedule = fingerprint.sampled_schedule(reference.workload, reference.case.epochs)
        return [*parts, torch.tensor(list(map(float, schedule)))]


def _gap(first: Tensor, second: Tensor) -> float:
    if first.shape != second.shape or not first.isfinite().equal(second.isfinite()):
        return torch.inf
    return float((first - second).nan_to_num(0).norm())


def _are_close(first: list[Tensor], second: list[Tensor], noise: list[float]) -> bool:
    return all(
        _gap(own, other) <= _TOLERANCE * own.nan_to_num(0, 0, 0).norm() + _TIMES_NOISE * own_noise
        for own, other, own_noise in zip(first, second, noise, strict=True)
    )


def is_counter(value: Any) -> bool:
    """A number, or a container of numbers."""
    numbers = _numbers(value)
    return bool(numbers) and all(number is not None for number in numbers)


def extrapolated(start: Variables, now: Variables, names: Iterable[str], times: int) -> Variables:
    """`now`, with these counters `times` as far from their `start`."""
    return now | {name: _extrapolated(start.get(name), now[name], times) for name in names}


def _extrapolated(start: Any, now: Any, times: int) -> Any:
    origins = _numbers(start)
    if len(origins) != len(_numbers(now)):
        origins = []
    remaining = iter(origins)

    def further(leaf: Any) -> Any:
        origin = next(remaining, None) or 0
        number = origin + (_numbers(leaf)[0] - origin) * times  # type: ignore[operator]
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


def disturbed(start: Variables, now: Variables, names: Iterable[str]) -> Variables:
    """`now`, with these variables far from any value that they have had."""
    present = [name for name in names if name in now]
    counters = [name for name in changed(start, only(now, present)) if is_counter(now.get(name))]
    others = {n: values.mapped(_disturbed, now[n]) for n in present if n not in counters}
    return extrapolated(start, now, counters, FAR) | others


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
