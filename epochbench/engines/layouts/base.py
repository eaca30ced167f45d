"""What the strategies in this folder have in common."""

from typing import Any, ClassVar

from epochbench.engines.strategy import Strategy
from epochbench.plan.case import Case


class SplitsModel(Strategy):
    """It comes before the engine that it builds on, among a strategy's base classes."""

    splits_model = True
    footprint: ClassVar[Any] = None

    @classmethod
    def skip_reason(cls, case: Case) -> str | None:
        if case.topology.devices == 1:
            return "it splits a model among devices, and there is one. Give a larger --topology"
        if case.compile:
            return "the checks cannot follow its exchanges through compiled code. Remove --compile"
        return super().skip_reason(case)

    def setup_code(self) -> str | None:
        """The code of the engine that it builds on would leave the split out."""
        return None
