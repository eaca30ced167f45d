"""The gradient audit: the optimizer must get the mean of the gradients that the ranks computed.

It needs no reference, so it runs in the timed run's own processes.

There it hears two steps of the warm-up, and two after the last epoch, which a workload takes at a
learning rate of 0. Beside the replay it also hears a step with the loss times 2^14, which trips any
hidden clipping. A workload that clips takes another with the loss times 2^-12, as clipping hides a
gradient of the wrong size. Under `tp` the audit would compare a gradient with itself, so only the
replay verifies that strategy.
"""

from dataclasses import dataclass

from epochbench.results.findings import GRADIENTS_DIFFER, NOT_SYNCHRONISED, Finding, Findings
from epochbench.worker.checks import Check
from epochbench.worker.events import Gradients, Source
from epochbench.worker.verify.gradients import Comparison


@dataclass(frozen=True)
class AuditResult:
    """Of one update. All ranks have the same."""

    step: int
    difference: float  # as a share of the gradient's norm
    fault: Finding | None


class GradientAudit(Check):
    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.results: list[AuditResult] = []

    def read_gradients(self, gradients: Gradients) -> None:
        group = self.source.group
        comparison = Comparison(gradients.applied, gradients.own, group, gradients.clip_norm)
        is_off = comparison.gaps > gradients.tolerance * comparison.sizes
        # Fitting each rank's scale can hide from the comparison that the ranks got other gradients.
        ranks_disagree = gradients.is_fitted and self._ranks_disagree(gradients)
        fault = None
        if is_off.any():
            cause = comparison.cause(is_off, gradients.previous)
            fault = Finding.wrong(
                GRADIENTS_DIFFER,
                "at step {step}, the gradient that the optimizer got differs from the mean of the "
                f"ranks' {comparison.template(is_off)}.",
                step=gradients.step,
                **comparison.figures(is_off),
            ).because(NOT_SYNCHRONISED if ranks_disagree else cause)
        self.results.append(
            AuditResult(gradients.step, comparison.difference, group.first_finding(fault))
        )

    def judge(self) -> Findings:
        findings = Findings(approximate=self.source.is_approximate)
        unreadable = self.source.why_unreadable()
        findings.add(unreadable)
        if not self.results:
            findings.add(self.source.why_no_gradients())
            return findings
        if not self.source.is_approximate:  # else it only measures
            findings.checks.append("gradient audit")
        for result in self.results:
            findings.measured(result.difference)
            if not unreadable:
                findings.add_unless_approximate(result.fault)
        return findings

    def _ranks_disagree(self, gradients: Gradients) -> bool:
        norm = round(float(gradients.applied.rows.norm()), 5)
        return len(set(self.source.group.gather(norm, float))) > 1


check = GradientAudit
