"""What a check finds, as data. It becomes a sentence only when the verdict is given."""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from epochbench import text
from epochbench.record import Record
from epochbench.results.verification import Verdict, Verification


def _non_finite_as_number(value: object) -> object:
    """JSON has them as text, which a figure may also be."""
    is_non_finite = value in ("Infinity", "-Infinity", "NaN")
    return float(str(value)) if is_non_finite else value


Figure = Annotated[int | float | str, BeforeValidator(_non_finite_as_number)]


class SourceLine(Record):
    file: str
    number: int

    @classmethod
    def of(cls, path: Path, number: int) -> Self:
        return cls(file=text.encodable(path.name), number=number)

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}"


def prefix(line: SourceLine | None) -> str:
    """For the start of a message."""
    return f"{line}: " if line else ""


class _Statement(Record):
    kind: str  # a stable name, for code to branch on
    template: str  # for `str.format`, with the figures
    figures: dict[str, Figure] = Field(default_factory=dict)

    def describe(self) -> str:
        return self.template.format(**self.figures)


class Cause(_Statement):
    """The likely cause of a finding."""

    @classmethod
    def of(cls, kind: str, template: str, **figures: Figure) -> Self:
        return cls(kind=kind, template=template, figures=figures)


class Finding(_Statement):
    verdict: Literal["wrong", "not verified"]
    cause: Cause | None = None
    line: SourceLine | None = None

    @classmethod
    def wrong(cls, kind: str, template: str, **figures: Figure) -> Self:
        return cls(verdict="wrong", kind=kind, template=template, figures=figures)

    @classmethod
    def not_verified(cls, kind: str, template: str, **figures: Figure) -> Self:
        return cls(verdict="not verified", kind=kind, template=template, figures=figures)

    def because(self, cause: Cause | None) -> Self:
        return self.model_copy(update={"cause": cause})

    def at(self, line: SourceLine | None) -> Self:
        return self.model_copy(update={"line": line})

    def describe(self) -> str:
        message = prefix(self.line) + super().describe()
        if self.cause:
            return f"{message} Likely cause: {self.cause.describe()}."
        return message

    def verification(self) -> Verification:
        return Verification(verdict=self.verdict, kind=self.kind, reason=self.describe())


class StateChange(NamedTuple):
    """Of one of a workload's variables, such as a buffer."""

    name: str
    kind: Literal["moved", "differs between ranks"]


class Findings(BaseModel):
    """All that one rank's checks have found, in order."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    approximate: bool = False  # the strategy's updates differ from the baseline's by design
    found: list[Finding] = Field(default_factory=list)
    checks: list[str] = Field(default_factory=list)  # those that ran
    remarks: list[str] = Field(default_factory=list)
    difference: float | None = None  # the largest, as a share of a gradient's norm
    can_audit: bool = True
    loss_depends_on_split: bool = False
    state_changes: set[StateChange] = Field(default_factory=set)
    may_act_later: frozenset[str] = frozenset()  # variables to check again at the run's end
    own_weights: frozenset[str] = frozenset()  # frozen weights that need not agree

    @property
    def fault(self) -> Finding | None:
        """The first that makes the case wrong. Later ones usually follow from it."""
        return next((finding for finding in self.found if finding.verdict == "wrong"), None)

    def add(self, finding: Finding | None) -> None:
        if finding:
            self.found.append(finding)

    def add_unless_approximate(self, finding: Finding | None) -> None:
        if not self.approximate:
            self.add(finding)

    def measured(self, difference: float) -> None:
        self.difference = max(self.difference or 0, difference)

    def include(self, later: "Findings") -> None:
        self.found += later.found
        self.checks += later.checks
        self.remarks += later.remarks
        if later.difference is not None:
            self.measured(later.difference)

    def verification(self) -> Verification:
        decisive = self.fault or next(iter(self.found), None)
        good: Verdict = "approximate" if self.approximate else "verified"
        outcome = decisive.verification() if decisive else Verification(verdict=good)
        evidence = {
            "difference": self.difference,
            "checks": tuple(self.checks),
            "remarks": tuple(self.remarks),
            "can_audit": self.can_audit,
            "loss_depends_on_split": self.loss_depends_on_split,
        }
        return outcome.model_copy(update=evidence)


# The ranks find these, and the leader weighs them for a script.
GRADIENTS_DIFFER = "gradients differ from the ranks' mean"
NOT_SYNCHRONISED = Cause.of("not synchronised", "gradients are not synchronised")


def summed(ranks: int, subject: str = "gradients") -> Cause:
    template = "{subject} are summed over the {ranks} ranks instead of averaged"
    return Cause.of("summed", template, subject=subject, ranks=ranks)


def divided_twice(ranks: int, subject: str = "gradients") -> Cause:
    template = "{subject} are divided by the {ranks} ranks twice"
    return Cause.of("divided twice", template, subject=subject, ranks=ranks)
