"""The cause and the fix for exceptions that a right workload can get under several engines."""

import traceback
from collections.abc import Iterable

import torch
from torch import nn

from epochbench.engines.building.blocks import unwrapped
from epochbench.engines.building.optimizer_trials import works
from epochbench.engines.objective import Objective
from epochbench.plan.case import Case
from epochbench.plan.hazard import shown
from epochbench.workload import Workload


def is_from_optimizer(error: Exception) -> bool:
    return _passed_through("/torch/optim/optimizer.py", error)


def of_optimizer(error: Exception, name: str, workload: Workload, model: Objective) -> str | None:
    """Each cause is tried on plain tensors first."""
    if not is_from_optimizer(error):
        return None
    if not works(workload, model.network):
        if not works(workload, model.network, closure=True):
            return None
        return (
            f"the optimizer {name} needs a closure, to take passes of its own, and a workload's "
            "step gives it none. Use another optimizer."
        )
    sparse = _sparse_module(model)
    if sparse and not works(workload, model.network, sparse=True):
        return _sparse_gradients(sparse, f"the optimizer {name}")
    if "DTensor" in str(error) or _passed_through("/torch/distributed/tensor/", error):
        return (
            f"the optimizer {name} cannot take sharded weights, though it takes plain ones. Use "
            "one that updates each element on its own, such as AdamW, or ddp."
        )
    return None


def of_sparse_gradients(error: Exception, case: Case, model: Objective) -> str | None:
    sparse = _sparse_module(model)
    if sparse and "sparse" in str(error).lower() and not is_from_optimizer(error):
        return _sparse_gradients(sparse, case.strategy.name)
    return None


def names_of(dtypes: Iterable[torch.dtype]) -> str:
    return " and ".join(sorted({str(dtype).removeprefix("torch.") for dtype in dtypes}))


def _passed_through(path: str, error: Exception) -> bool:
    return any(path in frame.filename for frame in traceback.extract_tb(error.__traceback__))


def _sparse_module(model: Objective) -> str | None:
    for name, module in model.named_modules():
        is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if is_embedding and module.sparse and module.weight.requires_grad:
            return shown(unwrapped(name))
    return None


def _sparse_gradients(module: str, taker: str) -> str:
    return f"{module} has sparse gradients, which {taker} cannot take. Build it with sparse=False."
