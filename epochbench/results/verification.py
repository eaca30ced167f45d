"""What the checks found of a case. docs/equivalence.md describes them."""

from collections.abc import Sequence
from typing import Literal, Self, get_args

from epochbench.record import Record

# From best to worst. A baseline is what the others are checked against.
Verdict = Literal["verified", "baseline", "approximate", "not verified", "wrong"]
# The order in which a report lists the checks. Any others follow.
_LISTED_FIRST = (
    "start", "replay", "replay in eval mode", "whole batch", "updates", "state", "data",
    "loss reduction", "gradient audit", "counters", "replicas",
)  # fmt: skip


class Verification(Record):
    verdict: Verdict
    difference: float | None = None  # the largest, of a gradient's norm
    kind: str | None = None  # of the finding that decided it
    reason: str | None = None
    checks: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    traceback: str | None = None  # if the check itself raised
    can_audit: bool = True
    loss_depends_on_split: bool = False

    @classmethod
    def of_all(cls, parts: Sequence[Self]) -> Self:
        """The first of the worst verdicts, with the evidence of all."""
        worst = max(parts, key=lambda part: get_args(Verdict).index(part.verdict))
        differences = [part.difference for part in parts if part.difference is not None]
        ran = [check for part in parts for check in part.checks]
        in_order = [*(check for check in _LISTED_FIRST if check in ran), *ran]
        evidence = {
            "difference": max(differences, default=None),
            "checks": tuple(dict.fromkeys(in_order)),
            "remarks": tuple(dict.fromkeys(line for part in parts for line in part.remarks)),
            "traceback": parts[0].traceback,
            "can_audit": all(part.can_audit for part in parts),
            "loss_depends_on_split": any(part.loss_depends_on_split for part in parts),
        }
        return worst.model_copy(update=evidence)
