"""The two ways in which a run goes wrong: its input is bad, or a case fails."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Literal

FailureStatus = Literal["wrong", "oom", "timeout", "crashed"]


class InputError(Exception):
    """Something that the user can mend. The message says what, and is shown with no traceback."""


class InputWarning(UserWarning):
    """A part of the input was left out. The run's summary says so."""


class CaseFailure(Exception):
    """A case ended without a valid time."""

    def __init__(
        self, status: FailureStatus, reason: str, *, raised: bool = False, kind: str | None = None
    ) -> None:
        super().__init__(f"{status}: {reason}")
        self.status: FailureStatus = status
        self.reason = reason
        self.kind = kind  # of the finding, if a check found it wrong
        self.raised = raised  # by Python code in a rank, as opposed to a signal or a lost node

    @classmethod
    def of(cls, error: "CaseFailure | InputError") -> "CaseFailure":
        """Once ranks are running, bad input is one case's trouble, and the others go on."""
        return error if isinstance(error, CaseFailure) else cls("crashed", str(error))


def unknown(what: str, value: str, known: Iterable[str], alternative: str = "") -> InputError:
    names = list(known)
    guess = "".join(f" Did you mean {name}?" for name in get_close_matches(value, names, n=1))
    return InputError(f"unknown {what} {value!r}.{guess} Use {', '.join(names)}{alternative}.")
