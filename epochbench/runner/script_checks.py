"""Sets what was seen of a script against the same script at 1x1."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from epochbench.plan.case import BatchMode, Case
from epochbench.results.result import RankReport
from epochbench.results.script import Observation, Scale
from epochbench.results.verification import Verdict, Verification

_UNSYNCHRONISED = "not synchronised"
_SAME = 0.03  # relative, for what differs only by rounding
# Two runs' losses are alike, not equal. Nearer than this share of the way to a value, it is that.
_NEAR = 0.4


def against_baseline(
    reports: Sequence[RankReport], baseline: Observation | None, case: Case
) -> list[RankReport]:
    """With the verdict, the batch mode and the remarks, in rank 0's report."""
    first, seen = reports[0], reports[0].script
    assert seen
    if case.is_baseline:
        found = {"verification": Verification(verdict="baseline")}
        return [first.model_copy(update=found)]
    doubts = (Verification(verdict=v, reason=why) for v, why in _findings(seen, baseline, case))
    is_blind = first.verification.verdict == "not verified"
    verification = Verification.of_all([first.verification, *([] if is_blind else doubts)])
    remarks, mode = first.remarks, _batch_mode(seen, baseline, case)
    if baseline:
        remarks += tuple(_remarks(seen, baseline, mode))
    seen = seen.model_copy(update={"batch_mode": mode})
    judged = {"verification": verification, "remarks": remarks, "script": seen}
    return [first.model_copy(update=judged), *reports[1:]]


def _findings(
    seen: Observation, baseline: Observation | None, case: Case
) -> Iterator[tuple[Verdict, str]]:
    if fault := seen.audit_fault:
        if _UNSYNCHRONISED in fault or (baseline and not baseline.audit_fault):
            yield "wrong", fault
        yield "not verified", "it changes its gradients itself, which the audit cannot follow"
    if seen.drift:
        yield "wrong", seen.drift
    if not (baseline and baseline.scales):
        yield "not verified", "there is no audited run at 1x1 to compare its gradients' scale with"
        return
    if baseline.fingerprint not in (None, seen.fingerprint):
        yield "wrong", "it trains weights of other shapes than at 1x1, so it does other work."
    for optimizer in {s.optimizer for s in seen.scales} & {s.optimizer for s in baseline.scales}:
        ours, theirs = (
            [s for s in one.scales if s.optimizer == optimizer] for one in (seen, baseline)
        )
        if not fault:
            yield from _scale(ours, theirs, case.ranks)


def _scale(ours: list[Scale], theirs: list[Scale], ranks: int) -> Iterator[tuple[Verdict, str]]:
    """The factors are exact, but miss a constant inside the loss. Its value shows that."""
    usual = theirs[0].factor
    if all(_is_same(one.factor, usual) for one in ours) or _is_same(
        ours[0].norm, theirs[0].norm, 1e-3
    ):
        return  # the second: it clips them to one norm, with code of its own
    ratio = ours[0].factor / usual if usual else 0
    steady = all(_is_same(a.factor, run[0].factor) for run in (ours, theirs) for a in run)
    # The earliest steps, as the two runs' losses part later.
    losses = [abs(fmean(one.loss for one in run[:2])) for run in (ours, theirs)]
    if steady and ratio > 0 and all(losses):
        share = math.log(losses[0] / losses[1]) / math.log(ratio)
        if share < _NEAR:
            return
        if share > 1 - _NEAR:
            yield (
                "wrong",
                f"its gradients are {ratio:.3g} times those at 1x1.{_cause(ratio, ranks)}",
            )
    yield "not verified", "the scale of its gradients cannot be compared with that at 1x1"


def _cause(ratio: float, ranks: int) -> str:
    if _is_same(ratio, ranks):
        return f" Likely cause: they are summed over the {ranks} ranks instead of averaged."
    is_twice = _is_same(ratio, 1 / ranks)
    return f" Likely cause: they are divided by the {ranks} ranks twice." * is_twice


def _is_same(one: float, other: float, within: float = _SAME) -> bool:
    return math.isclose(one, other, rel_tol=within)


def _batch_mode(seen: Observation, baseline: Observation | None, case: Case) -> BatchMode | None:
    ratio = seen.global_batch / baseline.global_batch if baseline else 0
    return "global" if _is_same(ratio, 1) else "per-device" if _is_same(ratio, case.ranks) else None


def _remarks(seen: Observation, baseline: Observation, mode: BatchMode | None) -> Iterator[str]:
    if not mode:
        yield (
            f"its global batch is {seen.global_batch}, and {baseline.global_batch} at 1x1, which "
            "is neither strong nor weak scaling"
        )
    if seen.precision != baseline.precision:
        yield (
            f"{seen.precision_line or baseline.precision_line}it computes in {seen.precision}, and "
            f"at 1x1 in {baseline.precision}, so its speedup is not from the devices alone"
        )
