"""Judges what was seen of a script against the same script at 1x1."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from epochbench.plan.case import BatchMode
from epochbench.plan.script_case import ScriptCase
from epochbench.results import findings
from epochbench.results.findings import GRADIENTS_DIFFER, NOT_SYNCHRONISED, Cause, Finding, Findings
from epochbench.results.result import RankReport
from epochbench.results.script import Observation, Scale

_ROUNDING = 0.03  # relative
# The loss ratio counts as 1, or as the gradient ratio, within this fraction of their gap.
_NEAR = 0.4

_EDITS_GRADIENTS = Finding.not_verified(
    "edits gradients", "it changes its gradients itself, which the audit cannot follow"
)
_NO_BASELINE = Finding.not_verified(
    "no baseline", "there is no audited run at 1x1 to compare its gradients' scale with"
)
_OTHER_WEIGHTS = Finding.wrong(
    "other parameters", "it trains weights of other shapes than at 1x1, so it does other work."
)
_UNKNOWN_SCALE = Finding.not_verified(
    "unknown scale", "the scale of its gradients cannot be compared with that at 1x1"
)


def against_baseline(
    reports: Sequence[RankReport], baseline: Observation | None, case: ScriptCase
) -> list[RankReport]:
    """All ranks have the same findings, so rank 0's report gets the judged ones."""
    first, observation = reports[0], reports[0].script
    assert observation
    if case.is_baseline:
        audit_fault = _audit_fault(first.findings)
        message = audit_fault.describe() if audit_fault else None
        observation = observation.model_copy(update={"audit_fault": message})
        return [first.model_copy(update={"script": observation, "findings": Findings()})]

    judged = list(_judge(first.findings, observation, baseline, case.ranks))
    mode = _batch_mode(observation, baseline, case)
    remarks = _remarks(observation, baseline, mode) if baseline else ()
    changes = {
        "findings": first.findings.model_copy(update={"found": judged}),
        "remarks": (*first.remarks, *remarks),
        "script": observation.model_copy(update={"batch_mode": mode}),
    }
    others = (report.model_copy(update={"findings": Findings()}) for report in reports[1:])
    return [first.model_copy(update=changes), *others]


def _judge(
    of_rank: Findings, observation: Observation, baseline: Observation | None, ranks: int
) -> Iterator[Finding]:
    if of_rank.found and not of_rank.fault:  # the rank could not read its gradients
        yield from of_rank.found
        return
    # A script that fails the audit at 1x1 too edits its gradients, which need not be a mistake.
    passes_alone = baseline is not None and not baseline.audit_fault
    for finding in of_rank.found:
        may_be_an_edit = finding.kind == GRADIENTS_DIFFER and finding.cause != NOT_SYNCHRONISED
        yield _EDITS_GRADIENTS if may_be_an_edit and not passes_alone else finding
    if not (baseline and baseline.scales):
        yield _NO_BASELINE
        return
    if baseline.fingerprint not in (None, observation.fingerprint):
        yield _OTHER_WEIGHTS
    if _audit_fault(of_rank):
        return
    for optimizer in dict.fromkeys(scale.optimizer for scale in observation.scales):
        run_scales = [scale for scale in observation.scales if scale.optimizer == optimizer]
        baseline_scales = [scale for scale in baseline.scales if scale.optimizer == optimizer]
        finding_of_scale = baseline_scales and _judge_scale(run_scales, baseline_scales, ranks)
        if finding_of_scale:
            yield finding_of_scale


def _audit_fault(of_rank: Findings) -> Finding | None:
    return next((finding for finding in of_rank.found if finding.kind == GRADIENTS_DIFFER), None)


def _judge_scale(
    run_scales: list[Scale], baseline_scales: list[Scale], ranks: int
) -> Finding | None:
    """The factors are exact, but miss a constant inside the loss. The loss's value shows that."""
    usual = baseline_scales[0].factor
    if all(_is_same(scale.factor, usual) for scale in run_scales):
        return None
    if _is_same(run_scales[0].norm, baseline_scales[0].norm, 1e-3):
        return None  # it clips them to one norm, with code of its own
    gradient_ratio = run_scales[0].factor / usual if usual else 0
    both = run_scales, baseline_scales
    is_steady = all(_is_same(scale.factor, run[0].factor) for run in both for scale in run)
    # The earliest steps, as the two runs' losses part later.
    run_loss, baseline_loss = (abs(fmean(scale.loss for scale in run[:2])) for run in both)
    if not (is_steady and gradient_ratio > 0 and run_loss and baseline_loss):
        return _UNKNOWN_SCALE
    # 0 where the loss makes up for the factor, and 1 where it is off as far as the factor.
    fraction = math.log(run_loss / baseline_loss) / math.log(gradient_ratio)
    if fraction < _NEAR:
        return None
    if fraction > 1 - _NEAR:
        template = "its gradients are {ratio:.3g} times those at 1x1."
        fault = Finding.wrong("gradient scale", template, ratio=gradient_ratio)
        return fault.because(_cause(gradient_ratio, ranks))
    return _UNKNOWN_SCALE


def _cause(ratio: float, ranks: int) -> Cause | None:
    if _is_same(ratio, ranks):
        return findings.summed(ranks, "they")
    if _is_same(ratio, 1 / ranks):
        return findings.divided_twice(ranks, "they")
    return None


def _is_same(first: float, second: float, within: float = _ROUNDING) -> bool:
    return math.isclose(first, second, rel_tol=within)


def _batch_mode(
    observation: Observation, baseline: Observation | None, case: ScriptCase
) -> BatchMode | None:
    ratio = observation.global_batch / baseline.global_batch if baseline else 0
    if _is_same(ratio, 1):
        return "global"
    return "per-device" if _is_same(ratio, case.ranks) else None


def _remarks(
    observation: Observation, baseline: Observation, mode: BatchMode | None
) -> Iterator[str]:
    if not mode:
        yield (
            f"its global batch is {observation.global_batch}, and {baseline.global_batch} at 1x1, "
            "which is neither strong nor weak scaling"
        )
    if observation.precision != baseline.precision:
        line = observation.precision_line or baseline.precision_line
        yield (
            f"{line}it computes in {observation.precision}, and at 1x1 in {baseline.precision}, "
            "so its speedup is not from the devices alone"
        )
