"""Takes a workload's case through a save, and through each resume from it in fresh processes."""

import secrets
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from epochbench import tasks, text
from epochbench.errors import CaseFailure
from epochbench.plan import matrix
from epochbench.plan.allocation import hardware_name
from epochbench.plan.case import Case
from epochbench.plan.topology import Topology
from epochbench.results.checkpoints import comparison
from epochbench.results.checkpoints.comparison import Traces
from epochbench.results.checkpoints.record import CheckpointRecord, OtherDevices
from epochbench.results.findings import Finding
from epochbench.runner.case_runner import CaseRunner
from epochbench.runner.checkpoints.verdict import Verdict
from epochbench.runner.context import RunContext


class CheckpointRunner(CaseRunner):
    def __init__(self, run: RunContext, case: Case) -> None:
        super().__init__(run, case)
        self._context = run
        self._key = secrets.token_hex()

    def measure(self) -> CheckpointRecord:
        """Each repeat saves and resumes once. The first that is not verified stands."""
        records = []
        for repeat in range(self._context.options.repeats):
            records.append(self._save_and_resume(tries_other_devices=not repeat))
            if records[-1].verification != "verified" or not records[-1].rounds:
                return records[-1]
        stalls = [record.stall_seconds for record in records if record.stall_seconds]
        means = {
            "rounds": tuple(record.rounds[0] for record in records),
            "load_seconds": fmean(record.load_seconds or 0 for record in records),
            "stall_seconds": fmean(stalls) if stalls else None,
        }
        return records[0].model_copy(update=means)

    def _resume(self, folder: Path, log: str, other: Case | None = None) -> list[tasks.Resumed]:
        """In this case's own ranks, or in those of `other`."""
        own, case = (self._case, self._placements), other or self._case
        where = self._nodes.place(case.device, case.topology, one_process=case.one_process)
        self._case, self._placements = case, where
        try:
            task = self._task(tasks.ResumeFromCheckpoint, folder=folder, key=self._key)
            return self._run(task, tasks.Resumed, log)
        finally:
            self._case, self._placements = own

    def _save_and_resume(self, *, tries_other_devices: bool) -> CheckpointRecord:
        try:
            return self._attempt(tries_other_devices)
        except CaseFailure as failure:
            if not self._can_allow_for_more(failure):
                raise
        return self._attempt(tries_other_devices)

    def _can_allow_for_more(self, failure: CaseFailure) -> bool:
        is_in_a_step = "while warming up" in failure.reason.partition("\n")[0]
        return is_in_a_step and super()._can_allow_for_more(failure)

    def _attempt(self, tries_other_devices: bool) -> CheckpointRecord:
        case, folders = self._case, self._context.checkpoint_folder
        with folders.fresh("saved") as folder, folders.fresh("in-background") as background:
            places = {"folder": folder, "background_folder": background}
            task = self._task(tasks.SaveCheckpoint, key=self._key, **places)
            of_ranks = self._run(task, tasks.Saved, "save")
            saved, original = of_ranks[0], _traces(of_ranks)

            resumed = self._resume(folder, "resume")
            verdict = self._judge(original, _traces(resumed), folder)
            if saved.stall_seconds and not verdict.finding:
                later = self._judge(
                    original, _traces(self._resume(background, "async")), background
                )
                verdict = later.about("from the asynchronous save") if later.finding else verdict
            if case.known_fault and not verdict.is_wrong:
                known = Finding.not_verified("known fault", "{fault}", fault=case.known_fault)
                verdict = Verdict(known, verdict.difference)

            fields = verdict.fields()
            if not verdict.is_wrong:
                fields |= _costs(saved, resumed, verdict.remarks)
            if tries_other_devices and not verdict.finding:
                fields["other_devices"] = self._on_other_devices(original, folder)
        return CheckpointRecord.of(
            case,
            work=work_name(case, self._data),
            hardware=hardware_name(self._placements, case.threads),
            file_system=saved.file_system,
            **fields,
        )

    def _judge(self, original: Traces, resumed: Traces, folder: Path) -> Verdict:
        found = comparison.compare(original, resumed)
        if not found.is_unexplained:
            return Verdict.of(found)
        again = _traces(self._resume(folder, "again"))
        return Verdict.of(found, noise=comparison.update_difference(resumed, again))

    def _on_other_devices(self, original: Traces, folder: Path) -> OtherDevices:
        other = self._other_case()
        if isinstance(other, OtherDevices):
            return other
        topology = str(other.topology)
        try:
            resumed = self._resume(folder, "other-devices", other)
        except CaseFailure as failure:
            if failure.status == "oom":
                return OtherDevices(topology=topology, resumes=None, reason="it does not fit there")
            return OtherDevices(topology=topology, resumes=False, reason=text.plain(failure.reason))
        lost = comparison.lost_on_other_devices(original, _traces(resumed))
        if lost:
            return OtherDevices(topology=topology, resumes=False, reason=f"it loses {lost}")
        return OtherDevices(topology=topology, resumes=True)

    def _other_case(self) -> Case | OtherDevices:
        """On half the nodes or devices, or else on twice the devices. Or why there is none."""
        case, nodes, per_node = self._case, self._case.topology.nodes, self._case.topology.per_node
        sizes = [(nodes // 2, per_node), (nodes, per_node // 2), (nodes, 2 * per_node)]
        topologies = [Topology(nodes=n, per_node=d) for n, d in sizes if n and d]
        inspector, allocation = self._context.inspector, self._nodes.allocation
        reasons = []
        for other, reason in matrix.at(topologies, case, allocation, inspector).items():
            if other.is_baseline:
                reason = "single runs on one device"
            elif not reason and not other.steps_per_epoch(self._data.samples):
                reason = "an epoch does not fill a batch"
            if not reason:
                return other
            reasons.append(reason)
        return OtherDevices(topology=str(topologies[0]), resumes=None, reason=reasons[0])


def work_name(case: Case, data: tasks.Data) -> str:
    return f"a checkpoint of {case.work(data.id, data.samples)}"


def _traces(reports: Sequence[tasks.Saved | tasks.Resumed]) -> Traces:
    return [report.trace for report in reports]


def _costs(
    saved: tasks.Saved, resumed: Sequence[tasks.Resumed], remarks: Sequence[str]
) -> dict[str, Any]:
    if saved.has_grown or not saved.size_bytes:
        why = "it wrote nothing into the folder that it was given"
        if saved.has_grown:
            why = "its files were still being written after save_checkpoint() had returned"
        reasons = dict.fromkeys(["save_seconds", "load_seconds", "checkpoint_bytes"], why)
        return {"null_reasons": reasons, "remarks": (*remarks, f"it is not timed, as {why}")}
    why_cached = next((report.why_cached for report in resumed if report.why_cached), None)
    if why_cached:
        remarks = (*remarks, f"the load may have read from a cache: {why_cached}")
    return {
        "rounds": (saved.seconds,),
        "load_seconds": resumed[0].seconds,
        "stall_seconds": saved.stall_seconds,
        "checkpoint_bytes": saved.size_bytes,
        "load_may_be_cached": bool(why_cached),
        "remarks": tuple(remarks),
        "null_reasons": {"stall_seconds": saved.why_no_stall} if saved.why_no_stall else {},
    }
