"""Foresees the rates that a script's schedulers will set, by stepping copies of them."""

import copy
import gc
import itertools
import warnings
from contextlib import suppress
from typing import Any

import torch
from torch.optim import SGD, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from epochbench.worker.schedule import rates_of

_STEPS_AHEAD = 10_000
_STEPS_IN_A_SUM = 100


def forecasts(optimizer: Optimizer) -> list[tuple[float, ...]]:
    """A right resume may count its steps otherwise, so the rates are compared and not the count."""
    gc.collect()
    known = (found for found in gc.get_objects() if issubclass(type(found), LRScheduler))
    own = [scheduler for scheduler in known if _drives(scheduler, optimizer)]
    inner = {
        id(part) for scheduler in own for parts in _inner(scheduler).values() for part in parts
    }
    return sorted(_forecast(scheduler) for scheduler in own if id(scheduler) not in inner)


def _drives(scheduler: LRScheduler, optimizer: Optimizer) -> bool:
    """An engine may have wrapped either's optimizer, and the wrapper shares its groups."""
    groups = getattr(getattr(scheduler, "optimizer", None), "param_groups", None)
    return bool(groups and groups[0] is optimizer.param_groups[0])


def _inner(scheduler: LRScheduler) -> dict[str, list[LRScheduler]]:
    """The lists of schedulers that it chains, by attribute."""
    lists = {name: x for name, x in vars(scheduler).items() if isinstance(x, list | tuple) and x}
    return {name: list(x) for name, x in lists.items() if isinstance(x[0], LRScheduler)}


def _forecast(scheduler: LRScheduler) -> tuple[float, ...]:
    if isinstance(scheduler, ReduceLROnPlateau):  # its rates depend on the losses to come
        return float(scheduler.best), scheduler.num_bad_epochs, scheduler.cooldown_counter
    groups = [
        {key: copy.copy(value) for key, value in group.items()} | {"params": [torch.zeros(())]}
        for group in scheduler.optimizer.param_groups
    ]
    stand_in = SGD(groups)
    double, rates = _copy(scheduler, stand_in), []
    # A schedule may end with an error, as OneCycleLR does.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        for _ in range(_STEPS_AHEAD):
            double.step()
            rates.append(sum(rates_of(stand_in)))
    return len(rates), *list(itertools.accumulate(rates))[::-_STEPS_IN_A_SUM]


def _copy(scheduler: LRScheduler, optimizer: Optimizer) -> Any:
    """A deep copy would take along the model of a lambda that is its method."""
    double = copy.copy(scheduler)
    vars(double).update({n: x.copy() for n, x in vars(double).items() if type(x) in (list, dict)})
    double.optimizer = optimizer
    for name, parts in _inner(scheduler).items():
        setattr(double, name, [_copy(part, optimizer) for part in parts])
    return double
