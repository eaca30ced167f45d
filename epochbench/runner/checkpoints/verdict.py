"""The verdict on one resume, as it goes into a record."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from epochbench.results.checkpoints.comparison import Comparison
from epochbench.results.findings import Finding


@dataclass(frozen=True)
class Verdict:
    finding: Finding | None  # None: it is verified
    difference: float = math.nan
    lost: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()

    @classmethod
    def of(cls, comparison: Comparison, noise: float = 0) -> Self:
        """`noise` is the difference between two resumes."""
        finding = comparison.finding(noise)
        is_wrong = finding and finding.verdict == "wrong"
        lost = tuple(loss.part for loss in comparison.lost(noise)) if is_wrong else ()
        remarks = []
        if not (finding or comparison.updates_match):
            remarks.append(
                f"its updates match to {comparison.difference:.2g} of their norm. That is noise: "
                f"two resumes differ by {noise:.2g}"
            )
        return cls(finding, comparison.difference, lost, tuple(remarks))

    @property
    def is_wrong(self) -> bool:
        return self.finding is not None and self.finding.verdict == "wrong"

    def about(self, subject: str) -> Self:
        """With these words ahead of its finding."""
        assert self.finding
        template = f"{subject}, {self.finding.template}"
        return replace(self, finding=self.finding.model_copy(update={"template": template}))

    def fields(self) -> dict[str, Any]:
        finding = self.finding
        return {
            "verification": finding.verdict if finding else "verified",
            "verification_kind": finding and finding.kind,
            "verification_reason": finding and finding.describe(),
            "update_difference": self.difference if math.isfinite(self.difference) else None,
            "lost": self.lost,
            "remarks": self.remarks,
        }
