"""What a script's trace has beyond a workload's, and the losses that only it shows.

A script's samples may be random, so other samples are not always a lost place in the data.
"""

import math
from collections.abc import Iterator, Sequence

from epochbench.record import Record
from epochbench.results.checkpoints.comparison import Loss, differing
from epochbench.results.checkpoints.trace import Sketches, Trace

_SAME_RATE = 1e-6


class Batch(Record):
    """One that a DataLoader gave for training."""

    number: int  # among the batches of all the script's loaders
    content: str
    samples: str | None  # a digest that no random augmentation changes. None for a stream
    position: int  # in its epoch
    is_after_save: bool
    is_newly_shuffled: bool  # its epoch began after the save, in an order that was drawn at random
    is_random: bool  # fetching it drew from a global generator


class ScriptTrace(Record):
    trace: Trace
    batches: tuple[Batch, ...]
    pass_numbers: tuple[int, ...]  # of the passes that trained, among all calls of a model
    inputs: tuple[str, ...]  # a digest for each of those passes
    draws_outside_passes: bool  # as when it samples its batches itself
    # For each scheduler, sums of the rates to come. None if they cannot be foreseen.
    forecasts: tuple[tuple[float, ...], ...] | None
    first_weights: Sketches  # before the run's first update


ScriptTraces = Sequence[ScriptTrace]  # by rank


def lost_schedule(original: ScriptTraces, resumed: ScriptTraces) -> Iterator[Loss]:
    """A scheduler that starts anew may keep the right rate for many steps."""
    for before, after in zip(original, resumed, strict=True):
        if before.forecasts is None or after.forecasts is None:
            continue
        if len(before.forecasts) != len(after.forecasts):
            continue
        for expected, found in zip(before.forecasts, after.forecasts, strict=True):
            pairs = zip(expected, found, strict=False)
            if not all(math.isclose(*pair, rel_tol=_SAME_RATE) for pair in pairs):
                yield Loss("the schedule", "its scheduler would set other rates later")


def lost_place(original: ScriptTraces, resumed: ScriptTraces) -> Iterator[Loss]:
    """It is uncertain where lost random state could explain the other samples."""
    for before, after in zip(original, resumed, strict=True):
        if before.inputs and before.inputs == after.inputs:
            continue
        has_other_draws = before.trace.random_state != after.trace.random_state
        if before.inputs and not (before.batches and after.batches):
            is_certain = not (before.draws_outside_passes and has_other_draws)
            yield Loss("the place in the data", "the model gets other inputs", is_certain)
        for expected, found in _pairs(before, after):
            if not _is_same_place(expected, found):
                is_certain = not (expected.samples is None and expected.is_random)
                evidence = f"batch {expected.position + 1:,} of the epoch was due, and others came"
                yield Loss("the place in the data", evidence, is_certain)


def has_other_draws(original: ScriptTraces, resumed: ScriptTraces) -> bool:
    """In a global generator, or in a loader's shuffling or workers."""
    return any(
        before.inputs != after.inputs
        or any(
            before.trace.random_state[n] != after.trace.random_state[n]
            for n in before.trace.drawn_from
        )
        or any(expected.content != found.content for expected, found in _pairs(before, after))
        for before, after in zip(original, resumed, strict=True)
    )


def starts_afresh(original: ScriptTrace, resumed: ScriptTrace) -> bool:
    """For a resume that lost its weights."""
    expected, found = original.trace.updates[0], resumed.trace.updates[0]
    if expected.optimizer_state and not found.optimizer_state:
        return True
    return not differing(original.first_weights, found.weights_before)


def has_later_weights(original: ScriptTrace, resumed: ScriptTrace) -> bool:
    found = resumed.trace.updates[0].weights_before
    later = (update.weights_before for update in original.trace.updates[1:])
    return any(not differing(found, weights) for weights in later)


def _pairs(original: ScriptTrace, resumed: ScriptTrace) -> Iterator[tuple[Batch, Batch]]:
    """Counted from the end, as a loader may read ahead and a resume may read batches to skip."""
    due = [batch for batch in original.batches if batch.is_after_save]
    count = min(len(due), len(resumed.batches))
    return zip(
        due[len(due) - count :], resumed.batches[len(resumed.batches) - count :], strict=True
    )


def _is_same_place(expected: Batch, found: Batch) -> bool:
    if expected.content == found.content:
        return True
    if expected.samples is not None and expected.samples == found.samples:
        return True
    return expected.is_newly_shuffled and expected.position == found.position
