"""DeepSpeed ZeRO stage 2: the optimizer's state and the gradients are sharded."""

from epochbench.engines.zero import Zero


class Zero2(Zero):
    stage = 2


strategy = Zero2
