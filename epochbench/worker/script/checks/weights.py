"""A script's weights: their names, their fingerprint, and whether the ranks agree in them."""

from collections.abc import Iterator

from torch import Tensor

from epochbench.accelerator.torch_private import WRAPPERS, whole
from epochbench.results.fingerprint import Fingerprint
from epochbench.worker import fingerprint
from epochbench.worker.script.events import Listener, Update
from epochbench.worker.script.watcher import Watcher
from epochbench.worker.verify import replicas


class Names(dict[int, str]):
    """By a weight's id. With several models, each name begins with its model's number."""

    def __init__(self, watcher: Watcher) -> None:
        for number, model in enumerate(watcher.models, start=1):
            for name, weight in model.named_parameters():
                plain = ".".join(part for part in name.split(".") if part not in WRAPPERS)
                self.setdefault(id(weight), plain + f" of model {number}" * (number > 1))

    def __missing__(self, key: int) -> str:
        return self.setdefault(key, f"parameter {len(self) + 1}")


class Start(Listener):
    """Compares the ranks' weights before each optimizer's first update."""

    def __init__(self, watcher: Watcher) -> None:
        self.fault: str | None = None
        self._watcher, self._seen = watcher, set[Update]()

    def before_update(self, update: Update) -> None:
        if update not in self._seen:
            self._seen.add(update)
            cause = "the ranks start from different weights. Seed them alike, or broadcast rank 0's"
            weights = _replicated(update, Names(self._watcher))
            found = replicas.fault(weights, self._watcher.group, "before the first step", cause)
            self.fault = self.fault or found


def drift(watcher: Watcher, names: Names) -> str | None:
    weights = (pair for update in watcher.updates.values() for pair in _replicated(update, names))
    return replicas.fault(weights, watcher.group, f"after {watcher.steps} steps")


def _replicated(update: Update, names: Names) -> Iterator[tuple[str, Tensor]]:
    for weight in update.weights:
        if not update.is_partitioned(weight):
            yield names[id(weight)], whole(weight)


def fingerprint_of(watcher: Watcher) -> Fingerprint:
    """Of the trained weights alone. A script may scale its optimizer's settings by its ranks."""
    updates = watcher.updates.values()
    shapes = sorted(update.shape_of(weight) for update in updates for weight in update.weights)
    unknown = fingerprint.digest(None)
    return Fingerprint(
        network=fingerprint.digest(shapes),
        trained_parameters=unknown,
        optimizer=fingerprint.digest(len(updates)),
        schedule=unknown,
    )
