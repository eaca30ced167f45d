"""What the checks found of a case. docs/equivalence.md describes them."""

from collections.abc import Sequence
from typing import Literal, Self, get_args

from epochbench.record import Record

# From best to worst. A baseline is what the others are checked against.
Verdict = Literal["verified", "baseline", "approximate", "not verified", "wrong"]
Check = Literal[
    "replay", "replay in eval mode", "whole batch", "updates", "data", "loss reduction",
    "gradient audit", "counters", "replicas",
]  # fmt: skip


class Verification(Record):
    verdict: Verdict
    difference: float | None = None  # the largest, of a gradient's norm
    reason: str | None = None
    checks: tuple[Check, ...] = ()
    remarks: tuple[str, ...] = ()
    traceback: str | None = None  # if the check itself raised
    can_audit: bool = True
    loss_depends_on_split: bool = False

    @classmethod
    def of_all(cls, parts: Sequence[Self]) -> Self:
        """The first of the worst verdicts, with the evidence of all."""
        worst = max(parts, key=lambda part: get_args(Verdict).index(part.verdict))
        differences = [part.difference for part in parts if part.difference is not None]
        ran = {check for part in parts for check in part.checks}
        evidence = {
            "difference": max(differences, default=None),
            "checks": tuple(check for check in get_args(Check) if check in ran),
            "remarks": tuple(dict.fromkeys(line for part in parts for line in part.remarks)),
            "traceback": parts[0].traceback,
            "can_audit": all(part.can_audit for part in parts),
            "loss_depends_on_split": any(part.loss_depends_on_split for part in parts),
        }
        return worst.model_copy(update=evidence)
