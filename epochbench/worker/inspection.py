"""Tells the leader what a model file or a strategy file holds."""

import sys
import traceback
from functools import cache
from pathlib import Path

from pydantic import ValidationError
from torch import nn

from epochbench import files, locations, tasks
from epochbench.engines.building import meta
from epochbench.engines.strategy import Strategy
from epochbench.errors import InputError
from epochbench.launch.heartbeat import Heartbeat
from epochbench.plan.case import Case, Recipe
from epochbench.plan.matrix import Review
from epochbench.record import first_problem
from epochbench.worker import loading
from epochbench.workload import DECLARED_SETTINGS, Context, Workload


def read_model(task: tasks.ReadModel, _: Heartbeat) -> tasks.ModelReading:
    path = task.model.path
    before = set(sys.modules)
    module = loading.load(path)
    workload = loading.workload_of(module, task.context)
    _refuse_ignored_settings(task, workload)
    of_file = {"takes_context": callable(module.workload), "file_digest": files.digest(path)}
    numbers = {name: getattr(workload, name) for name in Recipe.model_fields if name not in of_file}
    try:
        recipe = Recipe.model_validate(numbers | of_file)
    except ValidationError as error:
        raise InputError(f"{path}: {first_problem(error)}.") from None
    return tasks.ModelReading(recipe=recipe, libraries=loading.libraries_since(before))


def _refuse_ignored_settings(task: tasks.ReadModel, workload: Workload) -> None:
    for name in DECLARED_SETTINGS:
        if getattr(task.context, name) and name not in workload.follows:
            raise InputError(
                f"--{name.replace('_', '-')} is for causal_lm and hf: models, and would not change "
                f"{task.model.name}. A model file that reads context.{name} says so with "
                f'follows=("{name}",).'
            )


def read_strategy(task: tasks.ReadStrategy, _: Heartbeat) -> tasks.StrategyReading:
    before = set(sys.modules)
    try:
        strategy = loading.load_strategy(task.strategy.path)
    except InputError as error:
        cause = _engine_import_error(error)
        if not cause:
            raise
        return tasks.StrategyReading(review=Review.without_engine(cause, len(task.cases)))
    with loading.blaming(task.strategy.path, "reviewing its cases"):
        review = Review(
            one_process=strategy.one_process,
            takes_deepspeed_config=strategy.takes_deepspeed_config,
            skip_reasons=tuple(_skip_reason(strategy, case) for case in task.cases),
            axes=tuple(strategy.axes(case) for case in task.cases),
            known_faults=tuple(strategy.known_fault(case) for case in task.cases),
        )
    return tasks.StrategyReading(
        review=review, libraries=loading.libraries_since(before), late_imports=strategy.late_imports
    )


def _skip_reason(strategy: type[Strategy], case: Case) -> str | None:
    reason = strategy.skip_reason(case)
    if reason or not strategy.splits_model:
        return reason
    # These do not change how a model splits, and a large one is slow to search.
    whole_batch = {"grad_accum": 1, "activation_checkpointing": False}
    return _split_obstacle(strategy, case.model_copy(update=whole_batch))  # type: ignore[arg-type]


@cache
def _split_obstacle(strategy: type[Strategy], case: Case) -> str | None:
    try:
        network, workload = _outline(case.model.path, case.context)
    except InputError:  # its cases will say why
        return None
    return strategy.split_obstacle(case, network, workload)


@cache
def _outline(path: Path, context: Context) -> tuple[nn.Module, Workload]:
    workload = loading.load_workload(path, context)
    with loading.blaming(path, "building its model"):
        return meta.outline(workload), workload


def _engine_import_error(error: InputError) -> str | None:
    """The error's cause, if it arose while a built-in strategy imported its engine."""
    cause = error.__cause__
    if cause is None:
        return None
    frames = traceback.extract_tb(cause.__traceback__)
    importing = {Path(frame.filename).parent for frame in frames if frame.name == "<module>"}
    is_built_in = importing & {locations.STRATEGIES, locations.ENGINES}
    return f"{type(cause).__name__}: {cause}" if is_built_in else None
