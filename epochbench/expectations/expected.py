"""The bounds that a case is held to."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from epochbench.expectations.bound import NOT_ASSERTED, Bound
from epochbench.expectations.limits_file import Limit, LimitsFile
from epochbench.plan.case import Case
from epochbench.results.check_result import CheckResult
from epochbench.results.result import Baseline, NoBaseline, Result

# A collapse is a step this many times the baseline's, plus what an engine may cost however small
# the model. Sharding a tiny model is fifty times slower than not, and that is a result.
_COLLAPSE_FACTOR = 20
_ENGINE_SECONDS_PER_STEP = 0.1

_DIVERGENCE_FACTOR = 4  # a rise by this many times the first loss, or times 1 if that is more
_STANDARD_ERRORS = 6

_CLOCK_SHARE = 0.02
_CLOCK_SLACK_SECONDS = 0.02  # one time slice lost between the last step and the stop of the clock


@dataclass(frozen=True, kw_only=True)
class Expected:
    limits: LimitsFile
    max_epoch_seconds: float | None = None
    min_speedup: float | None = None
    timed: bool = True  # False under xdist, where cases compete for the cores
    # By case id, the limits from the file or the command line that a test has asked for and got.
    applied: dict[str, set[Limit]] = field(default_factory=dict)

    def progress(self, result: Result) -> Bound:
        """The loss must be finite, and must not have plainly diverged."""
        start, advice = result.starting_loss, "check the learning rate"
        most = start + _DIVERGENCE_FACTOR * max(abs(start), 1)
        # The largest batch takes a few steps, at a rate that is meant for another.
        if result.case.largest_batch or not result.lowest_late_loss > most:
            return Bound(figure="final loss", source=advice)
        source = f"it began at {start:.4g}, so it has diverged: {advice}"
        return Bound(figure="final loss", most=most, source=source)

    def agreement(self, result: Result, baseline: Baseline) -> Bound:
        if isinstance(baseline, NoBaseline) or _why_losses_part(result):
            return NOT_ASSERTED
        case = result.case
        assert isinstance(case, Case)
        recipe, target = case.recipe, baseline.final_loss
        margin = recipe.loss_abs_tolerance + recipe.loss_rel_tolerance * abs(target)
        source = (
            f"the baseline's {target:.4g}, within the workload's loss_rel_tolerance of "
            f"{recipe.loss_rel_tolerance:g} and loss_abs_tolerance of {recipe.loss_abs_tolerance:g}"
        )
        # The statistics of each part of a batch get noisier as the parts get more.
        if result.runs[0].has_batch_norm and (parts := case.batch_parts) > 2:
            margin *= parts / 2
            source += f", times {parts / 2:g} for batch norm over {parts} parts of a batch"
        # The mean of a few noisy steps, as a diffusion model's are, is itself noisy.
        if (noise := _STANDARD_ERRORS * baseline.runs[0].epochs[-1].loss_error) > margin:
            margin, source = noise, f"the baseline's {target:.4g}, within the noise of its steps"
        return Bound(
            figure="final loss", least=target - margin, most=target + margin, source=source
        )

    def clock(self, result: Result) -> Bound:
        if not self.timed:
            return NOT_ASSERTED
        return Bound(
            figure="the time of an epoch outside its steps",
            unit=" s",
            most=_CLOCK_SHARE * result.epoch_seconds + _CLOCK_SLACK_SECONDS,
            source=f"steps must add up to their epoch of {result.epoch_seconds:.4g} s, within "
            f"{_CLOCK_SHARE:.0%} and {_CLOCK_SLACK_SECONDS:g} s",
        )

    def epoch_seconds(self, result: Result) -> Bound:
        if not self.timed or not (found := self._limit("max_epoch_seconds", result)):
            return NOT_ASSERTED
        self._note(result.case.id, "max_epoch_seconds")
        return Bound(figure="epoch time", unit=" s", most=found[0], source=found[1])

    def final_loss(self, result: Result) -> Bound:
        if not (found := self._limit("max_final_loss", result)):
            return NOT_ASSERTED
        self._note(result.case.id, "max_final_loss")
        return Bound(figure="final loss", most=found[0], source=found[1])

    def evaluation(self, result: Result) -> Iterator[tuple[str, Bound]]:
        where = result.hardware, result.case.id, result.work, result.fingerprint
        for name, (least, source) in self.limits.find_all("min_evaluation", *where).items():
            self._note(result.case.id, "min_evaluation")
            yield name, Bound(figure=name, least=least, source=source)
        for name, (most, source) in self.limits.find_all("max_evaluation", *where).items():
            self._note(result.case.id, "max_evaluation")
            yield name, Bound(figure=name, most=most, source=source)

    def speedup(self, result: Result, baseline: Baseline) -> Bound:
        if not self.timed or result.case.is_baseline or result.oversubscribed:
            return NOT_ASSERTED
        found = self._limit("min_speedup", result)
        if isinstance(baseline, Result):
            if baseline.case == result.case:
                return NOT_ASSERTED
            least, source = found or _collapse(baseline)
        elif found:
            least, source = found[0], f"{found[1]}; {baseline.reason}"
        else:
            return NOT_ASSERTED
        if found:
            self._note(result.case.id, "min_speedup")
        return Bound(figure="speedup", least=least, source=source)

    def gaps(self, result: Result) -> Iterator[str]:
        """What this case was not held to."""
        case = result.case
        if not self._limit("max_epoch_seconds", result):
            yield "epoch time"
        if not self._limit("max_final_loss", result):
            yield "a limit on the final loss"
        if not case.is_baseline and (why := _why_losses_part(result)):
            yield f"ending at the baseline's loss ({why})"
        if not (case.is_baseline or result.oversubscribed or self._limit("min_speedup", result)):
            yield "a useful speedup"
        if result.oversubscribed and not case.is_baseline and self._limit("min_speedup", result):
            yield "speedup (oversubscribed)"

    def among_peers(self, standing: CheckResult, tolerance_percent: float) -> Bound:
        if standing.slowdown_percent is None:
            return NOT_ASSERTED
        against = f"against the median of its {standing.peers} peers"
        if standing.peers == 1:
            against = "against its only peer (either of the two may be at fault)"
        evidence = "; ".join(f"{name}: {value}" for name, value in standing.evidence.items())
        return Bound(
            figure=f"the slowdown of {standing.name} {against}",
            unit="%",
            most=tolerance_percent,
            source=f"at its best; {evidence}".removesuffix("; "),
        )

    def step_seconds(self, standing: CheckResult) -> Bound:
        if not (found := self._pinned("max_step_seconds", standing)):
            return NOT_ASSERTED
        self._note(standing.id, "max_step_seconds")
        return Bound(figure=f"a step of {standing.name}", unit=" s", most=found[0], source=found[1])

    def bandwidth(self, standing: CheckResult) -> Bound:
        return self._least_rate("min_gb_per_second", "bus", standing)

    def write_bandwidth(self, standing: CheckResult) -> Bound:
        return self._least_rate("min_write_gb_per_second", "write", standing)

    def read_bandwidth(self, standing: CheckResult) -> Bound:
        return self._least_rate("min_read_gb_per_second", "read", standing)

    def _least_rate(self, limit: Limit, kind: str, standing: CheckResult) -> Bound:
        found = self._pinned(limit, standing)
        if not found:
            return NOT_ASSERTED
        self._note(standing.id, limit)
        figure = f"the {kind} bandwidth of {standing.name}"
        return Bound(figure=figure, unit=" GB/s", least=found[0], source=found[1])

    def _note(self, case_id: str, limit: Limit) -> None:
        self.applied.setdefault(case_id, set()).add(limit)

    def _pinned(self, limit: Limit, part: CheckResult) -> tuple[float, str] | None:
        return self.limits.find(limit, part.hardware or "", part.id, part.work or "")

    def _limit(self, limit: Limit, result: Result) -> tuple[float, str] | None:
        if (value := getattr(self, limit, None)) is not None:
            return value, f"--{limit.replace('_', '-')}"
        return self.limits.find(
            limit, result.hardware, result.case.id, result.work, result.fingerprint
        )


def _why_losses_part(result: Result) -> str | None:
    """Why a correct run may end at another loss than its baseline."""
    if not isinstance(result.case, Case):
        return "not for a script"
    if result.case.batch_mode != "global":
        return "it needs --batch-mode global"
    if result.verification.verdict == "approximate":
        return "the strategy is approximate"
    return "the loss depends on the split" if result.verification.loss_depends_on_split else None


def _collapse(baseline: Result) -> tuple[float, str]:
    step = baseline.epoch_seconds / baseline.steps_per_epoch
    return step / (_COLLAPSE_FACTOR * step + _ENGINE_SECONDS_PER_STEP), (
        f"the default, which is very loose: {_COLLAPSE_FACTOR} times the baseline's "
        f"step, plus {_ENGINE_SECONDS_PER_STEP:g} s"
    )
