"""Why a step differs from the reference's. A cause is given only if a test bears it out."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from epochbench.results import findings
from epochbench.results.findings import Cause
from epochbench.worker.verify.gradients import Comparison
from epochbench.worker.verify.replay.recording import Recording, Step
from epochbench.worker.verify.replay.reference import Outcome, Reference


@dataclass
class Replayed:
    step: Step
    again: Callable[..., Outcome]
    outcome: Outcome
    comparison: Comparison
    losses: tuple[float, float]  # the engine's and the reference's, over all ranks
    off: Tensor  # for each parameter
    loss_is_off: bool
    is_off: bool  # on any rank


class Causes:
    """All ranks ask together."""

    def __init__(self, reference: Reference, recording: Recording, first_loss: float) -> None:
        self._reference, self._recording, self._first_loss = reference, recording, first_loss
        self._group = reference.group

    def of_gradient(self, replayed: Replayed, explains: Callable[[Replayed], bool]) -> Cause | None:
        """`explains` replays the step with the reference as it then is."""
        reference, recording, group = self._reference, self._recording, self._group
        if group.largest(recording.trained_share < 1):
            template = "the model is given {share:.0%} of each batch"
            return Cause.of("part of the batch", template, share=recording.trained_share)
        if group.largest(bool(recording.changed_module)):
            with reference.state.preserved():
                reference.state.restore(recording.changed_settings)
                if explains(replayed) and recording.changed_module:
                    template = "the strategy changes the settings of {name}"
                    return Cause.of("module changed", template, name=recording.changed_module)
        if group.largest(bool(replayed.outcome.drew and not replayed.step.drew)):
            reference.model.turn_dropout_off()
            if explains(replayed):
                return Cause.of("no dropout", "dropout is off under this strategy")
        if not self._is_close(*replayed.losses):
            return self.of_loss(replayed)
        if recording.communicates and recording.first_pass.sends_floats:
            template = (
                "the loss is the whole batch's, so a collective in the model, such as all_gather, "
                "passes no gradient back or the wrong one"
            )
            return Cause.of("collective without gradient", template)
        return replayed.comparison.cause(replayed.off) if replayed.off.any() else None

    def of_loss(self, replayed: Replayed) -> Cause | None:
        """The pass that the ranks took with no engine shows whether the model is to blame."""
        recording, (loss, expected) = self._recording, replayed.losses
        is_same_alone = self._is_close(recording.first_pass.loss, self._first_loss)
        if not self._group.largest(not is_same_alone):
            return None
        ranks = self._reference.case.layout.dp_size
        if ranks > 1 and self._is_close(loss * ranks, expected):
            return findings.divided_twice(ranks, "the loss and its gradients")
        if recording.communicates:  # its loss is meant to depend on the ranks
            return None
        template = "the loss depends on the ranks ({loss:.5g} against {expected:.5g})"
        return Cause.of("another loss", template, loss=loss, expected=expected)

    def _is_close(self, loss: float, expected: float) -> bool:
        return math.isclose(loss, expected, rel_tol=self._reference.tolerance.replay)
