"""Takes a script's case through its timed runs and its profile."""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from epochbench import files, locations, tasks
from epochbench.errors import CaseFailure, InputError
from epochbench.launch.heartbeat import Progress, Stage
from epochbench.launch.watch import Job
from epochbench.masking import Masker, secrets_in_environment
from epochbench.plan.allocation import Placement
from epochbench.plan.script_case import ScriptCase
from epochbench.plan.variants import OUT
from epochbench.results.case_record import CaseRecord
from epochbench.results.findings import Finding, Findings
from epochbench.results.result import RankReport, Result
from epochbench.results.script import Observation, Reads
from epochbench.results.telemetry import Measurement
from epochbench.results.verification import Verification
from epochbench.runner import script_checks
from epochbench.runner.base_runner import BaseRunner, MakeTask, R
from epochbench.runner.context import RunContext
from epochbench.runner.sandbox import Opened, refusals, written
from epochbench.runner.script_inputs import ScriptInputs

T = TypeVar("T")

# In a traceback: the code that a run without checks leaves out.
_CHECKING = re.compile(
    r'File ".*/epochbench/worker/(checks/|verify/|script/(checks/|replay/|gradients|flops|tape))'
)
_NAMES_DEVICES = re.compile(r"devices|world.?size|num_nodes|mesh|\bGPUs\b|\branks\b", re.IGNORECASE)
_TAKES_ALL_GPUS = "does not match the world size"  # in Lightning's error
_ONE_DEVICE = (
    "Have it take its number of devices from LOCAL_WORLD_SIZE or WORLD_SIZE, as in "
    'devices=int(os.environ["LOCAL_WORLD_SIZE"])'
)


