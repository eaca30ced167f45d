"""Takes a workload's case through its check, its timed runs and its profile."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from epochbench import locations, tasks, text
from epochbench.errors import CaseFailure, InputError
from epochbench.launch import blame
from epochbench.launch.heartbeat import Progress
from epochbench.plan.allocation import memory_per_device
from epochbench.plan.case import Case
from epochbench.plan.hazard import Hazard
from epochbench.plan.profiler import Profiler
from epochbench.record import Record
from epochbench.results.findings import Finding, Findings, StateChange
from epochbench.results.result import Profile, RankReport, Result
from epochbench.results.telemetry import Measurement
from epochbench.results.verification import Verification
from epochbench.runner import estimates, largest_batch
from epochbench.runner.base_runner import BaseRunner, MakeTask, R, unless_wrong
from epochbench.runner.context import RunContext

T = TypeVar("T")

# Of a node's memory, what a search may fill: nothing but the kernel's killer stops a CPU rank.
_HOST_MEMORY_SHARE = 0.8


class CaseRunner(BaseRunner[Case]):
    def __init__(
        self, run: RunContext, case: Case, *, is_too_large: bool = False, folder: Path | None = None
    ) -> None:
        """A model that `is_too_large` for one device is never built whole."""
        super().__init__(run, case, folder)
        self._context = run
        self._planned = case
        self._is_too_large = is_too_large
        self._has_trained = False
        self._survey: tasks.Survey | None = None
        self._hazards: tuple[Hazard, ...] | None = None
        self._checked = Findings()  # by rank 0, before the timed run
        is_searching = case.largest_batch or case.baseline_pass
        if is_searching and case.device == "cpu" and not case.memory_limit:
            self._memory_limit = int(_HOST_MEMORY_SHARE * memory_per_device(self._placements))

    @property
    def gpu_names(self) -> set[str]:
        return {gpu.name for placement in self._placements for gpu in placement.gpus}

    def train(self, repeats: int = 1, *, near: int | None = None) -> Result:
        """Each repeat has fresh processes. A search for the largest batch starts `near`."""
        if self._case.largest_batch and self._case.ranks > 1:  # the search comes before the check
            self._survey_ahead()
        return self._allowing_for_hazards(partial(self._train_at_batch, repeats, near))

    def time_steps(
        self, on_progress: Callable[[Progress], None], **fields: Any
    ) -> list[tasks.TimedSteps]:
        """A trial of --strategy auto. `fields` are those of `TimeSteps`."""

        def attempt() -> list[tasks.TimedSteps]:
            task = self._task(tasks.TimeSteps, **fields)
            return self._run(task, tasks.TimedSteps, "rank", limited=True, on_progress=on_progress)

        return self._allowing_for_hazards(attempt)

    def _allowing_for_hazards(self, attempt: Callable[[], T]) -> T:
        """A failure that the engine can be set up to avoid gets a second attempt."""
        try:
            return attempt()
        except CaseFailure as failure:
            if not self._can_allow_for_more(failure):
                raise
        try:
            return attempt()
        except CaseFailure as failure:
            if failure.status != "oom" or not self._hazards:
                raise
            cause = f"{self._hazards[0].describe()}, so more weights stay gathered at once."
            raise CaseFailure("oom", f"{cause} {failure.reason}") from None

    def _train_at_batch(self, repeats: int, near: int | None) -> Result:
        timed = partial(self._train, repeats=repeats)
        if not self._planned.largest_batch:
            return timed(self._planned)
        self._case = self._planned
        near = self._forecast_batch() or near
        return largest_batch.train(
            self._case, self._data.samples, near=near, attempt=self._try, timed=timed
        )

    def profile(self, profiler: Profiler) -> Profile:
        if self._has_trained:
            return super().profile(profiler)
        with suppress(CaseFailure):  # a resumed case has its time, and so had no obstacle
            self._survey_ahead()
        profile = super().profile(profiler)
        if profile.error and self._survey and self._allow_for(self._survey.hazards):
            return super().profile(profiler)
        return profile

    def _forecast_batch(self) -> int | None:
        """Only a place to start from, so a model that cannot be forecast does without."""
        case = self._case.model_copy(update={"memory_limit": self._memory_limit})
        with suppress(InputError):
            (estimate,) = estimates.of(self._context, [case])
            if isinstance(estimate, tasks.Estimate):
                return estimate.largest_batch
        return None

    def _survey_ahead(self) -> None:
        """Ranks that call different modules would wait for each other, so that cannot be tried."""
        survey = self._take_survey()
        # A user's strategy may deal with it in a way of its own.
        if survey.obstacle and self._is_built_in():
            raise CaseFailure("crashed", survey.obstacle)
        self._allow_for(hazard for hazard in survey.hazards if hazard.is_about_order)

    def _can_allow_for_more(self, failure: CaseFailure) -> bool:
        """Engines abort, hang or mix gradients up, and do not say why. Raises a known obstacle."""
        survey = self._survey
        if failure.status == "oom" or (survey and failure.reason == survey.obstacle):
            return False
        if failure.status == "timeout":
            if not blame.waits_for_peers(failure.reason):
                return False  # the model itself is stuck, and would be again
            survey = self._take_survey(is_thorough=True)
        survey = survey or self._take_survey()
        if survey.obstacle and self._is_built_in():
            raise CaseFailure("crashed", survey.obstacle) from None
        if survey.obstacle:
            reason = f"{survey.obstacle} It ended with: {failure.reason.splitlines()[0]}"
            raise CaseFailure(failure.status, reason) from None
        return self._allow_for(survey.hazards)

    def _take_survey(self, *, is_thorough: bool = False) -> tasks.Survey:
        self._survey = tasks.Survey()
        if not (self._case.is_baseline or self._case.one_process):
            with suppress(CaseFailure):  # then the case itself will say what is wrong
                task = self._small(tasks.SurveyPasses, is_thorough=is_thorough)
                self._survey, *_ = self._run(task, tasks.Survey, "survey")
        return self._survey

    def _allow_for(self, hazards: Iterable[Hazard]) -> bool:
        """Returns whether any of them is new to the engine."""
        before, self._hazards = self._hazards or (), tuple(hazards)
        return not set(self._hazards) <= set(before)

    def _is_built_in(self) -> bool:
        return self._case.strategy.path.parent == locations.STRATEGIES

    def _try(self, case: Case) -> None:
        task = partial(tasks.TryBatch, case=case, data=self._data, hazards=self._hazards)
        self._run(task, Record, "search", label=f"trying batch {case.batch}", limited=True)

    def _train(self, case: Case, repeats: int) -> Result:
        self._case = case  # with its batch, for the passes that follow
        self._has_trained = True
        return self._check_and_time(repeats)

    def count_flops(self) -> Measurement:
        task = self._task(tasks.CountFlops, on_fake_tensors=self._is_too_large)
        return self._measure(task, "counting them")

    def measure_peak_tflops(self) -> Measurement:
        return self._measure(self._task(tasks.MeasurePeak), "measuring the GPU's peak")

    def _task(self, kind: type[tasks.RankTask], **fields: Any) -> MakeTask:
        return partial(kind, case=self._case, data=self._data, hazards=self._hazards, **fields)

    def _small(self, kind: type[tasks.RankTask], **fields: Any) -> MakeTask:
        """For a task that holds the whole model on one device."""
        case = self._case.model_copy(update={"fewer_blocks": self._is_too_large})
        return partial(kind, case=case, data=self._data, hazards=self._hazards, **fields)

    def _on_one_device(self, task: MakeTask, returns: type[R]) -> R:
        case, first = self._case, self._placements[:1]
        jobs = self._nodes.jobs(first, task, case.device, threads=case.threads, alone=True)
        return self._nodes.launcher.run(jobs, returns, self._limits)[0]

    def _measure(self, task: MakeTask, doing: str) -> Measurement:
        try:
            return self._on_one_device(task, Measurement)
        except (CaseFailure, InputError) as error:
            return Measurement(reason=f"{doing} failed ({text.plain(str(error))})")

    def _profile_task(self, **fields: Any) -> MakeTask:
        return self._task(tasks.ProfileWorkload, **fields)

    def _timed_run(self, repeat: int, repeats: int, *, audits: bool) -> list[RankReport]:
        task = self._task(
            tasks.Train,
            audits=audits,
            evaluates=repeat == 1,
            checks_start=self._is_too_large and repeat == 1,
            own_weights=self._checked.own_weights,
        )
        reports = self._run_repeat(task, repeat, repeats)
        if "start" in self._checked.checks and not any(r.findings.fault for r in reports):
            self._check_later_changes(reports[0].findings)
        return reports

    def _check_later_changes(self, timed: Findings) -> None:
        """A variable may first move, or first differ between the ranks, after the check's steps."""
        while unseen := frozenset(timed.state_changes - self._checked.state_changes):
            seen = self._check_again(timed, min(unseen).name, until=unseen)
            # A check that saw none of them has trained as long as the timed run.
            self._checked.state_changes |= (seen & unseen) or unseen
            if timed.found:
                return
        variables, self._checked.may_act_later = self._checked.may_act_later, frozenset()
        if variables:
            self._check_again(timed, min(variables), at_the_end=variables)

    def _check_again(self, timed: Findings, name: str, **fields: Any) -> set[StateChange]:
        """Adds to the timed run's findings, and returns the changes that it saw."""
        try:
            of_ranks = self._check(**fields)
        except CaseFailure as failure:
            detail = failure.reason.partition("\n")[0]
            template = "the check of {name}, which changed later in the run, failed ({detail})"
            timed.add(Finding.not_verified("check raised", template, name=name, detail=detail))
            return set()
        for findings in of_ranks:
            timed.include(findings)
        return of_ranks[0].state_changes

    def _check(self, **fields: Any) -> list[Findings]:
        task = partial(self._small(tasks.CheckEquivalence), **fields)
        return [checked.findings for checked in self._run(task, tasks.Checked, "check")]

    def verify(self) -> Verification:
        if self._case.is_baseline:
            return Verification(verdict="baseline")
        try:
            checked = self._check()
        except CaseFailure as failure:
            if failure.reason == tasks.SURVEY_NEEDED:
                self._survey_ahead()
                return self.verify()
            # The check asks more of a model than training does. If training is at fault too,
            # the timed run will say so.
            detail, _, traceback = failure.reason.partition("\n")
            if failure.status == "oom" and not self._is_too_large:
                self._is_too_large = True
                return self.verify()
            if failure.status == "oom":
                template = (
                    "the replay does not fit in memory, even with only two of each run of blocks "
                    "({detail})"
                )
                return Finding.not_verified("too large", template, detail=detail).verification()
            if not failure.raised:
                raise
            template = "the check raised an exception ({detail})"
            raised = Finding.not_verified("check raised", template, detail=detail)
            return raised.verification().model_copy(update={"traceback": traceback})
        self._checked = checked[0]
        of_ranks = [findings.verification() for findings in checked]
        if self._case.known_fault:  # it may strike on any step, so good steps show nothing
            known = Finding.not_verified("known fault", "{fault}", fault=self._case.known_fault)
            of_ranks.insert(0, known.verification())
        return unless_wrong(of_ranks)
