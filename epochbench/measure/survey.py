"""Finds the cores, GPUs and library versions that an agent has."""

import importlib.metadata
import os
import platform
import re
import socket
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml
import torch

from epochbench.launch import slurm, tasks
from epochbench.launch.pulse import Pulse
from epochbench.measure import cores
from epochbench.plan.case import Precision
from epochbench.plan.hardware import GPU_IS_HELD, Gpu, Survey

_PACKAGES = ("epochbench", "torchvision", "lightning", "deepspeed", "transformers", "horovod")
_NATIVE_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # the last is Arm's
_AMPERE = 8  # the first compute capability with TF32 and bf16 in hardware


def survey(task: tasks.TakeSurvey, _: Pulse) -> Survey:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*: (.+)", cpuinfo, re.MULTILINE)
    native_bf16 = _NATIVE_BF16_FLAGS & set(cpuinfo.split())
    driver, driver_gpus = _ask_driver()
    gpus, problem = _usable_gpus(driver_gpus) if task.gpus else ((), None)
    limits = filter(None, [slurm.granted_cores(), cores.quota()])
    return Survey(
        host=socket.gethostname(),
        kernel_id=Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        cpu=" ".join(name[1].split()) if name else platform.machine(),
        cpu_precisions=("fp32", "bf16") if native_bf16 else ("fp32",),
        core_ids=cores.usable(),
        core_limit=min(limits, default=None),
        memory_bytes=psutil.virtual_memory().total,
        gpus=gpus,
        gpu_problem=problem,
        software={
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            **{package: _version(package) for package in _PACKAGES},
            "driver": driver,
            "cuda": torch.version.cuda,
            "nccl": ".".join(map(str, torch.cuda.nccl.version())) if gpus else None,
        },
    )


def _version(package: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def _ask_driver() -> tuple[str | None, int]:
    """The NVIDIA driver's version and its count of GPUs, whatever torch makes of them."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
    return None, 0


def _usable_gpus(driver_gpus: int) -> tuple[tuple[Gpu, ...], str | None]:
    build = f"torch {torch.__version__}"
    try:
        gpus = tuple(_try_gpu(index) for index in range(torch.cuda.device_count()))
    except RuntimeError as error:
        if "busy or unavailable" in str(error):
            return (), GPU_IS_HELD
        first_line = str(error).strip().partition("\n")[0]
        return (), (
            f"{build} cannot run a kernel on the GPU ({first_line}). Install a torch built for "
            "this card and driver."
        )
    if not gpus and slurm.granted_gpus():
        return (), f"Slurm granted GPUs but {build} finds none. Check the driver and torch's build."
    if not gpus and driver_gpus and "CUDA_VISIBLE_DEVICES" not in os.environ:
        return (), f"the driver shows a GPU but {build} finds none. Install a CUDA build of torch."
    return gpus, None


def _try_gpu(index: int) -> Gpu:
    # A card that is newer than the torch build is "available" until the first kernel.
    torch.ones(8, device=torch.device("cuda", index)).sum().item()
    card = torch.cuda.get_device_properties(index)
    newer: tuple[Precision, ...] = ("tf32", "bf16") if card.major >= _AMPERE else ()
    return Gpu(
        index=index,
        uuid=str(card.uuid),
        name=card.name,
        memory_bytes=card.total_memory,
        precisions=("fp32", "fp16", *newer),
    )
