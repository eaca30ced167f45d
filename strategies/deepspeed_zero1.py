"""DeepSpeed ZeRO stage 1: the optimizer's state is sharded."""

from epochbench.engines.zero import Zero


class Zero1(Zero):
    stage = 1


strategy = Zero1
