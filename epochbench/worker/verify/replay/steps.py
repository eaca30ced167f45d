"""Sets each recorded step's gradient and loss against the reference's.

A step that is beyond its tolerance is made twice more, from weights whose last bits are changed. It
counts only if it is off by five times what that moves, and then only if a second step is off too,
or if it is off by a tenth.

Dropout is off where its masks cannot be drawn alike: for a model that communicates, or a strategy
that is compiled, in chunks, channels_last, or tensor, context or pipeline parallel.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from epochbench.results.findings import Finding, Findings
from epochbench.worker.verify.gradients import Comparison
from epochbench.worker.verify.replay import joining
from epochbench.worker.verify.replay.causes import Causes, Replayed
from epochbench.worker.verify.replay.recipe import Recipe
from epochbench.worker.verify.replay.recording import Recording, Step
from epochbench.worker.verify.replay.reference import Outcome, Reference
from epochbench.worker.verify.state import Variables

# A difference counts if it is this many times what two repeats of the reference show of rounding.
# One number, such as a loss, needs more, as two repeats of it may lie close by chance.
_TIMES_NOISE, _TIMES_LOSS_NOISE = 5, 20
# Rounding can flip a ReLU in one step. It does not move a gradient this far, or do so twice.
_PLAINLY_OFF = 0.1
# Of the whole gradient. A parameter's that is truly 0, as an attention key's bias is, is all noise.
_NEGLIGIBLE = 1e-3

_EDITS_GRADIENTS = Finding.not_verified(
    "edits gradients", "the workload changes its gradients itself, which the audit cannot follow"
)
_ZERO_GRADIENT = Finding.not_verified(
    "zero gradient", "the gradient is 0, so nothing can be compared"
)
_NO_LOSS_IN_EVAL_MODE = Finding.not_verified(
    "no loss in eval mode", "its steps can be replayed only in eval mode, where it has no loss"
)
_BATCHES_CANNOT_BE_JOINED = Finding.not_verified(
    "batches cannot be joined", "the model communicates, and its batches cannot be joined"
)
_DEPENDS_ON_SPLIT = Finding.not_verified(
    "loss depends on the split",
    "the model communicates, and its loss still depends on how the batch is split",
)
_NOT_REPEATABLE = Finding.not_verified(
    "not repeatable",
    "one process cannot repeat its own gradient. Draw the model's random numbers from a generator "
    "of torch's, NumPy's or Python's",
)


class Replay:
    """All ranks go through it together, each with its own share, and reach the same verdict."""

    def __init__(
        self, reference: Reference, recording: Recording, findings: Findings, first_loss: float
    ) -> None:
        """`first_loss` is the reference's, in the pass that the ranks took with no engine."""
        self._reference, self._recording, self._findings = reference, recording, findings
        self._group = reference.group
        self._causes = Causes(reference, recording, first_loss)
        self._updates = Findings(approximate=findings.approximate)
        self._steps: list[Replayed] = []

    def run(self, recipe: Recipe) -> None:
        """Makes the steps again, in order, and judges their audits."""
        reference, recording, findings = self._reference, self._recording, self._findings
        for step in recording.steps[1:]:
            if step is recording.in_eval_mode:
                break
            if not step.is_replayed:
                reference.follow(step)
                continue
            replayed = self._replay(step)
            if self._group.largest(not replayed.outcome.gradient.is_finite):
                self._judge_audits(self._steps)
                template = "the gradient of step {step} is not finite"
                findings.add(Finding.not_verified("no finite gradient", template, step=step.number))
                self._steps, self._updates = [], Findings()
                return
            self._steps.append(replayed)
            if self._group.rank == 0:
                reference.put_weights(step.edited)  # the check of the state judges the edits
                recipe.check_update(step, self._updates)
            else:
                reference.after_step(step)
        self._judge_audits(self._steps)

    def may_blame_after_step(self) -> bool:
        """Whether an update differs, and `after_step` may have read the state of one share."""
        is_off = bool(self._group.largest(bool(self._updates.fault)))
        return is_off and self._reference.workload.after_step is not None

    def check_updates_again(self, recipe: Recipe, states: dict[int, Variables]) -> None:
        """With a new recipe, and the state that `after_step` finds in one process."""
        reference, steps = self._reference, [replayed.step for replayed in self._steps]
        if not all(step.number in states for step in steps):
            return
        self._updates = Findings(approximate=self._findings.approximate)
        for step in steps:
            self._replay(step)
            if self._group.rank == 0:
                reference.reset(states[step.number] | step.edited)
                recipe.check_update(step, self._updates)

    def judge(self) -> None:
        """After the check of the state, which may have given the steps one process's state."""
        if self._recording.state_follows_ranks:
            self._steps = [self._replay(replayed.step) for replayed in self._steps]
        readable = [replayed for replayed in self._steps if self._is_read(replayed.step)]
        if readable:
            self._judge(readable)
        self._findings.include(self._updates)

    def _replay(self, step: Step) -> Replayed:
        self._reference.load(step.before)
        return self._compare(step, partial(self._reference.run, step))

    def _is_read(self, step: Step) -> bool:
        assert step.read
        return not self._group.largest(not step.read.applied.known.any())

    def _judge_audits(self, all_steps: list[Replayed]) -> None:
        """If the reference agrees with the optimizer's gradient, the audit has misread a rank's."""
        findings = self._findings
        by_number = {replayed.step.number: replayed for replayed in all_steps}
        for step in self._recording.steps:
            if not (step.audit and step.audit.fault and step.audit.difference):
                continue
            replayed = by_number.get(step.number)
            if (
                replayed
                and not replayed.is_off
                and replayed.comparison.difference < step.audit.difference / 10
            ):
                findings.can_audit = False
                findings.add(_EDITS_GRADIENTS)
                return
            findings.add_unless_approximate(step.audit.fault)

    def _judge(self, all_steps: list[Replayed]) -> None:
        findings = self._findings
        if not any(replayed.comparison.has_gradient for replayed in all_steps):
            findings.add(_ZERO_GRADIENT)
            return
        if self._group.largest(bool(findings.fault)):
            return
        if self._recording.depends_on_ranks and any(replayed.is_off for replayed in all_steps):
            self._judge_as_whole_batches(all_steps)
            return
        findings.checks.append("replay")
        if findings.approximate:  # its ranks' weights may part after the first step
            findings.measured(max(replayed.comparison.difference for replayed in all_steps))
            first = all_steps[0]
            if first.loss_is_off and self._beyond_noise(first).loss_is_off:
                findings.add(self._other_loss(first))
            return
        off: list[Replayed] = []
        for replayed in all_steps:
            if replayed.is_off and self._beyond_noise(replayed).is_off:
                off.append(replayed)
            if len(off) > 1 or (off and off[0].comparison.difference > _PLAINLY_OFF):
                findings.add(self._fault(off[0]))
                return
        if any(replayed.is_off and self._draws_otherwise(replayed) for replayed in all_steps):
            findings.checks.remove("replay")
            self._judge_in_eval_mode()
        else:
            self._accept(all_steps)

    def _judge_as_whole_batches(self, all_steps: list[Replayed]) -> None:
        """For a model that depends on the ranks. Dropout's masks would hide all in train mode."""
        if self._group.largest(any(replayed.step.drew for replayed in all_steps)):
            self._judge_in_eval_mode()
            return
        self._findings.checks.append("replay")
        first, *later = (replayed for replayed in all_steps if replayed.is_off)
        for replayed in [first, *later[-1:]]:
            if not self._group.largest(bool(self._findings.fault)):
                self._reference.load(replayed.step.before)
                self._judge_shares_or_whole(replayed)

    def _judge_in_eval_mode(self) -> None:
        """For steps whose random numbers the reference cannot draw alike."""
        step = self._recording.in_eval_mode
        if not (step and step.is_replayed):
            self._findings.add(_NO_LOSS_IN_EVAL_MODE)
            return
        self._reference.model.turn_dropout_off()
        self._findings.checks.append("replay in eval mode")
        self._judge_shares_or_whole(self._replay(step))

    def _judge_shares_or_whole(self, in_shares: Replayed) -> None:
        findings, step, replayed = self._findings, in_shares.step, in_shares
        if self._recording.depends_on_ranks and replayed.is_off:
            as_one_batch = self._as_one_batch(step)
            if as_one_batch is None:
                findings.add(_BATCHES_CANNOT_BE_JOINED)
                return
            findings.checks.append("whole batch")
            replayed = self._compare(step, as_one_batch)
            # The loss may be scaled, to make up for a gather without gradients.
            replayed.loss_is_off = False
        if findings.approximate or not (replayed.is_off and self._beyond_noise(replayed).is_off):
            self._accept([replayed])
        elif replayed is not in_shares and self._lies_between(replayed, in_shares):
            findings.add(_DEPENDS_ON_SPLIT)
        else:
            findings.add(self._fault(replayed))

    def _accept(self, all_steps: list[Replayed]) -> None:
        difference = max(replayed.comparison.difference for replayed in all_steps)
        if difference > _PLAINLY_OFF and not self._findings.approximate:
            self._findings.add(_NOT_REPEATABLE)
        else:
            self._findings.measured(difference)

    def _compare(self, step: Step, run: Callable[..., Outcome]) -> Replayed:
        assert step.read
        outcome, group, most = run(), self._group, self._reference.tolerance.replay
        clip_norm = self._reference.workload.clip_norm
        comparison = Comparison(step.read.applied, outcome.gradient, group, clip_norm)
        norms = comparison.mean.norm(dim=1) * comparison.factor
        off = comparison.gaps > most * (norms + _NEGLIGIBLE * norms.norm())
        loss, expected_loss = self._mean(step.read.loss), self._mean(outcome.loss)
        loss_gap = abs(loss - expected_loss)
        loss_is_off = bool(step.read.scale) and loss_gap > most * abs(expected_loss)
        is_off = bool(group.largest(loss_is_off or bool(off.any())))
        losses = loss, expected_loss
        return Replayed(step, run, outcome, comparison, losses, off, loss_is_off, is_off)

    def _beyond_noise(self, replayed: Replayed) -> Replayed:
        """What is left of a difference, once the reference has shown how far it moves by itself."""
        comparison, mean = replayed.comparison, replayed.comparison.mean
        loss, expected_loss = replayed.losses
        reseeds = self._draws_otherwise(replayed)
        noise, loss_noise = torch.zeros(len(mean)), 0.0
        for repeat in (1, 2):
            self._reference.load(replayed.step.before, jitter=repeat)
            outcome = replayed.again(reseed=repeat * reseeds)
            noise = noise.maximum((self._group.mean(outcome.gradient.rows) - mean).norm(dim=1))
            loss_noise = max(loss_noise, abs(self._mean(outcome.loss) - expected_loss))
        noise = noise.maximum(mean.norm(dim=1) * noise.norm() / mean.norm())
        off = replayed.off & (comparison.gaps > _TIMES_NOISE * noise * comparison.factor)
        loss_gap = abs(loss - expected_loss)
        loss_is_off = replayed.loss_is_off and loss_gap > _TIMES_LOSS_NOISE * loss_noise
        is_off = bool(self._group.largest(loss_is_off or bool(off.any())))
        return replace(replayed, off=off, loss_is_off=loss_is_off, is_off=is_off)

    def _draws_otherwise(self, replayed: Replayed) -> bool:
        """Compiled code, a split batch or layer, and channels_last give dropout other masks."""
        recording, drew = self._recording, replayed.step.drew
        # A GPU's generator moves on as far for half a batch as for a whole one.
        is_chunked = any(part.chunks > 1 for part in replayed.step.passes)
        is_chunked |= self._reference.case.ranks_per_batch > 1
        differs = drew != replayed.outcome.drew or is_chunked or not recording.is_contiguous
        both_drew = bool(drew and replayed.outcome.drew) and not recording.changed_module
        return bool(self._group.largest(both_drew and (differs or recording.depends_on_ranks)))

    def _as_one_batch(self, step: Step) -> Callable[..., Outcome] | None:
        """Rank 0 takes all the ranks' samples through each pass."""
        reference, group = self._reference, self._group
        passes = joining.with_batches(reference, joining.whole_passes(reference, step))
        if passes is None:
            return None

        def run(reseed: int = 0) -> Outcome:
            with joining.batch_norm_as_on_the_ranks(reference, self._recording, passes[0]):
                outcome = reference.run(step, passes if group.rank == 0 else [], reseed=reseed)
            outcome.gradient.scale(group.size)  # the other ranks add 0 to the mean
            return replace(outcome, loss=outcome.loss * group.size)

        return run

    def _lies_between(self, whole: Replayed, in_shares: Replayed) -> bool:
        """Whether the split explains as much as is off, and the loss is not the whole batch's."""
        loss, expected_loss = whole.losses
        if abs(loss - expected_loss) <= 10 * self._reference.tolerance.rounding * abs(
            expected_loss
        ):
            return False
        split = (
            whole.comparison.mean - in_shares.comparison.mean
        ).norm() / whole.comparison.mean.norm()
        return whole.comparison.difference < 2 * float(split)

    def _fault(self, replayed: Replayed) -> Finding | None:
        """None on a rank whose own gradient is right."""
        if not self._group.largest(bool(replayed.off.any())):
            return self._other_loss(replayed)
        cause = self._causes.of_gradient(replayed, self._explains)
        if not replayed.off.any():
            return None
        reference = "one process's"
        if self._recording.depends_on_ranks:
            reference += " on the whole batch"
        return Finding.wrong(
            "gradient differs from one process's",
            f"at step {{step}}, the gradient differs from {reference} "
            f"{replayed.comparison.template(replayed.off)}.",
            step=replayed.step.number,
            **replayed.comparison.figures(replayed.off),
        ).because(cause)

    def _explains(self, replayed: Replayed) -> bool:
        """Whether the reference, as it has been changed, now makes the engine's step."""
        self._reference.load(replayed.step.before)
        return not self._compare(replayed.step, replayed.again).is_off

    def _other_loss(self, replayed: Replayed) -> Finding:
        loss, expected = replayed.losses
        return Finding.wrong(
            "loss differs",
            "at step {step}, the loss is {loss:.5g}, and in one process {expected:.5g}.",
            step=replayed.step.number,
            loss=loss,
            expected=expected,
        ).because(self._causes.of_loss(replayed))

    def _mean(self, value: float) -> float:
        return self._group.mean(torch.tensor([value], dtype=torch.float64)).item()
