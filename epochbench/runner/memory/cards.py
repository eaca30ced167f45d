"""The GPUs that `epochbench memory --hardware` knows, and nodes made of them."""

import re

from epochbench.errors import InputError
from epochbench.files import MIB
from epochbench.plan import parsers
from epochbench.plan.allocation import Allocation, Placement
from epochbench.plan.case import Device
from epochbench.plan.hardware import Gpu, NodeInfo
from epochbench.plan.precision import gpu_formats
from epochbench.plan.topology import Topology

# The sizes that nvidia-smi gives, with ECC on where that is the default.
_MEMORY_MIB = {
    "t4": 15_360, "v100-16gb": 16_384, "v100-32gb": 32_768, "a10": 23_028, "l4": 23_034,
    "a40": 46_068, "l40s": 46_068, "a100-40gb": 40_960, "a100-80gb": 81_920, "h100-80gb": 81_559,
    "h200": 143_771, "rtx-3090": 24_576, "rtx-4090": 24_564, "rtx-5070": 12_227,
}  # fmt: skip
_BEFORE_AMPERE = "t4", "v100"
_EVERY_FORMAT = gpu_formats(is_ampere_or_newer=True)


def find(text: str) -> Gpu:
    """A GPU by its name, or by the size of its memory."""
    wanted = _normalised(text)
    names = [name for name in _MEMORY_MIB if wanted in (_normalised(name), name.partition("-")[0])]
    if len(names) == 1:
        name = names[0]
        memory_bytes = _MEMORY_MIB[name] * MIB
    elif text.strip()[:1].isdigit():
        name = "a GPU"
        memory_bytes = parsers.memory(text)
    else:
        choices = ", ".join(names or _MEMORY_MIB)
        raise InputError(
            f"--hardware: {text!r} names no single GPU. Choose from {choices}, "
            "or give its memory, such as 48GiB."
        )
    formats = gpu_formats(is_ampere_or_newer=not name.startswith(_BEFORE_AMPERE))
    return Gpu(index=0, uuid="", name=name, memory_bytes=memory_bytes, precisions=formats)


class _IdenticalNodes(Allocation):
    """One node stands for all, so that a large cluster takes no longer to plan."""

    def place(
        self, device: Device, topology: Topology, *, one_process: bool = False
    ) -> list[Placement]:
        one_node = Topology(nodes=1, per_node=topology.per_node)
        return super().place(device, one_node, one_process=one_process)


def simulated_allocation(like: NodeInfo, card: Gpu | None, per_node: int) -> Allocation:
    """Any number of nodes `like` this one, with these cards. A CPU can emulate any precision."""
    identities = [{"index": index, "uuid": str(index)} for index in range(per_node)]
    gpus = tuple(card.model_copy(update=identity) for identity in identities) if card else ()
    changes = {"gpus": gpus, "gpu_problem": None, "cpu_precisions": _EVERY_FORMAT}
    return _IdenticalNodes({0: like.model_copy(update=changes)}, per_node)


def _normalised(name: str) -> str:
    return re.sub(r"[\W_]|nvidia|tesla|geforce", "", name.lower())
