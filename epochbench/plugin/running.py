"""The test loop: prepares the run, turns signals into a clean stop, and notes each outcome."""

import signal
from collections.abc import Generator
from dataclasses import replace
from typing import Any

import pytest

from epochbench.errors import CaseFailure, InputError
from epochbench.plan.case import Case
from epochbench.plugin import recording
from epochbench.plugin.selection import case_of, part_of
from epochbench.plugin.suite import Suite
from epochbench.results.outcome import Measured, NoTime, Outcome, Unmeasured
from epochbench.results.standing import Part, Standing

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


class Running:
    def __init__(self, config: pytest.Config, suite: Suite) -> None:
        self._config = config
        self._suite = suite
        # Put off until the cases' work and hardware are known.
        self._compare, config.option.benchmark_compare = config.option.benchmark_compare, False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        suite = self._suite
        if not (suite.has_work and suite.timed) or session.testsfailed or self._only_looking():
            self._load_comparison()
            return (yield)
        for number in _STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, _stop)
        try:
            suite.prepare()
            self._load_comparison()
        except InputError as error:
            raise pytest.UsageError(str(error)) from None
        try:
            return (yield)
        finally:
            _ignore_stop_signals()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_call(self, item: pytest.Item) -> None:
        if (case_of(item) or part_of(item)) and (benchmark := _benchmark(item)):
            recording.adopt(benchmark, item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case, part = case_of(item), part_of(item)
        if (
            not (case or part)
            or call.when == "teardown"
            or (call.when == "setup" and report.passed)
        ):
            return report
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, CaseFailure | InputError):
            report.longrepr = str(error)  # the leader's own traceback would say nothing
        if isinstance(error, InputError) and self._suite.timed:  # such as a full disk
            item.session.shouldstop = str(error)
        found = recording.recorded(benchmark := _benchmark(item))
        if found and error:
            benchmark.extra_info.update(status="failed", reason=_reason(error))
        if case and not isinstance(found, Standing) and (ending := _outcome(case, found, error)):
            self._suite.outcomes[case] = ending
        if part and not isinstance(found, Measured) and (standing := _standing(part, found, error)):
            self._suite.acceptance.standings[part] = standing
        return report

    def _load_comparison(self) -> None:
        if self._compare:
            suite = self._suite
            suite.compared = recording.compare_with(self._config, self._compare, suite.planned)

    def _only_looking(self) -> bool:
        option = self._config.option
        return bool(option.collectonly or option.setupplan)


def _outcome(case: Case, measured: Measured | None, error: BaseException | None) -> Outcome | None:
    if error is None:
        return measured
    if measured:
        return replace(measured, status="failed", reason=_reason(error))
    return Unmeasured(case, _status(error), _reason(error))


def _standing(part: Part, found: Standing | None, error: BaseException | None) -> Standing | None:
    if error is None:
        return found
    ending = {"status": "failed" if found else _status(error), "reason": _reason(error)}
    return Standing(**(found or part).model_dump() | ending)


def _status(error: BaseException) -> NoTime:
    if isinstance(error, CaseFailure):
        return error.status
    if isinstance(error, pytest.skip.Exception):
        return "skipped"
    return "wrong" if isinstance(error, AssertionError) else "crashed"


def _reason(error: BaseException) -> str:
    if isinstance(error, CaseFailure):
        return error.reason
    return str(error).removeprefix("assert ") or type(error).__name__


def _benchmark(item: pytest.Item) -> Any:
    return getattr(item, "funcargs", {}).get("benchmark")


def _stop(number: int, _: object) -> None:
    _ignore_stop_signals()
    raise KeyboardInterrupt(signal.Signals(number).name)


def _ignore_stop_signals() -> None:
    """Saving comes next, and Slurm sends its SIGTERM twice."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
