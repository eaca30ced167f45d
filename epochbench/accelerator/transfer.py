"""Moves a batch to a device. Fabric's function for this refuses a frozen dataclass."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor


def to_device(batch: Any, device: torch.device) -> Any:
    """An object's own `to` may work in place, so `batch` must not be used again."""
    if isinstance(batch, Tensor):
        return batch.to(device, non_blocking=True)
    if callable(getattr(batch, "to", None)):
        return batch if (moved := batch.to(device)) is None else moved
    return _map_parts(partial(to_device, device=device), batch)


def map_tensors(change: Callable[[Tensor], Tensor], batch: Any) -> Any:
    if isinstance(batch, Tensor):
        return change(batch)
    return _map_parts(partial(map_tensors, change), batch)


def _map_parts(change: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, list | tuple):
        parts = list(map(change, batch))
        return getattr(batch, "_make", type(batch))(parts)  # a named tuple has _make
    if isinstance(batch, Mapping):
        changed = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        changed.update({key: change(part) for key, part in batch.items()})
        return changed
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        twin = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(twin, field.name, change(getattr(batch, field.name)))
        return twin
    return batch
