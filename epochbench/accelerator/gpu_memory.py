"""A GPU rank's peak memory, and its limit."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from epochbench.plan.layout import RankInfo


def in_use(device: torch.device) -> dict[str, int]:
    return {
        "allocated on the GPU": torch.cuda.memory_allocated(device),
        "peak allocated": torch.cuda.max_memory_allocated(device),
        "reserved": torch.cuda.memory_reserved(device),
    }


class Meter:
    """The peak is what torch's allocator reserved, because that is what has to fit."""

    def __init__(self, rank_info: RankInfo) -> None:
        self._limit = rank_info.memory_limit
        self._reserved = dict.fromkeys(rank_info.gpus, 0)
        self._allocated = 0

    @contextmanager
    def first_steps(self) -> Iterator[None]:
        if self._limit:
            for gpu in self._reserved:
                # Half a byte more, or rounding could refuse a case that needs just the limit.
                share = (self._limit + 0.5) / torch.cuda.mem_get_info(gpu)[1]
                torch.cuda.set_per_process_memory_fraction(min(1.0, share), gpu)
        yield

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        self._note_peaks()
        yield
        torch.cuda.empty_cache()
        for gpu in self._reserved:
            torch.cuda.reset_peak_memory_stats(gpu)

    def readings(self) -> dict[str, int]:
        self._note_peaks()
        return {
            "peak_memory_bytes": max(self._reserved.values()),
            "peak_allocated_bytes": self._allocated,
            "free_memory_bytes": min(map(self._free_at_peak, self._reserved)),
        }

    def _note_peaks(self) -> None:
        for gpu, reserved in self._reserved.items():
            self._reserved[gpu] = max(reserved, torch.cuda.max_memory_reserved(gpu))
            self._allocated = max(self._allocated, torch.cuda.max_memory_allocated(gpu))

    def _free_at_peak(self, gpu: int) -> int:
        """The driver's count includes the context, NCCL's buffers and other processes."""
        free_now = torch.cuda.mem_get_info(gpu)[0]
        return max(0, free_now + torch.cuda.memory_reserved(gpu) - self._reserved[gpu])
