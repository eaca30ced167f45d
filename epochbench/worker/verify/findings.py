"""Collects what one process's checks find, and gives the verdict."""

from dataclasses import dataclass, field

from epochbench.results.verification import Check, Verdict, Verification

NONE_FINITE = "no audited step had a finite gradient that could be read"


@dataclass
class Findings:
    """Of each kind the first stands, as later ones tend to follow from it."""

    approximate: bool
    checks: list[Check] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    difference: float | None = None
    can_audit: bool = True
    loss_depends_on_split: bool = False
    fault: str | None = None
    doubt: str | None = None

    def wrong(self, reason: str | None) -> None:
        self.fault = self.fault or reason

    def inexact(self, reason: str | None) -> None:
        """Wrong, unless the strategy has said that it is approximate."""
        if not self.approximate:
            self.wrong(reason)

    def not_verified(self, reason: str | None) -> None:
        self.doubt = self.doubt or reason

    def measured(self, difference: float) -> None:
        self.difference = max(self.difference or 0, difference)

    def include(self, later: "Findings") -> None:
        self.checks += later.checks
        self.wrong(later.fault)
        self.not_verified(later.doubt)

    def verification(self) -> Verification:
        good: Verdict = "approximate" if self.approximate else "verified"
        return Verification(
            verdict="wrong" if self.fault else "not verified" if self.doubt else good,
            reason=self.fault or self.doubt,
            difference=self.difference,
            checks=tuple(self.checks),
            remarks=tuple(self.remarks),
            can_audit=self.can_audit,
            loss_depends_on_split=self.loss_depends_on_split,
        )
