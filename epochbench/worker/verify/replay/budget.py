"""Works out the host memory that the replay will need, and keeps it within what each node has.

A `MemoryError` from here makes the leader try again with fewer blocks.

The need is set against the least that the machine, each cgroup and Slurm's grant leave. It is an
estimate, so each rank also watches its node's memory, and ends the check when too little is left.
"""

import socket
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from epochbench import text
from epochbench.accelerator import host_memory
from epochbench.engines.objective import Objective
from epochbench.files import MIB
from epochbench.launch.agent.child import Job
from epochbench.worker.rank import Rank
from epochbench.worker.telemetry.free_memory import FreeMemory
from epochbench.worker.verify.counters import FIRST_OVERFLOWS
from epochbench.worker.verify.passes import plain_name
from epochbench.worker.verify.replay.snapshot import Snapshot

STEPS = 5
# The first may have a rate of 0, and the third is then the first to start from changed weights.
FEWEST_STEPS = 3
_OTHER_STEPS = 4  # the first pass, two with a scaled loss, and one in eval mode

_OPTIMIZER_STATES = 2  # as Adam has
_TEMPORARIES = 6  # copies of the largest weight, while it is gathered, compared or updated
_LIBRARY_BYTES = 64 * MIB  # what a rank's first steps page in
_RESERVE_BYTES = 64 * MIB  # left free for each rank, which grows between two looks of the watch
_GROWTH_BYTES_PER_SECOND = 10 * 2**30  # a rank fills memory no faster
_SHORTEST_SLEEP_SECONDS, _LONGEST_SLEEP_SECONDS = 0.01, 1.0

_ADVICE = "Give the job more memory, or fewer ranks on a node"


@dataclass(frozen=True)
class Demands:
    """What a workload's passes show of their needs. The defaults are the least possible."""

    activation_bytes: int = 0  # on the host
    pass_bytes: int = 0  # a batch, and the state that a pass changes
    changed_weights: frozenset[str] = frozenset()  # by a pass itself, as a teacher's are
    sampled: bool = True  # a sample of each weight's elements can show its update
    has_eval_step: bool = False


class Need(NamedTuple):
    """A rank's bytes in each phase of the check, beyond what it had at the start."""

    building: float
    recording: float
    replaying: float


class Shortage(NamedTuple):
    host: str
    needed_bytes: float
    free_bytes: int

    def __str__(self) -> str:
        needed, free = text.size(self.needed_bytes), text.size(self.free_bytes)
        return f"it needs {needed} of host memory on {self.host}, which has {free} to spare"


def replayed_type(weight: Tensor, *, in_bf16: bool) -> torch.dtype:
    """The type in which a pass reads it."""
    return torch.bfloat16 if in_bf16 and weight.is_floating_point() else weight.dtype


