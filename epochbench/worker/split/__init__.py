"""Splits each rank's timed steps into their parts, and finds what slows them down.

`timeline` marks the phases of a step, and `sampler` notes which line is running. `costs` joins the
two for one rank, and `slowdowns` compares the ranks.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from epochbench.results.split import Slowdown, StepSplit
from epochbench.worker.events import Source
from epochbench.worker.split import costs, slowdowns
from epochbench.worker.split.collectives import marking_collectives
from epochbench.worker.split.operators import OperatorLines
from epochbench.worker.split.sampler import Sampler
from epochbench.worker.split.timeline import Timeline


class Splitter:
    def __init__(self, source: Source, *, spans_nodes: bool) -> None:
        self.paused_steps: Collection[int] = ()  # that hold an evaluation or a checkpoint
        self._source = source
        self._spans_nodes = spans_nodes
        self._timeline = Timeline(source)
        self._sampler = Sampler(self._timeline)
        self._operators: OperatorLines | None = None

    @contextmanager
    def window(self) -> Iterator[None]:
        """Surrounds a timed epoch."""
        has_peers = self._source.group.size > 1
        with (
            self._source.listening(self._timeline),
            marking_collectives(self._timeline) if has_peers else nullcontext(),
            self._sampler.running(),
        ):
            yield
        self._timeline.end_epoch()

    def untimed_steps(self) -> AbstractContextManager[object]:
        """Surrounds steps after the timed ones, to learn which suspected lines only compute."""
        if not self._sampler.has_suspect():
            return nullcontext()
        self._operators = OperatorLines()
        return self._operators

    def read(self) -> tuple[StepSplit | None, list[Slowdown]]:
        """This rank's split, and the findings of all ranks. They call this together."""
        with torch.device("cpu"):  # a script may have set another default
            return self._read()

    def _read(self) -> tuple[StepSplit | None, list[Slowdown]]:
        group = self._source.group
        marked = int(-group.largest(-len(self._timeline.input_sizes)))
        steps = [step for step in range(marked) if step not in self.paused_steps]
        if not steps:
            return None, []
        table = costs.CostTable(
            self._timeline,
            self._sampler,
            self._operators,
            steps,
            has_streams=self._source.accelerator.has_streams,
        )
        comparison = slowdowns.Comparison(table, group, spans_nodes=self._spans_nodes)
        return comparison.split(), comparison.largest()
