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
    reason: str | None = None  # why there is no forecast


def forecast(given: matrix.Given, card: Gpu | None) -> list[Row]:
    if "max" in given.get("batch", ()):
        raise InputError("--batch max is for a run. Here every case has its largest batch.")
    if card and "cpu" in given.get("device", ()):
        raise InputError("--hardware names a GPU. Remove --device cpu.")
    local_settings = {}  # of the agents on this machine
    if card:
        local_settings["device"] = ["cpu"]
    elif "device" in given:
        local_settings["device"] = given["device"]
    with tempfile.TemporaryDirectory() as folder:
        options = Options(settings=local_settings, results_dir=Path(folder))
        display = Display(2 if os.isatty(2) else None)  # standard output may be JSON for a pipe
        with closing(RunContext(options, job=None, name=None, display=display)) as run:
            return list(_Forecaster(run, card).rows(given))


class _Forecaster:
    """Also the matrix's inspector, so that files are read on this machine's device."""

    def __init__(self, run: RunContext, card: Gpu | None) -> None:
        self._run = run
        self._card = card
        self._local_device = run.nodes.devices[0]

    def recipe(self, model: Source, context: Context, device: Device) -> Recipe | None:
        recipe = self._run.inspector.recipe(model, context, self._local_device)
        if not recipe:
            raise self._run.inspector.refused[model]
        return recipe

    def review(self, strategy: Source, cases: Sequence[Case]) -> matrix.Review:
        return self._run.inspector.review(strategy, cases, self._local_device)

    def rows(self, given: matrix.Given) -> Iterator[Row]:
        allocation = self._allocation(given.get("topology", ()))
        device = {"device": ["cuda"]} if self._card else {}
        skip_reasons = matrix.build({**given, **device}, allocation, self)
        named = [strategy.name for strategy in given.get("strategy", ())]
        shows_baseline = not named or BASELINE_STRATEGY in named
        # Cases that differ only in their batch are traced together.
        groups: defaultdict[Case, list[Case]] = defaultdict(list)
        for case in skip_reasons:
            if shows_baseline or not case.is_baseline:
                groups[case.with_batch(0)].append(case)
        for cases in groups.values():
            placements = allocation.place(cases[0].device, cases[0].topology)
            first = placements[0]
            hardware = first.gpus[0].name if first.gpus else first.node.cpu
            capacity = cases[0].memory_limit or memory_per_device(placements)
            runnable = [case for case in cases if not skip_reasons[case]]
            answer = self._forecast(runnable, capacity) if runnable else tasks.MemoryForecasts()
            self._run.inspector.import_late(answer.libraries)
            forecasts = dict(zip(runnable, answer.forecasts, strict=False))
            for case in cases:
                reason = skip_reasons[case] or answer.reason
                yield Row(case, hardware, capacity, forecasts.get(case), reason)

    def _allocation(self, topologies: Sequence[Topology]) -> Allocation:
        real = self._run.nodes.allocation
        sizes = topologies or [_USUAL_NODE if self._card else real.whole(self._local_device)]
        per_node = max(size.per_node for size in sizes)
        node = real.agents[0]
        return cards.simulated_allocation(node, self._card or next(iter(node.gpus), None), per_node)

    def _forecast(self, cases: Sequence[Case], capacity: int) -> tasks.MemoryForecasts:
        run = self._run
        smallest = cases[0].with_batch(1)
        task = tasks.ForecastMemory(
            cases=tuple(cases),
            data=run.data_for(smallest.model_copy(update={"device": self._local_device})),
            capacity_bytes=capacity,
            is_elsewhere=bool(self._card),
        )
        try:
            with run.display.activity(f"forecasting {cases[0].id}"):
                return run.nodes.run_anywhere(task, tasks.MemoryForecasts, self._local_device)
        except CaseFailure as failure:
            return tasks.MemoryForecasts(reason=f"its step could not be traced: {failure.reason}")
