"""Lets the reference's state move on its own through the recorded steps."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from epochbench.worker import loading
from epochbench.worker.verify import tolerance
from epochbench.worker.verify.replay import joining
from epochbench.worker.verify.replay.recording import Pass, Recording, Step
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.state import Variables, generators_in, values


class CannotFollowError(Exception):
    """One process cannot take the steps. All ranks raise this together."""


@dataclass(frozen=True)
class Course:
    """The state after each step, as the next one reads it, with the weights that it edited."""

    after: list[Variables]
    before_pass: list[list[Variables]]  # for each step, and each of its passes
    at_update: dict[int, Variables]  # by the step's number, as `after_step` finds it


class OneProcess:
    """The weights are the engine's, so that only the state can part from the ranks'."""

    def __init__(self, reference: Reference, recording: Recording, start: Variables) -> None:
        self._reference, self._recording, self._start = reference, recording, start

    def follow(
        self, steps: Sequence[Step], passes_of: Callable[[Step], list[Pass]], repeat: int = 0
    ) -> Course:
        """The last of `steps` only reads the state. A `repeat` draws and rounds otherwise."""
        reference = self._reference
        own_generators = generators_in(reference.state.copy()) if repeat else {}
        reference.reset(self._start | own_generators)
        course = Course([], [], {})
        edited: Variables = {}
        for step in steps:
            passes = passes_of(step)
            with self._together():
                passes = self._read(passes, repeat)
                if reference.workload.schedule and step.epochs_done is not None:
                    # It may leave the progress in a variable for the loss.
                    reference.workload.schedule(step.epochs_done, reference.case.epochs)
            if step is not steps[0]:
                course.after.append(reference.state.copy() | edited)
            if step is steps[-1]:
                course.before_pass.append([reference.state.copy() | edited] * len(passes))
                break
            reference.load(self._recording.weights_before(step), jitter=repeat)
            with self._together():
                before = self._run(step, passes, repeat)
            course.before_pass.append([state | edited for state in before])
            edited = reference.copy_weights(self._recording.first_pass.edited_weights)
            if reference.workload.after_step and step.epochs_done is not None:
                course.at_update[step.number] = reference.state.copy()
                reference.load(step.updated, jitter=repeat)
                with self._together():
                    reference.after_step(step)
        return course

    def _read(self, passes: list[Pass], repeat: int) -> list[Pass]:
        """The data set and `collate` may count what they read, so a joined batch is read too."""
        reference = self._reference
        loading.seed_everything(passes[0].seed + repeat)
        if reference.batches.dataset is not None:
            for part in passes:
                if part.batch is not None:
                    reference.fetch(part.indices)
        complete = joining.with_batches(reference, passes)
        if complete is None:
            raise ValueError("the stream's batches have other shapes on each rank")
        return [replace(part, state=None) for part in complete]

    def _run(self, step: Step, passes: list[Pass], repeat: int) -> list[Variables]:
        before = []
        for part in passes:
            before.append(self._reference.state.copy())
            with joining.batch_norm_as_on_the_ranks(self._reference, self._recording, part):
                self._reference.run_alone(step, [part], reseed=repeat)
        return before

    @contextmanager
    def _together(self) -> Iterator[None]:
        failure = None
        try:
            yield
        except Exception as error:
            failure = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        failure = self._reference.group.first(failure)
        if failure:
            raise CannotFollowError(failure)


class Distance:
    """Between two courses of the state, for each variable, over all steps."""

    def __init__(self, reference: Reference, start: Variables) -> None:
        self._tolerance, self._start = reference.tolerance, start
        self._in_bf16 = reference.model.in_bf16

    def between(self, name: str, own: Iterable[Variables], other: Iterable[Variables]) -> float:
        pairs = zip(own, other, strict=False)
        return math.hypot(*(gap(first.get(name), second.get(name)) for first, second in pairs))

    def allowed(self, name: str, expected: Iterable[Variables]) -> float:
        """A share of how far it has moved, and the last bits of its values. 0 for whole numbers."""
        parts = []
        for variables in expected:
            value = variables.get(name)
            floats = [tensor for tensor in values.tensors(value) if tolerance.epsilon(tensor.dtype)]
            if floats:
                size = math.hypot(*map(_norm, floats))
                epsilons = [tolerance.epsilon(tensor.dtype) for tensor in floats]
                last_bits = max(*epsilons, 1e-6, self._in_bf16 * self._tolerance.rounding)
                moved = min(size, gap(self._start.get(name), value))
                parts.append(self._tolerance.state * moved + last_bits * size)
        return math.hypot(*parts)

    def differs(self, name: str, own: Sequence[Variables], expected: Sequence[Variables]) -> bool:
        return self.between(name, own, expected) > self.allowed(name, expected[: len(own)])


def gap(first: Any, second: Any) -> float:
    """The norm of two values' difference. It is infinite if they are not alike in form."""
    if first is second or values.digest(first) == values.digest(second):
        return 0
    own, other = values.tensors(first), values.tensors(second)
    if not own or [tensor.shape for tensor in own] != [tensor.shape for tensor in other]:
        return math.inf
    pairs = zip(map(_in_double, own), map(_in_double, other), strict=True)
    return math.hypot(*(_norm(left - right) for left, right in pairs))


def _in_double(tensor: Tensor) -> Tensor:
    return tensor.to_dense().to(torch.promote_types(tensor.dtype, torch.float64))


def _norm(tensor: Tensor) -> float:
    return float(_in_double(tensor).abs().nan_to_num(0, 0, 0).norm())
