"""Takes a case's ranks through some passes with no engine, to learn what the engine must allow for.

Most models need none of this, so it runs only when `guard.py` asks for it or a case has failed.

FSDP keeps gathered the blocks that ranks call differently, with their neighbours, and a block that
takes a gradient, lends a weight or is edited in place. ZeRO-3 gathers the whole model for the first
two, and the block for the others. If all of that happens inside a block, FSDP needs no change, and
ZeRO-3 gathers each block as one. ZeRO-1 and 2 need only one order for their gradients.
"""

import itertools
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from epochbench import tasks
from epochbench.engines.hazards import WeightUse, is_within, named_blocks
from epochbench.engines.objective import Objective
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.plan.hazard import Hazard
from epochbench.worker.rank import Rank, start
from epochbench.worker.survey.calls import Calls, differences
from epochbench.worker.survey.watch import PassWatch

_USUAL_STEPS, _LONGEST_SECONDS = 16, 10


def survey(task: tasks.SurveyPasses, heartbeat: Heartbeat) -> tasks.Survey:
    # The passes must use the model's own modules and weights, with no wrappers or rounded copies.
    precision = "bf16" if task.case.numerics.is_native else task.case.precision
    plain = task.case.model_copy(update={"activation_checkpointing": False, "precision": precision})
    with (
        start(task.model_copy(update={"case": plain}), heartbeat) as rank,
        torch.compiler.set_stance("force_eager"),
    ):
        heartbeat.enter(Stage.CHECKING)
        rank.accelerator.stop_tuning()
        model = rank.build_model(on_meta=True)
        list(model.materialising())
        own_hazards, use = _train_alone(rank, model.to(rank.accelerator.device), task.is_thorough)
        of_ranks = rank.group.gather(own_hazards, list[Hazard])
        hazards = [
            hazard
            for hazard in dict.fromkeys(itertools.chain(*of_ranks))
            if hazard.kind != "may vary" or rank.workload.find_unused_parameters
        ]
        if task.case.fewer_blocks:
            hazards = [_with_neighbours(hazard, model) for hazard in hazards]
        hazards.sort(key=lambda hazard: (hazard.kind != "varies", len(hazard.scope)))
        strategy = rank.strategy
        strategy.hazards = tuple(h for h in hazards if strategy.must_allow_for(h, model))
        return tasks.Survey(hazards=strategy.hazards, obstacle=strategy.obstacle(use, model))


def _train_alone(rank: Rank, model: Objective, is_thorough: bool) -> tuple[list[Hazard], WeightUse]:
    """Each rank updates its own weights, since what a model calls may follow what it has learnt."""
    group, began = rank.group, time.monotonic()
    watch, calls = PassWatch(model), Calls(model)
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    batches = _batches(rank)
    optimizer: Optimizer | None = None
    hazards: list[Hazard] = []
    users: list[Tensor] = []  # for each step, pass and weight, how many ranks used it

    def take_pass(*, is_first: bool) -> Tensor:
        model.zero_grad()
        with calls.recording() as own:
            with watch.watching() if is_first else torch.enable_grad():
                loss = model.alone(next(batches))
            loss.backward()
        hazards.extend(differences(own, calls.of_rank_zero(own, group)))
        rank.heartbeat.tick()
        return group.sum(torch.tensor([int(w.grad is not None) for w in weights.values()]))

    all_steps = rank.case.epochs * len(rank.sampler.epoch(0)) + len(rank.sampler.warm_up())
    for step in range(max(_USUAL_STEPS, 2 * all_steps)):
        passes = range(rank.case.grad_accum)
        users.append(torch.stack([take_pass(is_first=step == n == 0) for n in passes]))
        optimizer = optimizer or model.make_optimizer(model.trainable())  # lazy weights exist now
        optimizer.step()
        # With the setting, a decision is allowed for. Without it, only a difference is refused.
        may_vary = any(hazard.kind == "may vary" for hazard in watch.hazards)
        is_open = is_thorough or (may_vary and not rank.workload.find_unused_parameters)
        goes_on = step + 1 < _USUAL_STEPS or (is_open and not hazards)
        if group.largest(not goes_on or time.monotonic() - began > _LONGEST_SECONDS):
            break

    owners = [name.rpartition(".")[0] for name in weights]
    use = _weight_use(owners, torch.stack(users), group.size)
    for owner, is_uneven in zip(owners, _is_uneven(torch.stack(users), group.size), strict=True):
        if is_uneven:
            hazards.append(Hazard(kind="varies", module=owner, scope=calls.caller_of(owner)))
    assert optimizer
    if use.idle and not group.largest(_moves_without_gradient(optimizer)):
        use = replace(use, idle=None)
    return list(dict.fromkeys([*hazards, *watch.hazards])), use


def _with_neighbours(hazard: Hazard, model: Objective) -> Hazard:
    """What holds for a block then holds for those beside it, which the survey left out."""
    for block in named_blocks(model):
        if is_within(hazard.module, block) and not is_within(hazard.scope, block):
            return hazard.model_copy(update={"module": block.rpartition(".")[0]})
    return hazard


def _batches(rank: Rank) -> Iterator[Any]:
    for epoch in itertools.count():
        yield from rank.batches.read(rank.sampler.epoch(epoch).flatten(0, 1))


def _is_uneven(users: Tensor, ranks: int) -> list[bool]:
    return ((users > 0) & (users < ranks)).flatten(0, 1).any(0).tolist()


def _weight_use(owners: list[str], users: Tensor, ranks: int) -> WeightUse:
    def first(flags: list[bool]) -> str | None:
        return next(itertools.compress(owners, flags), None)

    in_step = users.sum(1) > 0
    return WeightUse(
        unused=first((users < ranks).flatten(0, 1).any(0).tolist()),
        uneven=first(_is_uneven(users, ranks)),
        idle=first((in_step.any(0) & ~in_step.all(0)).tolist()),
    )


def _moves_without_gradient(optimizer: Optimizer) -> bool:
    """As momentum and weight decay make it."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    smallest = min((weight for weight in weights if weight.grad is not None), key=Tensor.numel)
    before = smallest.detach().clone()
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    return not smallest.equal(before)
