"""Finds out whether variables feed the loss, by taking the same step with other values of them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from epochbench.worker import fingerprint, loading
from epochbench.worker.data import identity
from epochbench.worker.verify import signatures
from epochbench.worker.verify.replay.moving import peers
from epochbench.worker.verify.replay.recording import Pass, Step
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.state import Variables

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
        if len(first) != len(second):
            return True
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

    def reader_knows_the_ranks(self, expected: Variables, other: Variables) -> bool:
        """Whether the code through which the two differ also depends on the other ranks."""
        try:
            of_expected = self._pass_from(expected)
            with peers.watching() as in_pass:
                of_other = self._pass_from(other)
            with peers.watching() as in_after_step:
                self._reference.after_step(self._step)
        except Exception:
            return False
        shows_in_pass = not _are_close(of_expected, of_other, [0.0] * len(of_other))
        return in_pass.was_seen or (in_after_step.was_seen and not shows_in_pass)

    def _known_outcome(self, variables: Variables) -> list[Tensor]:
        for known, outcome in self._known:
            if known is variables:
                return outcome
        self._known.append((variables, self._outcome(variables)))
        return self._known[-1][1]

    def _outcome(self, variables: Variables) -> list[Tensor]:
        """The batch, the schedule, the loss and the gradient."""
        reference, parts = self._reference, self._pass_from(variables)
        if reference.workload.after_step:
            with peers.watching() as dependence:
                reference.after_step(self._step)
            if dependence.was_seen:
                # It may add up what each rank has collected. The variables that it then writes
                # are compared once they move, so only what it does to the weights counts here.
                parts += [torch.tensor(signatures.of(w)) for w in reference.weights.values()]
            else:  # what it does shows in the pass that follows it
                parts += self._pass()
        schedule = fingerprint.sampled_schedule(reference.workload, reference.case.epochs)
        return [*parts, torch.tensor(list(map(float, schedule)))]

    def _pass_from(self, variables: Variables) -> list[Tensor]:
        reference, parts = self._reference, []
        reference.put_weights(self._weights)
        reference.reset(variables)
        if reference.batches.dataset is not None:
            loading.seed_everything(0)
            batch = reference.fetch(self._passes[0].indices)
            parts.append(torch.tensor(identity.signature_of(batch)))
        return [*parts, *self._pass()]

    def _pass(self) -> list[Tensor]:
        outcome = self._reference.run_alone(self._step, self._passes)
        return [torch.tensor(outcome.loss), outcome.gradient.rows]


def _gap(first: Tensor, second: Tensor) -> float:
    if first.shape != second.shape or not first.isfinite().equal(second.isfinite()):
        return torch.inf
    return float((first - second).nan_to_num(0).norm())


def _are_close(first: list[Tensor], second: list[Tensor], noise: list[float]) -> bool:
    return all(
        _gap(own, other) <= _TOLERANCE * own.nan_to_num(0, 0, 0).norm() + _TIMES_NOISE * own_noise
        for own, other, own_noise in zip(first, second, noise, strict=True)
    )
