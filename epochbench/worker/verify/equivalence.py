"""The check before a timed run. docs/equivalence.md gives the method.

The ranks take a few steps through their engine. Then their group is dissolved, and each of them,
now to all appearances a process on its own, makes its share of those steps again.
"""

import gc
import random
from unittest.mock import patch

from epochbench import tasks
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.results.verification import Verification
from epochbench.worker.data.streams import Stream
from epochbench.worker.group import Group
from epochbench.worker.rank import Rank, start
from epochbench.worker.verify import invariants
from epochbench.worker.verify.findings import Findings
from epochbench.worker.verify.replay import reduction, samples
from epochbench.worker.verify.replay.recipe import Recipe
from epochbench.worker.verify.replay.recording import Recorder, Recording
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.replay.steps import Replay


# NumPy's unseeded generators then follow our seed, so that the reference's draw the same.
@patch("numpy.random.bit_generator.randbits", random.getrandbits)
def check(task: tasks.CheckEquivalence, heartbeat: Heartbeat) -> Verification:
    # Compiled code draws other random numbers. The audit of the timed run covers it.
    task = task.model_copy(update={"case": task.case.model_copy(update={"compile": False})})
    with start(task, heartbeat) as rank:
        heartbeat.enter(Stage.CHECKING)
        group, findings = rank.group, Findings(rank.strategy.approximate)
        recorded = _record(rank, findings, task.data.samples)
    del rank
    gc.collect()  # the engine's memory is needed for a whole model
    if recorded and not _has_fault(group, findings):
        _replay(Reference(task, group, heartbeat, in_bf16=recorded[0].in_bf16), *recorded, findings)
    group.barrier()
    return findings.verification()


def _record(rank: Rank, findings: Findings, size: int) -> tuple[Recording, list[str]] | None:
    findings.wrong(invariants.rank_count(rank))
    findings.wrong(invariants.sample_use(rank, rank.sampler.warm_up()[:1], size))
    if (dataset := rank.batches.dataset) is not None and len(dataset) != size:
        findings.wrong(
            f"the data set has {len(dataset):,} samples on rank {rank.info.rank}, and {size:,} in "
            "one process. Remove its own sharding."
        )
    if _has_fault(rank.group, findings):
        return None
    digests = []
    if isinstance(rank.batches, Stream):
        digests = samples.read_stream(rank.batches, rank.case, size, rank.heartbeat)
    elif dataset is not None:
        digests = samples.read(dataset, rank.workload, rank.case, size, rank.info.rank)
    return Recorder(rank, findings).record(), digests


def _replay(
    reference: Reference, recording: Recording, digests: list[str], findings: Findings
) -> None:
    group, kept = reference.group, len(reference.model.blocks)
    if kept < reference.model.all_blocks:
        findings.remarks.append(
            f"the model does not fit one device, so the replay ran on {kept} of its "
            f"{reference.model.all_blocks} blocks. The gradient audit covered them all"
        )
    if digests:
        findings.checks.append("data")
        fault = samples.overlap if reference.data.is_stream else samples.fault
        findings.wrong(fault(reference, digests))
    reference.follow(recording.steps[0])  # lazy modules have their shapes after this
    recipe = Recipe(reference, recording, findings)
    fits = recipe.check_parameters()
    recipe.check_settings()
    if group.largest(not fits) or _has_fault(group, findings):
        return
    Replay(reference, recording, findings).run(recipe)
    if not _has_fault(group, findings):
        reference.load(recording.steps[-1].after)
        if group.rank == 0:
            reduction.check(reference, findings)


def _has_fault(group: Group, findings: Findings) -> bool:
    return bool(group.largest(bool(findings.fault)))
