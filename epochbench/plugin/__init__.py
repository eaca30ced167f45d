"""The pytest plugin. It runs in the leader, which never imports torch."""

from collections.abc import Generator

import pytest

from epochbench.plan.profiler import Profiler, Schedule
from epochbench.plugin import arguments
from epochbench.plugin.fixtures import baseline, environment, expected, profiler, training_case
from epochbench.plugin.leading import lead
from epochbench.plugin.recording import record
from epochbench.results.bound import Bound

__all__ = [
    "Profiler",
    "Schedule",
    "baseline",
    "environment",
    "expected",
    "profiler",
    "record",
    "training_case",
]


def pytest_addoption(parser: pytest.Parser) -> None:
    arguments.declare(parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    with lead(config):
        return (yield)


def pytest_assertrepr_compare(op: str, left: float | None, right: object) -> list[str] | None:
    return [right.explain(left)] if op == "in" and isinstance(right, Bound) else None
