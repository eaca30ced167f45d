"""Every process must compute the same loss from the same weights and batch.

A rank and its reference share a process. So the replay cannot see what follows the process, such
as the order of a set of strings.
"""

import copy
import math

import torch

from epochbench.accelerator import host_random
from epochbench.results.findings import Finding
from epochbench.worker import loading
from epochbench.worker.data.identity import signature_of
from epochbench.worker.verify.replay.recording import Recording
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.state import Variables, generators_in, values

_TOLERANCE = 1e-5  # in fp32. Unlike hardware rounds otherwise


def check(reference: Reference, recording: Recording) -> Finding | None:
    group, step = reference.group, recording.steps[1]
    if group.size == 1:
        return None
    loading.seed_everything(0)
    reference.reset(reference.start)
    reference.state.seed_generators()
    batch = reference.fetch(group.of_rank_zero(step.passes[0].indices))
    if len(set(group.gather(values.digest(signature_of(batch)), int))) > 1:
        return None  # its augmentation cannot be seeded

    def measure(generators: Variables) -> float:
        reference.load(step.before)
        reference.reset(reference.start | generators)
        loading.seed_everything(0)
        with host_random.unseeded_follow_global():
            return float(reference.model.alone(copy.deepcopy(batch)).detach())

    loss = measure({})
    losses = torch.tensor(group.gather(loss, float))
    allowed = max(_TOLERANCE, reference.tolerance.rounding) * losses.abs().max()
    if not losses.max() - losses.min() > allowed:
        return None
    again = measure(generators_in(reference.state.copy()))
    if group.largest(not math.isclose(loss, again, rel_tol=_TOLERANCE)):  # it is noise of its own
        return None
    return Finding.wrong(
        "another loss in each process",
        "each process computes another loss from the same weights and batch: {lowest:.5g} to "
        "{highest:.5g}. Seed what the model's file draws as it is read, and sort what comes from a "
        "set.",
        lowest=float(losses.min()),
        highest=float(losses.max()),
    )
