"""`NxD`: N nodes with D devices each."""

import re
from typing import Self

from epochbench.errors import InputError
from epochbench.record import Record

# Above the largest real clusters. Fugaku has 158,976 nodes, and a CPU node may have 1,000 ranks.
MOST_NODES = 250_000
MOST_PER_NODE = 4_096
MOST_DEVICES = 2_000_000


class Topology(Record):
    nodes: int
    per_node: int

    @classmethod
    def parse(cls, text: str) -> Self:
        return cls.parse_stored(text).within_limits()

    @classmethod
    def parse_stored(cls, text: str) -> Self:
        """Of any size, so that a saved run always opens."""
        match = re.fullmatch(r"\s*(\d{1,99})\s*[xX*\N{MULTIPLICATION SIGN}]\s*(\d{1,99})\s*", text)
        if not match or 0 in (int(match[1]), int(match[2])):
            raise InputError(
                f"{text!r} is not a topology. Write NxD, for N nodes with D devices each, "
                "such as 1x2."
            )
        return cls(nodes=int(match[1]), per_node=int(match[2]))

    def within_limits(self) -> Self:
        if self.nodes > MOST_NODES or self.per_node > MOST_PER_NODE or self.devices > MOST_DEVICES:
            raise InputError(
                f"the topology {self} is past the limit of {MOST_NODES:,} nodes, "
                f"{MOST_PER_NODE:,} devices a node and {MOST_DEVICES:,} devices in all."
            )
        return self

    @property
    def devices(self) -> int:
        return self.nodes * self.per_node

    @property
    def group_size(self) -> int:
        """The devices that split a sharded model among them: a node, or a pair on one node."""
        if self.nodes > 1:
            return self.per_node
        return 2 if self.per_node % 2 == 0 else 1

    def __str__(self) -> str:
        return f"{self.nodes}x{self.per_node}"


ONE_DEVICE = Topology(nodes=1, per_node=1)


def ladder(whole: Topology) -> list[Topology]:
    """The default topologies: doubling up to the whole allocation, and `2x1` if it fits."""
    shapes = {(1, per_node) for per_node in _doubling(whole.per_node)}
    shapes |= {(nodes, whole.per_node) for nodes in _doubling(whole.nodes)}
    if whole.nodes > 1:
        shapes.add((2, 1))
    return [Topology(nodes=n, per_node=d) for n, d in sorted(shapes)] or [ONE_DEVICE]


def _doubling(limit: int) -> set[int]:
    return ({2**power for power in range(limit.bit_length())} | {limit}) - {1}
