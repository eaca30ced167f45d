"""A script's weights: whether the ranks start from the same ones, and their fingerprint."""

from torch.optim import Optimizer

from epochbench.results.findings import Cause, Finding
from epochbench.results.fingerprint import Fingerprint
from epochbench.worker import fingerprint
from epochbench.worker.checks import replicas
from epochbench.worker.events import Listener
from epochbench.worker.script.events import Update
from epochbench.worker.script.named_weights import Names, replicated_weights
from epochbench.worker.script.watcher import Watcher

_DIFFERENT_START = Cause.of(
    "different start",
    "the ranks start from different weights. Seed them alike, or broadcast rank 0's",
)


class StartingWeights(Listener):
    """Compares the ranks' weights before each optimizer's first update."""

    def __init__(self, watcher: Watcher) -> None:
        self.fault: Finding | None = None
        self._watcher = watcher
        self._compared: set[Update] = set()

    def before_update(self, optimizer: Optimizer) -> None:
        watcher, update = self._watcher, self._watcher.current_update
        if update in self._compared:
            return
        self._compared.add(update)
        weights = replicated_weights(update, Names(watcher.models))
        fault = replicas.compare(weights, watcher.group, "before the first step", _DIFFERENT_START)
        self.fault = self.fault or fault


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
