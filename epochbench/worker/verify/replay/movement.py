"""Sorts the variables that changed in the recorded steps, and drops the copies of the others."""

from collections.abc import Sequence

import torch

from epochbench.results.findings import StateChange
from epochbench.worker.group import Group
from epochbench.worker.verify.replay.recording import Recording, Step
from epochbench.worker.verify.state import only, values


def note(recording: Recording, changes: set[StateChange], buffers: set[str], group: Group) -> None:
    """All ranks call this together."""
    steps = [step for step in recording.steps if step.state]
    moved = {name for name, kind in changes if kind == "moved"}
    # Whole numbers that only the first pass sets are a cache, such as the world's size.
    caches = {name for name in moved - buffers if _is_set_once(name, steps)}
    by_rank = group.gather(sorted(caches), list[str])
    recording.caches = set.intersection(*map(set, by_rank))
    recording.moved = moved - recording.caches
    recording.disagreeing = {name for name, kind in changes if kind == "differs between ranks"}
    for part in (part for step in steps for part in step.passes if part.state):
        part.state = only(part.state or {}, recording.moved | buffers)


def _is_set_once(name: str, steps: Sequence[Step]) -> bool:
    first, second, *later = (step.state.get(name) for step in steps)
    types = [tensor.dtype for tensor in values.tensors(second)]
    is_whole = types and not any(t.is_floating_point or t == torch.bool for t in types)
    stays = len({values.digest(value) for value in (second, *later)}) == 1
    return bool(is_whole and stays and values.digest(first) != values.digest(second))
