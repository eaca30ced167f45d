"""Finds the GPUs that a process can use."""

import os
import re
from contextlib import suppress

import pynvml
import torch

from epochbench import text
from epochbench.launch import slurm
from epochbench.plan.hardware import GPU_IS_HELD, Gpu
from epochbench.plan.precision import gpu_formats

_AMPERE = 8  # the first compute capability with TF32 and bf16 in hardware
_NAMES_A_GPU = re.compile(r"\d|GPU-|MIG-")  # and not "", -1 or NoDevFiles, which hide them all


def is_started() -> bool:
    """A process that has started CUDA cannot fork one that uses it."""
    return bool(torch.cuda.is_initialized())


def seed(number: int) -> None:
    """If CUDA has not started, this takes effect when it does."""
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(number)


def versions(*, has_gpus: bool) -> dict[str, str | None]:
    return {
        "driver": _ask_driver()[0],
        "cuda": torch.version.cuda,
        "nccl": ".".join(map(str, torch.cuda.nccl.version())) if has_gpus else None,
    }


def _ask_driver() -> tuple[str | None, int]:
    """The NVIDIA driver's version and its count of GPUs, whatever torch makes of them."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
    return None, 0


def usable() -> tuple[tuple[Gpu, ...], str | None]:
    """The GPUs, or why one that is there cannot be used."""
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
    return gpus, None if gpus else _why_none(build)


def _why_none(build: str) -> str | None:
    """None if this process is not meant to have a GPU."""
    _, installed = _ask_driver()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if installed and visible and _NAMES_A_GPU.match(visible) and torch.version.cuda:
        return (
            f"the driver shows {text.count(installed, 'GPU')}, but {build} finds none of "
            f"CUDA_VISIBLE_DEVICES={visible}. A launcher may have copied that from another node. "
            "Set it on each node, or unset it if all of the node's GPUs are this job's."
        )
    if slurm.granted_gpus():
        return f"Slurm granted GPUs but {build} finds none. Check the driver and torch's build."
    if installed and (visible is None or _NAMES_A_GPU.match(visible)):
        return f"the driver shows a GPU but {build} finds none. Install a CUDA build of torch."
    return None


def _try_gpu(index: int) -> Gpu:
    # A card that is newer than the torch build is "available" until the first kernel.
    torch.ones(8, device=torch.device("cuda", index)).sum().item()
    card = torch.cuda.get_device_properties(index)
    return Gpu(
        index=index,
        uuid=str(card.uuid),
        name=card.name,
        memory_bytes=card.total_memory,
        precisions=gpu_formats(is_ampere_or_newer=card.major >= _AMPERE),
    )
