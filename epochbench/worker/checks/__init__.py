"""The checks of a timed run, for workloads and scripts alike.

Each module here sets `check` to a subclass of `Check`. They are judged in the order of their names.

A check hears the events of worker/events.py, from a workload or a script, and returns findings.
What only one source can tell is in worker/verify/ or worker/script/checks/. For example:

    class LearningRate(Check):
        highest = 0.0

        def before_update(self, optimizer: Optimizer) -> None:
            self.highest = max(self.highest, float(optimizer.param_groups[0]["lr"]))

        def judge(self) -> Findings:
            findings = Findings(checks=["learning rate"])
            rates = self.source.group.gather(self.highest, float)
            if len(set(rates)) > 1:
                text = "the ranks' learning rates go from {low:g} to {high:g}."
                findings.add(Finding.wrong("rates differ", text, low=min(rates), high=max(rates)))
            return findings

    check = LearningRate
"""

import importlib
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache

from epochbench.results.findings import Findings
from epochbench.worker.events import Listener, Source


class Check(Listener, ABC):
    """It listens to two untimed steps before the timed ones and two after, so it may be slow."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @abstractmethod
    def judge(self) -> Findings:
        """After the last step. All ranks call this together."""


@cache
def classes() -> list[type[Check]]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return [importlib.import_module(f"{__name__}.{name}").check for name in names]


def for_source(source: Source) -> list[Check]:
    return [check(source) for check in classes()]


def judge(checks: Iterable[Check], findings: Findings) -> None:
    for check in checks:
        findings.include(check.judge())
