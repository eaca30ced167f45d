"""What the plugin's hooks and fixtures share during one pytest run."""

import shlex
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pytest

from epochbench import text
from epochbench.errors import InputError
from epochbench.expectations import limits_file
from epochbench.expectations.expected import Expected
from epochbench.health.checks import Checks
from epochbench.results.fingerprint import Planned
from epochbench.runner.checkpoints.cases import Checkpoints
from epochbench.runner.context import RunContext
from epochbench.runner.training import Training


class Session:
    def __init__(self, run: RunContext, *, timed: bool) -> None:
        self.run = run
        self.timed = timed
        self.training = Training(run)
        self.checks = Checks(run)
        self.checkpoints = Checkpoints(run, self.training)
        self.planned: dict[str, Planned] = {}  # by test id
        self.compared: Sequence[str] = ()
        self.setup_seconds = 0.0
        self._began = time.monotonic()
        self._expected: dict[Path, Expected] = {}

    @property
    def has_work(self) -> bool:
        return bool(self.training.selected or self.checks.selected or self.checkpoints.selected)

    def expected(self, test_folder: Path) -> Expected:
        if test_folder not in self._expected:
            options = self.run.options
            path = options.expectations or test_folder / "expectations.toml"
            self._expected[test_folder] = Expected(
                limits=limits_file.load(path) if path.exists() else limits_file.LimitsFile(),
                max_epoch_seconds=options.max_epoch_seconds,
                min_speedup=options.min_speedup,
                timed=self.timed,
            )
        return self._expected[test_folder]

    def limits_applied(self, case_id: str) -> set[limits_file.Limit]:
        each = (expected.applied.get(case_id, ()) for expected in self._expected.values())
        return set().union(*each)

    def is_pinned(self, case_id: str) -> bool:
        """On hardware that this run has."""
        names = {planned.hardware for planned in self.planned.values()}
        files = [expected.limits for expected in self._expected.values()]
        return any(file.pins(hardware, case_id) for file in files for hardware in names)

    def prepare(self) -> None:
        """Do all that can fail on bad input, so that it fails before any training."""
        self.planned = self.checkpoints.prepare() | self.training.prepare() | self.checks.prepare()
        if self.run.options.require_expectations and (uncovered := self.uncovered()):
            name, why = next(iter(uncovered.items()))
            raise InputError(
                f"--require-expectations: {len(uncovered)} of {len(self.planned)} cases have none, "
                f"such as {name}: {why}. Use the options of the pinned run, or pin this one."
            )
        self.setup_seconds = time.monotonic() - self._began

    def coverage(self) -> str | None:
        """A pass must not look the same with a pin and without."""
        has_entries = any(expected.limits.entries for expected in self._expected.values())
        if not (has_entries and self.planned):
            return None
        uncovered, planned = self.uncovered(), len(self.planned)
        gaps = (f" {name} has none: {why}." for name, why in uncovered.items())
        covered = planned - len(uncovered)
        return f"The expectations cover {covered} of {planned} cases.{next(gaps, '')}"

    def not_asserted(self) -> str | None:
        """Nor must a pass look like more than it is."""
        training, expected = self.training, next(iter(self._expected.values()), None)
        timed = [training.results[case] for case, one in training.records.items() if one.rounds]
        gaps = Counter(gap for result in timed for gap in expected.gaps(result)) if expected else {}
        if not gaps:
            return None
        listed = "; ".join(f"{gap} in {text.count(cases, 'case')}" for gap, cases in gaps.items())
        save = "" if self.run.name else "save a good run with --benchmark-save=NAME, and "
        pin = f"run `epochbench pin {shlex.quote(self.run.name or 'NAME')}`"
        return f"Not asserted: {listed}. To hold later runs to their figures, {save}{pin}."

    def uncovered(self) -> dict[str, str]:
        """The planned cases that no expectation covers, and why."""
        known = [expected.limits for expected in self._expected.values()]
        of_checks = {c.id: limits_file.limits_for(c) for c in self.checks.selected}
        found = {}
        for name, (work, hardware, workload) in self.planned.items():
            limits = of_checks.get(name, limits_file.TRAINING_LIMITS)
            reasons = [file.why_none(hardware, name, work, limits, workload) for file in known]
            if None not in reasons:
                found[name] = str(reasons[0])
        return found


SESSION = pytest.StashKey[Session]()
