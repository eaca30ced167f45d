"""A pipeline stage's sends and receives, and the time that it waits in them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from epochbench.accelerator.interface import StepClock


class Links:
    """`peers` has one rank of each stage, in order."""

    def __init__(self, peers: dist.ProcessGroup) -> None:
        self.peers = peers
        self.clock: StepClock | None = None  # marked before and after each wait
        self._queued: list[dist.P2POp] = []

    def send(self, tensor: Tensor, stage: int, *, with_next_receive: bool = False) -> None:
        """Two stages that send to each other must also receive in that call, or both would wait."""
        self._queue(dist.isend, tensor.detach().contiguous(), stage)
        if not with_next_receive:
            self._run()

    def receive(self, like: Tensor, stage: int) -> Tensor:
        tensor = torch.empty(like.shape, dtype=like.dtype, device=like.device)
        self._queue(dist.irecv, tensor, stage)
        self._run()
        return tensor

    def sum(self, tensor: Tensor) -> Tensor:
        """In place, over the stages."""
        with self._waiting():
            dist.all_reduce(tensor, group=self.peers)
        return tensor

    def _queue(self, operation: Callable[..., Any], tensor: Tensor, stage: int) -> None:
        self._queued.append(dist.P2POp(operation, tensor, group=self.peers, group_peer=stage))

    def _run(self) -> None:
        queued, self._queued = self._queued, []
        with self._waiting():
            for work in dist.batch_isend_irecv(queued):
                work.wait()

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        if self.clock:
            self.clock.mark()
        yield
        if self.clock:
            self.clock.mark()
