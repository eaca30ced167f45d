"""What each agent found where it runs."""

from epochbench.plan.precision import Precision
from epochbench.record import Record

GPU_IS_HELD = "a GPU is in exclusive mode, and another process holds it. See nvidia-smi."


class Gpu(Record):
    index: int  # as this agent's CUDA counts; another agent may count the same card otherwise
    uuid: str
    name: str
    memory_bytes: int
    precisions: tuple[Precision, ...]


class NodeInfo(Record):
    host: str
    # Containers and test clusters show several hosts on one kernel, and these share its cores.
    kernel_id: str
    cpu: str
    cpu_precisions: tuple[Precision, ...]
    core_ids: tuple[int, ...]  # neighbours in the hardware are neighbours here
    core_limit: int | None  # from a cgroup quota or Slurm's grant, for the whole host
    memory_bytes: int
    gpus: tuple[Gpu, ...]
    gpu_problem: str | None  # why a GPU that is there, or was granted, cannot be used
    software: dict[str, str | None]
