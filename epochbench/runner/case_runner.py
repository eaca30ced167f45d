"""Takes one case through its check, its timed runs and its profile, each in fresh processes."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from epochbench import files, tasks, text
from epochbench.errors import CaseFailure, InputError
from epochbench.launch.heartbeat import Progress
from epochbench.launch.messages import Task
from epochbench.launch.watch import Job, Limits
from epochbench.plan.allocation import hardware_name, memory_per_device
from epochbench.plan.case import Case
from epochbench.plan.profiler import Profiler, nsys_command
from epochbench.record import Record
from epochbench.results.findings import Finding
from epochbench.results.result import Profile, RankReport, Result, Run
from epochbench.results.telemetry import Measurement
from epochbench.results.verification import Verification
from epochbench.runner import largest_batch, libraries
from epochbench.runner.context import RunContext
from epochbench.runner.progress import CaseProgress

R = TypeVar("R", bound=Record)

# Of a node's memory, what a search may fill: nothing but the kernel's killer stops a CPU rank.
_HOST_MEMORY_SHARE = 0.8


class CaseRunner:
    def __init__(self, run: RunContext, case: Case, *, is_too_large: bool = False) -> None:
        """A model that `is_too_large` for one device is never built whole."""
        self._nodes, self._case, self._data = run.nodes, case, run.data_for(case)
        self._is_too_large = is_too_large
        self._folder = run.journal.case_folder(case)
        self.progress = CaseProgress(case, run.display)
        self._on_progress: Callable[[str, Progress], None] = self.progress
        self._placements = run.nodes.place(case.device, case.topology, one_process=case.one_process)
        self._limits = Limits(run.options.hang_timeout, run.options.case_timeout, time.monotonic())
        self._memory_limit = case.memory_limit
        if case.largest_batch and case.device == "cpu" and not case.memory_limit:
            self._memory_limit = int(_HOST_MEMORY_SHARE * memory_per_device(self._placements))

    @property
    def gpu_names(self) -> set[str]:
        return {gpu.name for placement in self._placements for gpu in placement.gpus}

    def train(self, repeats: int = 1, *, near: int | None = None) -> Result:
        """Each repeat has fresh processes. A search for the largest batch starts `near`."""
        timed = partial(self._train, repeats=repeats)
        try:
            if not self._case.largest_batch:
                return timed(self._case)
            near = self._forecast_batch() or near
            return largest_batch.train(
                self._case, self._data.samples, near=near, attempt=self._try, timed=timed
            )
        except CaseFailure as failure:
            raise self._with_cause(failure) from None

    def _forecast_batch(self) -> int | None:
        """Only a place to start from, so a model that cannot be forecast does without."""
        case, capacity = self._case, memory_per_device(self._placements)
        task = tasks.ForecastMemory(
            cases=(case,), data=self._data, capacity_bytes=self._memory_limit or capacity
        )
        try:
            found = self._nodes.run_anywhere(task, tasks.MemoryForecasts, case.device)
        except (CaseFailure, InputError):
            return None
        return next((one.largest_batch for one in found.forecasts), None)

    def _with_cause(self, failure: CaseFailure) -> CaseFailure:
        """Engines abort, hang or mix gradients up when ranks skip modules, and do not say why."""
        case, branches = self._case, None
        if case.ranks > 1 and not case.recipe.find_unused_parameters and failure.status != "oom":
            with suppress(CaseFailure, InputError):
                branches = self._on_one_device(self._small(tasks.FindBranches), tasks.Branches)
        if not (branches and branches.modules):
            return failure
        return CaseFailure(
            failure.status,
            f"the ranks use different modules, such as {branches.modules[0]}. Set the workload's "
            f"find_unused_parameters=True. It ended with: {failure.reason.splitlines()[0]}",
        )

    def _try(self, case: Case) -> None:
        task = partial(tasks.TryBatch, case=case, data=self._data)
        self._run(task, Record, "search", label=f"trying batch {case.batch}", limited=True)

    def _train(self, case: Case, repeats: int) -> Result:
        self._case = case  # with its batch, for the passes that follow
        placements, began = self._placements, time.monotonic()
        verification = self.verify()
        check_seconds = time.monotonic() - began
        runs, audits = [], verification.can_audit and not case.is_baseline
        for repeat in range(1, repeats + 1):
            reports = self._timed_run(repeat, repeats, audits=audits)
            of_ranks = (report.findings.verification() for report in reports)
            verification = _unless_wrong([verification, *of_ranks])
            runs.append(Run.of_ranks(reports))
        return Result(
            runs=tuple(runs),
            case=case,
            data_id=self._data.id,
            dataset_size=self._data.samples,
            hosts=tuple(dict.fromkeys(placement.node.host for placement in placements)),
            hardware=hardware_name(placements, case.threads),
            oversubscribed=case.threads > self._nodes.allocation.cores_per_rank(placements),
            verification=verification,
            files=reports[0].files,
            libraries=libraries.versions(reports[0].modules),
            check_seconds=check_seconds,
            memory_capacity_bytes=self._memory_limit or memory_per_device(placements),
        )

    def count_flops(self) -> Measurement:
        task = self._task(tasks.CountFlops, on_fake_tensors=self._is_too_large)
        return self._measure(task, "counting them")

    def measure_peak_tflops(self) -> Measurement:
        return self._measure(self._task(tasks.MeasurePeak), "measuring the GPU's peak")

    def _task(self, kind: type[tasks.RankTask], **fields: Any) -> Callable[..., Task]:
        return partial(kind, case=self._case, data=self._data, **fields)

    def _small(self, kind: type[tasks.RankTask]) -> Callable[..., Task]:
        """For a task that holds the whole model on one device."""
        case = self._case.model_copy(update={"fewer_blocks": self._is_too_large})
        return partial(kind, case=case, data=self._data)

    def _on_one_device(self, task: Callable[..., Task], returns: type[R]) -> R:
        case, first = self._case, self._placements[:1]
        jobs = self._nodes.jobs(first, task, case.device, threads=case.threads, alone=True)
        return self._nodes.launcher.run(jobs, returns, self._limits)[0]

    def _measure(self, task: Callable[..., Task], doing: str) -> Measurement:
        try:
            return self._on_one_device(task, Measurement)
        except (CaseFailure, InputError) as error:
            return Measurement(reason=f"{doing} failed ({text.plain(str(error))})")

    def profile(self, profiler: Profiler) -> Profile:
        """A failure here is the profile's alone: the case has its time."""
        case = self._case
        folder = profiler.folder / self._folder.parent.name / case.id if profiler.folder else None
        folder = folder or self._folder / "profile"
        if not any(map(profiler.covers, range(case.ranks))):
            return Profile(unavailable=f"--prof-ranks names none of its {case.ranks} ranks")
        task = partial(self._task, tasks.ProfileSteps, profiler=profiler, folder=folder)
        found = []
        try:
            with files.writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            if profiler.trace or profiler.memory_debug:
                found = self._run(task(under_nsys=False), Profile, "profile")
            if (extra := profiler.nsys) is not None:  # apart, as only one profiler can hold CUPTI
                wrappers = {
                    rank: nsys_command(extra, folder / f"nsys_rank{rank}")
                    for rank in filter(profiler.covers, range(case.ranks))
                }
                self._run(task(under_nsys=True), Profile, "nsys", wrappers)
        except (CaseFailure, InputError) as error:
            return Profile(folder=folder, error=f"profiling failed: {error}")
        return Profile.of_ranks(found, folder)

    def _timed_run(self, repeat: int, repeats: int, *, audits: bool) -> list[RankReport]:
        board = self._folder / ("tensorboard" if repeat == 1 else f"tensorboard.{repeat}")
        task = self._task(tasks.Train, board=board, audits=audits, evaluates=repeat == 1)
        label = f"repeat {repeat}/{repeats}" if repeats > 1 else ""
        return self._run(task, RankReport, "rank", label=label, limited=True)

    def verify(self) -> Verification:
        """What can be told before the timed run."""
        if self._case.is_baseline:
            return Verification(verdict="baseline")
        try:
            of_ranks = self._run(self._small(tasks.CheckEquivalence), Verification, "check")
        except CaseFailure as failure:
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
        if self._case.known_fault:  # it may strike on any step, so good steps show nothing
            known = Finding.not_verified("known fault", "{fault}", fault=self._case.known_fault)
            of_ranks.insert(0, known.verification())
        return _unless_wrong(of_ranks)

    def _run(
        self,
        task: Callable[..., Task],
        returns: type[R],
        log: str,
        wrappers: Mapping[int, tuple[str, ...]] | None = None,
        *,
        label: str = "",
        limited: bool = False,
    ) -> list[R]:
        """`label` tells this pass from others like it. A `limited` one is held to its memory."""
        jobs = self._nodes.jobs(
            self._placements,
            task,
            self._case.device,
            threads=self._case.threads,
            logs=[self._folder / f"{log}{rank}.log" for rank in range(self._case.ranks)],
            memory_limit=self._memory_limit if limited else None,
        )
        for rank, wrapper in (wrappers or {}).items():
            jobs[rank] = replace(jobs[rank], wrapper=wrapper)
        on_progress = partial(self._on_progress, label)
        try:
            return self._launch(jobs, returns, on_progress)
        except InputError as error:
            raise CaseFailure.of(error) from None

    def _launch(
        self, jobs: Sequence[Job], returns: type[R], on_progress: Callable[[Progress], None]
    ) -> list[R]:
        return self._nodes.launcher.run(jobs, returns, self._limits, on_progress)


def _unless_wrong(parts: Sequence[Verification]) -> Verification:
    whole = Verification.of_all(parts)
    if whole.verdict == "wrong":
        raise CaseFailure("wrong", whole.reason or "", kind=whole.kind)
    return whole
