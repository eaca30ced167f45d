"""What each part of a step, and each line, cost one rank in each step.

The marks give each phase its exact time. The samples only share that time out among lines, so the
parts always add up to the step.
"""

import linecache
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from epochbench.results.split import Cause
from epochbench.worker.split.operators import OperatorLines
from epochbench.worker.split.sampler import Sample, Sampler
from epochbench.worker.split.stacks import Callee, Line, Place
from epochbench.worker.split.timeline import Phase, Span, Timeline

Part = Literal["data", "forward", "backward", "communication", "optimizer", "own_code"]

_PARTS: dict[Phase, Part] = {
    Phase.DATA: "data",
    Phase.FORWARD: "forward",
    Phase.BACKWARD: "backward",
    Phase.REDUCTION: "communication",
    Phase.COLLECTIVE: "communication",
    Phase.BARRIER: "communication",
    Phase.OPTIMIZER: "optimizer",
    Phase.BETWEEN: "own_code",
}
_PARTS_BETWEEN: dict[Callee, Part] = {
    Callee.MODULE: "forward",
    Callee.COMPILED: "forward",
    Callee.AUTOGRAD: "backward",
    Callee.OPTIMIZER: "optimizer",
}
_LINE_CAUSES: dict[Part, Cause] = {"data": "data", "own_code": "own code"}
_FEWEST_SAMPLES = 3  # of a line that is named. A hiccup of the machine leaves one


class Item(NamedTuple):
    """Where some time went."""

    part: Part
    cause: Cause | None = None
    line: Line | None = None


class Collective(NamedTuple):
    item: Item
    column: int  # its step's
    seconds: float


