"""The parts of `epochbench doctor` that run on the nodes."""

import os
import socket
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from epochbench import tasks
from epochbench.accelerator import accelerator_for
from epochbench.launch.heartbeat import Heartbeat
from epochbench.worker import group


def check_node(task: tasks.CheckNode, _: Heartbeat) -> tasks.NodeHealth:
    this_host = socket.gethostname()
    folders = task.shared_file.parent, Path(os.environ.get("TMPDIR") or "/tmp"), Path("/dev/shm")
    return tasks.NodeHealth(
        unresolved=tuple(host for host in task.hosts if host != this_host and not _resolves(host)),
        sees_shared_file=task.shared_file.exists(),
        unwritable=tuple(str(folder) for folder in folders if not _writable(folder)),
    )


def add_ranks(task: tasks.AddRanks, _: Heartbeat) -> tasks.RankSum:
    accelerator = accelerator_for(task.rank_info)
    accelerator.claim("fp32")
    with group.joined(accelerator):
        total = torch.tensor([task.rank_info.rank + 1], device=accelerator.device)
        dist.all_reduce(total)
        return tasks.RankSum(total=int(total))


def _resolves(host: str) -> bool:
    try:
        return not socket.gethostbyname(host).startswith("127.")
    except OSError:
        return False


def _writable(folder: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            return bool(file.write(b"epochbench"))
    except OSError:
        return False
