"""Fails a run whose tests all passed or were skipped, if it checked less than it was asked to."""

from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import pytest

from epochbench import text
from epochbench.plan.case import BASELINE_STRATEGY
from epochbench.plugin import pytest_private, selection
from epochbench.plugin.session import Session
from epochbench.results.storage import benchmark_private

_ON_REPORT = "epochbench_ending"  # xdist carries a report's attributes to the leader


class _Ending(NamedTuple):
    id: str
    strategy: str | None  # None for a device or link
    skip_reason: str | None


class Gates:
    def __init__(self, config: pytest.Config, session: Session) -> None:
        self._config = config
        self._session = session
        self._options = session.run.options
        self._endings: list[_Ending] = []
        self._shortfalls: list[str] = []

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        case = selection.case_of(item) or selection.checkpoint_of(item)
        component = selection.component_of(item)
        is_ours = case or item.get_closest_marker(selection.COMPONENT_MARK)
        if is_ours and (call.when == "call" or report.skipped):
            subject = case or component
            name = subject.id if subject else item.name
            reason = str(call.excinfo.value) if report.skipped and call.excinfo else None
            setattr(report, _ON_REPORT, (name, case and case.strategy.name, reason))
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if hasattr(report, _ON_REPORT):
            self._endings.append(_Ending(*getattr(report, _ON_REPORT)))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        option = self._config.option
        is_looking = option.collectonly or option.setupplan
        if session.exitstatus or is_looking or pytest_private.is_xdist_worker(self._config):
            return
        self._shortfalls = [*self._of_acceptance(), *self._of_options()]
        if self._shortfalls or benchmark_private.Plugin(self._config).has_regressions():
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        yield
        for shortfall in self._shortfalls:
            terminalreporter.write_line(text.plain(f"ERROR: {shortfall}"), red=True)

    def _of_acceptance(self) -> Iterator[str]:
        checks = [ending for ending in self._endings if ending.strategy is None]
        skipped = [check for check in checks if check.skip_reason is not None]
        components = {component.id for component in self._session.checks.selected}
        unjudged = [check for check in skipped if check.id in components]
        if unjudged:
            yield f"{len(unjudged)} of {len(checks)} checks gave no verdict{_example(unjudged)}"
        elif checks and checks == skipped:
            yield f"no device or link was checked{_example(skipped)}"

    def _of_options(self) -> Iterator[str]:
        options = self._options
        gates = {
            "--require-verified": (options.require_verified, self._not_verified),
            "--require-expectations": (options.require_expectations, self._not_expected),
            "--expectations": (options.expectations, self._file_unused),
            "--max-epoch-seconds": (options.max_epoch_seconds, self._time_unused),
            "--min-speedup": (options.min_speedup, self._speedup_unused),
            "--benchmark-compare-fail": (self._config.option.benchmark_compare_fail, self._unsaved),
        }
        for flag, (is_given, shortfalls) in gates.items():
            if is_given and (first := next(shortfalls(), None)):
                yield f"{flag}: {first}"

    def _not_verified(self) -> Iterator[str]:
        yield from self._not_run([ending for ending in self._endings if ending.strategy])

    def _not_expected(self) -> Iterator[str]:
        yield from self._not_run(self._endings)
        for ending in self._endings:
            if ending.skip_reason is not None:
                if self._session.is_pinned(ending.id):
                    yield f"{ending.id} is pinned, and was skipped: {ending.skip_reason}."
            elif ending.strategy != BASELINE_STRATEGY and not self._limits([ending]):
                yield (
                    f"{ending.id} was held to none of its entries. Give it one that its test "
                    "asserts. A speedup is not asserted when oversubscribed."
                )
        if not self._limits(self._endings):
            yield "no case was held to an entry. A baseline has no speedup to assert."

    def _file_unused(self) -> Iterator[str]:
        if self._options.require_expectations:  # which asks for more
            return
        yield from self._none_ran(self._endings)
        if self._session.timed and not self._limits(self._endings):
            yield f"no case was held to an entry of {self._options.expectations}. Pin this run."

    def _time_unused(self) -> Iterator[str]:
        yield from self._none_ran(self._endings)
        if "max_epoch_seconds" not in self._limits(self._endings):
            yield "no case was held to it. It is for training cases."

    def _speedup_unused(self) -> Iterator[str]:
        yield from self._none_ran(self._endings)
        if "min_speedup" not in self._limits(self._endings):
            yield "no case was held to it. That takes a case with a baseline, not oversubscribed."

    def _unsaved(self) -> Iterator[str]:
        if not self._endings:  # benchmarks that are not ours
            return
        yield from self._not_run(self._endings)
        uncompared = benchmark_private.Plugin(self._config).uncompared()
        if uncompared:
            yield (
                f"the saved run has no time for {text.count(len(uncompared), 'case')}, such as "
                f"{uncompared[0]}. Compare with a run of the same options, or deselect them."
            )

    def _not_run(self, endings: Sequence[_Ending]) -> Iterator[str]:
        """Baselines are put into every run, so they alone do not do what was asked."""
        yield from self._none_ran(endings)
        others = [ending for ending in endings if ending.strategy != BASELINE_STRATEGY]
        if others:
            yield from self._none_ran(others, "no case but the baseline")
        for strategy in self._options.settings.get("strategy", ()):
            own = [ending for ending in endings if ending.strategy == strategy.name]
            if own:
                yield from self._none_ran(own, f"no case of {strategy.name}")

    def _none_ran(self, endings: Sequence[_Ending], which: str = "no case") -> Iterator[str]:
        if all(ending.skip_reason is not None for ending in endings):
            yield f"{which} ran{_example(endings)}"

    def _limits(self, endings: Sequence[_Ending]) -> set[str]:
        return {limit for ending in endings for limit in self._session.limits_applied(ending.id)}


def _example(skipped: Sequence[_Ending]) -> str:
    if not skipped:
        return "."
    return f". {skipped[0].id} was skipped: {skipped[0].skip_reason}."
