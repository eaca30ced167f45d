"""A run's checkpoint cases: plans them, runs them, and keeps each one's record."""

from collections.abc import Sequence
from functools import cached_property

from epochbench.errors import InputError
from epochbench.plan.allocation import Placement, hardware_name
from epochbench.plan.case import BASELINE_STRATEGY, Case
from epochbench.plan.script_case import AnyCase
from epochbench.plan.topology import ONE_DEVICE
from epochbench.results.checkpoints.record import CheckpointRecord
from epochbench.results.fingerprint import Planned
from epochbench.runner.checkpoints.script import DEFAULT_STEPS, ScriptCheckpointRunner
from epochbench.runner.checkpoints.workload import CheckpointRunner, work_name
from epochbench.runner.context import RunContext
from epochbench.runner.training import Training


class Checkpoints:
    def __init__(self, run: RunContext, training: Training) -> None:
        self.selected: Sequence[AnyCase] = ()
        self.records: dict[AnyCase, CheckpointRecord] = {}
        self._run = run
        self._training = training

    @cached_property
    def matrix(self) -> dict[AnyCase, str | None]:
        """The training's cases. No baseline is needed, so one is there only if it was asked for."""
        cases, given = self._training.matrix, self._run.options.settings
        is_asked_for = BASELINE_STRATEGY in (source.name for source in given.get("strategy", ()))
        if self._run.options.script:
            is_asked_for = ONE_DEVICE in given.get("topology", ())
            wait = {"steps": given.get("steps", DEFAULT_STEPS)}
            cases = {case.model_copy(update=wait): reason for case, reason in cases.items()}
        keeps_baselines = is_asked_for or all(case.is_baseline for case in cases)
        return {
            case: _why_no_search(case) or reason
            for case, reason in cases.items()
            if keeps_baselines or not case.is_baseline
        }

    def prepare(self) -> dict[str, Planned]:
        """Do all that can fail on bad input. Returns what is planned for each id."""
        run = self._run
        wanted = [case for case in self.selected if not self.matrix[case]]
        if not wanted:
            return {}
        where = {case: self._placements(case) for case in wanted}
        hosts = {placement.node.host: None for each in where.values() for placement in each}
        for problem in run.checkpoint_folder.problems(run.nodes, hosts).values():
            raise InputError(problem)
        if run.options.script:
            run.sandboxes.require_protection()
        run.inspector.preload(case.strategy for case in wanted)
        return {
            case.id: Planned(work_name(case, run.data_for(case)), hardware_name(each, case.threads))
            for case, each in where.items()
            if isinstance(case, Case)
        }

    def measure(self, case: AnyCase) -> CheckpointRecord:
        with self._run.display.activity(f"{case.id}: starting"):
            self.records[case] = self._runner(case).measure()
        return self.records[case]

    def _runner(self, case: AnyCase) -> CheckpointRunner | ScriptCheckpointRunner:
        if isinstance(case, Case):
            return CheckpointRunner(self._run, case)
        options = self._run.options
        resumes = dict(zip(options.script or (), options.script_resume or (), strict=False))
        return ScriptCheckpointRunner(self._run, case, resumes.get(case.model))

    def _placements(self, case: AnyCase) -> list[Placement]:
        allocation = self._run.nodes.allocation
        return allocation.place(case.device, case.topology, one_process=case.one_process)


def _why_no_search(case: AnyCase) -> str | None:
    if case.is_auto:
        return "a checkpoint is one engine's. Name the strategy that auto chose"
    if case.largest_batch:
        return "a checkpoint does not depend on the batch. Remove --batch max"
    return None
