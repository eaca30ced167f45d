"""Saves the run after each case and at its end, and prints the summary."""

import shlex
from collections import ChainMap
from collections.abc import Generator, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pytest

from epochbench import masking, text
from epochbench.errors import InputError
from epochbench.plan import variants
from epochbench.plan.case import Case
from epochbench.plugin import selection
from epochbench.plugin.benchmark import AnyRecord
from epochbench.plugin.session import Session
from epochbench.report import checkpoints, checks, summary
from epochbench.report.output import formats
from epochbench.results.case_record import CaseRecord
from epochbench.results.check_result import Component
from epochbench.results.storage import benchmark_private
from epochbench.results.storage.writer import SCHEMA

_XDIST_NOTICE = (
    "epochbench: under xdist the cases compete for the cores, so this run checks correctness "
    "only. No time or speedup is asserted, shown or saved."
)


class Summary:
    def __init__(self, config: pytest.Config, session: Session) -> None:
        self._config = config
        self._session = session
        self._saved: Path | None = None
        self._save_error: InputError | None = None
        self._saw_cases = False

    @cached_property
    def _plugin(self) -> benchmark_private.Plugin:
        return benchmark_private.Plugin(self._config)

    @cached_property
    def _last_checks(self) -> set[Component]:
        """The checks of a kind are measured at once, so one save after the last of them will do."""
        return set({check.kind: check for check in self._session.checks.selected}.values())

    @property
    def _has_cases(self) -> bool:
        return bool(self._session.training.selected or self._session.checkpoints.selected)

    @property
    def _ended(self) -> list[AnyRecord]:
        session = self._session
        return [
            *session.training.records.values(),
            *session.checks.results.values(),
            *session.checkpoints.records.values(),
        ]

    def pytest_sessionstart(self) -> None:
        if self._plugin.is_saving:
            self._session.run.early_work.append(self._plugin.look_up_origin)

    def pytest_collection_finish(self) -> None:
        if self._session.has_work:
            self._plugin.save_through(lambda: self._save(is_final=True))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Saves before the outcome is printed, as SIGKILL can come at any time."""
        report = yield
        is_ending = report.when == "call" or (report.when == "setup" and not report.passed)
        if is_ending and self._session.timed:
            has_run = (
                selection.case_of(item) or selection.checkpoint_of(item)
            ) and not report.skipped
            if has_run or selection.component_of(item) in self._last_checks:
                self._save(is_final=False)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._saw_cases |= selection.MARK in report.keywords

    def pytest_benchmark_update_machine_info(self, machine_info: dict[str, Any]) -> None:
        if self._session.has_work:
            run = self._session.run
            cases = [*self._session.training.selected, *self._session.checkpoints.selected]
            machine_info["nodes"] = run.nodes.allocation.describe()
            machine_info["threads"] = sorted({case.threads for case in cases})
            is_slurm = run.job and run.job.launcher == "Slurm"
            machine_info["slurm_job"] = run.job.id if is_slurm and run.job else None
            machine_info["launcher"] = run.job.launcher if run.job else None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._save_error:
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
        elif self._has_cases and self._session.run.inspector.refused:
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        ended = self._ended
        if ended and self._session.timed:
            self._plugin.hide_table(sum(bool(e.rounds) for e in ended))
        try:
            yield
        finally:  # also when --benchmark-compare-fail raises
            if not self._session.timed and self._saw_cases:
                terminalreporter.write_line(_XDIST_NOTICE, yellow=True)
            elif ended:
                terminalreporter.section("epochbench")
                for line in (*self._tables(), *self._footer()):
                    terminalreporter.write_line(line)

    def _tables(self) -> Iterator[str]:
        if results := list(self._session.checks.results.values()):
            yield formats.terminal(list(checks.blocks(results)))
        saves = list(self._session.checkpoints.records.values())
        if saves:
            yield formats.terminal(list(checkpoints.blocks(saves)), wrap=False)
        yield from summary.lines(self._session.training.records)
        yield from summary.tracebacks(self._session.training.results.values())

    def _save(self, *, is_final: bool) -> None:
        if not self._plugin.is_saving:
            return
        session, training = self._session, self._session.training
        records, results = training.records, session.checks.results
        unreached = [case for case in training.selected if case not in records]
        # A resumed run that stops early again must not replace a fuller file.
        if not self._ended or any(case.id in training.resumed for case in unreached):
            return
        stopped = "the run stopped before this case had finished"
        skipped = (CaseRecord.without_time(case, "skipped", stopped) for case in unreached)
        ended: list[AnyRecord] = [*self._ended, *skipped]
        has_checked_all = results.keys() >= set(session.checks.selected)
        has_resumed_all = session.checkpoints.records.keys() >= set(session.checkpoints.selected)
        section = {
            "schema": SCHEMA,
            "complete": training.is_complete and has_checked_all and has_resumed_all,
            "command": self._command(),
            "run_id": session.run.journal.id,
            "setup_seconds": session.setup_seconds,
            "libraries": dict(ChainMap(*(one.libraries for one in training.results.values()))),
            "unmeasured": [{"id": one.id, **one.stored()} for one in ended if not one.rounds],
        }
        try:
            self._saved = self._plugin.save(
                section,
                replacing=session.run.journal.saved_as,
                is_resumed=session.run.options.resume,
                is_final=is_final,
            )
            self._save_error = None
        except InputError as error:
            if not (is_final or self._save_error):
                session.run.display.say(f"The run cannot be saved at present: {error}")
            self._saved, self._save_error = None, error
        if self._saved and self._saved != session.run.journal.saved_as:
            with suppress(InputError):  # --resume also finds it by its run_id
                session.run.journal.note_saved(self._saved)

    def _footer(self) -> Iterator[str]:
        session, run, training = self._session, self._session.run, self._session.training
        yield from (text.plain(f"WARNING: {warning}") for warning in run.nodes.warnings)
        yield from run.nodes.notes
        for model, error in run.inspector.refused.items():
            yield text.plain(f"ERROR: {model.name} has no cases: {error}")
        given = run.options.settings
        cases = [case for case in training.selected if isinstance(case, Case)]
        if "data" in given and (unused := {c.model.name for c in cases if c.data is None}):
            yield text.plain(f"--data was not used by {', '.join(sorted(unused))}: it has its own.")
        if run.options.script_resume and not session.checkpoints.selected:
            yield "--script-resume was not used: it is for bench/test_checkpoints.py."
        if "tokenizer" in given and "data" not in given:
            yield "--tokenizer was not used: without --data, the tokens are generated."
        if "deepspeed_config" in given and not any(case.deepspeed_config for case in cases):
            yield "--deepspeed-config was not used: no DeepSpeed case was selected."
        yield from map(text.plain, filter(None, [session.coverage(), session.not_asserted()]))
        if session.compared:
            yield text.plain(f"Compared with {', '.join(session.compared)}")
        if training.resumed:
            resumed, selected = len(training.resumed), len(training.selected)
            yield f"Resumed with {resumed} of {selected} cases already measured."
        yield (
            f"Imports and data took {text.duration(session.setup_seconds)}, once for all cases. "
            f"Logs are in {self._short(run.journal.folder)}"
        )
        if folders := [r.profile.folder for r in training.results.values() if r.profile.folder]:
            yield f"Each case's profile is in a folder like {self._short(folders[-1])}"
        if self._saved:
            yield f"Saved as {self._short(self._saved)}"
        if self._save_error:
            yield f"ERROR: the run was not saved: {self._save_error}"
        if run.name and (self._save_error or not training.is_complete):
            name = shlex.quote(run.name)
            yield f"To finish the run, repeat the command with --resume --benchmark-save={name}"
        elif any(record.rounds for record in training.records.values()):
            yield text.plain(f"Next: {self._next_command()}")

    def _next_command(self) -> str:
        records = self._session.training.records.values()
        is_quick = any(r.preset == "quick" and r.follows_preset and not r.script for r in records)
        if self._saved and not is_quick:
            storage = self._short(self._saved.parents[1])
            run = self._session.run.name if storage == Path(".benchmarks") else None
            wanted = run or str(self._short(self._saved))
            return shlex.join(["epochbench", "report", wanted, "--output", "report.html"])
        more = ["--preset=standard"] if is_quick else []
        if not self._saved:
            more.append("--benchmark-save=mine")
        return self._command(*more)

    def _command(self, *more: str) -> str:
        given = [str(argument) for argument in self._config.invocation_params.args]
        for source in self._session.run.options.script or ():
            if source.script.variant:
                given = variants.masked(given, source.script.variant.values)
        return shlex.join(["pytest", *masking.mask_arguments(given).arguments, *more])

    def _short(self, path: Path) -> Path:
        here = self._config.invocation_params.dir
        return path.relative_to(here) if path.is_relative_to(here) else path