class CostTable:
    def __init__(
        self,
        timeline: Timeline,
        sampler: Sampler,
        operators: OperatorLines | None,
        steps: Sequence[int],
        *,
        has_streams: bool,
    ) -> None:
        self.collectives: list[Collective] = []  # in order
        self._timeline = timeline
        self._operators = operators
        self._has_streams = has_streams
        self._columns = {step: column for column, step in enumerate(steps)}
        self._spans = {mark: span for mark, span in timeline.spans() if span.step in self._columns}
        self._rows: defaultdict[Item, list[float]] = defaultdict(self._empty_row)
        self._samples = [sample for sample in sampler.samples if sample.mark in self._spans]

        self._add_spans(self._add_collections(sampler))
        self.seconds = {item: _tensor(row) for item, row in self._rows.items()}  # in each step
        self.input_sizes = _tensor([timeline.input_sizes[step] for step in steps])

    def of(self, *parts: Part) -> Tensor:
        """Their seconds in each step. With no parts, those of the whole step."""
        rows = (row for item, row in self.seconds.items() if item.part in parts or not parts)
        return sum(rows, _tensor(self._empty_row()))

    def device_waits(self) -> dict[Line, float]:
        """The seconds that each line waited for work which earlier phases had queued."""
        waiting = self._operators.waiting if self._operators else set()
        waits: defaultdict[Line, float] = defaultdict(float)
        for sample in self._samples:
            line, callee, _ = sample.place
            if line and self._is_hidden(sample) and (callee is Callee.DEVICE or line in waiting):
                waits[line] += sample.seconds
        return waits

    def _empty_row(self) -> list[float]:
        return [0.0] * len(self._columns)

    def _add(self, item: Item, span: Span, seconds: float) -> None:
        self._rows[item][self._columns[span.step]] += seconds

    def _add_collections(self, sampler: Sampler) -> dict[int, float]:
        """Returns their seconds in each span, by its mark."""
        collecting: defaultdict[int, float] = defaultdict(float)
        for mark, seconds, line in sampler.collections:
            span = self._spans.get(mark)
            if span:
                exposed = min(seconds, span.exposed_seconds - collecting[mark])
                # Any line that makes an object can set the collector off, and is not to blame.
                is_called = line and "collect(" in linecache.getline(*line)
                item = Item("own_code", "garbage collection", line if is_called else None)
                self._add(item, span, exposed)
                collecting[mark] += exposed
        return collecting

    def _add_spans(self, collecting: dict[int, float]) -> None:
        shares = self._shares()
        early = set(self._early_passes())
        exposed: defaultdict[Phase, list[float]] = defaultdict(self._empty_row)
        for mark, span in self._spans.items():
            column, seconds = self._columns[span.step], span.seconds - collecting[mark]
            exchange = self._exchange(span, is_early=mark in early)
            if _PARTS[span.phase] == "communication":
                self._add(exchange, span, seconds)
                self.collectives.append(Collective(exchange, column, seconds))
                continue
            if span.lent_seconds:
                self._add(exchange, span, span.lent_seconds)
            shared = 0.0
            if span.phase in shares:
                shared = max(0, span.exposed_seconds - collecting[mark] - span.lent_seconds)
                exposed[span.phase][column] += shared
            self._add(Item(_PARTS[span.phase]), span, seconds - span.lent_seconds - shared)
        for phase, row in exposed.items():
            for item, share in shares[phase].items():
                pairs = zip(self._rows[item], row, strict=True)
                self._rows[item] = [before + share * seconds for before, seconds in pairs]

    def _exchange(self, span: Span, *, is_early: bool) -> Item:
        if is_early:
            return Item("communication", "early all-reduce")
        if span.line is None or span.line in self._timeline.driving_lines:
            return Item("communication")
        cause: Cause = "barrier" if span.phase is Phase.BARRIER else "collective"
        return Item("communication", cause, span.line)

    def _early_passes(self) -> Iterator[int]:
        """The marks of DDP's backward passes that another one follows before any update."""
        passes: list[int] = []
        has_ended = False
        for mark, span in self._spans.items() if self._timeline.has_ddp else ():
            if span.phase is Phase.OPTIMIZER:
                passes = []
            elif span.phase in (Phase.BACKWARD, Phase.REDUCTION):
                if has_ended and span.phase is Phase.BACKWARD:
                    yield from passes
                    passes = []
                passes.append(mark)
                has_ended = span.phase is Phase.REDUCTION

    def _shares(self) -> dict[Phase, dict[Item, float]]:
        """Of each phase's exposed time, over all the steps."""
        sampled = [
            (self._spans[sample.mark].phase, sample)
            for sample in self._samples
            if not self._is_hidden(sample)
        ]
        counts = Counter(sample.place.line for _, sample in sampled)
        seconds: defaultdict[Phase, defaultdict[Item, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        for phase, sample in sampled:
            if _PARTS[phase] != "communication":
                item = self._item(phase, sample.place)
                if counts[item.line] < _FEWEST_SAMPLES:
                    item = Item(item.part)
                seconds[phase][item] += sample.seconds
                seconds[phase][Item(_PARTS[phase])] += sample.stalled_seconds
        return {
            phase: {item: part / sum(items.values()) for item, part in items.items()}
            for phase, items in seconds.items()
            if sum(items.values()) > 0
        }

    def _is_hidden(self, sample: Sample) -> bool:
        return self._has_streams and sample.host_time < self._spans[sample.mark].reached

    def _item(self, phase: Phase, place: Place) -> Item:
        if place.callee is Callee.COLLECTIVE:
            return Item("communication")
        part = _PARTS[phase]
        is_computing = bool(self._operators and place.line in self._operators.computing)
        if phase is Phase.BETWEEN:
            part = "forward" if is_computing else _PARTS_BETWEEN.get(place.callee, part)
        elif phase is Phase.FORWARD and self._interrupts_forward_pass(place):
            part = "own_code"
        if place.line is None or place.line in self._timeline.driving_lines:
            return Item(part)
        return Item(part, _LINE_CAUSES.get(part), place.line)

    def _interrupts_forward_pass(self, place: Place) -> bool:
        operators = self._operators
        if not operators or place.line is None or place.line in self._timeline.driving_lines:
            return False
        if self._has_streams:  # such a line may only be waiting for the pass's own kernels
            is_plain = place.callee is Callee.OTHER and not place.is_in_module
            return is_plain and place.line not in operators.with_operators
        is_seen = place.callee is Callee.TORCH and place.line in operators.with_operators
        return (place.callee is Callee.OTHER or is_seen) and place.line not in operators.computing


def _tensor(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
