"""`NxD`: N nodes with D devices each."""

import re
from typing import Self

from epochbench.errors import InputError
from epochbench.record import Record


class Topology(Record):
    nodes: int
    per_node: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*(\d{1,6})\s*[xX*\N{MULTIPLICATION SIGN}]\s*(\d{1,6})\s*", text)
        if not match or 0 in (int(match[1]), int(match[2])):
            raise InputError(
                f"{text!r} is not a topology. Write NxD, for N nodes with D devices each, "
                "such as 1x2."
            )
        return cls(nodes=int(match[1]), per_node=int(match[2]))

    @property
    def devices(self) -> int:
        return self.nodes * self.per_node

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
