"""A rank that trains on one GPU, or under DataParallel on several."""

import itertools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.profiler import ProfilerActivity

from epochbench.accelerator import gpu_memory, host_memory, switches, torch_private
from epochbench.accelerator.interface import Accelerator, MemoryMeter, StepClock
from epochbench.accelerator.transfer import to_device
from epochbench.plan.precision import NUMERICS, Precision

_DATA_SHARE_OF_FREE_MEMORY = 0.1
# Allowances, not measurements: for CUDA's context with NCCL's buffers, and for unusable gaps.
_CONTEXT_BYTES, _FRAGMENTATION = 2**30, 0.1


class Cuda(Accelerator):
    backend = "nccl"
    has_own_memory = True
    has_streams = True
    profiler_activities = ProfilerActivity.CPU, ProfilerActivity.CUDA
    link_test_bytes = 2**28
    precision_switches = switches.ON_CUDA
    waiting_calls = ((torch.cuda, "synchronize"),)

    @property
    def device(self) -> torch.device:
        return torch.device("cuda", self.rank_info.gpus[0])

    def claim(self, precision: Precision) -> None:
        os.environ.pop("NVIDIA_TF32_OVERRIDE", None)  # cuBLAS and cuDNN obey it before torch
        super().claim(precision)
        torch.cuda.set_device(self.device)
        # A thread keeps cuDNN's choices, and DataParallel's threads last for one step.
        torch.backends.cudnn.benchmark = len(self.rank_info.gpus) == 1

    @staticmethod
    @contextmanager
    def imitated(*, is_elsewhere: bool) -> Iterator[None]:
        """The CPU's fused attention has no dropout, and its dropout keeps a mask of floats."""
        is_fused = is_elsewhere or torch.backends.cuda.flash_sdp_enabled()
        kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH] if is_fused else [SDPBackend.MATH]
        attention = functional.scaled_dot_product_attention

        def attend(
            query: Tensor,
            key: Tensor,
            value: Tensor,
            attn_mask: Any = None,
            dropout_p: float = 0,
            *rest: Any,
            **options: Any,
        ) -> Tensor:
            return attention(
                query, key, value, attn_mask, 0 if is_fused else dropout_p, *rest, **options
            )

        def drop(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
            return torch.native_dropout(x, p, training)[0] if p and training else x

        with (
            sdpa_kernel(kernels),
            patch.multiple(functional, scaled_dot_product_attention=attend, dropout=drop),
        ):
            yield

    @staticmethod
    def other_bytes(data_bytes: int, capacity_bytes: int) -> int:
        return data_bytes * (data_bytes <= _DATA_SHARE_OF_FREE_MEMORY * capacity_bytes)

    @staticmethod
    def needed_bytes(peak_bytes: float, *, is_limited: bool) -> float:
        return peak_bytes * (1 + _FRAGMENTATION) + _CONTEXT_BYTES * (not is_limited)

    def precision_code(self, precision: Precision) -> list[str]:
        flags = "torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32"
        return [f"{flags} = {NUMERICS[precision].allows_tf32}"]

    def stop_tuning(self, *, repeatable: bool = False) -> None:
        # torch keeps what it has tuned. A new shape gets the choice of cuDNN's heuristics.
        torch.backends.cudnn.benchmark = False
        if repeatable:
            torch.backends.cudnn.deterministic = True

    def synchronize(self) -> None:
        for gpu in self.rank_info.gpus:
            torch.cuda.synchronize(gpu)

    def step_clock(self) -> StepClock:
        return _EventClock(self.device)

    def random_state(self) -> bytes:
        states = torch.get_rng_state(), *map(torch.cuda.get_rng_state, self.rank_info.gpus)
        return torch.cat(states).numpy().tobytes()

    def generators(self) -> list[torch.Generator]:
        of_gpus = [torch.cuda.default_generators[gpu] for gpu in self.rank_info.gpus]
        return [torch.default_generator, *of_gpus]

    def memory_meter(self) -> MemoryMeter:
        return gpu_memory.Meter(self.rank_info)

    def memory_in_use(self) -> dict[str, int]:
        return host_memory.in_use() | gpu_memory.in_use(self.device)

    def has_room_for(self, size_bytes: int) -> bool:
        free = torch.cuda.mem_get_info(self.device)[0]
        return size_bytes <= _DATA_SHARE_OF_FREE_MEMORY * min(
            free, self.rank_info.memory_limit or free
        )

    def prefetched(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Copies each batch on a stream of its own, while the batch before it is trained on."""
        copying, training = _copy_stream(self.device), torch.cuda.current_stream(self.device)
        ahead: list[Any] = []
        for batch in batches:
            training.wait_stream(copying)  # for the batch ahead, and not for this one
            with torch.cuda.stream(copying), _AlsoUsedOn(training):
                ahead.append(to_device(batch, self.device))
            if len(ahead) > 1:
                yield ahead.pop(0)
        training.wait_stream(copying)
        yield from ahead


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _AlsoUsedOn(TorchFunctionMode):
    """Keeps the memory of each tensor made here from the next copy, while a step still reads it.

    It sees the tensors as they are made, so a batch's own `to` can keep them anywhere.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        super().__init__()
        self._stream = stream

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if isinstance(made, Tensor) and made.is_cuda:
            for part in torch_private.dense_parts(made):
                part.record_stream(self._stream)
        return made


class _EventClock:
    """Reads its events after the epoch, so that the loop never waits for the GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device  # a script need not make it the current one
        self._marks: list[torch.cuda.Event] = []

    def mark(self) -> None:
        if not self._marks:  # an engine may call a collective on a stream of its own
            self._stream = torch.cuda.current_stream(self._device)
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._marks.append(event)

    def intervals(self) -> list[float]:
        return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(self._marks)]
