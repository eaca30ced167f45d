"""An epoch's steps as a few timed segments, and what can be worked out from them.

A result keeps segments and no steps, so that its size does not grow with the epoch.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from epochbench.results.spread import prediction_interval

_SEGMENTS_PER_EPOCH = 40
# Neighbouring steps share their noise, so only a few long blocks are near to independent.
_BLOCKS = 5
# How far the next run may be off for reasons that no block shows: docs/measurements.md#projection.
_BETWEEN_RUNS = 0.15


class Segment(NamedTuple):
    steps: int
    seconds: float


class Projection(NamedTuple):
    epochs: int
    epoch_seconds: float
    total_seconds: float
    total_interval: tuple[float, float] | None


def of_steps(step_seconds: Sequence[float]) -> tuple[Segment, ...]:
    return _merged([Segment(1, seconds) for seconds in step_seconds], _SEGMENTS_PER_EPOCH)


def composites(repeats: Sequence[Sequence[Segment]]) -> list[float]:
    """The time of a run made of each segment's fastest repeat, of its second fastest, and so on.

    Repeats do the same steps, and other load comes in bursts that hit each at another place.
    """
    ranked = [sorted(part.seconds for part in parts) for parts in zip(*repeats, strict=True)]
    return [sum(seconds) for seconds in zip(*ranked, strict=True)]


def project(repeats: Sequence[Sequence[Segment]], *, steps: int, epochs: int) -> Projection:
    """The time of `epochs` epochs of `steps` steps, at the speed of these repeats."""
    blocks = _merged([part for parts in repeats for part in parts], max(_BLOCKS, len(repeats)))
    step_seconds = sum(block.seconds for block in blocks) / sum(block.steps for block in blocks)
    total = step_seconds * steps * epochs
    # A machine's speed drifts and does not average out, so the whole counts as one more block.
    factors = prediction_interval([block.seconds / block.steps for block in blocks], _BETWEEN_RUNS)
    interval = factors and (total * factors[0], total * factors[1])
    return Projection(epochs, step_seconds * steps, total, interval)


def _merged(parts: Sequence[Segment], most: int) -> tuple[Segment, ...]:
    count = min(most, len(parts))
    edges = [len(parts) * index // count for index in range(count + 1)]
    groups = (parts[start:end] for start, end in itertools.pairwise(edges))
    return tuple(Segment(sum(p.steps for p in g), sum(p.seconds for p in g)) for g in groups)
