"""Takes a script's case through its timed runs and its profile."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from epochbench import files, locations, tasks
from epochbench.errors import CaseFailure
from epochbench.launch.heartbeat import Progress, Stage
from epochbench.launch.messages import Task
from epochbench.launch.watch import Job
from epochbench.plan.case import Case
from epochbench.results.result import RankReport, Result
from epochbench.results.telemetry import Measurement
from epochbench.results.verification import Verification
from epochbench.runner import script_checks
from epochbench.runner.case_runner import CaseRunner
from epochbench.runner.context import RunContext

OUT = "{out}"
_FOR_SCRIPTS = {tasks.Train: tasks.TimeScript, tasks.ProfileSteps: tasks.ProfileScript}


class ScriptRunner(CaseRunner):
    def __init__(self, run: RunContext, case: Case, baseline: Result | None = None) -> None:
        super().__init__(run, case)
        self._baseline = baseline.script if baseline else None
        self._stage = Stage.STARTING
        self._on_progress = partial(self._note_stage, self._on_progress)

    def verify(self) -> Verification:
        return Verification(verdict="baseline" if self._case.is_baseline else "verified")

    def count_flops(self) -> Measurement:
        return Measurement(reason="they are not counted for a script")

    def _timed_run(self, repeat: int, repeats: int, *, audits: bool) -> list[RankReport]:
        reports = super()._timed_run(repeat, repeats, audits=audits)
        return script_checks.against_baseline(reports, self._baseline, self._case)

    def _task(self, kind: type[tasks.RankTask], **fields: Any) -> Callable[..., Task]:
        """Each run gets a folder of its own, or a script might resume from the last one's."""
        model, script = self._case.model, self._case.model.script
        assert script
        if any(OUT in argument for argument in script.arguments):
            with files.writing(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
                out = tempfile.mkdtemp(prefix="out-", dir=self._folder)
            arguments = tuple(argument.replace(OUT, out) for argument in script.arguments)
            model = model.model_copy(
                update={"script": script.model_copy(update={"arguments": arguments})}
            )
        case = self._case.model_copy(update={"model": model})
        return partial(_FOR_SCRIPTS[kind], case=case, data=self._data, **fields)

    def _adjusted(self, job: Job) -> Job:
        own: Mapping[str, str] = {
            "OMP_NUM_THREADS": str(self._case.threads),
            "HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0"),
        }
        return replace(job, cold=True, environment={**job.environment, **own})

    def _note_stage(
        self, show: Callable[[str, Progress], None], label: str, progress: Progress
    ) -> None:
        self._stage = progress.stage
        show(label, progress)

    def _with_cause(self, failure: CaseFailure) -> CaseFailure:
        """One line, with the script's own last frame. The logs have the rest."""
        first, name = failure.reason.partition("\n")[0], self._case.model.path.name
        frames = re.findall(r'File "(.*?)", line (\d+)', failure.reason)
        if failure.status == "timeout":  # a stack is printed from the inside out
            frames.reverse()
            if self._stage <= Stage.SETTING_UP:
                first = f"{name} took no optimizer step: {first}"
        elif not failure.raised or Path(frames[-1][0]).is_relative_to(locations.ENGINES.parent):
            return failure
        own = [(file, line) for file, line in frames if locations.is_users(file)]
        where = f", at {Path(own[-1][0]).name}, line {own[-1][1]}" if own else ""
        return CaseFailure(failure.status, f"{first}{where}. Its logs are in {self._folder}")
