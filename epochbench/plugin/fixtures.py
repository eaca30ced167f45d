"""The fixtures that bench/ is written with."""

from dataclasses import dataclass

import pytest

from epochbench.errors import CaseFailure
from epochbench.expectations.expected import Expected
from epochbench.plan.profiler import Profiler
from epochbench.plan.script_case import AnyCase
from epochbench.plugin.selection import case_of, checkpoint_of, component_of
from epochbench.plugin.session import SESSION, Session
from epochbench.results.check_result import CheckResult, Component
from epochbench.results.checkpoints.record import CheckpointRecord
from epochbench.results.result import Baseline, Result
from epochbench.runner.checkpoints.script import NEVER_SAVED


@dataclass(frozen=True)
class Environment:
    """A case's ranks, each with its Fabric or DeepSpeed engine."""

    case: AnyCase
    _session: Session

    def train(self, profiler: Profiler | None = None) -> Result:
        """Check, time and profile the case in fresh processes, which are gone when this returns."""
        return self._session.training.train(self.case, profiler or Profiler())


@dataclass(frozen=True)
class Check:
    """One device, link or storage of the allocation."""

    component: Component
    tolerance_percent: float
    _session: Session
    _expected: Expected

    def run(self) -> CheckResult:
        """Measure it among its peers. The first call measures them all."""
        found = self._session.checks.measure(self.component)
        if not found:
            pytest.skip("it needs two working nodes")
        if found.disturbed and not self._passes(found):
            pytest.skip(
                f"inconclusive: {found.name} was slow, but other load disturbed it. Repeat the "
                "check on a quiet machine, with a core for each device"
            )
        return found

    def _passes(self, found: CheckResult) -> bool:
        peers = self._expected.among_peers(found, self.tolerance_percent)
        pinned = self._expected.step_seconds(found)
        return found.slowdown_percent in peers and found.step_seconds in pinned


@dataclass(frozen=True)
class CheckpointCheck:
    """One case, to be saved and resumed."""

    case: AnyCase
    _session: Session

    def run(self) -> CheckpointRecord:
        """Saves it, and resumes it in fresh processes. Fails if the resume is wrong."""
        found = self._session.checkpoints.measure(self.case)
        if found.verification == "wrong":
            raise CaseFailure("wrong", found.verification_reason or "")
        if found.verification_kind == NEVER_SAVED:
            pytest.fail(found.verification_reason or "", pytrace=False)
        return found


@pytest.fixture
def training_case(request: pytest.FixtureRequest) -> AnyCase:
    """One combination of model, strategy, device, topology and epochs. It parametrizes a test."""
    found = case_of(request.node)
    assert found is not None
    return found


@pytest.fixture
def environment(request: pytest.FixtureRequest, training_case: AnyCase) -> Environment:
    """The case's ranks and engine, ready to train."""
    session = request.config.stash[SESSION]
    if reason := session.training.skip_reason(training_case):
        pytest.skip(reason)
    return Environment(training_case, session)


@pytest.fixture
def profiler(request: pytest.FixtureRequest) -> Profiler:
    """The settings from which each rank builds its profiler. Override it in bench/conftest.py."""
    return request.config.stash[SESSION].run.options.profiler


@pytest.fixture
def expected(request: pytest.FixtureRequest) -> Expected:
    """The bounds from the command line, the workload and expectations.toml."""
    return request.config.stash[SESSION].expected(request.path.parent)


@pytest.fixture
def baseline(
    request: pytest.FixtureRequest, training_case: AnyCase, expected: Expected
) -> Baseline:
    """The result of `single` at 1x1 on the same work, or the reason that there is none."""
    return request.config.stash[SESSION].training.baseline(training_case, expected)


@pytest.fixture
def device_check(request: pytest.FixtureRequest) -> Check:
    """One device. It parametrizes a test."""
    return _check(request, request.config.stash[SESSION].run.options.device_tolerance)


@pytest.fixture
def link_check(request: pytest.FixtureRequest) -> Check:
    """The links within a node, a node's link to the others, or all. It parametrizes a test."""
    return _check(request, request.config.stash[SESSION].run.options.link_tolerance)


@pytest.fixture
def checkpoint_check(request: pytest.FixtureRequest) -> CheckpointCheck:
    """One case of a workload or a script. It parametrizes a test."""
    case, session = checkpoint_of(request.node), request.config.stash[SESSION]
    assert case is not None
    reason = session.training.skip_reason(case)
    if reason:
        pytest.skip(reason)
    return CheckpointCheck(case, session)


@pytest.fixture
def storage_check(request: pytest.FixtureRequest) -> Check:
    """A node's storage, or that of all nodes at once. It parametrizes a test."""
    return _check(request, request.config.stash[SESSION].run.options.storage_tolerance)


def _check(request: pytest.FixtureRequest, tolerance_percent: float) -> Check:
    component = component_of(request.node)
    assert component is not None
    session = request.config.stash[SESSION]
    return Check(component, tolerance_percent, session, session.expected(request.path.parent))
