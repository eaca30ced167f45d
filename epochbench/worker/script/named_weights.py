"""A script's weights and buffers by name, as its optimizers hold them without one.

The names leave out every wrapper, so they are the same at any number of ranks.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from epochbench.accelerator.torch_private import CHECKPOINT_WRAPPER, WRAPPERS, local, whole
from epochbench.worker.script.events import Update

_LEFT_OUT = {*WRAPPERS, CHECKPOINT_WRAPPER}


class Names(dict[int, str]):
    """By a weight's id. With several models, each name ends with its model's number."""

    def __init__(self, models: list[nn.Module]) -> None:
        self.weights: dict[str, Tensor] = {}  # of the models, trained or not
        self._models = models
        self._unnamed = 0
        for number, model in enumerate(models, start=1):
            for name, weight in model.named_parameters():
                if id(weight) not in self and not is_lazy(weight):
                    self[id(weight)] = plain(name, number)
                    self.weights[self[id(weight)]] = weight

    def __missing__(self, key: int) -> str:
        self._unnamed += 1
        return self.setdefault(key, f"parameter {self._unnamed}")

    def buffers(self) -> Iterator[tuple[str, nn.Module, Tensor]]:
        """Each with its module. They are looked up anew, as a module may replace one."""
        for number, model in enumerate(self._models, start=1):
            for prefix, module in model.named_modules():
                for name, buffer in module.named_buffers(prefix, recurse=False):
                    if not (is_lazy(buffer) or isinstance(buffer, DTensor)):
                        yield plain(name, number), module, buffer


def plain(name: str, model: int) -> str:
    bare = ".".join(part for part in name.split(".") if part not in _LEFT_OUT)
    return bare if model == 1 else f"{bare} of model {model}"


def replicated_weights(update: Update, names: Names) -> Iterator[tuple[str, Tensor]]:
    for weight in update.weights:
        if not update.is_partitioned(weight):
            yield names[id(weight)], whole(weight)


def read(weight: Tensor) -> Tensor:
    """The whole of it. All ranks call this together."""
    with _gathered(weight):
        return whole(weight)


def write(weight: Tensor, value: Tensor) -> None:
    """On a single rank, whose shard is the whole. Autograd does not notice."""
    with _gathered(weight, is_changed=True), torch.no_grad():
        own = local(weight).data
        own.copy_(value.view(own.shape))


def own_part(weight: Tensor) -> Tensor:
    return local(getattr(weight, "ds_tensor", weight)).detach()


def _gathered(weight: Tensor, *, is_changed: bool = False) -> AbstractContextManager[None]:
    if not hasattr(weight, "ds_id"):
        return nullcontext()
    import deepspeed

    context: AbstractContextManager[None]
    context = deepspeed.zero.GatheredParameters(weight, modifier_rank=0 if is_changed else None)
    return context
