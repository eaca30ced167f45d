"""A workload's first samples, for the shapes of its batches."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from torch.utils.data import IterableDataset, StackDataset, TensorDataset

from epochbench.errors import InputError
from epochbench.plan.case import ENDLESS
from epochbench.worker.data.batches import Head, collated, every_tensor
from epochbench.workload import Workload

_LARGEST_BATCH_GIB = 4  # a batch is really read, and perhaps another of twice its size
_INDEX_BYTES = 8
_SAMPLES_FOR_TOKENS = 16


class Samples:
    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        dataset = workload.dataset()
        self.count = workload.samples or ENDLESS
        with suppress(TypeError):  # a stream need not have a length
            self.count = workload.samples or len(dataset)
        is_stream = isinstance(dataset, IterableDataset | Iterator)
        self._dataset = Head(dataset) if is_stream else dataset
        if not self.count or (is_stream and not self._dataset.read(1)):
            raise InputError("dataset() returned no samples.")

        self._sample_bytes = sum(tensor.nbytes for tensor in every_tensor(self._read(1)))
        is_only_tensors = type(dataset) in (TensorDataset, StackDataset) and not workload.collate
        # What a run would keep on its device, if there is room.
        self.prepared_bytes = self.count * self._sample_bytes if is_only_tensors else 0
        self.tokens_per_sample: float | None = None
        if workload.tokens:
            tokens = float(workload.tokens(self._read(_SAMPLES_FOR_TOKENS)))
            self.tokens_per_sample = tokens / _SAMPLES_FOR_TOKENS

    def batches(self, sizes: set[int]) -> dict[int, Any]:
        """Two, as it takes two sizes to show how a step grows with its batch."""
        smallest, largest = min(sizes), max(sizes)
        if largest * (self._sample_bytes + _INDEX_BYTES) > _LARGEST_BATCH_GIB * 2**30:
            raise InputError(
                f"a micro-batch of {largest:,} samples is past the limit of {_LARGEST_BATCH_GIB} "
                "GiB of data. Use a smaller --batch: the forecast gives the largest that fits."
            )
        return {size: self._read(size) for size in (smallest, max(largest, 2 * smallest))}

    def _read(self, size: int) -> Any:
        available = self.count
        if isinstance(self._dataset, Head):
            available = len(self._dataset.read(size))
        indices = [index % available for index in range(size)]
        return collated(self._dataset, indices, self._workload)
