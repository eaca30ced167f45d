"""The test loop: prepares the run, turns signals into a clean stop, and notes each outcome."""

import signal
from collections.abc import Generator

import pytest

from epochbench.errors import CaseFailure, InputError
from epochbench.expectations.expected import Expected
from epochbench.launch.job import LIMIT_SIGNALS
from epochbench.plugin import pytest_private
from epochbench.plugin.benchmark import recorded
from epochbench.plugin.selection import case_of, checkpoint_of, component_of
from epochbench.plugin.session import Session
from epochbench.results.case_record import CaseRecord, NoTime
from epochbench.results.check_result import CheckResult
from epochbench.results.checkpoints.record import CheckpointRecord
from epochbench.results.result import Result
from epochbench.results.search import SearchFailure
from epochbench.results.storage import benchmark_private

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, *LIMIT_SIGNALS


class Outcomes:
    def __init__(self, config: pytest.Config, session: Session) -> None:
        self._config = config
        self._session = session
        # Put off until the cases' work and hardware are known.
        self._compare, config.option.benchmark_compare = config.option.benchmark_compare, False

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        ours = self._session
        if not (ours.has_work and ours.timed) or session.testsfailed or self._only_looking():
            self._load_comparison()
            return (yield)
        for number in STOP_SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, _stop)
        try:
            ours.prepare()
            self._load_comparison()
        except InputError as error:
            raise pytest.UsageError(str(error)) from None
        try:
            return (yield)
        finally:
            _ignore_stop_signals()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        if (case_of(item) or checkpoint_of(item)) and not self._only_looking():
            try:
                self._session.run.nodes.restart_lost()
            except InputError as error:
                raise item.session.Interrupted(str(error)) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        benchmark = pytest_private.fixture_of(item, "benchmark")
        if benchmark and (case_of(item) or component_of(item) or checkpoint_of(item)):
            # pytest's own name starts at its root folder, which --data or --model can move.
            file = f"{item.path.parent.name}/{item.path.name}"
            benchmark_private.adopt(benchmark, f"{file}::{item.name}")
        yield
        # Here, so that they hold in a test of the user's own too.
        result = self._session.training.results.get(case) if (case := case_of(item)) else None
        if result:
            self._require(result, self._session.expected(item.path.parent))
        resumed = checkpoint_of(item)
        checkpoint = self._session.checkpoints.records.get(resumed) if resumed else None
        is_required = self._session.run.options.require_verified
        if checkpoint and is_required and checkpoint.verification != "verified":
            why = f"{checkpoint.verification}: {checkpoint.verification_reason}"
            pytest.fail(f"--require-verified: this case is {why}", pytrace=False)

    def _require(self, result: Result, expected: Expected) -> None:
        found, is_required = result.verification, self._session.run.options.require_verified
        if is_required and found.verdict not in ("verified", "baseline"):
            why = ": ".join(filter(None, [found.verdict, found.reason]))
            pytest.fail(f"--require-verified: this case is {why}", pytrace=False)
        for name, bound in expected.evaluation(result):
            if (value := result.evaluation.get(name)) not in bound:
                pytest.fail(bound.explain(value), pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case, component, resumed = case_of(item), component_of(item), checkpoint_of(item)
        is_ending = call.when == "call" or (call.when == "setup" and not report.passed)
        if not ((case or component or resumed) and is_ending):
            return report
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, CaseFailure | InputError):
            report.longrepr = str(error)  # the leader's own traceback would say nothing
        if isinstance(error, InputError) and self._session.timed:  # such as a full disk
            item.session.shouldstop = str(error)
        benchmark = pytest_private.fixture_of(item, "benchmark")
        found = recorded(benchmark)
        if found and error:  # it keeps its time
            failed = {"status": "failed", "reason": _reason(error)}
            found = found.model_copy(update=failed)
            benchmark.extra_info.update(failed)
        elif error and case:
            kind = error.kind if isinstance(error, CaseFailure) else None
            found = CaseRecord.without_time(case, _status(error), _reason(error), kind)
            if isinstance(error, SearchFailure):
                found = found.model_copy(update={"search": error.search})
            is_cut_short = isinstance(error, CaseFailure) and self._session.run.nodes.losses
            if is_cut_short or isinstance(error, InputError):
                self._session.training.cut_short.add(case)
        elif error and component:
            found = CheckResult(**dict(component), status=_status(error), reason=_reason(error))
        elif error and resumed:
            known = self._session.checkpoints.records.get(resumed) or CheckpointRecord.of(resumed)
            ending = {"status": _status(error), "reason": _reason(error), "rounds": ()}
            if isinstance(error, pytest.fail.Exception):  # it ran, and showed nothing
                ending["status"] = "failed"
            found = known.model_copy(update=ending)
        if resumed and isinstance(found, CheckpointRecord):
            self._session.checkpoints.records[resumed] = found
        if case and isinstance(found, CaseRecord):
            self._session.training.records[case] = found
        if component and isinstance(found, CheckResult):
            self._session.checks.results[component] = found
        return report

    def _load_comparison(self) -> None:
        if self._compare:
            plugin = benchmark_private.Plugin(self._config)
            session = self._session
            run_id = session.run.journal.id if session.planned else None
            session.compared = plugin.compare_with(self._compare, session.planned, run_id)

    def _only_looking(self) -> bool:
        option = self._config.option
        return bool(option.collectonly or option.setupplan)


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


def _stop(number: int, _: object) -> None:
    _ignore_stop_signals()
    raise KeyboardInterrupt(signal.Signals(number).name)


def _ignore_stop_signals() -> None:
    """Saving comes next, and Slurm sends its SIGTERM twice."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
