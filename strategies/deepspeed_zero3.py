"""DeepSpeed ZeRO stage 3: the optimizer's state, the gradients and the weights are sharded."""

from epochbench.engines.zero import Zero


class Zero3(Zero):
    stage = 3
    takes_meta_model = True


strategy = Zero3
