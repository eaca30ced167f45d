"""Predicts a step's time at a size that was not run. docs/forecast.md gives the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from epochbench.plan.topology import Topology

_Z_80 = 1.2816
# Standard deviations of the logarithm of a step's time.
_NOISE = 0.06
_FULLER_NODE = 0.07  # times the square of the doublings past the fullest node that was run
_MORE_NODES = 0.002  # of the network, times the square of the nodes past the most that were run
_FEW_BATCHES = 0.15  # of compute, for each doubling away from the batches that were run
_FROM_LINKS = 0.5  # of communication that is only worked out from bytes and bandwidth
# Compute and the network add as a root of squares: the longer hides most of the shorter.
_OVERLAP = 2


class Constants(NamedTuple):
    """What the runs up to 2x2 cannot tell. `make perf ARGS=forecast` fits them."""

    each_node: float = 0.01  # the share by which it lengthens the network's time
    spread: float = 0.14  # of the logarithm of the network's time


class Point(NamedTuple):
    topology: Topology
    batch: float  # on each device
    seconds: float
    compute_seconds: float | None = None  # from a profile, or all of one device's step


class Link(NamedTuple):
    """Between nodes."""

    hop_seconds: float
    transfer_seconds: float | None  # of a step's bytes, on a ring without end


class Prediction(NamedTuple):
    seconds: float
    interval: tuple[float, float]
    compute_seconds: float
    unseen: tuple[str, ...]  # what has widened the interval


@dataclass(frozen=True)
class NeedsRun(Exception):
    topology: Topology


def _ring(devices: int) -> float:
    return (devices - 1) / devices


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
        self._points, self._link, self._constants = points, link, constants or Constants()
        self._on_one = [p for p in points if p.topology.nodes == 1 and p.topology.devices > 1]
        self._across = [p for p in points if p.topology.nodes > 1]
        # One device's own step is the best measure, so it comes last and replaces a profile's.
        ordered = sorted(points, key=lambda point: -point.topology.devices)
        self._compute = dict(
            sorted({p.batch: p.compute_seconds for p in ordered if p.compute_seconds}.items())
        )
        self._network = cache(self._fit_network)

    def predict(self, topology: Topology, batch: float) -> Prediction:
        if not self._compute:
            raise NeedsRun(Topology(nodes=1, per_node=1))
        if topology.nodes == 1 and topology.devices > 1 and not self._on_one:
            raise NeedsRun(Topology(nodes=1, per_node=2))
        compute = self._compute_seconds(batch)
        seconds = local = self._on_one_node(topology.per_node, batch)
        spread = share = 0.0
        if topology.nodes > 1:
            network, spread = self._between_nodes(topology)
            seconds = _overlapped(local, network)
            share = network / seconds
        fullest = max(point.topology.per_node for point in self._points)
        most = max(point.topology.nodes for point in self._points)
        away = min(abs(math.log2(batch / known)) for known in self._compute)
        is_within = min(self._compute) <= batch <= max(self._compute)
        unseen = {
            "fuller nodes": _FULLER_NODE * _doublings(topology.per_node, fullest) ** 2,
            "more nodes": min(_FROM_LINKS, _MORE_NODES * max(0, topology.nodes - most) ** 2)
            * share,
            "another batch": _FEW_BATCHES * away * compute / seconds * (not is_within),
        }
        factor = math.exp(_Z_80 * math.hypot(_NOISE, spread * share, *unseen.values()))
        names = tuple(name for name, error in unseen.items() if error)
        return Prediction(seconds, (seconds / factor, seconds * factor), compute, names)

    def _compute_seconds(self, batch: float) -> float:
        """Between two batches, on their line. Outside them, with the fixed cost that they show."""
        batches, seconds = list(self._compute), list(self._compute.values())
        if batches[0] <= batch <= batches[-1]:
            return float(np.interp(batch, batches, seconds))
        end, other = (0, 1) if batch < batches[0] else (-1, -2)
        slope = seconds[end] / batches[end]
        if len(batches) > 1:
            between = (seconds[end] - seconds[other]) / (batches[end] - batches[other])
            slope = min(slope, max(0, between))
        return seconds[end] + slope * (batch - batches[end])

    def _on_one_node(self, devices: int, batch: float) -> float:
        compute = self._compute_seconds(batch)
        if devices == 1 or not self._on_one:
            return compute
        near = min(
            self._on_one,
            key=lambda p: (_apart(p.topology.devices, devices), _apart(p.batch, batch)),
        )
        excess = near.seconds - self._compute_seconds(near.batch)
        if excess < 0:  # a smaller batch may fit the caches, and run faster than its share
            return compute * near.seconds / (near.seconds - excess)
        return compute + excess * _ring(devices) / _ring(near.topology.devices)

    def _between_nodes(self, topology: Topology) -> tuple[float, float]:
        """The network's seconds, and the spread of their logarithm."""
        link, devices = self._link, topology.devices
        if not self._across:
            if not (link and link.transfer_seconds):
                raise NeedsRun(Topology(nodes=2, per_node=topology.per_node))
            hops = 2 * (devices - 1) * link.hop_seconds
            return link.transfer_seconds * _ring(devices) + hops, _FROM_LINKS
        near = min(
            (point.topology for point in self._across),
            key=lambda t: (
                _apart(t.per_node, topology.per_node) + _apart(t.nodes, topology.nodes),
                -t.devices,
            ),
        )
        ratio = _ring(devices) / _ring(near.devices)
        network = self._network(near) * (ratio if self._is_ring else 1)
        if link:
            network += 2 * max(0, devices - near.devices) * link.hop_seconds
        else:
            each = self._constants.each_node
            network *= (1 + each * topology.nodes) / (1 + each * near.nodes)
        return network, math.hypot(self._constants.spread, math.log(ratio) / 3)

    def _fit_network(self, topology: Topology) -> float:
        """One figure for all batches, as each sends the same bytes. It fits their logarithms."""
        points = [point for point in self._across if point.topology == topology]
        local = np.array([self._on_one_node(topology.per_node, point.batch) for point in points])
        seconds = np.array([point.seconds for point in points])
        tried = seconds.max() * np.geomspace(1e-3, 1, 2000)[:, None]
        misses = np.log(_overlapped(local, tried) / seconds)
        return float(tried[np.square(misses).sum(axis=1).argmin(), 0])


def _overlapped(local: Any, network: Any) -> Any:
    return (local**_OVERLAP + network**_OVERLAP) ** (1 / _OVERLAP)


def _apart(one: float, other: float) -> float:
    return abs(math.log(one / other))


def _doublings(size: int, seen: int) -> float:
    return max(0, math.log2(size / seen))
