"""Takes a case of either type through its timed runs and its profile, each in fresh processes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from epochbench import files
from epochbench.errors import CaseFailure, InputError
from epochbench.launch.heartbeat import Progress
from epochbench.launch.messages import Task
from epochbench.launch.watch import Job, Limits
from epochbench.plan.allocation import hardware_name, memory_per_device
from epochbench.plan.case import Case
from epochbench.plan.profiler import Profiler, nsys_command
from epochbench.plan.script_case import ScriptCase
from epochbench.record import Record
from epochbench.results.result import Profile, RankReport, Result, Run
from epochbench.results.verification import Verification
from epochbench.runner import libraries
from epochbench.runner.context import RunContext
from epochbench.runner.progress import CaseProgress

C = TypeVar("C", Case, ScriptCase)
R = TypeVar("R", bound=Record)
MakeTask = Callable[..., Task]  # given each rank's `rank_info`


class BaseRunner(ABC, Generic[C]):
    def __init__(self, run: RunContext, case: C, folder: Path | None = None) -> None:
        self.progress = CaseProgress(case, run.display)
        self._nodes = run.nodes
        self._case: C = case
        self._data = run.data_for(case)
        self._folder = folder or run.journal.case_folder(case)
        self._placements = run.nodes.place(case.device, case.topology, one_process=case.one_process)
        self._limits = Limits(run.options.hang_timeout, run.options.case_timeout, time.monotonic())
        self._memory_limit = case.memory_limit

    @abstractmethod
    def verify(self) -> Verification:
        """What can be told before the timed run."""

    @abstractmethod
    def _timed_run(self, repeat: int, repeats: int, *, audits: bool) -> list[RankReport]: ...

    @abstractmethod
    def _profile_task(self, **fields: Any) -> MakeTask: ...

    def profile(self, profiler: Profiler) -> Profile:
        """A failure here is the profile's alone: the case has its time."""
        case, folder = self._case, self._folder / "profile"
        if profiler.folder:
            folder = profiler.folder / self._folder.parent.name / self._folder.name
        ranks = list(filter(profiler.covers, range(case.ranks)))
        if not ranks:
            return Profile(unavailable=f"--prof-ranks names none of its {case.ranks} ranks")
        task = partial(self._profile_task, profiler=profiler, folder=folder)
        profiles = []
        try:
            with files.writing(folder):
                folder.mkdir(parents=True, exist_ok=True)
            if profiler.trace or profiler.memory_debug:
                profiles = self._run(task(under_nsys=False), Profile, "profile")
            if profiler.nsys is not None:  # apart, as only one profiler can hold CUPTI
                wrappers = {
                    rank: nsys_command(profiler.nsys, folder / f"nsys_rank{rank}") for rank in ranks
                }
                self._run(task(under_nsys=True), Profile, "nsys", wrappers)
        except (CaseFailure, InputError) as error:
            return Profile(folder=folder, error=f"profiling failed: {error}")
        return Profile.of_ranks(profiles, folder)

    def _check_and_time(self, repeats: int) -> Result:
        case, placements = self._case, self._placements
        began = time.monotonic()
        verification = self.verify()
        check_seconds = time.monotonic() - began
        audits = verification.can_audit and not case.is_baseline
        runs = []
        for repeat in range(1, repeats + 1):
            reports = self._timed_run(repeat, repeats, audits=audits)
            of_ranks: list[Verification] = [report.findings.verification() for report in reports]
            verification = unless_wrong([verification, *of_ranks])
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

    def _run_repeat(self, task: MakeTask, repeat: int, repeats: int) -> list[RankReport]:
        board = self._folder / ("tensorboard" if repeat == 1 else f"tensorboard.{repeat}")
        label = f"repeat {repeat}/{repeats}" if repeats > 1 else ""
        return self._run(partial(task, board=board), RankReport, "rank", label=label, limited=True)

    def _run(
        self,
        task: MakeTask,
        returns: type[R],
        log: str,
        wrappers: Mapping[int, tuple[str, ...]] | None = None,
        *,
        label: str = "",
        limited: bool = False,
        on_progress: Callable[[Progress], None] | None = None,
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
        try:
            return self._launch(jobs, returns, on_progress or partial(self.progress, label))
        except InputError as error:
            raise CaseFailure.of(error) from None

    def _launch(
        self, jobs: Sequence[Job], returns: type[R], on_progress: Callable[[Progress], None]
    ) -> list[R]:
        return self._nodes.launcher.run(jobs, returns, self._limits, on_progress)


def unless_wrong(parts: Sequence[Verification]) -> Verification:
    whole = Verification.of_all(parts)
    if whole.verdict == "wrong":
        raise CaseFailure("wrong", whole.reason or "", kind=whole.kind)
    return whole
