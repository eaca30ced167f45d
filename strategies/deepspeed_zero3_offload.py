"""DeepSpeed ZeRO stage 3, with the optimizer and the weights' shards on the host."""

from epochbench.engines.zero import Zero


class Zero3Offload(Zero):
    stage = 3
    takes_meta_model = True
    offload = True


strategy = Zero3Offload