class ScriptRunner(BaseRunner[ScriptCase]):
    def __init__(
        self, run: RunContext, case: ScriptCase, baseline: Result | CaseRecord | None = None
    ) -> None:
        """The baseline is a record if it has no result."""
        super().__init__(run, case)
        self._script = case.model.script
        self._baseline = baseline
        self._stage = Stage.STARTING
        self._sandboxes = run.sandboxes
        self._scratch = run.journal.scratch
        self._secrets = (*self._script.secrets, *secrets_in_environment())
        self._outputs = [self._folder]
        self._reads: list[Reads] = []
        allowed = run.options.allow_writes or ()
        self._inputs = ScriptInputs(run.journal, allowed)
        self._failed_check: Finding | None = None
        self._replay_seconds = 0.0
        observation = baseline.script if isinstance(baseline, Result) else None
        self._hides_gpus = bool(observation and observation.hides_gpus)

    @property
    def gpu_names(self) -> set[str]:
        return {gpu.name for placement in self._placements for gpu in placement.gpus}

    def train(self, repeats: int = 1) -> Result:
        try:
            result = self._on_its_own_gpus(partial(self._check_and_time, repeats))
        except CaseFailure as failure:
            raise self._with_cause(failure) from None
        assert result.script
        learnt_by_running = {
            "inputs": self._inputs.describe(self._reads),
            "fingerprint": result.script.fingerprint,
            "flops_per_sample": self._flops_per_sample(result.script),
            "check_seconds": self._replay_seconds,
        }
        return result.model_copy(update=learnt_by_running)

    def verify(self) -> Verification:
        return Verification(verdict="baseline" if self._case.is_baseline else "verified")

    def _on_its_own_gpus(self, train: Callable[[], T]) -> T:
        """Lightning by default takes every GPU that it sees. Other scripts must see two to run."""
        try:
            return train()
        except CaseFailure as failure:
            if not (self.gpu_names and _TAKES_ALL_GPUS in failure.reason) or self._hides_gpus:
                raise
            self._hides_gpus = True
            try:
                return train()
            except CaseFailure:
                raise failure from None

    def _timed_run(self, repeat: int, repeats: int, *, audits: bool) -> list[RankReport]:
        baseline = self._baseline_or_why_not()
        is_replayed = repeat == 1 and not self._case.is_baseline and not self._failed_check
        with ExitStack() as stack:
            recording = None
            if is_replayed and isinstance(baseline, Observation):
                recording = stack.enter_context(self._recording_folder())
            reports = self._time(repeat, repeats, recording)
            self._reads += [report.reads for report in reports]
            if self._hides_gpus:
                reports[0] = _with_hidden_gpus(reports[0])
            if self._case.is_baseline:
                return script_checks.of_baseline(reports)
            replay = partial(self._replay, recording)
            return script_checks.against_baseline(reports, baseline, self._case, replay)

    def _time(self, repeat: int, repeats: int, recording: Path | None) -> list[RankReport]:
        """If one of our checks fails, the script is timed again without them."""
        if not self._failed_check:
            counts_flops = repeat == 1 and not isinstance(self._baseline, Result)
            task = self._task(tasks.TimeScript, recording=recording, counts_flops=counts_flops)
            try:
                return self._run_repeat(task, repeat, repeats)
            except CaseFailure as failure:
                if not _CHECKING.search(failure.reason):
                    raise
                template = "a check of epochbench failed, so it was only timed ({failure})"
                first_line = failure.reason.partition("\n")[0]
                self._failed_check = Finding.not_verified(
                    "check failed", template, failure=first_line
                )
        first, *others = self._run_repeat(
            self._task(tasks.TimeScript, checks=False), repeat, repeats
        )
        findings = Findings(found=[self._failed_check])
        return [first.model_copy(update={"findings": findings}), *others]

    def _baseline_or_why_not(self) -> Observation | Finding:
        baseline = self._baseline
        if isinstance(baseline, Result) and baseline.script and baseline.script.start:
            return baseline.script
        template = "there is no checked run at 1x1 to compare it with"
        if isinstance(baseline, CaseRecord) and baseline.status == "oom":
            template = "it does not fit on one device, so there is no run at 1x1 to compare it with"
        elif isinstance(baseline, CaseRecord) and _ONE_DEVICE in (baseline.reason or ""):
            template = f"it does not run at 1x1, so it has no baseline. {_ONE_DEVICE}"
        return Finding.not_verified("no baseline", template)

    @contextmanager
    def _recording_folder(self) -> Iterator[Path]:
        """It holds the user's samples and weights, so it is theirs alone, and is removed."""
        with files.writing(self._scratch):
            folder = Path(tempfile.mkdtemp(prefix="recording-", dir=self._scratch))
        self._outputs.append(folder)
        try:
            yield folder
        finally:
            self._outputs.remove(folder)
            files.remove_tree(folder)

    def _replay(self, recording: Path | None, run: Observation, baseline: Observation) -> Findings:
        """Only the first repeat has a recording."""
        if recording is None:
            return Findings()
        if len(list(recording.glob("rank*.json"))) < self._case.ranks:
            return _not_replayed("its steps could not be recorded. Check that the disk has room")
        task = partial(
            tasks.ReplayScript,
            case=self._case.baseline(),
            arguments=self._arguments(recording),
            recording=recording,
            has_same_batch=run.batch_mode == "global",
            is_sliced=run.is_sliced,
            precision=run.precision,
            baseline_start=baseline.start,
        )
        case, logs, began = self._case, [self._folder / "replay.log"], time.monotonic()
        jobs = self._nodes.jobs(
            self._placements[:1], task, case.device, threads=case.threads, logs=logs
        )
        try:
            (replayed,) = self._launch(jobs, tasks.Replayed, partial(self.progress, "replay"))
        except (CaseFailure, InputError) as error:
            first_line = CaseFailure.of(error).reason.partition("\n")[0]
            return _not_replayed(f"{first_line.removesuffix('.')}. See {logs[0]}")
        finally:
            self._replay_seconds = time.monotonic() - began
        mask = Masker(self._secrets).text  # a finding may quote the script's own error
        for finding in replayed.findings.found:
            texts = {name: mask(x) for name, x in finding.figures.items() if isinstance(x, str)}
            finding.figures.update(texts)
        return replayed.findings

    def _flops_per_sample(self, observation: Observation) -> Measurement:
        if isinstance(self._baseline, Result):
            return self._baseline.flops_per_sample
        if self._failed_check:
            return Measurement(reason="a check failed, and the script was only timed")
        if not observation.flops_per_sample:
            reason = "the model has no matrix product, convolution or attention to count"
            return Measurement(reason=reason)
        return Measurement(value=observation.flops_per_sample)

    def _profile_task(self, **fields: Any) -> MakeTask:
        if not fields["folder"].is_relative_to(self._folder):
            self._outputs = [self._folder, fields["folder"]]
        return self._task(tasks.ProfileScript, **fields)

    def _task(self, kind: type[tasks.ScriptTask], **fields: Any) -> MakeTask:
        return partial(kind, case=self._case, arguments=self._arguments(self._folder), **fields)

    def _arguments(self, parent: Path) -> tuple[str, ...]:
        """Each run gets a folder of its own, or a script might resume from the last one's."""
        arguments = self._script.real_arguments
        if not any(OUT in argument for argument in arguments):
            return arguments
        with files.writing(parent):
            parent.mkdir(parents=True, exist_ok=True)
            out = tempfile.mkdtemp(prefix="out-", dir=parent)
        return tuple(argument.replace(OUT, out) for argument in arguments)

    def _launch(
        self, jobs: Sequence[Job], returns: type[R], on_progress: Callable[[Progress], None]
    ) -> list[R]:
        masker = Masker(self._secrets)
        with ExitStack() as afterwards:
            for out in self._folder.glob("out-*") if self._secrets else ():
                afterwards.callback(written.mask, out, masker)
            if self._sandboxes.is_off:
                return self._launch_in(None, jobs, returns, on_progress)
            agents = [job.agent for job in jobs]
            sandbox = afterwards.enter_context(self._sandboxes.open(agents, self._outputs))
            if returns is not tasks.Replayed:
                afterwards.callback(written.keep, sandbox.plan, self._folder / "written", masker)
            return self._launch_in(sandbox, jobs, returns, on_progress)

    def _launch_in(
        self,
        sandbox: Opened | None,
        jobs: Sequence[Job],
        returns: type[R],
        on_progress: Callable[[Progress], None],
    ) -> list[R]:
        jobs = [self._adjusted(job) for job in jobs]
        if self._hides_gpus:
            jobs = _seeing_only_their_gpus(jobs, self._placements[: len(jobs)])
        on_progress = partial(self._note_stage, on_progress)
        if not sandbox:
            return super()._launch(jobs, returns, on_progress)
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
        first = first.removesuffix(".")
        frames = re.findall(r'File "(.*?)", line (\d+)', failure.reason)
        if failure.status == "timeout":  # a stack is printed from the inside out
            frames.reverse()
            if self._stage <= Stage.SETTING_UP:
                first = f"{name} took no optimizer step: {first}"
        elif not failure.raised or Path(frames[-1][0]).is_relative_to(locations.ENGINES.parent):
            return failure
        own = [(file, line) for file, line in frames if locations.is_users(file)]
        where = f", at {Path(own[-1][0]).name}, line {own[-1][1]}" if own else ""
        if self._case.is_baseline and _NAMES_DEVICES.search(first):
            where += f". {_ONE_DEVICE}"
        return CaseFailure(failure.status, f"{first}{where}. Its logs are in {self._folder}")


def _seeing_only_their_gpus(jobs: Sequence[Job], placements: Sequence[Placement]) -> list[Job]:
    """Unless that would give a rank's GPU another index."""
    if any(placement.gpus[0].index != placement.local_rank for placement in placements):
        return list(jobs)
    adjusted = []
    for job, own in zip(jobs, placements, strict=True):
        uuids = (other.gpus[0].uuid for other in placements if other.node.host == own.node.host)
        visible = ",".join(f"GPU-{uuid}" for uuid in uuids)
        environment = {**job.environment, "CUDA_VISIBLE_DEVICES": visible}
        adjusted.append(replace(job, environment=environment))
    return adjusted


def _with_hidden_gpus(report: RankReport) -> RankReport:
    assert report.script
    remark = "it takes every GPU that it sees, so CUDA_VISIBLE_DEVICES showed it only its case's"
    observation = report.script.model_copy(update={"hides_gpus": True})
    return report.model_copy(update={"script": observation, "remarks": (*report.remarks, remark)})


def _not_replayed(why: str) -> Findings:
    template = "it could not be replayed at 1x1: {why}"
    return Findings(found=[Finding.not_verified("not replayed", template, why=why)])
