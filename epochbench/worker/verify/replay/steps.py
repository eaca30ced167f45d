"""Sets each recorded step's gradient and loss against the reference's."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from epochbench.accelerator.transfer import to_device
from epochbench.plan.layout import Layout
from epochbench.worker.data.batches import every_tensor
from epochbench.worker.group import Group
from epochbench.worker.verify.findings import Findings
from epochbench.worker.verify.gradients import Comparison
from epochbench.worker.verify.replay.recipe import Recipe
from epochbench.worker.verify.replay.recording import Pass, Recording, Step
from epochbench.worker.verify.replay.reference import Outcome, Reference

# A difference counts if it is this many times what two repeats of the reference show of rounding.
# One number, such as a loss, needs more, as two repeats of it may lie close by chance.
_TIMES_NOISE, _TIMES_LOSS_NOISE = 5, 20
# Rounding can flip a ReLU in one step. It does not move a gradient this far, or do so twice.
_PLAINLY_OFF = 0.1
# Of the whole gradient. A parameter's that is truly 0, as an attention key's bias is, is all noise.
_NEGLIGIBLE = 1e-3


@dataclass
class _Replayed:
    step: Step
    again: Callable[..., Outcome]
    outcome: Outcome
    found: Comparison
    losses: tuple[float, float]  # the engine's and the reference's, over all ranks
    off: Tensor  # for each parameter
    loss_is_off: bool
    is_off: bool  # on any rank


class Replay:
    """All ranks go through it together, each with its own share, and reach the same verdict."""

    def __init__(self, reference: Reference, recording: Recording, findings: Findings) -> None:
        self._reference, self._recording, self._findings = reference, recording, findings
        self._group = reference.group

    def run(self, recipe: Recipe) -> None:
        reference, recording, findings = self._reference, self._recording, self._findings
        updates, replayed = Findings(findings.approximate), []
        for step in recording.steps[1:]:
            if step is recording.in_eval_mode:
                break
            if not step.is_replayed:
                reference.follow(step)
                continue
            reference.load(step.before)
            replayed.append(one := self._compare(step, partial(reference.run, step)))
            if self._group.largest(not one.outcome.gradient.is_finite):
                self._judge_audits(replayed[:-1])
                findings.not_verified(f"the gradient of step {step.number} is not finite")
                return
            if self._group.rank == 0:
                recipe.check_update(step, updates)
            else:
                reference.after_step(step)
        self._judge_audits(replayed)
        if readable := [one for one in replayed if self._is_read(one.step)]:
            self._judge(readable)
        findings.include(updates)

    def _is_read(self, step: Step) -> bool:
        assert step.audit
        return not self._group.largest(not step.audit.applied.known.any())

    def _judge_audits(self, replayed: list[_Replayed]) -> None:
        """If the reference agrees with the optimizer's gradient, the audit has misread a rank's."""
        findings, by_number = self._findings, {one.step.number: one for one in replayed}
        for step in self._recording.steps:
            if not (step.audit and step.audit.fault and step.audit.difference):
                continue
            one = by_number.get(step.number)
            if one and not one.is_off and one.found.difference < step.audit.difference / 10:
                findings.can_audit = False
                findings.not_verified(
                    "the workload changes its gradients itself, which the audit cannot follow"
                )
                return
            findings.inexact(step.audit.fault)

    def _judge(self, replayed: list[_Replayed]) -> None:
        findings = self._findings
        if not any(one.found.has_gradient for one in replayed):
            findings.not_verified("the gradient is 0, so nothing can be compared")
            return
        if self._group.largest(bool(findings.fault)):
            return
        if self._recording.communicates and any(one.is_off for one in replayed):
            self._judge_in_eval_mode()
            return
        findings.checks.append("replay")
        if findings.approximate:  # its ranks' weights may part after the first step
            findings.measured(max(one.found.difference for one in replayed))
            first = replayed[0]
            if first.loss_is_off and self._beyond_noise(first).loss_is_off:
                findings.wrong(self._loss_message(first))
            return
        off: list[_Replayed] = []
        for one in replayed:
            if one.is_off and self._beyond_noise(one).is_off:
                off.append(one)
            if len(off) > 1 or (off and off[0].found.difference > _PLAINLY_OFF):
                findings.wrong(self._message(off[0]))
                return
        if any(one.is_off and self._draws_otherwise(one) for one in replayed):
            findings.checks.remove("replay")
            self._judge_in_eval_mode()
        else:
            self._accept(replayed)

    def _judge_in_eval_mode(self) -> None:
        """For a model that communicates, or an engine that draws its random numbers otherwise."""
        reference, step, findings = self._reference, self._recording.in_eval_mode, self._findings
        if not (step and step.is_replayed):
            findings.not_verified(
                "its steps can be replayed only in eval mode, where it has no loss"
            )
            return
        reference.model.turn_dropout_off()
        reference.load(step.before)
        one = in_shares = self._compare(step, partial(reference.run, step))
        findings.checks.append("replay in eval mode")
        if self._recording.communicates and one.is_off:
            if not (as_one_batch := self._as_one_batch(step)):
                findings.not_verified("the model communicates, and its batches cannot be joined")
                return
            findings.checks.append("whole batch")
            one = self._compare(step, as_one_batch)
            one.loss_is_off = False  # it may be scaled, to make up for a gather without gradients
        if findings.approximate or not (one.is_off and self._beyond_noise(one).is_off):
            self._accept([one])
        elif one is not in_shares and self._lies_between(one, in_shares):
            findings.not_verified(
                "the model communicates, and its loss still depends on how the batch is split"
            )
        else:
            findings.wrong(self._message(one))

    def _accept(self, replayed: list[_Replayed]) -> None:
        difference = max(one.found.difference for one in replayed)
        if difference > _PLAINLY_OFF and not self._findings.approximate:
            self._findings.not_verified(
                "one process cannot repeat its own gradient. If the model has a random generator "
                "of its own, seed it alike on every rank"
            )
        else:
            self._findings.measured(difference)

    def _compare(self, step: Step, run: Callable[..., Outcome]) -> _Replayed:
        assert step.audit
        outcome, group, most = run(), self._group, self._reference.tolerance.replay
        clip_norm = self._reference.workload.clip_norm
        found = Comparison(step.audit.applied, outcome.gradient, group, clip_norm)
        norms = found.mean.norm(dim=1) * found.factor
        off = found.gaps > most * (norms + _NEGLIGIBLE * norms.norm())
        theirs, ours = self._mean(step.audit.loss), self._mean(outcome.loss)
        loss_is_off = bool(step.audit.scale) and abs(theirs - ours) > most * abs(ours)
        is_off = bool(group.largest(loss_is_off or bool(off.any())))
        return _Replayed(step, run, outcome, found, (theirs, ours), off, loss_is_off, is_off)

    def _beyond_noise(self, one: _Replayed) -> _Replayed:
        """What is left of a difference, once the reference has shown how far it moves by itself."""
        mean, (theirs, ours) = one.found.mean, one.losses
        noise, loss_noise, reseeds = torch.zeros(len(mean)), 0.0, self._draws_otherwise(one)
        for repeat in (1, 2):
            self._reference.load(one.step.before, jitter=repeat)
            outcome = one.again(reseed=repeat * reseeds)
            noise = noise.maximum((self._group.mean(outcome.gradient.rows) - mean).norm(dim=1))
            loss_noise = max(loss_noise, abs(self._mean(outcome.loss) - ours))
        noise = noise.maximum(mean.norm(dim=1) * noise.norm() / mean.norm())
        off = one.off & (one.found.gaps > _TIMES_NOISE * noise * one.found.factor)
        loss_is_off = one.loss_is_off and abs(theirs - ours) > _TIMES_LOSS_NOISE * loss_noise
        is_off = bool(self._group.largest(loss_is_off or bool(off.any())))
        return replace(one, off=off, loss_is_off=loss_is_off, is_off=is_off)

    def _draws_otherwise(self, one: _Replayed) -> bool:
        """Compiled code, a split batch or layer, and channels_last give dropout other masks."""
        recording, drew = self._recording, one.step.drew
        # A GPU's generator moves on as far for half a batch as for a whole one.
        is_chunked = any(part.chunks > 1 for part in one.step.passes)
        is_chunked |= self._reference.case.ranks_per_batch > 1
        differs = drew != one.outcome.drew or is_chunked or not recording.is_contiguous
        both_drew = bool(drew and one.outcome.drew) and not recording.changed_module
        return bool(self._group.largest(both_drew and (differs or recording.communicates)))

    def _as_one_batch(self, step: Step) -> Callable[..., Outcome] | None:
        """Rank 0 takes all the ranks' samples through each pass."""
        reference, group, passes = self._reference, self._group, []
        layout = reference.case.layout
        for own in step.passes:
            indices = layout.one_per_batch(group.gather_on_rank_zero(own.indices))
            batch = _joined(own, group, layout)
            if group.rank == 0:
                if batch is None and not reference.data.is_stream:
                    batch = to_device(reference.fetch(torch.cat(indices)), torch.device("cpu"))
                passes.append(replace(own, batch=batch))
        if group.largest(any(one.batch is None for one in passes)):
            return None

        def run(reseed: int = 0) -> Outcome:
            outcome = reference.run(step, passes, reseed=reseed)
            outcome.gradient.scale(group.size)  # the other ranks add 0 to the mean
            return replace(outcome, loss=outcome.loss * group.size)

        return run

    def _lies_between(self, whole: _Replayed, in_shares: _Replayed) -> bool:
        """Whether the split explains as much as is off, and the loss is not the whole batch's."""
        theirs, ours = whole.losses
        if abs(theirs - ours) <= 10 * self._reference.tolerance.rounding * abs(ours):
            return False
        split = (whole.found.mean - in_shares.found.mean).norm() / whole.found.mean.norm()
        return whole.found.difference < 2 * float(split)

    def _message(self, one: _Replayed) -> str | None:
        recording, step = self._recording, one.step
        if not self._group.largest(bool(one.off.any())):
            return self._loss_message(one)
        if not one.off.any():
            return None
        how_much, cause = one.found.describe(one.off)
        theirs, ours = one.losses
        if recording.trained_share < 1:
            cause = f"the model is given {recording.trained_share:.0%} of each batch"
        elif recording.changed_module:
            cause = f"the strategy changes the settings of {recording.changed_module}"
        elif one.outcome.drew and not step.drew:
            cause = "dropout is off under this strategy"
        elif one.loss_is_off:
            cause = f"{_ANOTHER_LOSS} ({theirs:.5g} against {ours:.5g})"
        elif recording.communicates:
            cause = "a collective in the model, such as all_gather, passes no gradient back"
        whole = " on the whole batch" * recording.communicates
        message = (
            f"at step {step.number}, the gradient differs from one process's{whole} {how_much}."
        )
        return message + f" Likely cause: {cause}." * bool(cause)

    def _loss_message(self, one: _Replayed) -> str:
        theirs, ours = one.losses
        return (
            f"at step {one.step.number}, the loss is {theirs:.5g}, and in one process {ours:.5g}. "
            f"Likely cause: {_ANOTHER_LOSS}."
        )

    def _mean(self, value: float) -> float:
        return self._group.mean(torch.tensor([value], dtype=torch.float64)).item()


_ANOTHER_LOSS = "the loss depends on the ranks, or the strategy changes the forward pass"


def _joined(own: Pass, group: Group, layout: Layout) -> object:
    """On rank 0, the ranks' batches as one, with their own augmentations.

    None unless they have tensors of the same shapes, with a row for each sample.
    """
    tensors = list(every_tensor(own.batch))
    has_rows = all(not t.is_nested and t.shape[:1] == own.indices.shape for t in tensors)
    shapes = [f"{tensor.dtype} {tensor.shape}" for tensor in tensors] if has_rows else []
    by_rank = group.gather(shapes, list[str])
    if not shapes or any(other != shapes for other in by_rank):
        return None
    joined = {}
    for tensor in tensors:
        parts = layout.one_per_batch(group.gather_on_rank_zero(tensor.to_dense()))
        if group.rank == 0:
            whole = torch.cat(parts)
            if tensor.layout != torch.strided:
                whole = whole.to_sparse(layout=tensor.layout, dense_dim=tensor.dense_dim())
            joined[id(tensor)] = whole.requires_grad_(tensor.requires_grad)
    return copy.deepcopy(own.batch, joined) if group.rank == 0 else None
