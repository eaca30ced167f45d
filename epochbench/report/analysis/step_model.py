"""Predicts a step's time at a size that was not run. docs/forecast.md gives the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from epochbench.plan.topology import Topology
from epochbench.plan.traffic import ring_share

_Z_80 = 1.2816  # 80% of a normal distribution is within this many standard deviations
# Standard deviations of log(step time). They add in quadrature.
_NOISE = 0.06
_FULLER_NODE = 0.07  # x log2(devices a node / the most that were run)^2
_MORE_NODES = 0.002  # x (nodes - the most that were run)^2 x the network's share of the step
_FEW_BATCHES = 0.15  # x |log2(batch / the nearest that was run)| x compute's share of the step
_FROM_LINKS = 0.5  # of a network time that comes only from bytes and bandwidth


class Constants(NamedTuple):
    """What the runs up to 2x2 cannot tell. `make perf ARGS=forecast` fits them."""

    each_node: float = 0.01  # the network's time is proportional to 1 + each_node x nodes
    spread: float = 0.14  # the standard deviation of log(network time)


class Point(NamedTuple):
    topology: Topology
    batch: float  # on each device
    seconds: float
    compute_seconds: float | None = None  # from a profile, or all of one device's step


class Link(NamedTuple):
    """The network between nodes."""

    hop_seconds: float
    transfer_seconds: float | None  # a step's bytes / bandwidth, before the ring's (n - 1) / n


class Prediction(NamedTuple):
    seconds: float
    interval: tuple[float, float]
    compute_seconds: float
    unseen: tuple[str, ...]  # what has widened the interval


@dataclass(frozen=True)
class NeedsRun(Exception):
    topology: Topology


class StepModel:
    """Compute follows the batch. Communication follows the topology, within nodes and between."""

    def __init__(
        self,
        points: Sequence[Point],
        link: Link | None = None,
        constants: Constants | None = None,
        *,
        is_ring: bool = False,
    ) -> None:
        """A ring's bytes grow with its devices. NCCL's all-reduce can take a tree, whose do not."""
        self._is_ring = is_ring
        self._points = points
        self._link = link
        self._constants = constants or Constants()
        self._multi_node = [point for point in points if point.topology.nodes > 1]
        self._single_node = [
            point for point in points if point.topology.nodes == 1 and point.topology.devices > 1
        ]
        # A step on one device is the best measure, so it comes last and replaces a profile's.
        compute_by_batch = {
            point.batch: point.compute_seconds
            for point in sorted(points, key=lambda point: -point.topology.devices)
            if point.compute_seconds
        }
        self._compute_by_batch = dict(sorted(compute_by_batch.items()))
        self._network_seconds = cache(self._fit_network)

    def predict(self, topology: Topology, batch: float) -> Prediction:
        if not self._compute_by_batch:
            raise NeedsRun(Topology(nodes=1, per_node=1))
        if topology.nodes == 1 and topology.devices > 1 and not self._single_node:
            raise NeedsRun(Topology(nodes=1, per_node=2))
        compute = self._compute_seconds(batch)
        seconds = self._on_one_node(topology.per_node, batch)
        network_spread = network_share = 0.0
        if topology.nodes > 1:
            network, network_spread = self._between_nodes(topology)
            seconds = _overlapped(seconds, network)
            network_share = network / seconds
        errors = self._extrapolation_errors(topology, batch, network_share, compute / seconds)
        deviation = math.hypot(_NOISE, network_spread * network_share, *errors.values())
        factor = math.exp(_Z_80 * deviation)
        unseen = tuple(name for name, error in errors.items() if error)
        return Prediction(seconds, (seconds / factor, seconds * factor), compute, unseen)

    def _extrapolation_errors(
        self, topology: Topology, batch: float, network_share: float, compute_share: float
    ) -> dict[str, float]:
        """A standard deviation of log(step time) for each way of going beyond the runs."""
        most_per_node = max(point.topology.per_node for point in self._points)
        node_doublings = max(0, math.log2(topology.per_node / most_per_node))
        most_nodes = max(point.topology.nodes for point in self._points)
        extra_nodes = max(0, topology.nodes - most_nodes)
        batches = self._compute_by_batch.keys()
        batch_doublings = 0.0
        if not min(batches) <= batch <= max(batches):
            batch_doublings = min(abs(math.log2(batch / measured)) for measured in batches)
        return {
            "fuller nodes": _FULLER_NODE * node_doublings**2,
            "more nodes": min(_FROM_LINKS, _MORE_NODES * extra_nodes**2) * network_share,
            "another batch": _FEW_BATCHES * batch_doublings * compute_share,
        }

    def _compute_seconds(self, batch: float) -> float:
        """Interpolates between the measured batches, and extends the line beyond them.

        The slope is kept between 0 and seconds / batch, so the fixed cost is never negative.
        """
        batches = list(self._compute_by_batch)
        seconds = list(self._compute_by_batch.values())
        if batches[0] <= batch <= batches[-1]:
            return float(np.interp(batch, batches, seconds))
        end, inner = (0, 1) if batch < batches[0] else (-1, -2)
        slope = seconds[end] / batches[end]
        if len(batches) > 1:
            measured_slope = (seconds[end] - seconds[inner]) / (batches[end] - batches[inner])
            slope = min(slope, max(0, measured_slope))
        return seconds[end] + slope * (batch - batches[end])

    def _on_one_node(self, devices: int, batch: float) -> float:
        """step = compute + the nearest run's excess over its compute, scaled as a ring's bytes."""
        compute = self._compute_seconds(batch)
        if devices == 1 or not self._single_node:
            return compute

        def distance(point: Point) -> tuple[float, float]:
            return _log_distance(point.topology.devices, devices), _log_distance(point.batch, batch)

        nearest = min(self._single_node, key=distance)
        excess = nearest.seconds - self._compute_seconds(nearest.batch)
        if excess < 0:  # a smaller batch may fit the caches, and run faster than its share
            return compute * nearest.seconds / (nearest.seconds - excess)
        return compute + excess * ring_share(devices) / ring_share(nearest.topology.devices)

    def _between_nodes(self, topology: Topology) -> tuple[float, float]:
        """The network's seconds, and the standard deviation of their logarithm."""
        link = self._link
        devices = topology.devices
        if not self._multi_node:
            if not (link and link.transfer_seconds):
                raise NeedsRun(Topology(nodes=2, per_node=topology.per_node))
            latency = 2 * (devices - 1) * link.hop_seconds  # a ring all-reduce's 2(n - 1) hops
            return link.transfer_seconds * ring_share(devices) + latency, _FROM_LINKS

        def distance(measured: Topology) -> tuple[float, int]:
            within = _log_distance(measured.per_node, topology.per_node)
            between = _log_distance(measured.nodes, topology.nodes)
            return within + between, -measured.devices

        nearest = min((point.topology for point in self._multi_node), key=distance)
        ring_growth = ring_share(devices) / ring_share(nearest.devices)
        network = self._network_seconds(nearest)
        if self._is_ring:
            network *= ring_growth
        if link:
            network += 2 * max(0, devices - nearest.devices) * link.hop_seconds
        else:
            each_node = self._constants.each_node
            network *= (1 + each_node * topology.nodes) / (1 + each_node * nearest.nodes)
        return network, math.hypot(self._constants.spread, math.log(ring_growth) / 3)

    def _fit_network(self, topology: Topology) -> float:
        """The network time that minimises the sum of log(predicted / measured)^2 at a topology.

        It is the same for all batches, as each sends the same bytes.
        """
        points = [point for point in self._multi_node if point.topology == topology]
        local = np.array([self._on_one_node(topology.per_node, point.batch) for point in points])
        measured = np.array([point.seconds for point in points])
        candidates = measured.max() * np.geomspace(1e-3, 1, 2000)[:, None]
        log_errors = np.log(_overlapped(local, candidates) / measured)
        return float(candidates[np.square(log_errors).sum(axis=1).argmin(), 0])


def _overlapped(local: Any, network: Any) -> Any:
    """step = sqrt(local^2 + network^2). The two overlap, so the longer hides most of the other."""
    return (local**2 + network**2) ** 0.5


def _log_distance(first: float, second: float) -> float:
    return abs(math.log(first / second))
