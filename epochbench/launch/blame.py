"""Names the rank where a failure began. The others only see their peer go quiet or away."""

import re
from collections.abc import Mapping

from epochbench.launch.heartbeat import Progress
from epochbench.launch.messages import Fault
from epochbench.launch.slurm import SHARE_THE_GPUS

_PEER_WENT_AWAY = re.compile(
    r"(reset|closed) by (remote )?peer|broken pipe|connection (was likely )?closed|socket closed"
    r"|remote process exited|DistNetworkError|DistStoreError|Horovod has been shut down",
    re.IGNORECASE,
)
_WAITS_FOR_PEERS = re.compile(
    r"torch/(distributed|autograd|nn/parallel|cuda)/|/deepspeed/|/horovod/|worker/group\.py"
)


def first_to_fail(faults: Mapping[int, Fault]) -> int:
    def rank_as_cause(rank: int) -> tuple[bool, bool, bool, float]:
        fault = faults[rank]
        # A death is stamped when the agent sees it, which may be after its consequences.
        return is_consequence(fault), fault.kind != "oom", fault.kind != "killed", fault.at

    return min(faults, key=rank_as_cause)


def is_consequence(fault: Fault) -> bool:
    return fault.kind == "exception" and bool(_PEER_WENT_AWAY.search(fault.summary))


def advice(fault: Fault) -> str | None:
    """For a failure whose own message does not say what to do."""
    if "NCCL" in fault.traceback and "invalid device ordinal" in fault.traceback:
        return f"NCCL needs a GPU that this rank does not see. {SHARE_THE_GPUS}"
    return None


def waits_for_peers(stack: str) -> bool:
    innermost = next(iter(re.findall(r"File .*", stack)), "")
    return bool(_WAITS_FOR_PEERS.search(innermost))


def first_to_hang(progress: Mapping[int, Progress], stacks: Mapping[int, str]) -> int:
    """A rank that is not waiting inside a collective; among equals, the one furthest behind."""

    def rank_as_cause(rank: int) -> tuple[bool, int]:
        ticks = progress[rank].ticks if rank in progress else -1
        return waits_for_peers(stacks[rank]), ticks

    return min(stacks, key=rank_as_cause)
