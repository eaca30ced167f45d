"""The checks of a timed run, for workloads and scripts alike.

Each module here sets `check` to a subclass of `Check`. They are judged in the order of their names.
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
