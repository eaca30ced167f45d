"""Joins a case's ranks into a process group, before any engine is built."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from pydantic import ConfigDict, TypeAdapter
from torch import Tensor

from epochbench import text
from epochbench.accelerator import Accelerator, torch_private
from epochbench.launch import network
from epochbench.launch.agent.child import LISTENER_VARIABLE
from epochbench.plan.layout import RankInfo
from epochbench.results.findings import Finding

T = TypeVar("T")

# The leader finds hangs, and knows better than a fixed time-out what a slow step is.
_NEVER = timedelta(days=7)
_KEEPS_NAN = ConfigDict(ser_json_inf_nan="constants")  # pydantic would send null


class Group:
    """The harness's own collectives. They go over gloo, so that they leave the GPUs alone.

    torch does not list this group, so it is out of a model's sight and outlives the others.
    gloo authenticates nobody, so only tensors and JSON are sent, and never a pickle.
    """

    def __init__(self, store: dist.Store, info: RankInfo) -> None:
        self.rank, self.size = info.rank, info.ranks
        own_keys = dist.PrefixStore("epochbench", store)
        self._gloo: Any = dist.ProcessGroupGloo(own_keys, info.rank, info.ranks, _NEVER)

    def barrier(self) -> None:
        self._gloo.barrier().wait()

    def sum(self, tensor: Tensor) -> Tensor:
        total = tensor.clone()
        self._gloo.allreduce(total).wait()
        return total

    def mean(self, tensor: Tensor) -> Tensor:
        return self.sum(tensor) / self.size

    def maximum(self, tensor: Tensor) -> Tensor:
        highest = tensor.clone()
        self._gloo.allreduce(highest, dist.ReduceOp.MAX).wait()
        return highest

    def largest(self, value: float) -> float:
        return self.maximum(torch.tensor([value], dtype=torch.float64)).item()

    def of_rank_zero(self, tensor: Tensor) -> Tensor:
        copy = tensor.clone()
        self._gloo.broadcast(copy, 0).wait()
        return copy

    def gather(self, value: T, kind: Any) -> list[T]:
        """Every rank's value, in order. It travels as JSON, and must arrive as a `kind`."""
        adapter: TypeAdapter[T] = TypeAdapter(kind, config=_KEEPS_NAN)
        message = adapter.dump_json(value)
        padded = message.ljust(int(self.largest(len(message))))  # JSON ignores the spaces
        own = torch.frombuffer(bytearray(padded), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        self._gloo.allgather([parts], [own]).wait()
        return [adapter.validate_json(part.numpy().tobytes(), strict=True) for part in parts]

    def from_rank_zero(self, value: T, kind: Any) -> T:
        """Rank 0's value. It travels as JSON, and must arrive as a `kind`."""
        adapter: TypeAdapter[T] = TypeAdapter(kind, config=_KEEPS_NAN)
        message = adapter.dump_json(value) if self.rank == 0 else b""
        padded = bytearray(message.ljust(int(self.largest(len(message)))))
        received = self.of_rank_zero(torch.frombuffer(padded, dtype=torch.uint8))
        return adapter.validate_json(received.numpy().tobytes(), strict=True)

    def gather_tensors(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's dense tensor, all of one shape and type."""
        own = tensor.new_empty(tensor.numel()).copy_(tensor.detach().flatten())
        parts = [torch.empty_like(own) for _ in range(self.size)]
        # As bytes, because gloo lacks some types.
        received = [part.view(torch.uint8) for part in parts]
        self._gloo.allgather([received], [own.view(torch.uint8)]).wait()
        return [part.view(tensor.shape) for part in parts]

    def first(self, message: str | None) -> str | None:
        """That of the lowest rank that has one."""
        if not self.largest(bool(message)):
            return None
        return next(filter(None, self.gather(text.encodable(message or ""), str)))

    def first_finding(self, finding: Finding | None) -> Finding | None:
        """That of the lowest rank that has one."""
        if not self.largest(bool(finding)):
            return None
        return next(filter(None, self.gather(finding, Finding | None)))


@contextmanager
def joined(accelerator: Accelerator) -> Iterator[Group]:
    """Fabric and DeepSpeed find the group ready, and take it as it is."""
    info = accelerator.rank_info
    export(info, accelerator.device)
    torch_private.set_default_timeout(_NEVER)
    store = _store(info) if info.ranks > 1 else dist.HashStore()
    _init(accelerator, store, info)
    group = Group(store, info)
    yield group
    # Not after an exception: the peers are elsewhere, and this would wait for them.
    group.barrier()
    dist.destroy_process_group()


def beside_a_script(accelerator: Accelerator) -> Group:
    """The script makes the default group itself, through the same store."""
    info = accelerator.rank_info
    export(info, accelerator.device)
    return Group(_store(info), info)


def become_alone(accelerator: Accelerator) -> None:
    """Look to a model's code like the baseline's process: rank 0 of 1."""
    alone = {"rank": 0, "ranks": 1, "local_rank": 0, "address": network.LOOPBACK}
    info = accelerator.rank_info.model_copy(update=alone)
    export(info, accelerator.device)
    _init(accelerator, dist.HashStore(), info)


def _init(accelerator: Accelerator, store: dist.Store, info: RankInfo) -> None:
    dist.init_process_group(
        accelerator.backend,
        store=store,
        rank=info.rank,
        world_size=info.ranks,
        timeout=_NEVER,
        device_id=None if accelerator.device.index is None else accelerator.device,
    )


def _store(info: RankInfo) -> dist.Store:
    return dist.TCPStore(
        info.address,
        info.port,
        info.ranks,
        is_master=info.rank == 0,
        timeout=_NEVER,
        wait_for_workers=False,
        # Left to itself, the store would listen on every interface.
        master_listen_fd=_listener(info) if info.rank == 0 else None,
    )


def _listener(info: RankInfo) -> int:
    if LISTENER_VARIABLE in os.environ:
        return int(os.environ.pop(LISTENER_VARIABLE))
    return socket.create_server((info.address, info.port)).detach()  # under a wrapper


def export(info: RankInfo, device: torch.device) -> None:
    os.environ.update(
        RANK=str(info.rank),
        WORLD_SIZE=str(info.ranks),
        # Libraries take this for the GPU's index, which is 0 where a task sees only its own.
        LOCAL_RANK=str(info.local_rank if device.index is None else device.index),
        MASTER_ADDR=info.address,
        MASTER_PORT=str(info.port),
    )
    interface = network.interface_towards(info.address)
    if info.address == network.LOOPBACK:
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
