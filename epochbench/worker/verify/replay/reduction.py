"""Finds a loss that is not a mean over samples. The replay cannot, as it splits as the ranks do."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from statistics import fmean

import torch
from torch import Tensor

from epochbench.results.findings import Cause, Finding, Findings
from epochbench.worker.data.sampling import Sampler
from epochbench.worker.verify.replay.recording import Recording
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.state import changed, generators_in, only

# A loss with noise of its own is measured a few times, and many times if it then looks suspect.
_ROUNDS = {1: 0, 2: 0, 4: 2, 32: 6}  # each with the standard errors that it must be off by


def check(reference: Reference, recording: Recording, findings: Findings) -> None:
    case, data = reference.case, reference.data
    # The samples in one forward pass.
    samples = case.global_batch // case.batch_parts
    in_baseline = case.baseline_pass or case.batch // case.grad_accum
    is_split_otherwise = samples != in_baseline
    baseline = case.baseline().with_batch(case.batch)
    order = Sampler(baseline, data.samples, 0, is_stream=data.is_stream).epoch(1).flatten()
    probes = [_Probe(reference, recording, order)]
    if recording.moved:  # a loss may read a count of samples before or after it adds its batch
        probes.append(_Probe(reference, recording, order, evens_counts=True))
    losses = None
    try:
        smallest = max(case.recipe.min_batch_size, 2, samples // 4)
        is_summed = all(probe.is_summed(smallest) for probe in probes)
        if is_split_otherwise and not is_summed:
            losses = probes[0].split(samples, in_baseline)
        if losses and not all(probe.split(samples, in_baseline) for probe in probes[1:]):
            losses = None
    except Exception as error:
        if is_split_otherwise:
            template = (
                "the loss cannot be tested for a sum, as it raises {error} on a batch of another "
                "size"
            )
            error_type = type(error).__name__
            findings.add(Finding.not_verified("fixed batch size", template, error=error_type))
        return
    if is_split_otherwise:  # else it can only give a remark
        findings.checks.append("loss reduction")
    if is_summed and is_split_otherwise:
        findings.add(_summed_loss(samples, in_baseline))
    elif is_summed:
        findings.remarks.append(
            "its loss is a sum over samples. That is right only while a pass holds as many as the "
            "baseline's"
        )
    elif losses and "whole batch" not in findings.checks:
        findings.loss_depends_on_split = True
        in_parts, as_a_whole = losses
        digits = max(4, 2 - math.floor(math.log10(abs(in_parts / as_a_whole - 1))))
        remark = (
            f"its loss depends on how the batch is split: {in_parts:.{digits}g} in passes of "
            f"{samples}, and {as_a_whole:.{digits}g} in the baseline's pass of {in_baseline}"
        )
        if reference.workload.tokens:
            remark += ". Check what `tokens` counts"
        findings.remarks.append(remark)


def _summed_loss(samples: int, in_baseline: int) -> Finding:
    template = 'a term follows their number, as with reduction="sum". Use the mean'
    return Finding.wrong(
        "summed loss",
        "the loss grows with the samples in a pass, which holds {samples} here and {in_baseline} "
        "in the baseline.",
        samples=samples,
        in_baseline=in_baseline,
    ).because(Cause.of("sum", template))


class _Probe:
    def __init__(
        self,
        reference: Reference,
        recording: Recording,
        order: Tensor,
        *,
        evens_counts: bool = False,
    ) -> None:
        """With `evens_counts`, a smaller batch follows a pass of as many samples as it lacks."""
        self._reference, self._order, self._evens_counts = reference, order, evens_counts
        # Every pass starts from these, so that only its samples and its noise part it from another.
        self._state = reference.state.copy()
        self._weights = reference.copy_weights(recording.first_pass.edited_weights)
        self._rounding = min(30 * reference.tolerance.rounding, 0.02)
        # Some models have no loss in eval mode, and some losses take gradients of their own.
        self._ways = list(itertools.product([False, True], repeat=2))

    def is_summed(self, samples: int) -> bool:
        """A sum grows in step with the copies of a batch, and a mean stays as it is."""
        first, second = self._order[torch.arange(2 * samples) % len(self._order)].chunk(2)

        loss_of = partial(self._loss, largest=4 * samples)

        def measure() -> list[float]:
            once, twice, four_times = (
                (loss_of(first.repeat(copies)) + loss_of(second.repeat(copies))) / 2
                for copies in (1, 2, 4)
            )
            # Pairs of samples, as in a contrastive loss, grow too. But they do not simply add.
            mixed = loss_of(torch.cat([first, second]))
            return [four_times - once, four_times - 3 * twice + 2 * once, mixed - twice, once]

        (growth, bend, pairing, loss), errors = self._significant(measure)
        slack = 4 * errors + self._rounding * abs(loss) / 10
        is_linear = abs(bend) <= 0.03 * abs(growth) + slack[1]
        adds_up = abs(pairing) <= 0.01 * abs(growth) + slack[2]
        is_pure = math.isclose(growth, 3 * loss, rel_tol=0.02)
        return bool(growth and is_linear and (adds_up or is_pure))

    def split(self, samples: int, whole: int) -> tuple[float, float] | None:
        """The mean loss of a batch's parts and its loss as a whole, if the two differ."""

        def measure(size: int) -> list[float]:
            parts = self._order[:size].split(samples)
            together = self._loss(self._order[:size], size)
            tokens = [(part, self._tokens(part)) for part in parts]
            counted = [(self._loss(part, size), count) for part, count in tokens if count]
            return [fmean(*zip(*counted, strict=True)) - together, together] if counted else [0, 0]

        # Two parts show it. Only the remark needs them all.
        (gap, together), _ = self._significant(lambda: measure(2 * samples))
        if gap and whole > 2 * samples:
            gap, together = measure(whole)
        return (together + gap, together) if gap and together else None

    def _significant(self, measure: Callable[[], list[float]]) -> tuple[list[float], Tensor]:
        """Means and their errors. The first is 0 unless it is clear of the last's noise."""
        rounds: list[list[float]] = []
        for count, errors_away in _ROUNDS.items():
            rounds += [measure() for _ in range(count - len(rounds))]
            table = torch.tensor(rounds, dtype=torch.float64)
            means = table.mean(0)
            errors = table.std(0, correction=int(count > 1)) / math.sqrt(count)
            if not abs(means[0]) > errors_away * errors[0] + self._rounding * abs(means[-1]):
                means[0] = 0
                break
            if count > 1 and not errors.any():
                break
        return means.tolist(), errors

    def _tokens(self, indices: Tensor) -> int:
        reference = self._reference
        return (
            int(reference.model.tokens(reference.fetch(indices)))
            if reference.workload.tokens
            else 1
        )

    def _loss(self, indices: Tensor, largest: int) -> float:
        now = self._reference.state.copy()
        moved = set(changed(now, self._state)) - generators_in(now).keys()
        self._reference.state.restore(only(self._state, moved))
        self._reference.put_weights(self._weights)
        if self._evens_counts and largest > len(indices):
            self._pass(self._order[torch.arange(largest - len(indices)) % len(self._order)])
        return self._pass(indices)

    def _pass(self, indices: Tensor) -> float:
        model, (trains, has_gradients) = self._reference.model, self._ways[0]
        model.train() if trains else model.turn_dropout_off()
        try:
            with torch.set_grad_enabled(has_gradients):
                return float(model.alone(self._reference.fetch(indices)).detach())
        except Exception:
            if len(self._ways) == 1:
                raise
        del self._ways[0]
        return self._pass(indices)
