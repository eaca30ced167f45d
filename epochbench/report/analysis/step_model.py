"""Predicts a step's time at a size that was not run.

step = sqrt(compute^2 + local^2 + network^2), where local is the communication within a node.
The three overlap, so the longest hides most of the others.

They are fitted over all batches of the nearest topology that was run.

- Compute follows the batch on a device, from the one-device runs and from profiles.
- Local and network grow by the `Constants`. Under gloo and under sharding, the network grows as a
  ring's (n-1)/n. With a run of test_links.py, each node adds the latency that it measured.
- From one node, the network's time comes from the slowest link and the bytes of the trained
  weights.

The interval reaches further up than down. In a fuller node the devices may share one bus, whose
time can hide under a small run's compute, and the ranks may share one host. More nodes may slow the
network, and wait for the slowest host. It also widens for a batch that was not run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from epochbench.plan.topology import ONE_DEVICE, Topology
from epochbench.plan.traffic import ring_share
from epochbench.report.analysis.compute_time import ComputeTime, Point

# A forecast goes at most this many times beyond the nodes, and the devices a node, that were run.
_NODES_REACH = 32
_PER_NODE_REACH = 8

# Distances from a forecast to the end of its 80% interval, in log(time).
_NOISE = 0.08
_FROM_LINKS = 0.64  # of a network time that comes only from bytes and bandwidth
_MORE_NODES = 0.0026  # of the network's time, x (nodes - the most that were run)^2
_PAST_TWO_NODES = 0.2  # of the network's time, downwards: with more nodes NCCL has more routes

# Communication of this share of a step lengthens it by under 5%, so no run shows it.
_HIDDEN = 0.3
_EACH_NODE_OF_RING = 0.01  # the fitted growth is NCCL's all-reduce's. A ring's bytes grow as well
_KEPT_RESIDUAL = 0.5  # of a run's distance from the fit. The rest is taken for noise


class Constants(NamedTuple):
    """What the runs up to 2x2 cannot tell. `make perf ARGS=forecast` fits them."""

    local_growth: float = 1.4  # for each doubling of a node's devices
    network_growth: float = 1.1  # the same, for the network's time
    each_node: float = 0.02  # the network's time is proportional to 1 + each_node x nodes
    spread: float = 0.22  # from the network's time to the end of its interval, in log(time)


class Link(NamedTuple):
    """The network between nodes."""

    hop_seconds: float
    transfer_seconds: float | None  # a step's bytes / bandwidth, before the ring's (n - 1) / n


class Run(NamedTuple):
    topology: Topology
    batch: float | None = None  # on each device, if it must be another


class Prediction(NamedTuple):
    seconds: float
    interval: tuple[float, float]
    compute_seconds: float
    unseen: tuple[str, ...]  # what has widened the interval
    narrowing_run: Run | None  # it would show what widens the interval most


@dataclass(frozen=True)
class NeedsRun(Exception):
    topology: Topology
    is_out_of_reach: bool = False  # then it is the smallest run that would do


class _Fit(NamedTuple):
    """Of the runs at one topology: step = sqrt((slowdown x compute)^2 + communication^2)."""

    slowdown: float
    communication: float
    residuals: dict[float, float]  # measured / fitted, by batch


class _Parts(NamedTuple):
    compute: float
    local: float
    network: float

    def change(self, **parts: float) -> float:
        """In log(step time), if these parts took other times."""
        return math.log(math.hypot(*self._replace(**parts)) / math.hypot(*self))


class _Doubt(NamedTuple):
    """One way of going beyond the runs, and how far it may move log(step time)."""

    name: str
    down: float
    up: float
    run: Run


class StepModel:
    """Compute follows the batch. Communication follows the topology, within nodes and between."""

    def __init__(
        self, points: Sequence[Point], link: Link | None = None, *, is_ring: bool = False
    ) -> None:
        """A ring's bytes grow with its devices. NCCL's all-reduce can take a tree, whose do not."""
        self._is_ring = is_ring
        self._points = points
        self._link = link
        self._topologies = list(dict.fromkeys(point.topology for point in points))
        self._multi_node = [topology for topology in self._topologies if topology.nodes > 1]
        self._single_node = [t for t in self._topologies if t.nodes == 1 and t.devices > 1]
        self._most_nodes = max(topology.nodes for topology in self._topologies)
        self._most_per_node = max(topology.per_node for topology in self._topologies)
        self._compute = ComputeTime(points)
        self._fit = cache(self._fit_topology)

    def predict(
        self, topology: Topology, batch: float, constants: Constants | None = None
    ) -> Prediction:
        constants = constants or Constants()
        self._require_runs(topology)
        measured = self._multi_node if topology.nodes > 1 else []
        anchor = _nearest(measured or self._single_node, topology)
        if topology.devices == 1:
            anchor = ONE_DEVICE
        fit = self._fit(anchor)
        compute = self._compute.seconds(batch)
        local = self._local(topology.per_node, constants)
        network = 0.0
        if measured:
            anchor_local = self._local(anchor.per_node, constants)
            if anchor_local > fit.communication:
                local *= fit.communication / anchor_local
            anchor_network = math.sqrt(max(0, fit.communication**2 - anchor_local**2))
            network = self._scaled_network(anchor_network, anchor, topology, constants)
        elif topology.nodes > 1:
            network = self._network_from_link(topology)
        parts = _Parts(fit.slowdown * compute, local, network)
        seconds = math.hypot(*parts) * fit.residuals.get(batch, 1) ** _KEPT_RESIDUAL

        doubts = self._doubts(parts, anchor, topology, batch, constants)
        spread = constants.spread if measured else 0
        down = [parts.change(network=network / math.exp(spread)), *(doubt.down for doubt in doubts)]
        up = [parts.change(network=network * math.exp(spread)), *(doubt.up for doubt in doubts)]
        low = seconds / math.exp(math.hypot(_NOISE, *down))
        high = seconds * math.exp(math.hypot(_NOISE, *up))
        widest = max(doubts, key=lambda doubt: doubt.up - doubt.down, default=None)
        unseen = tuple(doubt.name for doubt in doubts)
        return Prediction(seconds, (low, high), compute, unseen, widest.run if widest else None)

    def _require_runs(self, topology: Topology) -> None:
        if not self._compute.batches:
            raise NeedsRun(ONE_DEVICE)
        if topology.nodes == 1 and topology.devices > 1 and not self._single_node:
            raise NeedsRun(Topology(nodes=1, per_node=2))
        has_link = self._link and self._link.transfer_seconds
        if topology.nodes > 1 and not (self._multi_node or has_link):
            raise NeedsRun(Topology(nodes=2, per_node=topology.per_node))
        nodes = math.ceil(topology.nodes / _NODES_REACH)
        per_node = math.ceil(topology.per_node / _PER_NODE_REACH)
        if nodes > self._most_nodes or per_node > self._most_per_node:
            needed = Topology(nodes=nodes, per_node=max(per_node, self._most_per_node))
            raise NeedsRun(needed, is_out_of_reach=True)

    def _local(self, per_node: int, constants: Constants) -> float:
        if per_node == 1:
            return 0
        nearest = _nearest(self._single_node, Topology(nodes=1, per_node=per_node))
        growth: float = constants.local_growth ** math.log2(per_node / nearest.per_node)
        return self._fit(nearest).communication * growth

    def _scaled_network(
        self, network: float, anchor: Topology, topology: Topology, constants: Constants
    ) -> float:
        if self._is_ring:
            network *= ring_share(topology.devices) / ring_share(anchor.devices)
        else:
            network *= constants.network_growth ** math.log2(topology.per_node / anchor.per_node)
        if self._link:
            return network + 2 * max(0, topology.devices - anchor.devices) * self._link.hop_seconds
        each_node = _EACH_NODE_OF_RING if self._is_ring else constants.each_node
        return network * (1 + each_node * topology.nodes) / (1 + each_node * anchor.nodes)

    def _network_from_link(self, topology: Topology) -> float:
        assert self._link
        latency = 2 * (topology.devices - 1) * self._link.hop_seconds  # a ring's 2(n - 1) hops
        return (self._link.transfer_seconds or 0) * ring_share(topology.devices) + latency

    def _doubts(
        self,
        parts: _Parts,
        anchor: Topology,
        topology: Topology,
        batch: float,
        constants: Constants,
    ) -> list[_Doubt]:
        doubts = []
        if topology.per_node > anchor.per_node:
            doubts.append(self._fuller_nodes(parts, anchor, topology, constants))
        if topology.nodes > self._most_nodes:
            doubts.append(self._more_nodes(parts, topology))
        lowest, highest = self._compute.factors(batch)
        if lowest < highest:
            down = parts.change(compute=parts.compute * lowest)
            up = parts.change(compute=parts.compute * highest)
            doubts.append(_Doubt("another batch", down, up, Run(ONE_DEVICE, batch)))
        return doubts

    def _fuller_nodes(
        self, parts: _Parts, anchor: Topology, topology: Topology, constants: Constants
    ) -> _Doubt:
        """At best each device has links of its own. At worst all share one bus, or one host.

        A shared bus carries the bytes of n - 1 devices. A shared host pays each rank's fixed cost.
        """
        ratio = topology.per_node / anchor.per_node
        seen = parts.local / constants.local_growth ** math.log2(ratio)
        hidden = _HIDDEN * self._compute.shortest_seconds
        bus = math.hypot(seen, hidden) * (topology.per_node - 1) / max(1, anchor.per_node - 1)
        host = parts.compute + self._compute.host_seconds * (ratio - 1)
        up = math.hypot(parts.change(local=bus), parts.change(compute=host))
        network = parts.network / constants.network_growth ** math.log2(ratio)
        run = Run(Topology(nodes=min(topology.nodes, 2), per_node=topology.per_node))
        return _Doubt("fuller nodes", parts.change(local=seen, network=network), up, run)

    def _more_nodes(self, parts: _Parts, topology: Topology) -> _Doubt:
        """The network may slow down, and each step waits for the slowest of more hosts."""
        up = min(_FROM_LINKS, _MORE_NODES * (topology.nodes - self._most_nodes) ** 2)
        down = _PAST_TWO_NODES if self._most_nodes == 2 else 0
        nodes = max(self._most_nodes + 1, math.ceil(topology.nodes / 2))
        if not self._multi_node:
            up = down = _FROM_LINKS
            nodes = 2
        network = math.hypot(parts.network, _HIDDEN * self._compute.shortest_seconds)
        waiting = self._compute.host_seconds * (math.sqrt(topology.nodes / self._most_nodes) - 1)
        return _Doubt(
            "more nodes",
            parts.change(network=parts.network / math.exp(down)),
            parts.change(network=network * math.exp(up), compute=parts.compute + waiting),
            Run(Topology(nodes=nodes, per_node=topology.per_node)),
        )

    def _fit_topology(self, topology: Topology) -> _Fit:
        """Minimises the sum of log(fitted / measured)^2 over its batches, plus log(slowdown)^2.

        Each batch sends the same bytes. A slowdown is a hotter device, or the slowest of several.
        """
        points = [point for point in self._points if point.topology == topology]
        if topology == ONE_DEVICE:
            return _Fit(1, 0, {})
        compute = np.array([self._compute.seconds(point.batch) for point in points])
        measured = np.array([point.seconds for point in points])
        slowdowns = np.geomspace(1 / 1.5, 1.5, 41)[:, None, None]
        communications = np.linspace(0, 1.25 * measured.min(), 501)[None, :, None]
        residuals = measured / np.hypot(slowdowns * compute, communications)
        errors = np.square(np.log(residuals)).sum(axis=2) + np.square(np.log(slowdowns[:, :, 0]))
        row, column = np.unravel_index(errors.argmin(), errors.shape)
        batches = (point.batch for point in points)
        by_batch = dict(zip(batches, residuals[row, column].tolist(), strict=True))
        return _Fit(float(slowdowns[row, 0, 0]), float(communications[0, column, 0]), by_batch)


def _nearest(measured: Sequence[Topology], topology: Topology) -> Topology:
    def distance(other: Topology) -> tuple[float, int]:
        within = abs(math.log(other.per_node / topology.per_node))
        between = abs(math.log(other.nodes / topology.nodes))
        return within + between, -other.devices

    return min(measured, key=distance, default=ONE_DEVICE)
