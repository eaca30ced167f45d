"""Finds the cores, GPUs and library versions that an agent has."""

import importlib.metadata
import platform
import re
import socket
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from epochbench import tasks
from epochbench.accelerator import gpus
from epochbench.launch import slurm
from epochbench.launch.heartbeat import Heartbeat
from epochbench.plan.hardware import NodeInfo
from epochbench.worker.telemetry import cgroups, cores

_PACKAGES = ("epochbench", "torchvision", "lightning", "deepspeed", "transformers", "horovod")
_NATIVE_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's


def inspect(task: tasks.InspectNode, _: Heartbeat) -> NodeInfo:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    model_name = re.search(r"^model name\s*: (.+)", cpuinfo, re.MULTILINE)
    native_bf16 = _NATIVE_BF16_FLAGS & set(cpuinfo.split())
    cards, problem = gpus.usable() if task.gpus else ((), None)
    core_limits = filter(None, [slurm.granted_cores(), cgroups.cores()])
    installed_bytes = psutil.virtual_memory().total
    memory_limits = [installed_bytes, cgroups.memory_bytes(), slurm.granted_memory_bytes()]
    return NodeInfo(
        host=socket.gethostname(),
        kernel_id=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        cpu=" ".join(model_name[1].split()) if model_name else platform.machine(),
        cpu_precisions=("fp32", "bf16") if native_bf16 else ("fp32",),
        core_ids=cores.usable(),
        core_limit=min(core_limits, default=None),
        memory_bytes=min(filter(None, memory_limits)),
        gpus=cards,
        gpu_problem=problem,
        software={
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **{package: _version(package) for package in _PACKAGES},
            **gpus.versions(has_gpus=bool(cards)),
        },
    )


def _version(package: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None
