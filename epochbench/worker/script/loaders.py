"""A script's DataLoaders: which of them it trains on, and how many samples a batch has."""

import inspect
import json
import traceback
import uuid
import weakref
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset, default_collate

from epochbench.files import MIB
from epochbench.results.findings import SourceLine
from epochbench.worker.script.draws import Draws
from epochbench.worker.script.tape import Tape

_MOST_SAMPLE_BYTES = 256 * MIB  # that one worker records


class Parts(NamedTuple):
    """Of a DataLoader. To hold the loader itself would keep its workers from ending."""

    dataset: Any = None
    sampler: Any = None
    batch_sampler: Any = None
    collate_fn: Any = None
    num_workers: int = 0
    worker_init_fn: Any = None


@dataclass(eq=False)
class Loader:
    """A DataLoader, and those that the script makes in its place for later epochs."""

    line: SourceLine | None
    batch_size: int
    parts: Parts = field(default_factory=Parts)
    first_shape: tuple[int, ...] = ()
    trains: bool = False  # its batches have led to a backward pass
    fetched: int = 0  # batches, since the epoch in which it began to train
    is_exhausted: bool = False
    sampler_epochs: list[int | None] = field(default_factory=list)  # as each pass over it began
    draws: Draws | None = None  # as the last pass over it began

    def samples_in(self, shape: tuple[int, ...]) -> int:
        """Of its batch's first tensor, or of what a script made of that. Time may come first."""
        first = self.first_shape = self.first_shape or shape
        if len(shape) < 2:
            return shape[0] if shape else self.batch_size
        is_collated_so = first[0] != self.batch_size and first[1:2] == (self.batch_size,)
        is_transposed = shape[0] != self.batch_size == shape[1] and shape[1:2] != first[1:2]
        return shape[1] if is_collated_so or is_transposed else shape[0]

    @property
    def sampler(self) -> Any:
        inner = getattr(self.parts.batch_sampler, "sampler", None)
        return self.parts.sampler if inner is None else inner

    @property
    def is_stream(self) -> bool:
        return isinstance(self.parts.dataset, IterableDataset)


class Collated(NamedTuple):
    """A batch, with what is known only where it is collated. That may be in a worker."""

    batch: Any
    size: int | None = None  # in samples of the data set
    samples: str | None = None  # their tree on a tape, as JSON
    indices: str | None = None  # in the data set, as JSON, if a measurement has asked for them


class Tap:
    """Stands in for a collate function. It records the samples for as long as `switch` exists."""

    def __init__(self, collate: Callable[[Any], Any], switch: Path | None) -> None:
        self._collate = collate
        # The default's batches can be joined without their samples.
        self._switch = None if collate is default_collate else switch
        self._tape: Tape | None = None

    def __call__(self, samples: Any) -> Collated:
        if not isinstance(samples, list):
            return Collated(self._collate(samples))
        size, tree = len(samples), self._record(samples)  # first, as collating may change them
        return Collated(self._collate(samples), size, tree)

    def _record(self, samples: list[Any]) -> str | None:
        if not (self._switch and self._switch.exists()):
            self._switch = None
            return None
        self._tape = self._tape or Tape(self._switch.with_name(f"samples-{uuid.uuid4().hex}"))
        if self._tape.problem or self._tape.size_bytes > _MOST_SAMPLE_BYTES:
            return None
        return json.dumps(self._tape.put(samples))


class Loaders:
    def __init__(self) -> None:
        self.training: list[Loader] = []
        self.main: Loader | None = None  # the last to give a batch for a backward pass
        self.recording_switch: Path | None = None
        self._known: weakref.WeakKeyDictionary[Any, Loader] = weakref.WeakKeyDictionary()
        self._sites: weakref.WeakKeyDictionary[Loader, object] = weakref.WeakKeyDictionary()
        self._unused: dict[Loader, int] = {}  # batches since the last backward pass

    @property
    def fetched(self) -> int:
        return sum(loader.fetched for loader in self.training)

    def of_iterator(self, iterator: Any) -> Loader | None:
        return self._known.get(iterator)

    def begin_epoch(self, source: DataLoader[Any], line: SourceLine | None) -> Loader:
        if source not in self._known:
            site = _call_site()
            loader = self._replaced_by(source, site) or Loader(line, source.batch_size or 0)
            self._known[source], self._sites[loader] = loader, site
        loader = self._known[source]
        loader.parts = Parts(*(getattr(source, name, None) for name in Parts._fields))  # type: ignore[arg-type]
        loader.sampler_epochs.append(getattr(loader.sampler, "epoch", None))
        loader.draws, loader.is_exhausted = Draws.now(), False
        if not loader.trains:
            loader.fetched = 0
            self._unused.pop(loader, None)
        return loader

    def add_iterator(self, iterator: Any, loader: Loader) -> None:
        self._known[iterator] = loader

    @contextmanager
    def tapping(self, source: DataLoader[Any], loader: Loader) -> Iterator[None]:
        """An iterator that is made in here yields `Collated` batches."""
        collate = vars(source).get("collate_fn")
        if collate is None or source.batch_sampler is None:
            yield
            return
        may_train = loader.trains or not self.training
        vars(source)["collate_fn"] = Tap(collate, self.recording_switch if may_train else None)
        try:
            yield
        finally:
            vars(source)["collate_fn"] = collate

    def note_batch(self, loader: Loader) -> None:
        loader.fetched += 1
        self._unused[loader] = self._unused.pop(loader, 0) + 1

    def note_backward(self) -> None:
        """Loaders that are read side by side, as by `zip`, all train."""
        if not self._unused:
            return
        self.main, batches = self._unused.popitem()
        beside = [
            loader
            for loader, count in self._unused.items()
            if count == batches and not loader.is_exhausted and self._is_being_read(loader)
        ]
        for loader in (*beside, self.main):
            if not loader.trains:
                loader.trains = True
                self.training.append(loader)
        self._unused = {}

    def _is_being_read(self, loader: Loader) -> bool:
        keys = (key for key, known in self._known.items() if known is loader)
        return any(not isinstance(key, DataLoader) for key in keys)

    def _replaced_by(self, source: DataLoader[Any], site: object) -> Loader | None:
        for loader in self.training:
            old, new = loader.parts.dataset, source.dataset
            is_alike = type(old) is type(new) and _length(old) == _length(new)
            is_over = loader.is_exhausted or not self._is_being_read(loader)
            is_kept = loader in self._known.values()
            if (
                self._sites[loader] == site
                and is_over
                and (old is new or (is_alike and not is_kept))
            ):
                return loader
        return None


def _length(dataset: Any) -> int | None:
    is_sized = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    return len(dataset) if is_sized else None


def _call_site() -> object:
    return [(frame.f_code, line) for frame, line in traceback.walk_stack(inspect.currentframe())]
