"""One forward pass before the engine is set up. It shows what the workload does, and is undone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from epochbench.accelerator import host_memory, torch_private
from epochbench.engines.objective import Objective
from epochbench.worker.verify.passes import plain_name


@dataclass(frozen=True)
class FirstPass:
    loss: float
    activation_bytes: int
    edited_weights: frozenset[str]  # by the pass itself, as a teacher's are
    communicates: bool
    sends_floats: bool  # several at once, as features are, and not only a count or a loss
    asks_world_size: bool


def take(model: Objective, batch: Any) -> FirstPass:
    """Leaves the weights as they were, but for those of lazy modules."""
    bytes_before = host_memory.anonymous_bytes()
    with torch_private.watching_world_size() as world_size, _Watch(model) as watch:
        loss = model.alone(batch)
    activation_bytes = max(0, host_memory.anonymous_bytes() - bytes_before)
    return FirstPass(
        loss=loss.item(),
        activation_bytes=activation_bytes,
        edited_weights=frozenset(watch.undo_edits()),
        communicates=watch.saw_collective,
        sends_floats=watch.saw_floats,
        asks_world_size=world_size.called,
    )


class _Watch(torch_private.TorchDispatchMode):
    """Sees collectives, and edits of weights. One through `.data` leaves no other trace."""

    def __init__(self, model: Objective) -> None:
        super().__init__()
        self.saw_collective = self.saw_floats = False
        named = ((plain_name(name), weight) for name, weight in model.named_parameters())
        self._weights = {name: weight for name, weight in named if not is_lazy(weight)}
        self._data = {name: weight.data for name, weight in self._weights.items()}
        self._names = {_address(weight): name for name, weight in self._weights.items()}
        self._originals: dict[str, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            written = [x for x in torch_private.tree_leaves(args) if isinstance(x, Tensor)]
            self.saw_collective = True
            self.saw_floats |= any(x.is_floating_point() and x.numel() > 1 for x in written)
        else:
            written = torch_private.written_by(func, args, kwargs)
        for name in map(self._names.get, map(_address, written)):
            if name and name not in self._originals:
                self._originals[name] = self._data[name].to("cpu", copy=True)
        return func(*args, **kwargs)

    def undo_edits(self) -> list[str]:
        """Returns the names of the weights that were edited."""
        for name, original in self._originals.items():
            self._data[name].copy_(original)
        replaced = [n for n, w in self._weights.items() if _address(w) != _address(self._data[n])]
        for name in replaced:
            if self._weights[name].equal(self._data[name]):  # only moved, as cuDNN's RNNs do
                continue
            self._weights[name].data = self._originals[name] = self._data[name]
        return list(self._originals)


def _address(tensor: Tensor) -> int:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)
