"""The fixtures that bench/ is written with."""

from dataclasses import dataclass

import pytest

from epochbench.plan.case import Case
from epochbench.plan.profiler import Profiler
from epochbench.plugin.selection import case_of
from epochbench.plugin.suite import SUITE, Suite
from epochbench.results.expected import Expected
from epochbench.results.result import Baseline, Result


@dataclass(frozen=True)
class Environment:
    """A case's ranks, each with its Fabric or DeepSpeed engine."""

    case: Case
    _suite: Suite

    def train(self, profiler: Profiler | None = None) -> Result:
        """Check, time and profile the case in fresh processes, which are gone when this returns."""
        return self._suite.train(self.case, profiler or Profiler())


@pytest.fixture
def training_case(request: pytest.FixtureRequest) -> Case:
    """One combination of model, strategy, device, topology and epochs. It parametrizes a test."""
    found = case_of(request.node)
    assert found is not None
    return found


@pytest.fixture
def environment(request: pytest.FixtureRequest, training_case: Case) -> Environment:
    """The case's ranks and engine, ready to train."""
    suite = request.config.stash[SUITE]
    if reason := suite.skip_reason(training_case):
        pytest.skip(reason)
    return Environment(training_case, suite)


@pytest.fixture
def profiler(request: pytest.FixtureRequest) -> Profiler:
    """The settings from which each rank builds its profiler. Override it in bench/conftest.py."""
    return request.config.stash[SUITE].options.profiler


@pytest.fixture
def expected(request: pytest.FixtureRequest) -> Expected:
    """The bounds from the command line, the workload and expectations.toml."""
    return request.config.stash[SUITE].expected(request.path.parent)


@pytest.fixture
def baseline(request: pytest.FixtureRequest, training_case: Case, expected: Expected) -> Baseline:
    """The result of `single` at 1x1 on the same work, or the reason that there is none."""
    return request.config.stash[SUITE].baseline(training_case, expected)
