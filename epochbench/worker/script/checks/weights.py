"""A script's weights: where they start, whether they are trained, and their fingerprint."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from epochbench.results.findings import Cause, Finding
from epochbench.results.fingerprint import Fingerprint
from epochbench.worker import fingerprint
from epochbench.worker.checks import replicas
from epochbench.worker.events import Listener
from epochbench.worker.script import named_weights, tape
from epochbench.worker.script.events import Update
from epochbench.worker.script.watcher import Watcher
from epochbench.worker.verify.gradients import project

_ELEMENTS = 64  # of each weight, by which its start is known
_DIFFERENT_START = Cause.of(
    "different start",
    "the ranks start from different weights. Seed them alike, or broadcast rank 0's",
)
_DIFFERENT_STATES = Finding.wrong(
    "optimizer states differ",
    "before the first step, the ranks' optimizers have different states, so their weights part "
    "although their gradients agree. Load the optimizer's state on every rank.",
)


def excerpt(weight: Tensor) -> Tensor:
    """Evenly spaced elements of a whole tensor."""
    flat = weight.detach().flatten()
    return flat[:: len(flat) // _ELEMENTS | 1].real.to("cpu", torch.float32, copy=True)


def excerpts(watcher: Watcher) -> dict[str, Tensor]:
    """All ranks call this together."""
    weights = watcher.names.weights
    return {name: excerpt(named_weights.read(weight)) for name, weight in weights.items()}


class Start(Listener):
    """Looks at the weights before each optimizer's first update."""

    def __init__(self, watcher: Watcher) -> None:
        self.excerpts: dict[str, Tensor] = {}
        self.fault: Finding | None = None
        self._watcher = watcher
        self._compared: set[Update] = set()

    @property
    def digest(self) -> str:
        return tape.digest(self.excerpts)

    def before_update(self, optimizer: Optimizer) -> None:
        watcher, update = self._watcher, self._watcher.current_update
        if update in self._compared:
            return
        if not self._compared:
            self.excerpts = excerpts(watcher)
        self._compared.add(update)
        weights = named_weights.replicated_weights(update, watcher.names)
        fault = replicas.compare(weights, watcher.group, "before the first step", _DIFFERENT_START)
        self.fault = self.fault or fault
        if update.is_resident and len(set(watcher.group.gather(_state_of(update), str))) > 1:
            self.fault = self.fault or _DIFFERENT_STATES


def _state_of(update: Update) -> str:
    """A digest of the optimizer's state, apart from the values that are sharded."""
    values = []
    for weight in update.weights:
        state = getattr(update.optimizer, "state", {}).get(weight, {})
        for name, value in sorted(state.items()) if not update.is_partitioned(weight) else ():
            is_whole = isinstance(value, Tensor) and not isinstance(value, DTensor)
            is_replicated = is_whole and not (isinstance(weight, DTensor) and value.ndim)
            values.append([name, excerpt(value) if is_replicated else None])
    return tape.digest(values)


class Trained(Listener):
    """Finds weights that get gradients and never change. It listens on untimed steps."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._first: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a weight, and its projection
        self._had_gradient: set[int] = set()
        self._lacked_gradient: set[int] = set()  # at an update of their own optimizer

    def before_update(self, optimizer: Optimizer) -> None:
        watcher = self._watcher
        for weight in (*watcher.names.weights.values(), *watcher.current_update.weights):
            if weight.grad is not None:
                self._had_gradient.add(id(weight))
            if weight.requires_grad and id(weight) not in self._first:
                self._first[id(weight)] = weight, project(named_weights.own_part(weight)).cpu()
        if watcher.current_update.keeps_gradients:
            trainable = (
                weight for weight in watcher.current_update.weights if weight.requires_grad
            )
            self._lacked_gradient |= {id(weight) for weight in trainable if weight.grad is None}

    def judge(self) -> tuple[Finding | None, list[str]]:
        """A finding, and remarks. All ranks call this together."""
        watcher = self._watcher
        moved = [watcher.names[key] for key in self._first if self._has_moved(key)]
        changed = set().union(*watcher.group.gather(moved, list[str]))
        held = {id(w): w for update in watcher.updates.values() for w in update.held}
        unheld = {
            name: weight
            for name, weight in watcher.names.weights.items()
            if id(weight) in self._had_gradient - held.keys() and name not in changed
        }
        of_models = set(map(id, watcher.names.weights.values()))
        stale = {held[key].shape for key in held.keys() - of_models - self._had_gradient}
        replaced = [name for name, weight in unheld.items() if weight.shape in stale]
        finding = None
        if replaced:
            finding = Finding.wrong(
                "stale optimizer",
                "{untrained}, as the optimizer holds weights that the model no longer uses. Make "
                "the optimizer straight after the model is sharded or moved, before any forward "
                "pass.",
                untrained=f"{_listed(replaced)} will never train" if changed else _NONE_CHANGES,
            )
        elif any(self._is_idle(update, changed) for update in watcher.updates.values()):
            finding = Finding.not_verified(
                "no weight changes",
                "{untrained}. Check that its loss depends on the weights, that its learning rate "
                "is not 0, and that zero_grad() does not come between backward() and step()",
                untrained="one optimizer never changes a weight" if changed else _NONE_CHANGES,
            )
        unreached = [
            name
            for name, weight in watcher.names.weights.items()
            if id(weight) in self._lacked_gradient - self._had_gradient and name not in changed
        ]
        remarks = [] if finding else list(_remarks_on_untrained(list(unheld), unreached))
        return watcher.group.first_finding(finding), remarks

    def _has_moved(self, key: int) -> bool:
        weight, first = self._first[key]
        return not first.equal(project(named_weights.own_part(weight)).cpu())

    def _is_idle(self, update: Update, changed: set[str]) -> bool:
        watched = [self._watcher.names[id(w)] for w in update.held if id(w) in self._first]
        return bool(watched) and changed.isdisjoint(watched)


_NONE_CHANGES = "no weight ever changes"


def _remarks_on_untrained(unheld: list[str], unreached: list[str]) -> Iterator[str]:
    if unheld:
        yield (
            f"no optimizer holds {_listed(unheld)}, which will get gradients and never train. Give "
            "the optimizer all weights, or freeze the others with requires_grad_(False)"
        )
    if unreached:
        yield (
            f"{_listed(unreached)} got no gradient in any checked step, and did not train. Look "
            "for a detach() or no_grad(), or freeze such weights with requires_grad_(False)"
        )


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def fingerprint_of(watcher: Watcher) -> Fingerprint:
    """Of the weights that it trains at first. A script may scale its settings by its ranks."""
    updates = watcher.updates.values()
    unknown = fingerprint.digest(None)
    return Fingerprint(
        network=fingerprint.digest(sorted(s for update in updates for s in update.trained_shapes)),
        trained_parameters=unknown,
        optimizer=fingerprint.digest(len(updates)),
        schedule=unknown,
    )
