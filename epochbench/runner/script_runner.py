"""Takes a script's case through its timed runs and its profile."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from epochbench import files, locations, tasks
from epochbench.errors import CaseFailure
from epochbench.launch.heartbeat import Progress, Stage
from epochbench.launch.watch import Job
from epochbench.masking import Masker, secrets_in_environment
from epochbench.plan.script_case import ScriptCase
from epochbench.results.result import RankReport, Result
from epochbench.results.script import Reads
from epochbench.results.telemetry import Measurement
from epochbench.results.verification import Verification
from epochbench.runner import script_checks
from epochbench.runner.base_runner import BaseRunner, MakeTask, R
from epochbench.runner.context import RunContext
from epochbench.runner.sandbox import refusals, written
from epochbench.runner.script_inputs import ScriptInputs

OUT = "{out}"


class ScriptRunner(BaseRunner[ScriptCase]):
    def __init__(self, run: RunContext, case: ScriptCase, baseline: Result | None = None) -> None:
        super().__init__(run, case)
        self._script = case.model.script
        self._baseline = baseline.script if baseline else None
        self._stage = Stage.STARTING
        self._sandboxes = run.sandboxes
        self._secrets = (*self._script.secrets, *secrets_in_environment())
        self._outputs = [self._folder]
        self._reads: list[Reads] = []
        allowed = run.options.allow_writes or ()
        self._inputs = ScriptInputs(run.journal, allowed)

    def train(self, repeats: int = 1) -> Result:
        try:
            result = self._check_and_time(repeats)
        except CaseFailure as failure:
            raise self._with_cause(failure) from None
        assert result.script
        learnt_by_running = {
            "inputs": self._inputs.describe(self._reads),
            "fingerprint": result.script.fingerprint,
            "flops_per_sample": Measurement(reason="they are not counted for a script"),
        }
        return result.model_copy(update=learnt_by_running)

    def verify(self) -> Verification:
        return Verification(verdict="baseline" if self._case.is_baseline else "verified")

    def _timed_run(self, repeat: int, repeats: int, *, audits: bool) -> list[RankReport]:
        reports = self._run_repeat(self._task(tasks.TimeScript), repeat, repeats)
        self._reads += [report.reads for report in reports]
        return script_checks.against_baseline(reports, self._baseline, self._case)

    def _profile_task(self, **fields: Any) -> MakeTask:
        if not fields["folder"].is_relative_to(self._folder):
            self._outputs = [self._folder, fields["folder"]]
        return self._task(tasks.ProfileScript, **fields)

    def _task(self, kind: type[tasks.ScriptTask], **fields: Any) -> MakeTask:
        """Each run gets a folder of its own, or a script might resume from the last one's."""
        arguments = self._script.real_arguments
        if any(OUT in argument for argument in arguments):
            with files.writing(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
                out = tempfile.mkdtemp(prefix="out-", dir=self._folder)
            arguments = tuple(argument.replace(OUT, out) for argument in arguments)
        return partial(kind, case=self._case, arguments=arguments, **fields)

    def _launch(
        self, jobs: Sequence[Job], returns: type[R], on_progress: Callable[[Progress], None]
    ) -> list[R]:
        jobs = [self._adjusted(job) for job in jobs]
        on_progress = partial(self._note_stage, on_progress)
        masker = Masker(self._secrets)
        with ExitStack() as afterwards:
            for out in self._folder.glob("out-*") if self._secrets else ():
                afterwards.callback(written.mask, out, masker)
            if self._sandboxes.is_off:
                return super()._launch(jobs, returns, on_progress)
            agents = [job.agent for job in jobs]
            sandbox = afterwards.enter_context(self._sandboxes.open(agents, self._outputs))
            afterwards.callback(written.keep, sandbox.plan, self._folder / "written", masker)
            jobs = [replace(job, sandbox=sandbox.entrances[job.agent]) for job in jobs]
            logs = [job.log for job in jobs if job.log]
            with refusals.stopping_the_case(self._case.model.path.name, logs, sandbox.plan):
                return super()._launch(jobs, returns, on_progress)

    def _adjusted(self, job: Job) -> Job:
        own: Mapping[str, str] = {
            "OMP_NUM_THREADS": str(self._case.threads),
            "HF_HUB_OFFLINE": os.environ.get("HF_HUB_OFFLINE", "0"),
        }
        environment = {**job.environment, **own}
        return replace(job, cold=True, environment=environment, secrets=self._secrets)

    def _note_stage(self, show: Callable[[Progress], None], progress: Progress) -> None:
        self._stage = progress.stage
        show(progress)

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
