"""Runs cases without pytest, so that a benchmark can choose their order and skip their checks."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path

from epochbench.plan import matrix
from epochbench.plan.case import Case
from epochbench.plan.options import Options
from epochbench.results.result import Result
from epochbench.results.verification import Verification
from epochbench.runner.case_runner import CaseRunner
from epochbench.runner.context import RunContext
from epochbench.runner.progress import Display


class _Unchecked(CaseRunner):
    """The checks have processes of their own, so they change neither a time nor a peak."""

    def verify(self) -> Verification:
        return Verification(verdict="baseline", can_audit=False)


@contextmanager
def planned(folder: Path, typed: Mapping[str, str]) -> Iterator[tuple[RunContext, list[Case]]]:
    options = Options.read({**typed, "--results-dir": str(folder)}.get)
    with closing(RunContext(options, job=None, name=None, display=Display(None))) as run:
        cases = list(matrix.build(options.settings, run.nodes.allocation, run.inspector))
        run.inspector.preload(case.strategy for case in cases)
        for case in cases:  # as a run does, which has the agents import the model's code
            run.fingerprint_of(case)
        yield run, cases


def train(run: RunContext, case: Case) -> Result:
    return _Unchecked(run, case).train()
