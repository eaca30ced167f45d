"""Saves and loads a model and its optimizer with torch.distributed.checkpoint (DCP).

DCP keeps one value for each key, so what differs between ranks goes in a small file for each rank.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

LoopState = dict[str, int | str]  # "schedule", "data" and "random", as they are on this rank


def save(folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
    dcp.save(_shared(model, optimizer), checkpoint_id=folder, planner=_planner())


def start_saving(
    folder: Path, model: nn.Module, optimizer: Optimizer, group: dist.ProcessGroup
) -> Future[Any]:
    """`group` must be its own: on the training's, its collectives would mix with the steps'."""
    state = _shared(model, optimizer)
    saving = dcp.async_save(state, checkpoint_id=folder, planner=_planner(), process_group=group)
    return cast(Future[Any], saving)


def load(folder: Path, model: nn.Module, optimizer: Optimizer, rest: dict[str, Any]) -> None:
    """`rest` is from `rest_of`."""
    weights = dict(_optimized(model, optimizer))
    # DCP fills only the tensors that it is given, and a fresh optimizer has none.
    tensors: dict[str, dict[str, Tensor]] = {name: {} for name in weights}
    metadata: Any = dcp.FileSystemReader(folder).read_metadata()
    for key, stored in metadata.state_dict_metadata.items():
        owner, name, *inside = metadata.planner_data[key]
        if owner == "optimizer" and name in weights and weights[name].numel():
            tensors[name][inside[0]] = _empty(stored.size, stored.properties.dtype, weights[name])
    state = {"model": _held(model), "optimizer": tensors}
    dcp.load(state, checkpoint_id=folder)

    model.load_state_dict(state["model"], strict=False)
    fresh = optimizer.state_dict()
    by_weight = (rest["state"].get(name, {}) | tensors[name] for name in weights)
    groups = zip(fresh["param_groups"], rest["settings"], strict=True)
    fresh["state"] = {number: values for number, values in enumerate(by_weight) if values}
    fresh["param_groups"] = [group | settings for group, settings in groups]
    optimizer.load_state_dict(fresh)


def rest_of(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """The part of the optimizer that `save` leaves to the rank's own file."""
    settings = [
        {key: value for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]
    return {"settings": settings, "state": _optimizer_state(model, optimizer, shared=False)}


def save_own(folder: Path, rank: int, state: dict[str, Any]) -> None:
    torch.save(state, folder / f"rank{rank}.pt")


def load_own(folder: Path, rank: int) -> dict[str, Any]:
    """A rank that the saving run did not have gets rank 0's, without its random state."""
    path = folder / f"rank{rank}.pt"
    if rank and not path.exists():
        state = load_own(folder, 0)
        state["loop"].pop("random", None)
        return state
    return dict(torch.load(path, map_location="cpu", weights_only=True))


def _planner() -> dcp.SavePlanner:
    # By default any rank may write a buffer, and DDP goes on from rank 0's.
    return dcp.DefaultSavePlanner(dedup_save_to_lowest_rank=True)


def _shared(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    return {"model": _held(model), "optimizer": _optimizer_state(model, optimizer, shared=True)}


def _held(model: nn.Module) -> dict[str, Any]:
    """A pipeline's stage has no elements of the other stages' weights."""
    entries = model.state_dict().items()
    return {name: x for name, x in entries if not isinstance(x, Tensor) or x.numel()}


def _optimized(model: nn.Module, optimizer: Optimizer) -> Iterator[tuple[str, Tensor]]:
    names = {id(weight): name for name, weight in model.named_parameters()}
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    for number, weight in enumerate(weights):
        yield names.get(id(weight), f"parameter {number}"), weight


def _optimizer_state(model: nn.Module, optimizer: Optimizer, *, shared: bool) -> dict[str, Any]:
    by_weight = {}
    for name, weight in _optimized(model, optimizer):
        state = optimizer.state.get(weight, {})
        chosen = {key: value for key, value in state.items() if _is_shared(value, weight) == shared}
        if chosen:
            by_weight[name] = chosen
    return by_weight


def _is_shared(value: object, weight: Tensor) -> bool:
    """Whether `_empty` can make a tensor to load it into."""
    if not isinstance(value, Tensor) or value.is_sparse:
        return False
    if isinstance(value, DTensor) and isinstance(weight, DTensor):
        return value.shape == weight.shape and value.placements == weight.placements
    return not (isinstance(weight, DTensor) and value.shape == weight.shape)


def _empty(shape: torch.Size, dtype: torch.dtype, weight: Tensor) -> Tensor:
    if shape and shape == weight.shape:
        return torch.empty_like(weight, dtype=dtype)
    return torch.empty(shape, dtype=dtype)
