"""How a case's ranks divide its model and its data, and where one rank stands among them.

To add an axis:

1. Add its field to `Axes`. If its ranks take the same samples, multiply it into `ranks_per_batch`.
   Change `Layout.dp_rank` only if those ranks are not neighbours.
2. In an engine, return the sizes from `axes`, and set `footprint` to a class with its arithmetic.
   To skip models that it cannot split, set `splits_model` and override `split_obstacle`. Override
   `forward_backward` to order a step's passes. engines/tensor_parallel.py is the example.

Batch sizes, sampling, token counts, evaluation and the data checks follow from `Layout`. The replay
needs every rank to call the objective on each micro-batch, and to go back from what it returns, as
engines/layouts/stage.py does.
"""

from collections.abc import Sequence
from typing import TypeVar

from pydantic import Field

from epochbench.plan.settings import Device
from epochbench.record import Record

T = TypeVar("T")


class Axes(Record):
    """The size of each axis of parallelism. The ranks that these leave over are data-parallel.

    A new axis is a field here, with a default of 1. A case and its stored record inherit it.
    """

    tp_size: int = Field(1, gt=0, title="tensor parallelism")
    cp_size: int = Field(1, gt=0, title="context parallelism")
    pp_size: int = Field(1, gt=0, title="pipeline parallelism")
    ep_size: int = Field(1, gt=0, title="expert parallelism")  # its ranks are data-parallel too

    @property
    def ranks_per_batch(self) -> int:
        """How many ranks take the same samples."""
        return self.tp_size * self.cp_size * self.pp_size

    @property
    def axis_sizes(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in Axes.model_fields}

    @property
    def axis_titles(self) -> list[str]:
        """Of the axes that are in use."""
        fields = Axes.model_fields.items()
        return [field.title or name for name, field in fields if getattr(self, name) > 1]


class Layout(Axes):
    """The ranks are in the order of their pipeline stage, and then of the batch that they read."""

    ranks: int
    devices_per_rank: int = 1  # above 1 under DataParallel, which divides its rank's batch

    @property
    def dp_size(self) -> int:
        """How many different batches the ranks read at a step."""
        return self.ranks // self.ranks_per_batch

    @property
    def replicas(self) -> int:
        """How many forward passes run side by side, each on its own samples."""
        return self.dp_size * self.devices_per_rank

    @property
    def ranks_per_stage(self) -> int:
        return self.ranks // self.pp_size

    def stage(self, rank: int) -> int:
        return rank // self.ranks_per_stage

    def has_loss(self, rank: int) -> bool:
        """Of a pipeline's stages, only the last has."""
        return self.stage(rank) == self.pp_size - 1

    def dp_rank(self, rank: int) -> int:
        """Which batch a rank reads. Ranks that split a layer or a sequence are neighbours."""
        return rank % self.ranks_per_stage // (self.tp_size * self.cp_size)

    def one_per_batch(self, by_rank: Sequence[T]) -> list[T]:
        """Of a value from each rank, the first for each `dp_rank`, so that samples count once."""
        by_dp_rank: dict[int, T] = {}
        for rank, value in enumerate(by_rank):
            by_dp_rank.setdefault(self.dp_rank(rank), value)
        return [by_dp_rank[dp_rank] for dp_rank in sorted(by_dp_rank)]

    def next_dp_peer(self, rank: int) -> int:
        """The rank with the same part of the model and the next batch. It wraps around."""
        dp_rank = self.dp_rank(rank)
        position = self._ranks_reading(dp_rank).index(rank)
        return self._ranks_reading((dp_rank + 1) % self.dp_size)[position]

    def _ranks_reading(self, dp_rank: int) -> list[int]:
        return [rank for rank in range(self.ranks) if self.dp_rank(rank) == dp_rank]


class RankInfo(Record):
    """A rank's place in its process group, and its hardware."""

    rank: int
    ranks: int
    local_rank: int
    device: Device
    gpus: tuple[int, ...]
    gpu_uuids: tuple[str, ...]
    threads: int
    cores: tuple[int, ...] = ()  # its own, if there are enough for that
    address: str
    port: int
    memory_limit: int | None = None
