"""Expands the options into cases, each with the reason if it cannot run here."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

from epochbench import files, text
from epochbench.errors import InputError
from epochbench.files import MIB
from epochbench.plan.allocation import Allocation, NoRoom, hardware_name
from epochbench.plan.case import (
    BASELINE_STRATEGY,
    BATCH_MODE_OF_PRESET,
    PRESET_OF_DEVICE,
    Case,
    Device,
    Recipe,
)
from epochbench.plan.layout import Axes
from epochbench.plan.script import Script
from epochbench.plan.script_case import ScriptCase
from epochbench.plan.settings import DEFAULT_MODELS, DEFAULT_STRATEGIES
from epochbench.plan.source import AUTO, Source, find_model, find_strategy
from epochbench.plan.topology import ONE_DEVICE, Topology, ladder
from epochbench.record import Record
from epochbench.workload import DECLARED_SETTINGS, Context, Preset

MOST_CASES = 10_000

_SCRIPT_STEPS = 50

Given = Mapping[str, Any]  # the settings on the command line. A list is an axis
Matrix = dict[Case, str | None]


class Review(Record):
    """What a strategy says of itself and of the cases proposed for it."""

    one_process: bool = False
    takes_deepspeed_config: bool = False
    skip_reasons: tuple[str | None, ...]
    known_faults: tuple[str | None, ...]
    axes: tuple[Axes, ...]

    @classmethod
    def without_engine(cls, cause: str, cases: int) -> Self:
        reason = f"its engine cannot be imported ({text.plain(cause)}). Install it again"
        return cls(
            skip_reasons=(reason,) * cases, known_faults=(None,) * cases, axes=(Axes(),) * cases
        )


class Inspector(Protocol):
    """Reads model and strategy files, which only a process with torch can do."""

    def recipe(self, model: Source, context: Context, device: Device) -> Recipe | None:
        """None if the file was refused, and the run goes on without it."""

    def review(self, strategy: Source, cases: Sequence[Case]) -> Review: ...


def build(given: Given, allocation: Allocation, inspector: Inspector) -> Matrix:
    """Every case, with each baseline ahead of the cases that it serves."""
    matrix: Matrix = {}
    given = {"model": list(map(find_model, DEFAULT_MODELS)), **given}
    named = given.get("strategy") or map(find_strategy, DEFAULT_STRATEGIES)
    strategies = [strategy for strategy in named if strategy.name != BASELINE_STRATEGY]
    for device in allocation.devices(given.get("device")):
        topologies = _topologies(given.get("topology", ()), allocation, device)
        _refuse_too_many(given, 1 + len(strategies) * len(topologies))
        in_matrix = topologies if strategies else [ONE_DEVICE]
        cores = min(allocation.cores_per_rank(allocation.place(device, t)) for t in in_matrix)
        baselines = list(baselines_of(given, device, cores, inspector))

        if not baselines:
            continue
        found: Matrix = {case: obstacle(case, allocation) for case in baselines}
        for strategy in strategies:
            changes = {"strategy": strategy, "deepspeed_config": given.get("deepspeed_config")}
            proposed = [
                baseline.model_copy(update={**changes, "topology": topology})
                for baseline, topology in itertools.product(baselines, topologies)
            ]
            if strategy == AUTO:  # its engines are reviewed as its search is prepared
                found |= {case: obstacle(case, allocation) for case in proposed}
            else:
                found |= _reviewed(proposed, inspector.review(strategy, proposed), allocation)
        position = {baseline: index for index, baseline in enumerate(baselines)}
        matrix |= sorted(found.items(), key=lambda entry: position[entry[0].baseline()])
    return matrix


def of_scripts(scripts: Sequence[Script], given: Given, allocation: Allocation) -> list[ScriptCase]:
    """Each script's baseline comes ahead of its other cases."""
    cases = []
    for device in allocation.devices(given.get("device")):
        topologies = _topologies(given.get("topology", ()), allocation, device)
        cores = min(allocation.cores_per_rank(allocation.place(device, t)) for t in topologies)
        for script, topology in itertools.product(scripts, topologies):
            case = ScriptCase(
                model=script,
                strategy=Source(name="script", path=script.path),
                device=device,
                topology=topology,
                threads=given.get("threads", max(1, cores)),
                steps=given.get("steps", _SCRIPT_STEPS),
                memory_limit=given.get("memory_limit"),
                file_digest=files.digest(script.path) or "",
            )
            cases.append(case.baseline())
            if topology != ONE_DEVICE:
                cases.append(case)
    return list(dict.fromkeys(cases))


def at(
    topologies: Sequence[Topology], case: Case, allocation: Allocation, inspector: Inspector
) -> Matrix:
    """The same case on each of these."""
    proposed = [case.model_copy(update={"topology": topology}) for topology in topologies]
    return _reviewed(proposed, inspector.review(case.strategy, proposed), allocation)


