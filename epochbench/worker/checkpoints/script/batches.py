"""The batches that a script's loaders gave, and which samples they hold."""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from epochbench.accelerator import host_random
from epochbench.results.checkpoints.script import Batch
from epochbench.worker.script import tape
from epochbench.worker.script.draws import Draws
from epochbench.worker.script.events import Fetch
from epochbench.worker.script.loaders import Collated, Loader

_RANDOM_SAMPLERS = RandomSampler, SubsetRandomSampler, WeightedRandomSampler
_DEEPEST_SAMPLER = 4


@dataclass
class Epoch:
    """One pass over a loader."""

    number: int
    updates_before: int
    is_shuffled_at_random: bool
    batches: int = 0

    @classmethod
    def begin(cls, loader: Loader, updates_before: int, *, follows_a_draw: bool) -> "Epoch":
        """It `follows_a_draw` if the script itself has just drawn, perhaps a permutation."""
        samplers = list(_samplers(loader.parts))
        is_seeded_by_epoch = any(hasattr(sampler, "epoch") for sampler in samplers)
        is_random = follows_a_draw or any(isinstance(s, _RANDOM_SAMPLERS) for s in samplers)
        return cls(len(loader.sampler_epochs), updates_before, is_random and not is_seeded_by_epoch)


class Fetched:
    def __init__(
        self,
        fetch: Fetch,
        number: int,
        epoch: Epoch,
        updates_before: int,
        draws: tuple[Draws, Draws],
    ) -> None:
        """`draws` are from before and after the fetch."""
        self.loader = fetch.loader
        self.updates_before = updates_before
        self.draws = draws[1]
        self.batch = fetch.batch
        with suppress(Exception):  # a script may take its batch apart, and not all can be copied
            self.batch = copy.deepcopy(fetch.batch)
        self._parts = fetch.loader.parts
        self._indices = fetch.indices
        self.number = number
        self._epoch = epoch
        self._position = epoch.batches
        self._is_random = not draws[0].is_at(draws[1])

    def describe(self, saved_after: int) -> Batch:
        """Only once the training is over, as it reads the samples again."""
        is_new_epoch = self._epoch.updates_before >= saved_after
        return Batch(
            number=self.number,
            content=tape.digest(self.batch),
            samples=self._samples() if self.updates_before >= saved_after else None,
            position=self._position,
            is_after_save=self.updates_before >= saved_after,
            is_newly_shuffled=is_new_epoch and self._epoch.is_shuffled_at_random,
            is_random=self._is_random,
        )

    def _samples(self) -> str | None:
        """Equal indices alone would not do: a resume may have opened another shard."""
        if self._indices is None:
            return None
        with suppress(Exception):  # a data set may work only in the loader's workers
            first, second = (self._read(json.loads(self._indices)) for _ in range(2))
            if first == second:
                return first
        return self._indices

    def _read(self, indices: list[Any]) -> str:
        with host_random.Fork(0).drawing(), host_random.unseeded_follow_global():
            return tape.digest([self._parts.dataset[index] for index in indices])


def with_indices(fetch: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
    """Surrounds a loader's reading of one batch, which may be in a worker."""
    batch = fetch(fetcher, indices)
    if not isinstance(batch, Collated):
        return batch
    return batch._replace(indices=json.dumps(list(indices), default=_as_json))


def _as_json(index: Any) -> Any:
    return index.tolist() if hasattr(index, "tolist") else str(index)


def _samplers(owner: Any, depth: int = _DEEPEST_SAMPLER) -> Iterator[Any]:
    """Libraries wrap a script's sampler in their own."""
    for name in ("sampler", "batch_sampler") if depth else ():
        sampler = getattr(owner, name, None)
        if sampler is not None:
            yield sampler
            yield from _samplers(sampler, depth - 1)
