"""Runs groups of jobs to their end. In a group, all of them finish or all of them are stopped."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from epochbench.errors import CaseFailure, InputError
from epochbench.launch import blame, messages
from epochbench.launch.cluster import Cluster
from epochbench.launch.heartbeat import Progress, Stage
from epochbench.launch.sandbox.records import Entrance

# A hang is this many times the longest wait so far. Set-up gets this many times the time-out.
PATIENCE = 10
ANSWER_SECONDS = 20
_POLL_SECONDS = 0.25
# An agent reports on its running jobs twice a second.
_LATE_SECONDS, _SILENT_SECONDS = 2, 10
_GRACE_SECONDS = 3  # for the rank that began a failure to report, after a peer already has

_job_numbers = itertools.count()

Ending = list[str] | CaseFailure | InputError  # what each job returned, as JSON, or why not


@dataclass(frozen=True)
class Job:
    agent: int
    task: messages.Task
    environment: dict[str, str]
    log: Path | None = None
    wrapper: tuple[str, ...] = ()
    cold: bool = False  # a new interpreter, whatever the other jobs get
    sandbox: Entrance | None = None
    secrets: tuple[str, ...] = field(default=(), repr=False)  # to mask in its log


@dataclass(frozen=True)
class Limits:
    hang_seconds: float
    case_seconds: float | None = None
    case_began: float = 0


def run(cluster: Cluster, watches: Sequence["Watch"], *, cold: bool) -> list[Ending]:
    """Run these groups side by side. One that fails leaves the others running."""
    owners = {number: watch for watch in watches for number in watch.start(cold=cold)}
    endings: dict[Watch, Ending] = {}
    while len(endings) < len(watches):
        for _, notice in cluster.poll(_POLL_SECONDS):
            for watch in {owners[number] for number in _subjects(notice) if number in owners}:
                watch.hear(notice)
        for watch in (watch for watch in watches if watch not in endings):
            try:
                if (values := watch.values()) is not None:
                    endings[watch] = values
            except (CaseFailure, InputError) as error:
                endings[watch] = error
                watch.stop()
                break  # that took time, so hear the others before judging them
    return [endings[watch] for watch in watches]


def _subjects(notice: messages.Notice) -> Iterable[int]:
    if isinstance(notice, messages.Advanced):
        return notice.jobs
    return [notice.job] if isinstance(notice, messages.Ended) else []


class Watch:
    """One group. A job's position in `jobs` is its rank."""

    def __init__(
        self,
        cluster: Cluster,
        jobs: Sequence[Job],
        limits: Limits,
        on_progress: Callable[[Progress], None],
    ) -> None:
        self._cluster = cluster
        self._jobs = jobs
        self._limits = limits
        self._on_progress = on_progress
        self._ranks = {next(_job_numbers): rank for rank in range(len(jobs))}
        self._running = set(range(len(jobs)))
        self._values: dict[int, str] = {}
        self._faults: dict[int, messages.Fault] = {}
        self._progress: dict[int, Progress] = {}
        self._began = self._advanced_at = self._worked_at = time.monotonic()
        self._longest_wait = 0.0
        self._first_fault_at = math.inf

    def start(self, *, cold: bool) -> Iterable[int]:
        """Returns the numbers by which the agents know these jobs."""
        for number, job in zip(self._ranks, self._jobs, strict=True):
            order = messages.Start(
                job=number,
                task_type=f"{type(job.task).__module__}:{type(job.task).__name__}",
                task=job.task.model_dump_json(),
                environment=job.environment,
                log=job.log,
                cold=cold or job.cold,
                wrapper=job.wrapper,
                sandbox=job.sandbox,
                secrets=job.secrets,
            )
            self._cluster.send(job.agent, order)
        return self._ranks

    def hear(self, notice: messages.Notice) -> None:
        if isinstance(notice, messages.Advanced):
            if notice.working:
                self._worked_at = time.monotonic()
            for number in notice.jobs.keys() & self._ranks.keys():
                self._note(self._ranks[number], notice.jobs[number])
        elif isinstance(notice, messages.Ended):
            rank = self._ranks[notice.job]
            self._running.remove(rank)
            if notice.fault:
                self._faults[rank] = notice.fault
                self._first_fault_at = min(self._first_fault_at, time.monotonic())
            else:
                self._values[rank] = notice.value or ""

    def values(self) -> list[str] | None:
        """None while the group is running. Raises once it has failed."""
        if self._faults:
            in_grace = time.monotonic() - self._first_fault_at < _GRACE_SECONDS
            if self._running and in_grace and not self._cause_is_known():
                return None
            raise self._failure()
        if not self._running:
            return [self._values[rank] for rank in range(len(self._jobs))]
        self._require_agents()
        self._enforce_limits()
        return None

    def stop(self) -> None:
        order = messages.Stop(jobs=frozenset(self._ranks))
        self._cluster.ask(self._busy_agents(), order, messages.Ready, ANSWER_SECONDS)

    def _note(self, rank: int, progress: Progress) -> None:
        before = self._progress.get(rank)
        if before is None or before.ticks != progress.ticks:
            now = time.monotonic()
            if before and before.stage in (Stage.WARMING_UP, Stage.TRAINING):
                self._longest_wait = max(self._longest_wait, now - self._advanced_at)
            self._advanced_at = now
        self._progress[rank] = progress
        if rank == 0:
            self._on_progress(progress)

    def _busy_agents(self) -> set[int]:
        return {self._jobs[rank].agent for rank in self._running}

    def _require_agents(self) -> None:
        if self._cluster.lost and (lost := self._busy_agents() & self._cluster.lost.keys()):
            raise CaseFailure("crashed", self._cluster.describe_loss(min(lost)))

    def _enforce_limits(self) -> None:
        limits, now = self._limits, time.monotonic()
        if now - limits.case_began > (limits.case_seconds or math.inf):
            raise self._timeout(
                f"the case exceeded its --case-timeout of {limits.case_seconds:g} s"
            )
        quiet = now - self._advanced_at
        if (
            quiet > limits.hang_seconds
            and self._agents_report(now)
            and quiet > self._quiet_allowed()
        ):
            raise self._timeout(
                f"no rank made progress for {quiet:.0f} s (if that is normal here, raise "
                "--hang-timeout)"
            )

    def _agents_report(self, now: float) -> bool:
        """While one does not, its ranks cannot be judged. One that stays silent is lost."""
        heard = self._cluster.heard_at
        silences = {a: now - max(heard.get(a, 0), self._began) for a in self._busy_agents()}
        for agent, seconds in silences.items():
            if seconds > max(self._limits.hang_seconds, _SILENT_SECONDS):
                self._cluster.lose(agent, f"it did not answer for {seconds:.0f} s")
        self._require_agents()
        return max(silences.values()) < _LATE_SECONDS

    def _quiet_allowed(self) -> float:
        if not self._running <= self._progress.keys():
            return ANSWER_SECONDS  # an agent has not even confirmed the start
        ranks, hang_seconds = [self._progress[r] for r in self._running], self._limits.hang_seconds
        # Before the first step, silence may be a long compilation or a slow file system.
        is_loading = any(rank.stage <= Stage.LOADING_DATA for rank in ranks)
        is_busy = is_loading or time.monotonic() - self._worked_at < hang_seconds
        in_set_up = is_busy and not any(rank.is_stepping for rank in ranks)
        return PATIENCE * max(self._longest_wait, hang_seconds if in_set_up else 0)

    def _timeout(self, what: str) -> CaseFailure:
        order = messages.DumpStacks(jobs=frozenset(self._ranks))
        answers = self._cluster.ask(self._busy_agents(), order, messages.Stacks, ANSWER_SECONDS)
        self._require_agents()
        stacks = {self._ranks[n]: s for answer in answers.values() for n, s in answer.jobs.items()}
        if not stacks:  # they all ended in this very moment
            return CaseFailure("timeout", what)
        rank = blame.first_to_hang(self._progress, stacks)
        stack = stacks[rank] or "It gave no stack: it is stopped, or stuck in the kernel."
        return CaseFailure("timeout", f"{what}. It is stuck at {self._where(rank)}\n{stack}")

    def _failure(self) -> Exception:
        rank = blame.first_to_fail(self._faults)
        fault = self._faults[rank]
        if blame.is_consequence(fault):
            self._require_agents()
        if fault.kind == "input":
            return InputError(fault.summary)
        summary = blame.advice(fault) or fault.summary
        return CaseFailure(
            "oom" if fault.kind == "oom" else "crashed",
            f"{self._where(rank)}: {summary}\n{fault.traceback}".strip(),
            raised=fault.kind == "exception",
        )

    def _cause_is_known(self) -> bool:
        # An exception may be a peer's death in words that we do not know. A signal may be
        # Slurm's, which reaches the leader a moment later and is then no crash.
        return any(fault.kind in ("input", "oom") for fault in self._faults.values())

    def _where(self, rank: int) -> str:
        host = self._cluster.hosts[self._jobs[rank].agent]
        progress = self._progress.get(rank)
        return f"rank {rank} on {host}" + (f", while {progress.stage}" if progress else "")
