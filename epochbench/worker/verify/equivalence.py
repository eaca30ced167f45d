"""The check before a timed run. docs/equivalence.md gives the method.

The ranks take a few steps through their engine. Then their group is dissolved, and each of them,
now to all appearances a process on its own, makes its share of those steps again.
"""

import gc
import random
from contextlib import ExitStack
from unittest.mock import patch

from epochbench import tasks
from epochbench.accelerator import host_memory
from epochbench.launch.agent.child import Job
from epochbench.launch.heartbeat import Stage
from epochbench.results.findings import Finding, Findings
from epochbench.results.verification import Verification
from epochbench.worker.data.streams import Stream
from epochbench.worker.group import Group
from epochbench.worker.rank import Rank, start
from epochbench.worker.telemetry.free_memory import FreeMemory
from epochbench.worker.verify import invariants
from epochbench.worker.verify.replay import budget, reduction, samples
from epochbench.worker.verify.replay.recipe import Recipe
from epochbench.worker.verify.replay.recording import Recorder, Recording
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.replay.steps import Replay


# NumPy's unseeded generators then follow our seed, so that the reference's draw the same.
@patch("numpy.random.bit_generator.randbits", random.getrandbits)
def check(task: tasks.CheckEquivalence, job: Job) -> Verification:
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
            recorded = _record(rank, findings, task.data.samples, memory)
        del rank
        gc.collect()  # the engine's memory is needed for a whole model
        host_memory.trim()
        if recorded and not _has_fault(group, findings):
            recording, digests = recorded
            reference = Reference(task, group, job, in_bf16=recording.in_bf16)
            _replay(reference, recording, digests, findings)
    group.barrier()
    return findings.verification()


def _record(
    rank: Rank, findings: Findings, size: int, memory: FreeMemory
) -> tuple[Recording, list[str]] | None:
    findings.add(invariants.rank_count(rank))
    findings.add(invariants.sample_use(rank, rank.sampler.warm_up()[:1], size))
    dataset = rank.batches.dataset
    if dataset is not None and len(dataset) != size:
        findings.add(
            Finding.wrong(
                "data set size",
                "the data set has {samples:,} samples on rank {rank}, and {expected:,} in one "
                "process. Remove its own sharding.",
                samples=len(dataset),
                rank=rank.info.rank,
                expected=size,
            )
        )
    if _has_fault(rank.group, findings):
        return None
    digests = []
    if isinstance(rank.batches, Stream):
        digests = samples.read_stream(rank.batches, rank.case, size, rank.heartbeat)
    elif dataset is not None:
        digests = samples.read(dataset, rank.workload, rank.case, size, rank.info.rank)
    return Recorder(rank, findings, budget.Budget(rank, memory.read_bytes())).record(), digests


def _replay(
    reference: Reference, recording: Recording, digests: list[str], findings: Findings
) -> None:
    group, kept = reference.group, len(reference.model.blocks)
    if kept < reference.model.all_blocks:
        findings.remarks.append(
            f"memory is short, so the replay ran on {kept} of its {reference.model.all_blocks} "
            "blocks"
        )
    if digests:
        findings.checks.append("data")
        fault = samples.overlap if reference.data.is_stream else samples.fault
        findings.add(fault(reference, digests))
    reference.follow(recording.steps[0])  # lazy modules have their shapes after this
    recipe = Recipe(reference, recording, findings)
    fits = recipe.check_parameters()
    recipe.check_settings()
    if group.largest(not fits) or _has_fault(group, findings):
        return
    Replay(reference, recording, findings).run(recipe)
    if not _has_fault(group, findings):
        reference.load(recording.latest_weights)
        if group.rank == 0:
            reduction.check(reference, findings)


def _has_fault(group: Group, findings: Findings) -> bool:
    return bool(group.largest(bool(findings.fault)))
