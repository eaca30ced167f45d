"""Horovod's ring all-reduce. It is optional: `make horovod` builds it."""

import importlib.util
import os
import threading
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from epochbench.engines.objective import Objective
from epochbench.engines.strategy import MakeOptimizer, Strategy
from epochbench.plan.case import Case

INSTALLED = importlib.util.find_spec("horovod") is not None
if INSTALLED:
    import horovod.torch as hvd
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer


class Horovod(Strategy):
    @classmethod
    def skip_reason(cls, case: Case) -> str | None:
        how = "Build it with `make horovod`, or `scripts/build-horovod.sh python`"
        if not INSTALLED:
            return f"Horovod is not installed. {how}"
        if not hasattr(hvd, "init") or not hvd.gloo_built():
            return f"Horovod was built for another torch, or without gloo. {how}"
        if case.device == "cuda" and not hvd.nccl_built():
            return f"Horovod was built without NCCL. Set HOROVOD_GPU_OPERATIONS=NCCL. {how}"
        return None

    def start(self) -> None:
        rank_info, topology = self.rank_info, self.case.topology
        node = rank_info.rank // topology.per_node
        settings = {
            "CONTROLLER": "gloo",
            "CPU_OPERATIONS": "gloo",
            "GLOO_IFACE": os.environ["GLOO_SOCKET_IFNAME"].partition(",")[0],
            "GLOO_RENDEZVOUS_ADDR": rank_info.address,
            "GLOO_RENDEZVOUS_PORT": self._rendezvous_port(),
            "GLOO_TIMEOUT_SECONDS": 86_400,  # the leader finds hangs
            "HOSTNAME": f"node{node}",
            "RANK": rank_info.rank,
            "SIZE": rank_info.ranks,
            "LOCAL_RANK": rank_info.local_rank,
            "LOCAL_SIZE": topology.per_node,
            "CROSS_RANK": node,
            "CROSS_SIZE": topology.nodes,
        }
        os.environ.update({f"HOROVOD_{name}": str(value) for name, value in settings.items()})
        hvd.init()

    def _rendezvous_port(self) -> int:
        """Serve what horovodrun would, from rank 0."""
        port = torch.zeros(1, dtype=torch.int64, device=self.device)
        if self.rank_info.rank == 0:
            server = RendezvousHTTPServer(
                (self.rank_info.address, 0), RendezvousHandler, verbose=False
            )
            # It serves only while ranks join, so it need not wake during training.
            threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
            port += server.server_address[1]
        dist.broadcast(port, 0)
        return int(port)

    @property
    def rank(self) -> int:
        return int(hvd.rank())

    @property
    def world_size(self) -> int:
        return int(hvd.size())

    def wrap(self, objective: Objective, make_optimizer: MakeOptimizer) -> tuple[Any, Optimizer]:
        objective.to(self.device)
        hvd.broadcast_parameters(objective.state_dict(), root_rank=0)
        self._reducer = hvd.DistributedOptimizer(
            make_optimizer(objective.trainable()),
            objective.named_parameters(),
            backward_passes_per_step=self.case.grad_accum,
        )
        return objective, self._reducer

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self) -> None:
        self._reducer.synchronize()  # clipping and the fp16 scaler need the averaged gradients
        with self._reducer.skip_synchronize():
            super().step()

    def close(self) -> None:
        hvd.shutdown()


strategy = Horovod
