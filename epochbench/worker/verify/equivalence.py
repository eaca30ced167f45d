"""The check before a timed run. docs/equivalence.md gives the method.

The ranks take a few steps through their engine. Then their group is dissolved, and each of them,
now to all appearances a process on its own, makes its share of those steps again.
"""

import gc
from contextlib import ExitStack
from dataclasses import replace

from epochbench import tasks
from epochbench.accelerator import host_memory
from epochbench.launch.agent.child import Job
from epochbench.launch.heartbeat import Stage
from epochbench.results.findings import Findings
from epochbench.worker.data.batches import open_batches, without_workers
from epochbench.worker.group import Group
from epochbench.worker.rank import Rank, start
from epochbench.worker.telemetry.free_memory import FreeMemory
from epochbench.worker.verify import invariants, signatures
from epochbench.worker.verify.replay import budget, reduction, same_function, same_start, samples
from epochbench.worker.verify.replay.late_recorder import LateRecorder
from epochbench.worker.verify.replay.moving import check as moving_state
from epochbench.worker.verify.replay.recipe import Recipe
from epochbench.worker.verify.replay.recorder import Recorder
from epochbench.worker.verify.replay.recording import Recording
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.replay.steps import Replay


def check(task: tasks.CheckEquivalence, job: Job) -> tasks.Checked:
    # Compiled code draws other random numbers. The audit of the timed run covers it.
    task = task.model_copy(update={"case": task.case.model_copy(update={"compile": False})})
    with ExitStack() as watch:
        with start(task, job) as rank:
            job.enter(Stage.CHECKING)
            group = rank.group
            findings = Findings(approximate=rank.strategy.approximate)
            group.barrier()  # the node's other ranks have loaded their data
            memory = FreeMemory()
            watch.enter_context(budget.watched(job, memory, task.case.topology.per_node))
            findings.add(invariants.rank_count(rank))
            findings.add(invariants.sample_use(rank, rank.sampler.warm_up()[:1], task.data.samples))
            seen, recording = samples.look(rank, task.data), None
            if not (_has_fault(group, findings) or group.largest(bool(seen.difference))):
                recording = _record(rank, task, findings, memory)
        del rank
        gc.collect()  # the engine's memory is needed for a whole model
        host_memory.trim()
        if not _has_fault(group, findings):
            reference = Reference(task, group, job)
            samples.check(reference, seen, findings)
            if recording and not _has_fault(group, findings):
                reference.build_model(in_bf16=recording.in_bf16)
                _replay(reference, recording, findings)
    group.barrier()
    return tasks.Checked(findings=findings)


def _record(
    rank: Rank, task: tasks.CheckEquivalence, findings: Findings, memory: FreeMemory
) -> Recording:
    dataset = rank.batches.dataset
    if dataset is not None:
        workload = without_workers(rank.workload)
        batches = open_batches(task.data, lambda: dataset, workload, rank.accelerator)
        rank = replace(rank, batches=batches)
    available = budget.Budget(rank, memory.read_bytes())
    if not (task.until or task.at_the_end):
        return Recorder(rank, findings, available).record()
    recorder, steps = (
        LateRecorder(rank, findings, available),
        task.case.all_steps(task.data.samples),
    )
    if task.until:
        return recorder.record_until(task.until, steps)
    return recorder.record_the_end(task.at_the_end, steps)


def _replay(reference: Reference, recording: Recording, findings: Findings) -> None:
    group, model = reference.group, reference.model
    if len(model.blocks) < model.all_blocks:
        findings.remarks.append(
            f"memory is short, so the replay ran on {len(model.blocks)} of its {model.all_blocks} "
            "blocks"
        )
    expected_start = signatures.of_model(model.named_parameters(), model)
    first_loss = reference.take_first_pass(recording.steps[0])  # it gives lazy modules shapes
    recipe = Recipe(reference, recording, findings)
    fits = recipe.check_parameters()
    recipe.check_settings()
    if group.largest(not fits) or _has_fault(group, findings):
        return
    if recording.has_lead_in:
        moving_state.check(reference, recording, findings)
        findings.add(moving_state.check_unseen(reference, recording))
        return
    is_same_start = same_start.check(reference, recording, expected_start, findings)
    if _has_fault(group, findings):
        return
    replay = Replay(reference, recording, findings, first_loss)
    replay.run(recipe)
    if is_same_start and not _has_fault(group, findings):
        with reference.state.preserved():
            findings.add(same_function.check(reference, recording))
    if is_same_start and not _has_fault(group, findings):
        with reference.state.preserved():
            moving_state.check(reference, recording, findings)
    if not _has_fault(group, findings) and replay.may_blame_after_step():
        with reference.state.preserved():
            states = moving_state.states_at_updates(reference, recording)
            replay.check_updates_again(Recipe(reference, recording, findings), states)
    replay.judge()
    if not _has_fault(group, findings):
        reference.load(recording.latest_weights)
        if group.rank == 0:
            reduction.check(reference, recording, findings)


def _has_fault(group: Group, findings: Findings) -> bool:
    return bool(group.largest(bool(findings.fault)))
