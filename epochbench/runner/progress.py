"""Shows how far a case is: a live line in a terminal, and a line now and then in a log."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from epochbench import text
from epochbench.launch.heartbeat import Progress, Stage
from epochbench.plan.script_case import AnyCase

_FIRST_LOG_SECONDS = 10
_LONGEST_LOG_GAP_SECONDS = 300
_PACE_SECONDS = 2
_LONG_RUN_SECONDS = 300

# Draw on the line below pytest's own, and return to where pytest was writing.
_BELOW = "\033D\033[A\0337\033[B\r\033[K{}\0338"


class Display:
    def __init__(self, fd: int | None, *, may_draw: bool = True) -> None:
        """`fd` is the real standard output, past pytest's capture. None shows nothing."""
        self._fd = fd
        may_draw = may_draw and os.environ.get("TERM") != "dumb"
        self._is_terminal = may_draw and fd is not None and os.isatty(fd)
        self._began = self._next_log = 0.0
        self._is_line_open = True  # pytest leaves its line open for the next dot

    @contextmanager
    def activity(self, line: str) -> Iterator[None]:
        self._began, self._is_line_open = time.monotonic(), True
        self._next_log = self._began + _FIRST_LOG_SECONDS
        self.show(line)
        try:
            yield
        finally:
            if self._is_terminal:
                self._write(_BELOW.format(""))

    def show(self, line: str) -> None:
        line = text.plain(line)
        if self._is_terminal and self._fd is not None:
            columns = os.get_terminal_size(self._fd).columns or 80
            # The end of the line is what changes.
            self._write(_BELOW.format(line[-(columns - 1) :]))
            return
        now = time.monotonic()
        if now >= self._next_log:  # the gap between a log's lines doubles
            self._next_log = now + min(now - self._began, _LONGEST_LOG_GAP_SECONDS)
            self._write(f"\n{line}\n" if self._is_line_open else f"{line}\n")
            self._is_line_open = False

    def say(self, message: str) -> None:
        """Prints a line that is not drawn over."""
        self._write(f"\n{text.plain(message)}\n")
        self._is_line_open = False

    def _write(self, output: str) -> None:
        if self._fd is not None:
            with suppress(OSError):  # a closed terminal or a full log must not cost a result
                os.write(self._fd, output.encode())


class CaseProgress:
    def __init__(self, case: AnyCase, display: Display) -> None:
        # Called once, with the seconds before the first timed step and those of the epochs.
        self.on_pace: Callable[[float, float], None] | None = None
        self._began = time.monotonic()
        self._case = case
        self._display = display
        # By a repeat's label: the time of its first report, and the steps done by then.
        self._first_reports: dict[str, tuple[float, int]] = {}

    def __call__(self, label: str, progress: Progress) -> None:
        parts = filter(None, [label, self._describe(label, progress)])
        self._display.show(f"{self._case.id}: {', '.join(parts)}")

    def _describe(self, label: str, progress: Progress) -> str:
        if progress.stage is not Stage.TRAINING:
            return str(progress.stage)
        parts = [
            f"epoch {progress.epoch}/{self._case.epochs}",
            f"step {progress.step}/{progress.steps}",
        ]
        if progress.loss is not None:
            parts.append(f"loss {progress.loss:.4g}")
        seconds_left = self._seconds_left(label, progress)
        if math.isfinite(seconds_left):
            parts.append(f"{text.clock_time(seconds_left)} left")
        return ", ".join(parts)

    def _seconds_left(self, label: str, progress: Progress) -> float:
        """Of this repeat, at its pace so far."""
        now = time.monotonic()
        steps_done = (progress.epoch - 1) * progress.steps + progress.step
        first_time, first_steps = self._first_reports.setdefault(label, (now, steps_done))
        if steps_done <= first_steps:
            return math.inf
        step_seconds = (now - first_time) / (steps_done - first_steps)
        total_steps = self._case.epochs * progress.steps
        if self.on_pace and now - first_time >= _PACE_SECONDS:
            self.on_pace(first_time - self._began, step_seconds * total_steps)
            self.on_pace = None
        return step_seconds * (total_steps - steps_done)


def outlook(
    baseline: AnyCase, others: Sequence[AnyCase], setup_seconds: float, training_seconds: float
) -> str | None:
    """How long a model's cases will take, from the baseline's times. None for a short run."""
    cases = 1 + len(others)
    all_setups = setup_seconds * cases  # each includes the search of --batch max
    ideal_shares = 1 + sum(1 / case.topology.devices for case in others)
    shortest = all_setups + training_seconds * ideal_shares
    longest = all_setups + training_seconds * cases
    if longest < _LONG_RUN_SECONDS:
        return None
    message = f"At its baseline's pace, {baseline.model.name} takes {text.clock_time(shortest)}"
    if others:
        message += f" for {cases} cases if they scale perfectly"
        message += f", and {text.clock_time(longest)} with no speedup"
    message += "."
    if not baseline.steps:
        message += " --steps 50 gives a projection sooner."
    return message
