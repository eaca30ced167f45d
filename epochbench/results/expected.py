"""The bounds that a case is held to."""

import math
from collections.abc import Container
from dataclasses import dataclass

from epochbench.results.bound import NOT_ASSERTED, Bound
from epochbench.results.expectations import Expectations, Limit
from epochbench.results.result import Baseline, NoBaseline, Result

# Sharding a small model can cost ten times its step, and that is a result, not a fault.
COLLAPSE_SPEEDUP = 0.02

_CLOCK_SHARE = 0.02
_CLOCK_SLACK_SECONDS = 0.02  # one time slice lost between the last step and the stop of the clock

Allowed = Container[float | None]


@dataclass(frozen=True, kw_only=True)
class Expected:
    expectations: Expectations
    max_epoch_seconds: float | None = None
    min_speedup: float | None = None
    timed: bool = True  # False under xdist, where cases compete for the cores

    def progress(self, result: Result) -> Allowed:
        start = result.starting_loss
        source = "below the first step's loss: check the learning rate, or train for longer"
        return Bound(figure="final loss", most=math.nextafter(start, -math.inf), source=source)

    def agreement(self, result: Result, baseline: Baseline) -> Allowed:
        """Only with a global batch do all topologies make the same updates."""
        if isinstance(baseline, NoBaseline) or result.case.batch_mode != "global":
            return NOT_ASSERTED
        recipe, target = result.case.recipe, baseline.final_loss
        margin = recipe.loss_abs_tolerance + recipe.loss_rel_tolerance * abs(target)
        return Bound(
            figure="final loss",
            least=target - margin,
            most=target + margin,
            source=f"the baseline's {target:.4g}, within the workload's loss_rel_tolerance of "
            f"{recipe.loss_rel_tolerance:g} and loss_abs_tolerance of {recipe.loss_abs_tolerance:g}",
        )

    def clock(self, result: Result) -> Allowed:
        if not self.timed:
            return NOT_ASSERTED
        return Bound(
            figure="the time of an epoch outside its steps",
            unit=" s",
            most=_CLOCK_SHARE * result.epoch_seconds + _CLOCK_SLACK_SECONDS,
            source=f"steps must add up to their epoch of {result.epoch_seconds:.4g} s, within "
            f"{_CLOCK_SHARE:.0%} and {_CLOCK_SLACK_SECONDS:g} s",
        )

    def epoch_seconds(self, result: Result) -> Allowed:
        if not self.timed or not (found := self._limit("max_epoch_seconds", result)):
            return NOT_ASSERTED
        return Bound(figure="epoch time", unit=" s", most=found[0], source=found[1])

    def speedup(self, result: Result, baseline: Baseline) -> Allowed:
        if not self.timed or result.case.is_baseline or result.oversubscribed:
            return NOT_ASSERTED
        found = self._limit("min_speedup", result)
        if isinstance(baseline, NoBaseline):
            if not found:
                return NOT_ASSERTED
            found = found[0], f"{found[1]}; {baseline.reason}"
        least, source = found or (COLLAPSE_SPEEDUP, "the default, which only catches a collapse")
        return Bound(figure="speedup", least=least, source=source)

    def _limit(self, limit: Limit, result: Result) -> tuple[float, str] | None:
        if (value := getattr(self, limit)) is not None:
            return value, f"--{limit.replace('_', '-')}"
        return self.expectations.find(limit, result.hardware, result.case.id)
