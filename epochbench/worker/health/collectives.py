"""Times collectives over a range of sizes, and checks the values that arrive."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from epochbench import tasks
from epochbench.accelerator import accelerator_for
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.plan.layout import RankInfo
from epochbench.results.check_result import Collective, Transfer
from epochbench.worker import group

_SIZES_BYTES = (2**8, 2**12, 2**16, 2**20, 2**24, 2**28)
_ELEMENT_BYTES = 4
_SAMPLES = 3
_SAMPLE_SECONDS = 0.01  # short calls go back to back until they take this long
_PERIOD = 251  # a prime, so that a block in the wrong place shows

# Newer torch has renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class _Exchange(NamedTuple):
    call: Callable[[], object]
    received: Tensor
    before: Tensor  # what `received` holds before a call
    expected: Tensor

    def is_right(self) -> bool:
        self.received.copy_(self.before)
        self.call()
        return torch.equal(self.received, self.expected)


def time_collectives(task: tasks.TimeCollectives, heartbeat: Heartbeat) -> tasks.Transfers:
    info = task.rank_info
    transfers = []
    wrong = None
    accelerator = accelerator_for(info)
    accelerator.claim("fp32")
    heartbeat.enter(Stage.COMMUNICATING)
    with group.joined(accelerator) as peers:

        def seconds_per_call(call: Callable[[], object], calls: int) -> float:
            accelerator.synchronize()
            peers.barrier()
            began = time.perf_counter()
            for _ in range(calls):
                call()
            accelerator.synchronize()
            heartbeat.tick()
            return peers.largest(time.perf_counter() - began) / calls

        for size in (size for size in _SIZES_BYTES if size <= accelerator.link_test_bytes):
            block_size = max(1, size // _ELEMENT_BYTES // info.ranks)
            for name in get_args(Collective):
                exchange = _exchange(name, block_size, info, accelerator.device)
                if not exchange.is_right():  # this call also warms the connections up
                    wrong = wrong or f"wrong values arrived in the {name} of {size:,} bytes"
                times = [seconds_per_call(exchange.call, 1) for _ in range(_SAMPLES)]
                calls = int(_SAMPLE_SECONDS / min(times))
                if calls > 1:
                    times = [seconds_per_call(exchange.call, calls) for _ in range(_SAMPLES)]
                transfers.append(
                    Transfer(
                        collective=name,
                        ranks=info.ranks,
                        size_bytes=_ELEMENT_BYTES * block_size * info.ranks,
                        seconds=median(times),
                    )
                )
    return tasks.Transfers(transfers=tuple(transfers), wrong=wrong)


def _exchange(name: Collective, block_size: int, info: RankInfo, device: torch.device) -> _Exchange:
    """In integers, whose sums are exact in any order. Each rank adds its number to a pattern."""
    ranks = info.ranks
    pattern = (torch.arange(block_size * ranks, device=device) % _PERIOD).int()
    sent = pattern + info.rank
    total = pattern * ranks + sum(range(ranks))
    block = slice(info.rank * block_size, (info.rank + 1) * block_size)
    if name == "all-reduce":
        received = sent.clone()
        return _Exchange(lambda: dist.all_reduce(received), received, sent, total)
    blank = torch.tensor(-1, device=device)
    if name == "all-gather":
        received = torch.empty_like(sent)
        senders = torch.arange(ranks, device=device).int()
        gathered = pattern + senders.repeat_interleave(block_size)
        return _Exchange(lambda: _all_gather(received, sent[block]), received, blank, gathered)
    received = torch.empty_like(sent[block])
    return _Exchange(lambda: _reduce_scatter(received, sent), received, blank, total[block])
