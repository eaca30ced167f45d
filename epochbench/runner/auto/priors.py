"""What the search believes of each choice before any trial."""

from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from epochbench.plan.case import Case
from epochbench.plan.choice import Choice
from epochbench.runner import estimates
from epochbench.runner.auto.search import FAR_FROM_FITTING, Candidate, Trait
from epochbench.runner.context import RunContext

# Rules of thumb, which only set an order: speed, and the memory of the model's state, over ddp's.
_ROUGH = {
    "ddp": (1, 1),
    "deepspeed_zero1": (0.95, 0.8),
    "deepspeed_zero2": (0.9, 0.7),
    "hsdp": (0.9, 0.6),
    "fsdp": (0.85, 0.5),
    "deepspeed_zero3": (0.7, 0.5),
    "deepspeed_zero2_offload": (0.4, 0.4),
    "deepspeed_zero3_offload": (0.3, 0.2),
}
_ROUGH_OF_OTHERS = 0.6, 0.6
_CHECKPOINTED_SPEED = 0.75  # a second forward pass adds a third to a step
_OTHER_BUCKETS_SPEED = 0.99  # so that an engine's own size is tried first


class _Prior(NamedTuple):
    speed: float
    memory: float  # as a share of the capacity


def candidates(run: RunContext, auto: Case, choices: Sequence[Choice]) -> list[Candidate]:
    """A choice that the planner declines gets a rule of thumb, scaled to the others' estimates."""
    answers = estimates.of(run, [choice.applied_to(auto) for choice in choices])
    planned = {
        choice: _Prior(1 / answer.step_seconds, answer.needed_bytes / answer.capacity_bytes)
        for choice, answer in zip(choices, answers, strict=True)
        if not isinstance(answer, str)
    }
    pairs = [(prior, _rule_of_thumb(choice)) for choice, prior in planned.items()]
    speed_scale = median([prior.speed / rough.speed for prior, rough in pairs] or [1])
    memory_scale = median([prior.memory / rough.memory for prior, rough in pairs] or [1])
    found = []
    for choice in choices:
        rough = _rule_of_thumb(choice)
        memory = min(rough.memory * memory_scale, FAR_FROM_FITTING)  # a guess drops nothing
        guess = _Prior(rough.speed * speed_scale, memory)
        found.append(_candidate(choice, auto, *planned.get(choice, guess)))
    return found


def _rule_of_thumb(choice: Choice) -> _Prior:
    speed, state = _ROUGH.get(choice.strategy, _ROUGH_OF_OTHERS)
    speed /= choice.grad_accum**0.15
    activations = 1 / choice.grad_accum
    if choice.activation_checkpointing:
        speed *= _CHECKPOINTED_SPEED
        activations /= 3
    return _Prior(speed, (state + activations) / 4)


def _candidate(choice: Choice, auto: Case, speed: float, memory_share: float) -> Candidate:
    if choice.bucket_scale != 1:
        speed *= _OTHER_BUCKETS_SPEED
    traits = {
        "library": Trait(choice.strategy.partition("_")[0], 0.3),
        "strategy": Trait(choice.strategy, 0.3),
        "passes": Trait(choice.grad_accum, 0.3),
        "checkpointing": Trait(str(choice.activation_checkpointing), 0.15),
        "buckets": Trait(choice.bucket_scale, 0.05),
        "resharding": Trait(str(choice.reshards), 0.1),
    }
    is_plain = choice == Choice.plain(auto)
    return Candidate(choice.name, traits, speed, memory_share, is_plain)
