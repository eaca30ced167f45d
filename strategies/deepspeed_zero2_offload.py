"""DeepSpeed ZeRO stage 2, with the optimizer's state and its step on the host."""

from epochbench.engines.zero import Zero


class Zero2Offload(Zero):
    stage = 2
    offload = True


strategy = Zero2Offload
