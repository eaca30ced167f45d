"""Runs a script until it has saved, and then its resume command on the files of that moment.

A script that loses only its random state is verified if a further resume, given the first run's
draws, makes its updates. A new order of samples is such a draw at the start of an epoch, and a lost
place in the data within one. Schedulers are compared 10,000 steps ahead.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from epochbench import tasks
from epochbench.errors import CaseFailure
from epochbench.launch.heartbeat import Progress
from epochbench.launch.watch import Job
from epochbench.plan.allocation import hardware_name
from epochbench.plan.script import Script
from epochbench.plan.script_case import ScriptCase
from epochbench.plan.variants import OUT
from epochbench.results.checkpoints import comparison, script
from epochbench.results.checkpoints.comparison import Comparison, Loss
from epochbench.results.checkpoints.record import CheckpointRecord
from epochbench.results.checkpoints.script import ScriptTraces
from epochbench.results.findings import Finding
from epochbench.runner.base_runner import R
from epochbench.runner.checkpoints.snapshot import Snapshot
from epochbench.runner.checkpoints.verdict import Verdict
from epochbench.runner.context import RunContext
from epochbench.runner.sandbox import Opened
from epochbench.runner.script_runner import ScriptRunner

NEVER_SAVED = "no checkpoint"  # a finding's kind
DEFAULT_STEPS = 2000  # to wait for a save
_DEFAULT_SECONDS = 300
_MOST_SAVES_TRIED = 3
# After a save that it does not resume from, it gets this many times as long to make another.
_PATIENCE = 20
_LOST_DRAWS = (
    "it loses its random state, so its dropout, shuffling or augmentations differ from those of a "
    "run that never stopped"
)


@dataclass(frozen=True)
class _Attempt:
    """At one save."""

    outcome: Verdict | CaseFailure
    sites: frozenset[str] = frozenset()
    steps_before: int = 0

    @property
    def may_be_no_checkpoint(self) -> bool:
        """Scripts also save their best weights, or their metrics."""
        return isinstance(self.outcome, CaseFailure) or "weights" in self.outcome.lost


class ScriptCheckpointRunner(ScriptRunner):
    def __init__(self, run: RunContext, case: ScriptCase, resume: Script | None = None) -> None:
        super().__init__(run, case)
        self._context = run
        self._resuming = case.model_copy(update={"model": resume or case.model})
        self._secrets = (*self._secrets, *self._resuming.model.script.secrets)
        self._sandbox: Opened | None = None

    def measure(self) -> CheckpointRecord:
        try:
            verdict = self._on_its_own_gpus(self._find_verdict)
        except CaseFailure as failure:
            raise self._with_cause(failure) from None
        untimed = dict.fromkeys(
            ["save_seconds", "load_seconds", "checkpoint_bytes"],
            "a script's checkpoint is not timed",
        )
        hardware = hardware_name(self._placements, self._case.threads)
        fields = verdict.fields()
        return CheckpointRecord.of(self._case, hardware=hardware, null_reasons=untimed, **fields)

    def _find_verdict(self) -> Verdict:
        attempt, ignored = self._attempt(frozenset(), self._case.steps), frozenset[str]()
        for _ in range(1, _MOST_SAVES_TRIED):
            if not attempt.may_be_no_checkpoint:
                break
            ignored |= attempt.sites
            later = self._attempt(
                ignored, min(self._case.steps, _PATIENCE * max(attempt.steps_before, 10))
            )
            if not later.sites:
                break
            attempt = later
        if isinstance(attempt.outcome, CaseFailure):
            failure = attempt.outcome
            reason = f"the resume failed: {failure.reason}"
            raise CaseFailure(failure.status, reason, raised=failure.raised)
        return attempt.outcome

    def _attempt(self, ignored_sites: frozenset[str], most_steps: int) -> _Attempt:
        """Both commands run in one sandbox, so that they see the same paths."""
        with ExitStack() as stack:
            fresh = self._context.checkpoint_folder.fresh
            self._out, self._shared, store = (
                stack.enter_context(fresh(name)) for name in ("out", "shared", "snapshot")
            )
            roots = [self._out]
            if not self._sandboxes.is_off:
                agents = [placement.agent for placement in self._placements]
                outputs = [self._out, self._shared]
                self._sandbox = stack.enter_context(
                    self._sandboxes.open(agents, outputs, copies=True)
                )
                if self._sandbox.plan.method == "copy":
                    roots.append(self._sandbox.plan.written)
            self._snapshot = Snapshot(roots, store)

            has_own_limit = "steps" in self._context.options.settings
            with self._snapshot.taken_when_asked(self._shared):
                reports = self._trace(
                    tasks.TraceScriptsSave,
                    self._case,
                    "save",
                    ignored_sites=ignored_sites,
                    most_steps=most_steps,
                    most_seconds=math.inf if has_own_limit else _DEFAULT_SECONDS,
                )
            original = [report.trace for report in reports if report.trace]
            if len(original) < len(reports):
                why = next(report.why_none for report in reports if report.why_none)
                return _Attempt(Verdict(Finding.not_verified(NEVER_SAVED, "{why}", why=why)))
            outcome: Verdict | CaseFailure
            try:
                outcome = self._judge(original, any(report.is_by_a_thread for report in reports))
            except CaseFailure as failure:
                outcome = failure
            sites = frozenset[str]().union(*(report.sites for report in reports))
            return _Attempt(outcome, sites, reports[0].steps_before)

    def _judge(self, original: ScriptTraces, is_by_a_thread: bool) -> Verdict:
        resumed = self._resume(original, "resume")
        places = list(script.lost_place(original, resumed))
        found = _compare(original, resumed, [loss for loss in places if loss.is_certain])
        if any(loss.part == "weights" for loss in found.losses):
            return _without_weights(found, original, resumed, is_by_a_thread)

        guide, remarks = None, []
        if found.is_unexplained and script.has_other_draws(original, resumed):
            if places and resumed[0].batches:
                return Verdict(_RANDOM_SAMPLES, found.difference)
            guide, remarks = resumed, [_LOST_DRAWS]
            resumed = self._resume(original, "with-draws", guide)
            if places:  # with the first run's draws, other inputs may no longer be down to chance
                places = list(script.lost_place(original, resumed))
            found = _compare(original, resumed, places)
            if places and not found.losses:
                return Verdict(_RANDOM_SAMPLES, found.difference)
        noise = 0.0
        if found.is_unexplained:
            again = self._resume(original, "again", guide)
            noise = comparison.update_difference(_traces(resumed), _traces(again))
        verdict = Verdict.of(found, noise)
        return replace(verdict, remarks=(*remarks, *verdict.remarks))

    def _resume(
        self, original: ScriptTraces, log: str, guide: ScriptTraces | None = None
    ) -> ScriptTraces:
        """With an earlier resume as its `guide`, it gets the first run's random draws."""
        self._snapshot.restore()
        cues: dict[str, Any] = {}
        if guide:
            cues["batch_numbers"] = [[batch.number for batch in rank.batches] for rank in guide]
            cues["pass_numbers"] = [rank.pass_numbers for rank in guide]
        updates = len(original[0].trace.updates)
        kind = tasks.TraceScriptsResume
        reports = self._trace(kind, self._resuming, log, updates=updates, **cues)
        for report in reports:
            if report.why_none:
                raise CaseFailure("wrong", f"{report.why_none}.")
        return [report.trace for report in reports if report.trace]

    def _trace(
        self, kind: type[tasks.TraceScript], case: ScriptCase, log: str, **fields: Any
    ) -> list[tasks.ScriptTraced]:
        given = case.model.script.real_arguments
        arguments = tuple(argument.replace(OUT, str(self._out)) for argument in given)
        task = partial(kind, case=case, arguments=arguments, folder=self._shared, **fields)
        return self._run(task, tasks.ScriptTraced, log, label=log)

    def _launch(
        self, jobs: Sequence[Job], returns: type[R], on_progress: Callable[[Progress], None]
    ) -> list[R]:
        return self._launch_in(self._sandbox, jobs, returns, on_progress)


