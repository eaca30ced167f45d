"""Reads a workload's state before and after its timed run, for what the check could not see."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from epochbench.accelerator.interface import MemoryMeter
from epochbench.engines.objective import Objective
from epochbench.results.findings import Finding, Findings
from epochbench.worker.events import Listener
from epochbench.worker.rank import Rank
from epochbench.worker.verify import signatures
from epochbench.worker.verify.start import Start
from epochbench.worker.verify.state import State, changes


class TimedState(Listener):
    """The leader has a variable checked that moved here, and not in the check's few steps."""

    def __init__(self, rank: Rank, *, checks_start: bool) -> None:
        self._rank, self._checks_start = rank, checks_start
        self._fault: Finding | None = None
        self._state: State | None = None
        self._start: dict[str, int] = {}
        self._end: dict[str, int] | None = None

    @contextmanager
    def setting_up(self, model: Objective, memory: MemoryMeter) -> Iterator[None]:
        """Surrounds the engine's set-up."""
        rank, as_built = self._rank, {}
        if self._checks_start:
            with memory.uncounted():
                as_built = signatures.of_model(model.named_parameters(), model)
        yield
        if rank.case.is_baseline:
            return
        with memory.uncounted():
            if self._checks_start:
                after_set_up = signatures.of_model(rank.strategy.weights(), model)
                start = Start(as_built, after_set_up, model.in_bf16)
                self._fault = start.against_rank_zero(rank.group)
            self._state = State.of(rank.workload, rank.batches.dataset, model.network)
            self._start = self._state.digests()

    def before_forward(self, model: nn.Module, inputs: Any) -> None:
        """In the first pass after the timed ones, once DDP has broadcast the buffers."""
        if self._state and self._end is None:
            self._end = self._state.digests()

    def judge(self, findings: Findings) -> None:
        findings.add(self._fault)
        if self._state:
            end = self._end or self._start
            findings.state_changes = changes.over(self._start, [end], self._rank.group)
