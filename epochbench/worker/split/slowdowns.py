"""Compares the ranks' costs: who waits for whom, and what removing each cause would save.

A rank is busy while it is in no collective, and a step lasts as long as the busiest rank's work and
the communication. So removing a cost saves max(busy) - max(busy - cost) in each step, with the
maximum over the ranks. The last rank to reach a collective waits for no other, so the least time
that any rank spent in it is communication, and the rest is waiting.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from epochbench.results.findings import SourceLine
from epochbench.results.split import Cause, Slowdown, StepSplit
from epochbench.worker.group import Group
from epochbench.worker.split.costs import CostTable, Item
from epochbench.worker.split.stacks import Line

_MOST_FINDINGS = 3
_MOST_CANDIDATES = 8  # of each rank
_LEAST_SECONDS = 0.001  # of a step. In a shorter one, Python's own overhead is a large share
# Shares of the step, below which a cause is ordinary or within the noise.
_LEAST_SHARE = 0.07
_LEAST_DATA_SHARE = 0.1
_LEAST_STRAGGLER_SHARE = 0.2  # two cores of a busy host can differ by almost that much
_LEAST_SHARE_BETWEEN_NODES, _LEAST_SHARE_WITHIN_NODE = 0.25, 0.5  # of the communication
_LEAST_COMMUNICATION_SECONDS = 0.01
_LEAST_CORRELATION = 0.7  # between how large a rank's inputs are and how late it is
_STEADILY = 0.8  # of the steps
_MOSTLY = 0.5


class Comparison:
    """All ranks make one together, and call its methods together."""

    def __init__(self, table: CostTable, group: Group, *, spans_nodes: bool) -> None:
        self._table = table
        self._group = group
        self._spans_nodes = spans_nodes
        self._totals = {item: float(row.sum()) for item, row in table.seconds.items()}
        in_collectives = table.of("communication")
        self._waits = self._waits_in_collectives()
        self._communication = self._least(in_collectives - self._waited())
        # Where ranks are late in turn, each of them waits.
        self._everyones_wait = self._least(in_collectives) - self._communication
        self._busy = table.of() - in_collectives
        self._busiest = group.maximum(self._busy)
        self._total_seconds = group.largest(float(table.of().sum()))
        self._computing = table.of("forward", "backward", "optimizer")

    def split(self) -> StepSplit:
        table = self._table
        return StepSplit(
            data=float(table.of("data").mean()),
            forward=float(table.of("forward").mean()),
            backward=float(table.of("backward").mean()),
            communication=float(self._communication.mean()),
            optimizer=float(table.of("optimizer").mean()),
            waiting=float((table.of("communication") - self._communication).mean()),
            own_code=float(table.of("own_code").mean()),
        )

    def largest(self) -> list[Slowdown]:
        found = list(filter(None, map(self._of_item, self._candidates())))
        causes = {slowdown.cause for slowdown in found}
        if "data" not in causes:
            found += filter(None, [self._of_loader()])
        if self._group.size > 1:
            found += filter(None, [self._of_computation()])
            if not causes & {"barrier", "collective", "early all-reduce"}:
                found += filter(None, [self._of_communication()])
        # Without the wait, the host's work after it would be hidden, so the wait comes first.
        found = [*self._of_device_waits(), *found]
        return sorted(found, key=lambda slowdown: -round(slowdown.share, 2))[:_MOST_FINDINGS]

    def _least(self, seconds: Tensor) -> Tensor:
        return -self._group.maximum(-seconds)

    def _waits_in_collectives(self) -> list[float]:
        """In each of this rank's. They are not known if the ranks call different numbers."""
        collectives = self._table.collectives
        columns = torch.tensor([collective.column for collective in collectives], dtype=torch.int64)
        counts = columns.bincount(minlength=len(self._table.input_sizes))
        if not torch.equal(self._least(counts), self._group.maximum(counts)):
            return [0.0] * len(collectives)
        seconds = torch.tensor([each.seconds for each in collectives], dtype=torch.float64)
        return (seconds - self._least(seconds)).tolist() if collectives else []

    def _waited(self, item: Item | None = None) -> Tensor:
        """The seconds of each step in which this rank waited in those collectives, or in any."""
        waited = [0.0] * len(self._table.input_sizes)
        for collective, seconds in zip(self._table.collectives, self._waits, strict=True):
            if item in (None, collective.item):
                waited[collective.column] += seconds
        return torch.tensor(waited, dtype=torch.float64)

    def _saved_without(self, seconds: Tensor) -> float:
        return float((self._busiest - self._group.maximum(self._busy - seconds)).sum())

    def _finding(
        self,
        cause: Cause,
        saved_seconds: float,
        least_share: float,
        line: Line | None = None,
        ranks: tuple[int, ...] = (),
    ) -> Slowdown | None:
        share = saved_seconds / self._total_seconds
        if not least_share <= share < 1 or saved_seconds < _LEAST_SECONDS * len(self._busy):
            return None
        source = SourceLine.of(Path(line[0]), line[1]) if line else None
        return Slowdown(cause=cause, share=share, line=source, ranks=ranks)

    def _candidates(self) -> list[Item]:
        totals = self._totals
        least = _LEAST_SHARE * self._total_seconds / self._group.size  # ranks may take turns
        own = [item for item in totals if item.cause and totals[item] >= least]
        own = sorted(own, key=totals.__getitem__, reverse=True)[:_MOST_CANDIDATES]
        return list(dict.fromkeys(item for items in self._gather(own) for item in items))

    def _gather(self, items: list[Item]) -> list[list[Item]]:
        return self._group.gather(items, list[Item])

    def _of_item(self, item: Item) -> Slowdown | None:
        assert item.cause
        seconds = self._table.seconds.get(item, torch.zeros_like(self._busy))
        if item.part == "communication":
            waited = self._waited(item)
            needless_wait = torch.minimum(self._group.maximum(waited), self._everyones_wait)
            saved = float((self._least(seconds - waited) + needless_wait).sum())
            return self._finding(item.cause, saved, _LEAST_SHARE, item.line)
        saved, ranks = self._saved_without(seconds), self._ranks_with(seconds)
        least = _LEAST_DATA_SHARE if item.cause == "data" else _LEAST_SHARE
        return self._finding(item.cause, saved, least, item.line, ranks)

    def _ranks_with(self, seconds: Tensor) -> tuple[int, ...]:
        """The ranks that have this cost. It is empty if all of them have it."""
        totals = self._group.gather(float(seconds.sum()), float)
        ranks = tuple(rank for rank, total in enumerate(totals) if total >= max(totals) / 3)
        return ranks if len(ranks) < len(totals) else ()

    def _of_loader(self) -> Slowdown | None:
        """Where no single line is slow."""
        seconds, totals = self._table.of("data"), self._totals
        own = [item for item in totals if item.cause == "data"]
        busiest = self._gather([max(own, key=totals.__getitem__)] if own else [])
        ranks = self._ranks_with(seconds)
        line = next((item.line for item in busiest[ranks[0] if ranks else 0]), None)
        return self._finding("data", self._saved_without(seconds), _LEAST_DATA_SHARE, line, ranks)

    def _of_computation(self) -> Slowdown | None:
        """Ranks always differ a little, so this needs a reason: their inputs, or one late rank."""
        group = self._group
        lateness = self._computing - group.mean(self._computing)
        excess = self._table.input_sizes - group.mean(self._table.input_sizes)
        moments = torch.stack([lateness @ excess, lateness @ lateness, excess @ excess])
        product, lateness_square, excess_square = group.sum(moments).tolist()
        if product > _LEAST_CORRELATION * (lateness_square * excess_square) ** 0.5:
            # Only the lateness that the inputs explain, by least squares.
            saved = self._saved_without(excess * product / excess_square)
            is_largest = (excess > 0).double().mean() >= _STEADILY
            ranks = self._ranks_with(is_largest.double())
            return self._finding("unequal inputs", saved, _LEAST_SHARE, ranks=ranks)
        return self._of_straggler(lateness)

    def _of_straggler(self, lateness: Tensor) -> Slowdown | None:
        group = self._group
        by_rank = group.gather(float(lateness.sum()), float)
        rank = by_rank.index(max(by_rank))
        is_straggler = group.rank == rank
        beyond_others = lateness * group.size / (group.size - 1) * is_straggler
        saved = self._saved_without(beyond_others)
        line = self._line_of_straggler(rank, saved)
        is_steady = group.largest(float((beyond_others > 0).double().mean())) >= _STEADILY
        if line:
            return self._finding("own code", saved, _LEAST_SHARE, line, (rank,))
        if is_steady:
            return self._finding("straggler", saved, _LEAST_STRAGGLER_SHARE, ranks=(rank,))
        return None

    def _line_of_straggler(self, rank: int, saved_seconds: float) -> Line | None:
        """One that explains most of its lateness, and on which no other rank was seen."""
        totals = self._totals
        computing = [item for item in totals if item.line and not item.cause]
        by_rank = self._gather(computing)
        elsewhere = {item.line for other in by_rank[:rank] + by_rank[rank + 1 :] for item in other}
        own = [item for item in computing if item.line not in elsewhere]
        explaining = [item for item in own if totals[item] >= _MOSTLY * saved_seconds]
        return next((item.line for item in self._gather(explaining)[rank]), None)

    def _of_communication(self) -> Slowdown | None:
        if self._communication.mean() < _LEAST_COMMUNICATION_SECONDS:
            return None
        least = _LEAST_SHARE_BETWEEN_NODES if self._spans_nodes else _LEAST_SHARE_WITHIN_NODE
        return self._finding("communication", float(self._communication.sum()), least)

    def _of_device_waits(self) -> Iterator[Slowdown]:
        """A wait costs the host's work that follows it, which the device then cannot hide."""
        waits = self._table.device_waits()
        own = [Item("own_code", line=max(waits, key=waits.__getitem__))] if waits else []
        line = next((item.line for items in self._gather(own) for item in items), None)
        if line:
            exposed = self._table.of("data", "own_code")
            hideable = exposed * min(1, waits.get(line, 0) / max(float(exposed.sum()), 1e-9))
            saved, ranks = self._saved_without(hideable), self._ranks_with(hideable)
            found = self._finding("wait for the device", saved, _LEAST_SHARE, line, ranks)
            yield from filter(None, [found])