_RANDOM_SAMPLES = Finding.not_verified(
    "random samples",
    "it draws its samples at random and gets others after the resume, so a lost place in the data "
    "cannot be told from lost random state. Save both",
)


def _traces(of_ranks: ScriptTraces) -> comparison.Traces:
    return [rank.trace for rank in of_ranks]


def _compare(original: ScriptTraces, resumed: ScriptTraces, places: Sequence[Loss]) -> Comparison:
    """Lost random state does not count against a script."""
    more = [*places, *script.lost_schedule(original, resumed)]
    found = comparison.compare(_traces(original), _traces(resumed), more)
    return replace(found, losses=[x for x in found.losses if x.part != "the random state"])


def _without_weights(
    found: Comparison, original: ScriptTraces, resumed: ScriptTraces, is_by_a_thread: bool
) -> Verdict:
    verdict = Verdict.of(found)
    if verdict.is_wrong and script.starts_afresh(original[0], resumed[0]):
        *first, last = verdict.lost
        parts = f"{', '.join(first)} and {last}" if first else last
        template = (
            "the resume starts afresh, and so lost {parts}. If it needs an option to resume, give "
            "that command with --script-resume."
        )
        return replace(verdict, finding=Finding.wrong("starts afresh", template, parts=parts))
    if script.has_later_weights(original[0], resumed[0]):
        template = (
            "it resumed from a later save, in a folder that is not put back. Have it save below "
            "its working folder or in {{out}}, without --allow-writes"
        )
        return Verdict(Finding.not_verified("later checkpoint", template))
    if is_by_a_thread:
        template = "a thread saves its checkpoint, and it is not known which step that holds"
        return Verdict(Finding.not_verified("saved by a thread", template))
    return verdict