class Budget:
    """All ranks ask together, and get the same answer."""

    def __init__(self, rank: Rank, free_bytes: int) -> None:
        self._rank = rank
        self._hosts: list[str] = []
        self._free_bytes: dict[str, int] = {}
        for host, free in rank.group.gather((socket.gethostname(), free_bytes), tuple[str, int]):
            self._hosts.append(host)
            self._free_bytes[host] = min(free, self._free_bytes.get(host, free))

    def take_sizes(self, model: Objective) -> None:
        """Before an engine shards it. A lazy module has its sizes after a pass."""
        self._weights = {
            name: torch.empty_like(weight, device="meta").requires_grad_(weight.requires_grad)
            for name, weight in model.named_parameters()
            if not is_lazy(weight)
        }
        self._buffer_bytes = sum(size_bytes(b) for b in model.buffers() if not is_lazy(b))
        self._in_bf16 = model.in_bf16

    def steps_that_fit(self, demands: Demands) -> tuple[int, Shortage | None]:
        """Also gives the shortage that rules out `STEPS`. Raises if too few fit."""
        for_all_steps = shortage = self._shortage(demands, STEPS)
        steps = STEPS
        while shortage and steps > FEWEST_STEPS:
            steps -= 1
            shortage = self._shortage(demands, steps)
        if shortage:
            raise MemoryError(f"{shortage}. {_ADVICE}")
        return steps, for_all_steps

    def fits(self, demands: Demands, steps: int) -> bool:
        return not self._shortage(demands, steps)

    def _shortage(self, demands: Demands, steps: int) -> Shortage | None:
        by_host = defaultdict[str, list[Need]](list)
        needs = self._rank.group.gather(self._need(demands, steps), Need)
        for host, need in zip(self._hosts, needs, strict=True):
            by_host[host].append(need)
        for host, own in by_host.items():
            needed = max(map(sum, zip(*own, strict=True)))
            free = max(0, self._free_bytes[host] - len(own) * _RESERVE_BYTES)
            if needed > free / 4:  # what malloc holds back was not counted
                host_memory.return_freed_buffers()
            if needed > free:
                return Shortage(host, needed, free)
        return None

    def _need(self, demands: Demands, steps: int) -> Need:
        rank, weights = self._rank, self._weights.values()
        model_bytes = sum(map(size_bytes, weights)) + self._buffer_bytes
        trained_bytes = sum(size_bytes(weight) for weight in weights if weight.requires_grad)
        fixed = _LIBRARY_BYTES + _TEMPORARIES * max(map(size_bytes, weights), default=0)

        skipped_steps = FIRST_OVERFLOWS if rank.case.numerics.scales_loss else 0
        passes = (steps + _OTHER_STEPS + skipped_steps) * rank.case.grad_accum
        kept = self._buffer_bytes + passes * demands.pass_bytes
        if rank.info.rank == 0:
            kept += self._snapshot_bytes(demands, steps)

        engine = rank.strategy.host_bytes(model_bytes, trained_bytes)
        reference = model_bytes  # for a GPU, it is built on the host and then moved
        if not rank.accelerator.has_own_memory:
            reference += trained_bytes
            if self._in_bf16:
                reference += model_bytes // 2
            if rank.info.rank == 0:
                reference += _OPTIMIZER_STATES * trained_bytes
        return Need(
            building=fixed + model_bytes + demands.activation_bytes,
            recording=fixed + kept + engine + demands.activation_bytes,
            replaying=fixed + kept + reference + demands.activation_bytes,
        )

    def _snapshot_bytes(self, demands: Demands, steps: int) -> int:
        """What `Recorder` keeps: the weights before and after each step, and its gradient."""
        total = 0
        for name, weight in self._weights.items():
            rest = replayed_type(weight, in_bf16=self._in_bf16)
            whole = Snapshot.size_bytes(weight, sampled=demands.sampled, rest=rest)
            sample = Snapshot.size_bytes(weight, sampled=demands.sampled)
            changes = weight.requires_grad or plain_name(name) in demands.changed_weights
            if self._rank.workload.after_step:  # the weights before it are kept too
                total += (2 * steps + demands.has_eval_step) * whole + sample
            elif changes:
                total += (steps + demands.has_eval_step) * whole + sample
            else:
                total += whole
            if weight.requires_grad:
                total += steps * sample
        return total


@contextmanager
def watched(job: Job, memory: FreeMemory, local_ranks: int) -> Iterator[None]:
    """Ends the rank as out of memory just before the kernel or Slurm would end the whole job.

    It catches what no estimate knows of, such as an optimizer with a large state.
    """
    is_done = threading.Event()

    def watch() -> None:
        sleep_seconds = 0.0
        while not is_done.wait(sleep_seconds):
            spare = memory.read_bytes() - local_ranks * _RESERVE_BYTES
            if spare < 0:
                job.end(MemoryError(f"it had nearly used up the host's memory. {_ADVICE}"))
            safe_seconds = spare / (local_ranks * _GROWTH_BYTES_PER_SECOND)
            sleep_seconds = min(max(safe_seconds, _SHORTEST_SLEEP_SECONDS), _LONGEST_SLEEP_SECONDS)

    thread = threading.Thread(target=watch, name="memory watch")
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def size_bytes(tensor: Tensor) -> int:
    return tensor.nbytes if tensor.layout == torch.strided else 0  # a sparse one is small
