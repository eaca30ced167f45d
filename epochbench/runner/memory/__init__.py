"""`epochbench memory`: plans the cases for hardware that need not be here, and forecasts each."""

import os
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from epochbench import tasks
from epochbench.errors import CaseFailure, InputError
from epochbench.plan import matrix
from epochbench.plan.allocation import Allocation, memory_per_device
from epochbench.plan.case import BASELINE_STRATEGY, Case, Device, Recipe
from epochbench.plan.hardware import Gpu
from epochbench.plan.options import Options
from epochbench.plan.source import Source
from epochbench.plan.topology import Topology
from epochbench.runner.context import RunContext
from epochbench.runner.memory import cards
from epochbench.runner.progress import Display
from epochbench.workload import Context

_USUAL_NODE = Topology(nodes=1, per_node=8)


class Row(NamedTuple):
    case: Case
    hardware: str
    capacity_bytes: int
    forecast: tasks.MemoryForecast | None
    reason: str | None = None  # why it has none


def forecast(given: matrix.Given, card: Gpu | None) -> list[Row]:
    if "max" in given.get("batch", ()):
        raise InputError("--batch max is for a run. Here every case has its largest batch.")
    if card and "cpu" in given.get("device", ()):
        raise InputError("--hardware names a GPU. Remove --device cpu.")
    here = {"device": ["cpu"]} if card else {k: given[k] for k in given.keys() & {"device"}}
    with tempfile.TemporaryDirectory() as folder:
        options = Options(settings=here, results_dir=Path(folder))
        display = Display(2 if os.isatty(2) else None)  # standard output may be JSON for a pipe
        with closing(RunContext(options, job=None, name=None, display=display)) as run:
            return list(_Forecaster(run, card).rows(given))


class _Forecaster:
    """It is its matrix's inspector too, so that files are read on the device that is here."""

    def __init__(self, run: RunContext, card: Gpu | None) -> None:
        self._run, self._card = run, card
        self._here = run.nodes.devices[0]

    def recipe(self, model: Source, context: Context, device: Device) -> Recipe | None:
        if not (recipe := self._run.inspector.recipe(model, context, self._here)):
            raise self._run.inspector.refused[model]
        return recipe

    def review(self, strategy: Source, cases: Sequence[Case]) -> matrix.Review:
        return self._run.inspector.review(strategy, cases, self._here)

    def rows(self, given: matrix.Given) -> Iterator[Row]:
        allocation = self._allocation(given.get("topology", ()))
        device = {"device": ["cuda"]} if self._card else {}
        planned = matrix.build({**given, **device}, allocation, self)
        named = [strategy.name for strategy in given.get("strategy", ())]
        alike: defaultdict[Case, list[Case]] = defaultdict(list)
        for case in planned:
            if not (case.is_baseline and named and BASELINE_STRATEGY not in named):
                alike[case.with_batch(0)].append(case)
        for cases in alike.values():
            where = allocation.place(cases[0].device, cases[0].topology)
            name = where[0].gpus[0].name if where[0].gpus else where[0].node.cpu
            capacity = cases[0].memory_limit or memory_per_device(where)
            runnable = [case for case in cases if not planned[case]]
            found = self._forecast(runnable, capacity) if runnable else tasks.MemoryForecasts()
            self._run.inspector.import_late(found.libraries)
            by_case = dict(zip(runnable, found.forecasts, strict=False))
            for case in cases:
                yield Row(case, name, capacity, by_case.get(case), planned[case] or found.reason)

    def _allocation(self, topologies: Sequence[Topology]) -> Allocation:
        real = self._run.nodes.allocation
        sizes = topologies or [_USUAL_NODE if self._card else real.whole(self._here)]
        per_node = max(size.per_node for size in sizes)
        node = real.agents[0]
        return cards.imagine(node, self._card or next(iter(node.gpus), None), per_node)

    def _forecast(self, cases: Sequence[Case], capacity: int) -> tasks.MemoryForecasts:
        run, smallest = self._run, cases[0].with_batch(1)
        task = tasks.ForecastMemory(
            cases=tuple(cases),
            data=run.data_for(smallest.model_copy(update={"device": self._here})),
            capacity_bytes=capacity,
            is_elsewhere=bool(self._card),
        )
        try:
            with run.display.activity(f"forecasting {cases[0].id}"):
                return run.nodes.run_anywhere(task, tasks.MemoryForecasts, self._here)
        except CaseFailure as failure:
            return tasks.MemoryForecasts(reason=f"its step could not be traced: {failure.reason}")
