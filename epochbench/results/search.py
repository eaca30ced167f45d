"""What a search of `--strategy auto` tried, and what it chose."""

from pydantic import Field

from epochbench.errors import CaseFailure, FailureStatus
from epochbench.plan.choice import Choice
from epochbench.record import Record


class Trial(Record):
    settings: Choice
    length: str  # short, long, or full: the checks and the timed run of a would-be winner
    status: str  # ok, a case's failure, not verified, or changes training
    reason: str | None = None
    seconds: float  # that the trial took
    steps: int | None = None  # that were timed
    samples_per_second: float | None = None
    peak_memory_bytes: int | None = None
    has_batch_norm: bool = False


class Search(Record):
    candidates: int
    too_large: int = 0  # of those, by their forecast
    plain: Choice | None = None  # ddp, with the settings as they were given
    trials: tuple[Trial, ...] = ()
    passed_over: dict[str, str] = Field(default_factory=dict)  # by name, why it could not win
    winner: Choice | None = None

    @property
    def seconds(self) -> float:
        """Without the winner's own checks and timed run."""
        return sum(trial.seconds for trial in self.trials)


class SearchFailure(CaseFailure):
    """No candidate could train."""

    def __init__(self, status: FailureStatus, reason: str, search: Search) -> None:
        super().__init__(status, reason)
        self.search = search
