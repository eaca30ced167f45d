"""A step's time without communication, at a batch that may not have been run."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from epochbench.plan.topology import Topology

_FEW_BATCHES = 0.19  # the interval's reach in log(time), for each doubling beyond the batches run
_MOST_HOST_SECONDS = 0.1  # of a step's fixed cost. The rest is the device's, as for the optimizer
_FIXED_SHARE = 0.75  # of the time that halving the batch does not save. The rest is communication


class Point(NamedTuple):
    topology: Topology
    batch: float  # on each device
    seconds: float
    compute_seconds: float | None = None  # from a profile, or all of one device's step


class ComputeTime:
    """A step's time without communication, by the batch on a device."""

    def __init__(self, points: Sequence[Point]) -> None:
        # A step on one device is the best measure, so it comes last and replaces a profile's.
        by_batch = {
            point.batch: point.compute_seconds
            for point in sorted(points, key=lambda point: -point.topology.devices)
            if point.compute_seconds
        }
        self.batches = sorted(by_batch)  # those that were measured
        if len(by_batch) == 1:
            by_batch |= _from_strong_scaling(points, *next(iter(by_batch.items())))
        self._line = sorted(by_batch.items())

    @property
    def shortest_seconds(self) -> float:
        return min(seconds for _, seconds in self._line)

    @property
    def host_seconds(self) -> float:
        """What a step costs however few its samples, as far as that may be the host's work."""
        (small, first), (large, last) = self._line[0], self._line[-1]
        slope = max(0, last - first) / (large - small) if large > small else 0
        return min(_MOST_HOST_SECONDS, max(0, first - small * slope))

    def factors(self, batch: float) -> tuple[float, float]:
        """The ends of an 80% interval, as factors of `seconds`. Between measured batches, 1.

        At the extremes, the time is proportional to the batch, or does not move with it.
        """
        nearest = min(max(batch, self.batches[0]), self.batches[-1])
        factor = math.exp(_FEW_BATCHES * abs(math.log2(batch / nearest)))
        unmoved = self.seconds(nearest) / self.seconds(batch)
        least, most = sorted([unmoved, unmoved * batch / nearest])
        return min(1, max(least, 1 / factor)), max(1, min(most, factor))

    def seconds(self, batch: float) -> float:
        """Interpolates between the measured batches, and extends the line beyond them.

        The slope is kept between 0 and seconds / batch, so the fixed cost is never negative.
        """
        batches, seconds = zip(*self._line, strict=True)
        if batches[0] <= batch <= batches[-1]:
            return float(np.interp(batch, batches, seconds))
        end, inner = (0, 1) if batch < batches[0] else (-1, -2)
        slope = seconds[end] / batches[end]
        if len(batches) > 1:
            measured_slope = (seconds[end] - seconds[inner]) / (batches[end] - batches[inner])
            slope = min(slope, max(0, measured_slope))
        return float(seconds[end] + slope * (batch - batches[end]))


def _from_strong_scaling(
    points: Sequence[Point], batch: float, seconds: float
) -> dict[float, float]:
    """Where one device ran one batch, a node's run at a smaller batch hints at the fixed cost."""
    smaller = [point for point in points if point.topology.nodes == 1 and point.batch < batch]
    if not smaller:
        return {}
    point = min(smaller, key=lambda point: point.topology.devices)
    proportional = seconds * point.batch / batch
    unsaved = max(0, min(point.seconds, seconds) - proportional)
    return {point.batch: proportional + _FIXED_SHARE * unsaved}