def _topologies(
    asked: Sequence[Topology], allocation: Allocation, device: Device
) -> Sequence[Topology]:
    for topology in asked:
        try:
            allocation.place(device, topology)
        except NoRoom as reason:
            raise InputError(f"--topology {topology}: {reason}.") from None
    return asked or ladder(allocation.whole(device))


def _of_baselines(given: Given) -> dict[str, list[Any]]:
    """Each setting that a baseline shares with its cases, as an axis."""
    others = "strategy", "device", "topology", "deepspeed_config"
    shared = {name: value for name, value in given.items() if name not in others}
    return {name: value if isinstance(value, list) else [value] for name, value in shared.items()}


def _refuse_too_many(given: Given, cases_per_baseline: int) -> None:
    cases = cases_per_baseline * math.prod(map(len, _of_baselines(given).values()))
    if cases > MOST_CASES:
        raise InputError(f"these lists make {cases:,} cases, and the limit is {MOST_CASES:,}.")


def baselines_of(given: Given, device: Device, cores: int, inspector: Inspector) -> Iterator[Case]:
    preset = given.get("preset", PRESET_OF_DEVICE[device])
    if "max" in given.get("batch", ()) and "global" in given.get("batch_mode", ()):
        raise InputError("--batch max is a batch for each device. Remove --batch-mode.")
    usual = {"preset": preset, "batch_mode": BATCH_MODE_OF_PRESET[preset], "threads": max(1, cores)}
    for model, context, recipe in _recipes(given, preset, device, inspector):
        axes = {"epochs": [recipe.epochs], "batch": [recipe.batch_size], **_of_baselines(given)}
        axes["model"] = [model]
        axes |= {name: [getattr(context, name)] for name in DECLARED_SETTINGS}
        for values in itertools.product(*axes.values()):
            chosen = usual | dict(zip(axes, values, strict=True))
            if not recipe.takes_context:
                chosen |= {"data": None, "tokenizer": None}
            if chosen["batch"] == "max":
                smallest = recipe.smallest_batch(chosen.get("grad_accum", 1))
                chosen |= {"batch": smallest, "largest_batch": True, "batch_mode": "per-device"}
            single = find_strategy(BASELINE_STRATEGY)
            yield Case(strategy=single, device=device, topology=ONE_DEVICE, recipe=recipe, **chosen)


def _recipes(
    given: Given, preset: Preset, device: Device, inspector: Inspector
) -> Iterator[tuple[Source, Context, Recipe]]:
    """A model's file is read once for each context. If it refuses one, the model has no cases."""
    names = "data", "tokenizer", *DECLARED_SETTINGS
    axes = {name: values for name, values in _of_baselines(given).items() if name in names}
    for model in given["model"]:
        found = []
        for values in itertools.product(*axes.values()):
            chosen = dict(zip(axes, values, strict=True))
            context = Context(preset=preset, hf_model=model.hf_model, **chosen)
            recipe = inspector.recipe(model, context, device)
            if not recipe:
                break
            found.append((model, context, recipe))
        else:
            yield from found


def _reviewed(proposed: Sequence[Case], review: Review, allocation: Allocation) -> Matrix:
    changes: dict[str, object] = {"one_process": review.one_process}
    if not review.takes_deepspeed_config:
        changes["deepspeed_config"] = None
    cases = [
        case.model_copy(update={**changes, "known_fault": fault, **axes.axis_sizes})
        for case, fault, axes in zip(proposed, review.known_faults, review.axes, strict=True)
    ]
    return {
        case: reason or obstacle(case, allocation)
        for case, reason in zip(cases, review.skip_reasons, strict=True)
    }


def obstacle(case: Case, allocation: Allocation) -> str | None:
    if case.is_auto and case.largest_batch:
        return "auto never changes the global batch, and --batch max does. Give a batch"
    if case.one_process and case.topology.nodes > 1:
        return f"{case.strategy.name} is one process, so it cannot span nodes"
    try:
        placements = allocation.place(case.device, case.topology, one_process=case.one_process)
    except NoRoom as reason:
        return f"{case.strategy.name}: {reason}"
    if any(case.number_format not in placement.precisions for placement in placements):
        hardware = hardware_name(placements, case.threads)
        return f"{hardware} has no hardware support for {case.number_format}"
    cards = [gpu.memory_bytes for placement in placements for gpu in placement.gpus]
    if cards and (case.memory_limit or 0) > min(cards):
        raise InputError(f"--memory-limit is more than the GPU's {min(cards) // MIB:,} MiB.")
    if case.global_batch % (parts := case.batch_parts):
        return (
            f"a global batch of {case.global_batch} does not divide into {parts} equal parts "
            "(devices times --grad-accum). Change --batch or --batch-mode"
        )
    if case.global_batch // parts < case.recipe.min_batch_size:
        return (
            f"a global batch of {case.global_batch} in {parts} parts leaves each fewer than the "
            f"workload's min_batch_size of {case.recipe.min_batch_size}. Change --batch or "
            "--batch-mode"
        )
    return None
