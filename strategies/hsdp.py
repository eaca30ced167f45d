"""FSDP2, sharded within each node and replicated across nodes, so only gradients leave a node."""

from epochbench.engines.fsdp import FSDP


class HSDP(FSDP):
    takes_meta_model = True

    def replicas(self) -> int:
        return self.case.topology.nodes


strategy = HSDP
