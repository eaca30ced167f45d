"""What each engine sends in a step.

It is here, and not in engines/, as a forecast from saved runs needs it and may not import torch.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traffic:
    """In trips around a ring. An all-gather or a reduce-scatter is one, and an all-reduce two."""

    gradient_trips_per_step: int = 0
    gradient_trips_per_pass: int = 0
    weight_trips_per_pass: int = 0
    can_use_tree: bool = False  # NCCL has one for all-reduce alone

    def step_bytes(self, *, gradient_bytes: int, weight_bytes: int, passes: int) -> int:
        """Each rank sends its `ring_share` of these."""
        pass_bytes = self.gradient_trips_per_pass * gradient_bytes
        pass_bytes += self.weight_trips_per_pass * weight_bytes
        return self.gradient_trips_per_step * gradient_bytes + passes * pass_bytes


ALL_REDUCE = Traffic(gradient_trips_per_step=2, can_use_tree=True)
# The weights are gathered for the forward and the backward pass, and the gradients scattered.
FULLY_SHARDED = Traffic(gradient_trips_per_pass=1, weight_trips_per_pass=2)
# Stages 1 and 2 all-reduce the gradients, and gather the updated weights, which are as large.
ZERO_BY_STAGE = {
    1: Traffic(gradient_trips_per_step=3),
    2: Traffic(gradient_trips_per_step=1, gradient_trips_per_pass=2),
    3: FULLY_SHARDED,
}

_BETWEEN_NODES = {
    "single": ALL_REDUCE,  # a run on one device is forecast as ddp
    "ddp": ALL_REDUCE,
    "horovod": ALL_REDUCE,
    "script": Traffic(can_use_tree=True),  # its bytes are not known
    "fsdp": FULLY_SHARDED,
    "hsdp": Traffic(gradient_trips_per_pass=2),  # the weights are gathered within a node
    **{f"deepspeed_zero{stage}": traffic for stage, traffic in ZERO_BY_STAGE.items()},
}


def between_nodes(strategy: str) -> Traffic:
    """By a strategy's name, which is all that a saved run has. No bytes if it is not known."""
    return _BETWEEN_NODES.get(strategy.removesuffix("_offload"), Traffic())


def ring_share(ranks: int) -> float:
    """The share of a tensor that each rank sends in one trip."""
    return (ranks - 1) / ranks
