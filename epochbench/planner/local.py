"""Expands settings into cases and estimates each, all in this process.

Agents would import the libraries a second time, and that takes longer than the estimates do.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from epochbench import tasks
from epochbench.errors import InputError
from epochbench.launch.heartbeat import Heartbeat
from epochbench.plan import matrix
from epochbench.plan.allocation import Allocation, Placement
from epochbench.plan.case import BASELINE_STRATEGY, Case, Device, Recipe
from epochbench.plan.hardware import Gpu, NodeInfo
from epochbench.plan.precision import gpu_formats
from epochbench.plan.source import AUTO, Source
from epochbench.plan.topology import Topology
from epochbench.runner import estimates
from epochbench.runner.nodes import environment_for
from epochbench.runner.progress import Display
from epochbench.workload import Context

_USUAL_NODE = Topology(nodes=1, per_node=8)
_ANONYMOUS_MEMORY = -1  # in place of a file, for mmap


class Row(NamedTuple):
    case: Case
    target: tasks.Target
    estimate: tasks.Estimate | None
    reason: str | None = None  # why there is no estimate


@contextmanager
def opened(given: matrix.Given, card: Gpu | None) -> Iterator["Planner"]:
    """What a model's file or a library prints meanwhile goes to standard error."""
    if "max" in given.get("batch", ()):
        raise InputError("--batch max is for a run. Here every case has its largest batch.")
    if card and "cpu" in given.get("device", ()):
        raise InputError("--hardware names a GPU. Remove --device cpu.")
    if given.get("compile"):
        raise InputError("compiled code cannot be traced. Remove --compile, for an upper bound.")
    uses_local_gpus = not card and "cuda" in given.get("device", ["cuda"])
    environment = environment_for(None if uses_local_gpus else "cpu") | {"DS_ACCELERATOR": "cpu"}
    display = Display(2 if os.isatty(2) else None)
    with patch.dict(os.environ, environment), redirect_stdout(sys.stderr):
        with display.activity("importing torch"):
            planner = Planner(card, display, uses_local_gpus=uses_local_gpus)
        yield planner


class Planner:
    """Also the matrix's inspector."""

    def __init__(self, card: Gpu | None, display: Display, *, uses_local_gpus: bool) -> None:
        import epochbench.worker.fabric_import  # noqa: F401  # before any that imports Fabric
        from epochbench.worker import inspection, node_info
        from epochbench.worker.estimate.cases import Estimator

        self._card = card
        self._display = display
        self._inspection = inspection
        self._heartbeat = Heartbeat(_ANONYMOUS_MEMORY)
        self._node = node_info.inspect(tasks.InspectNode(gpus=uses_local_gpus), self._heartbeat)
        self._estimator = Estimator(self._heartbeat.tick)
        self._recipes: dict[tuple[Source, Context], Recipe] = {}

    def recipe(self, model: Source, context: Context, device: Device) -> Recipe:
        if (model, context) not in self._recipes:
            task = tasks.ReadModel(model=model, context=context)
            with self._display.activity(f"reading {model.name}"):
                reading = self._inspection.read_model(task, self._heartbeat)
            self._recipes[model, context] = reading.recipe
        return self._recipes[model, context]

    def review(self, strategy: Source, cases: Sequence[Case]) -> matrix.Review:
        task = tasks.ReadStrategy(strategy=strategy, cases=tuple(cases))
        return self._inspection.read_strategy(task, self._heartbeat).review

    def cases(self, given: matrix.Given) -> matrix.Matrix:
        """With the baseline only if it was named, or if no strategy was."""
        if AUTO in given.get("strategy", ()):
            raise InputError("--strategy auto is for a run. Remove it, and all are considered.")
        allocation = self._allocation(given.get("topology", ()))
        device = {"device": ["cuda"]} if self._card else {}
        skip_reasons = matrix.build({**given, **device}, allocation, self)
        named = [strategy.name for strategy in given.get("strategy", ())]
        if named and BASELINE_STRATEGY not in named:
            return {case: why for case, why in skip_reasons.items() if not case.is_baseline}
        return skip_reasons

    def rows(self, skip_reasons: matrix.Matrix) -> list[Row]:
        cases = list(skip_reasons)
        if not cases:
            return []
        allocation = self._allocation([case.topology for case in cases])
        targets = estimates.targets(cases, allocation, is_elsewhere=bool(self._card))
        runnable = {case: targets[case] for case in cases if not skip_reasons[case]}
        with self._display.activity(f"forecasting {next(iter(runnable), cases[0]).id}"):
            answers = skip_reasons | self._estimator.of(runnable)
        return [
            Row(case, targets[case], answer)
            if isinstance(answer, tasks.Estimate)
            else Row(case, targets[case], None, answer)
            for case, answer in answers.items()
        ]

    def _allocation(self, topologies: Sequence[Topology]) -> Allocation:
        """Any number of nodes like this one, with the card. A CPU can emulate any precision."""
        real = Allocation({0: self._node})
        device: Device = "cpu" if self._card else real.devices(None)[0]
        sizes = topologies or [_USUAL_NODE if self._card else real.whole(device)]
        per_node = max(size.per_node for size in sizes)
        card = self._card or next(iter(self._node.gpus), None)
        return _IdenticalNodes({0: _with_cards(self._node, card, per_node)}, per_node)


def _with_cards(node: NodeInfo, card: Gpu | None, count: int) -> NodeInfo:
    identities = [{"index": index, "uuid": str(index)} for index in range(count)]
    gpus = tuple(card.model_copy(update=identity) for identity in identities) if card else ()
    every_format = gpu_formats(is_ampere_or_newer=True)
    return node.model_copy(update={"gpus": gpus, "cpu_precisions": every_format})


class _IdenticalNodes(Allocation):
    """One node stands for all, so that a large cluster takes no longer to plan."""

    def place(
        self, device: Device, topology: Topology, *, one_process: bool = False
    ) -> list[Placement]:
        one_node = Topology(nodes=1, per_node=topology.per_node)
        return super().place(device, one_node, one_process=one_process)
