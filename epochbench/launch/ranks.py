"""One case's ranks: checks that they do the baseline's work, then times them."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from epochbench import files
from epochbench.errors import CaseFailure, InputError
from epochbench.launch import tasks
from epochbench.launch.launcher import Launcher, device_environment
from epochbench.launch.pulse import Progress
from epochbench.launch.watch import Job, Limits
from epochbench.plan.allocation import hardware_name
from epochbench.plan.case import Case
from epochbench.record import Record
from epochbench.results.result import RankReport, Result, Verification

R = TypeVar("R", bound=Record)


class Ranks:
    def __init__(
        self,
        launcher: Launcher,
        case: Case,
        data: tasks.Data,
        *,
        folder: Path,
        scratch: Path,
        timeout: float | None,
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._launcher = launcher
        self._case = case
        self._data = data
        self._folder = folder
        self._scratch = scratch
        self._on_progress = on_progress
        self._slots = launcher.place(case.device, case.topology, one_process=case.one_process)
        self._limits = Limits(
            hang_seconds=launcher.hang_seconds, case_seconds=timeout, case_began=time.monotonic()
        )

    def train(self) -> Result:
        case, slots = self._case, self._slots
        verification = self._verify()
        check_seconds = time.monotonic() - self._limits.case_began
        reports = self._run(partial(tasks.Train, case=case, data=self._data), RankReport, "rank")
        for report in reports:
            if report.wrong:
                raise CaseFailure("wrong", report.wrong)
        return Result.of_ranks(
            reports,
            case=case,
            data_id=self._data.id,
            dataset_size=self._data.samples,
            hosts=tuple(dict.fromkeys(slot.survey.host for slot in slots)),
            hardware=hardware_name(slots, case.threads),
            oversubscribed=case.threads > self._launcher.allocation.cores_per_rank(slots),
            verification=verification,
            check_seconds=check_seconds,
        )

    def _verify(self) -> Verification:
        if self._case.is_baseline:
            return Verification(verdict="baseline")
        # Clipping hides a gradient of the wrong size, so the first step goes without it.
        for clip_norm in dict.fromkeys([None, self._case.recipe.clip_norm]):
            verification = self._check(clip_norm)
            if verification.verdict == "wrong":
                raise CaseFailure("wrong", verification.reason or "")
            if verification.verdict != "verified":
                break
        return verification

    def _check(self, clip_norm: float | None) -> Verification:
        with files.writing(self._scratch):
            exchange = tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True)
        task = partial(
            tasks.CheckEquivalence,
            case=self._case,
            data=self._data,
            clip_norm=clip_norm,
            exchange=Path(exchange.name),
        )
        try:
            with exchange:
                return self._run(task, Verification, "check")[0]
        except CaseFailure as failure:
            # The check asks more of a model than training does. If training is at fault too,
            # the timed run will say so.
            if failure.status == "oom":
                why = "the check needs the whole model on one device, and it does not fit"
            elif failure.raised:
                why = "the check could not run"
            else:
                raise
            detail = failure.reason.partition("\n")[0]
            return Verification(verdict="not verified", reason=f"{why} ({detail})")

    def _run(self, task: Callable[..., tasks.Task], returns: type[R], log: str) -> list[R]:
        case = self._case
        seats = self._launcher.seats(self._slots, case.device, case.threads)
        environment = device_environment(case.device)
        jobs = [
            Job(slot.agent, task(seat=seat), environment, self._folder / f"{log}{seat.rank}.log")
            for slot, seat in zip(self._slots, seats, strict=True)
        ]
        try:
            return self._launcher.run(jobs, returns, self._limits, self._on_progress)
        except InputError as error:  # by now it is one case's trouble, and the others go on
            raise CaseFailure("crashed", str(error)) from None
