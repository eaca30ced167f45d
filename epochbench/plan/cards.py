"""The GPUs that --hardware knows, with their published figures."""

import re
from dataclasses import dataclass

from epochbench.errors import InputError
from epochbench.files import MIB
from epochbench.plan import parsers
from epochbench.plan.hardware import Gpu
from epochbench.plan.precision import gpu_formats


@dataclass(frozen=True)
class Card:
    name: str
    driver_name: str  # a pattern for the name that nvidia-smi gives
    memory_mib: int  # as nvidia-smi gives it, with ECC on where that is the default
    # Dense TFLOP/s, with accumulation in fp32.
    fp32_tflops: float
    tf32_tflops: float | None
    half_tflops: float  # fp16, and bf16 if it has tf32
    memory_gb_per_second: float
    link_gb_per_second: float  # to the other cards of its node, in one direction
    has_published_runs: bool = False  # among those that plan/speed.py was fitted to


UNNAMED = "a GPU"  # of which only the memory is known

# PCI-SIG's rates for 16 lanes, in one direction.
_PCIE_3, _PCIE_4, _PCIE_5 = 16, 32, 64
# NVIDIA's data sheets give the sum of both directions: 300, 600 and 900 GB/s.
_NVLINK_2, _NVLINK_3, _NVLINK_4 = 150, 300, 450

CARDS = (
    # NVIDIA's T4 data sheet
    Card("t4", r"Tesla T4$", 15_360, 8.1, None, 65, 320, _PCIE_3),
    # NVIDIA's V100 data sheet, for SXM2
    Card("v100-16gb", r"V100-SXM2-16GB", 16_384, 15.7, None, 125, 900, _NVLINK_2),
    Card("v100-32gb", r"V100-SXM2-32GB", 32_768, 15.7, None, 125, 900, _NVLINK_2),
    # NVIDIA's data sheet for each
    Card("a10", r"NVIDIA A10$", 23_028, 31.2, 62.5, 125, 600, _PCIE_4),
    Card("l4", r"NVIDIA L4$", 23_034, 30.3, 60, 121, 300, _PCIE_4),
    Card("a40", r"NVIDIA A40$", 46_068, 37.4, 74.8, 149.7, 696, _PCIE_4),
    Card("l40s", r"NVIDIA L40S$", 46_068, 91.6, 183, 362, 864, _PCIE_4),
    # NVIDIA's A100 data sheet, for SXM
    Card("a100-40gb", r"A100-SXM4-40GB$", 40_960, 19.5, 156, 312, 1_555, _NVLINK_3, True),
    Card("a100-80gb", r"A100-SXM4-80GB$", 81_920, 19.5, 156, 312, 2_039, _NVLINK_3, True),
    # NVIDIA's Hopper white paper, and its H100 and H200 data sheets, for SXM
    Card("h100-80gb", r"H100 80GB HBM3$", 81_559, 66.9, 494.7, 989.4, 3_350, _NVLINK_4, True),
    Card("h200", r"NVIDIA H200$", 143_771, 66.9, 494.7, 989.4, 4_800, _NVLINK_4),
    # NVIDIA's white papers on GA102, Ada and RTX Blackwell
    Card("rtx-3090", r"RTX 3090$", 24_576, 35.6, 35.6, 71, 936, _PCIE_4),
    Card("rtx-4090", r"RTX 4090$", 24_564, 82.6, 82.6, 165.2, 1_008, _PCIE_4),
    Card("rtx-5070", r"RTX 5070$", 12_227, 30.9, 30.9, 61.7, 672, _PCIE_5),
)


def named(name: str) -> Card | None:
    """By our name for it, or the driver's."""
    matching = (card for card in CARDS if name == card.name or re.search(card.driver_name, name))
    return next(matching, None)


def find(text: str) -> Gpu:
    """A GPU by its name as people write it, or by the size of its memory."""
    wanted = _normalised(text)
    matching = [
        card
        for card in CARDS
        if wanted in (_normalised(card.name), card.name.partition("-")[0]) or card is named(text)
    ]
    if len(matching) == 1:
        (card,) = matching
        name = card.name
        memory_bytes = card.memory_mib * MIB
        formats = gpu_formats(is_ampere_or_newer=card.tf32_tflops is not None)
    elif text.strip()[:1].isdigit():
        name = UNNAMED
        memory_bytes = parsers.memory(text)
        formats = gpu_formats(is_ampere_or_newer=True)
    else:
        choices = ", ".join(card.name for card in matching or CARDS)
        raise InputError(
            f"--hardware: {text!r} names no single GPU. Choose from {choices}, "
            "or give its memory, such as 48GiB."
        )
    return Gpu(index=0, uuid="", name=name, memory_bytes=memory_bytes, precisions=formats)


def _normalised(name: str) -> str:
    return re.sub(r"[\W_]|nvidia|tesla|geforce", "", name.lower())
