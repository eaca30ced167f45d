"""The pytest plugin. It runs in the leader, which never imports torch."""

from collections.abc import Generator

import pytest

from epochbench.expectations.bound import Bound
from epochbench.plan.profiler import Profiler, Schedule
from epochbench.plugin.benchmark import record, record_checkpoint, record_standing
from epochbench.plugin.fixtures import (
    baseline,
    checkpoint_check,
    device_check,
    environment,
    expected,
    link_check,
    profiler,
    storage_check,
    training_case,
)
from epochbench.plugin.leader import add_options, lead

__all__ = [
    "Profiler",
    "Schedule",
    "baseline",
    "checkpoint_check",
    "device_check",
    "environment",
    "expected",
    "link_check",
    "profiler",
    "record",
    "record_checkpoint",
    "record_standing",
    "storage_check",
    "training_case",
]


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config: pytest.Config) -> Generator[None, int, int]:
    with lead(config):
        return (yield)


def pytest_assertrepr_compare(op: str, left: float | None, right: object) -> list[str] | None:
    return [right.explain(left)] if op == "in" and isinstance(right, Bound) else None
