"""Judges what was seen of a script against the same script at 1x1, and against its replay."""

import math
from collections.abc import Callable, Iterator, Sequence

from epochbench.plan.case import BatchMode
from epochbench.plan.script_case import ScriptCase
from epochbench.results.findings import GRADIENTS_DIFFER, NOT_SYNCHRONISED, Finding, Findings
from epochbench.results.result import RankReport
from epochbench.results.script import Observation, Scale
from epochbench.runner import script_data, script_schedule

Replay = Callable[[Observation, Observation], Findings]  # given the run's and the baseline's

_ROUNDING = 0.03  # relative
# At 1x1 the audit has no ranks to compare, so its findings say only how a script is written.
_OF_THE_AUDIT = GRADIENTS_DIFFER, "no finite gradient", "unreadable gradients"

_EDITS_GRADIENTS = Finding.not_verified(
    "edits gradients", "it changes its gradients itself, which the audit cannot follow"
)
_OTHER_WEIGHTS = Finding.wrong(
    "other parameters", "it trains weights of other shapes than at 1x1, so it does other work."
)


def of_baseline(reports: Sequence[RankReport]) -> list[RankReport]:
    """A baseline keeps its time. What would make another case wrong is a remark here."""
    (report,) = reports
    assert report.script
    audit_fault = _audit_fault(report.findings)
    message = audit_fault.describe() if audit_fault else None
    faults = (finding for finding in report.findings.found if finding.kind not in _OF_THE_AUDIT)
    changes = {
        "script": report.script.model_copy(update={"audit_fault": message}),
        "findings": Findings(),
        "remarks": (*(fault.describe().removesuffix(".") for fault in faults), *report.remarks),
    }
    return [report.model_copy(update=changes)]


def against_baseline(
    reports: Sequence[RankReport], baseline: Observation | Finding, case: ScriptCase, replay: Replay
) -> list[RankReport]:
    """All ranks have the same findings, so rank 0's report gets the judged ones.

    In place of a baseline, a finding may say why there is none.
    """
    first, observation = reports[0], reports[0].script
    assert observation
    findings = first.findings.model_copy(deep=True)
    remarks = list(first.remarks)
    if isinstance(baseline, Finding):
        findings.found = [*_of_ranks(findings, passes_alone=False), baseline]
    else:
        mode = _batch_mode(observation, baseline, case)
        observation = observation.model_copy(update={"batch_mode": mode})
        remarks += _remarks(observation, baseline)
        if observation.fingerprint:  # else its weights could not be read
            _judge(findings, observation, baseline, case, replay)
    changes = {"findings": findings, "remarks": tuple(remarks), "script": observation}
    others = (report.model_copy(update={"findings": Findings()}) for report in reports[1:])
    return [first.model_copy(update=changes), *others]


def _judge(
    findings: Findings,
    observation: Observation,
    baseline: Observation,
    case: ScriptCase,
    replay: Replay,
) -> None:
    findings.found = list(_of_ranks(findings, passes_alone=not baseline.audit_fault))
    if baseline.fingerprint != observation.fingerprint:
        findings.add(_OTHER_WEIGHTS)
    findings.add(script_data.judge(observation, baseline, case.ranks))
    findings.include(script_schedule.judge(observation, baseline, case.ranks))
    if not findings.fault:
        replayed = replay(observation, baseline)
        if "whole batch" in replayed.checks and not replayed.found:  # its edits were replayed too
            findings.found = [found for found in findings.found if found != _EDITS_GRADIENTS]
        elif _EDITS_GRADIENTS in findings.found:
            replayed.found = []
        findings.include(replayed)
        findings.add(_late_change(observation.scales, baseline.scales))


def _of_ranks(findings: Findings, *, passes_alone: bool) -> Iterator[Finding]:
    """A script that fails the audit at 1x1 too edits its gradients, which need not be a mistake."""
    for finding in findings.found:
        may_be_an_edit = finding.kind == GRADIENTS_DIFFER and finding.cause != NOT_SYNCHRONISED
        yield _EDITS_GRADIENTS if may_be_an_edit and not passes_alone else finding


def _audit_fault(of_rank: Findings) -> Finding | None:
    return next((finding for finding in of_rank.found if finding.kind == GRADIENTS_DIFFER), None)


def _late_change(run: Sequence[Scale], baseline: Sequence[Scale]) -> Finding | None:
    """The replay sees only the first steps. A constant that scales the loss must stay so."""
    factors, usual = ([s.factor for s in scales if s.optimizer == 0] for scales in (run, baseline))
    early, late = factors[:-2], factors[-2:]
    if len(early) < 2 or not all(map(_is_steady, (usual, early, late))):
        return None
    if _is_same(early[0], late[0]) or not early[0]:
        return None
    return Finding.not_verified(
        "scale changes",
        "after its timed steps, its gradients are scaled {ratio:.2g} times as much as before them, "
        "which they are not at 1x1",
        ratio=late[0] / early[0],
    )


def _is_steady(factors: list[float]) -> bool:
    return all(math.isclose(factor, factors[0], rel_tol=1e-3) for factor in factors)


def _is_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_ROUNDING)


def _batch_mode(
    observation: Observation, baseline: Observation, case: ScriptCase
) -> BatchMode | None:
    ratio = observation.global_batch / baseline.global_batch
    if _is_same(ratio, 1):
        return "global"
    return "per-device" if _is_same(ratio, case.ranks) else None


def _remarks(observation: Observation, baseline: Observation) -> Iterator[str]:
    if not observation.batch_mode:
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
