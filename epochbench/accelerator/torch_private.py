"""Our use of torch's private parts. Tested from torch 2.9."""

from collections.abc import Mapping
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

__all__ = ["BatchNorm", "Convolution", "TorchDispatchMode", "checkpoint_wrapper"]
__all__ += ["LoaderIterator", "tree_leaves", "tree_map_only"]

LAZY_IMPORTS = "torch._dynamo", "torch.utils.serialization.config"  # slow, and at first use

builtin_linear = torch._C._nn.linear
cudnn_rnn, cudnn_rnn_backward = torch.ops.aten._cudnn_rnn, torch.ops.aten._cudnn_rnn_backward
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def set_default_timeout(timeout: timedelta) -> None:
    """For the process groups that engines make without one of their own."""
    dist.distributed_c10d.default_pg_nccl_timeout = timeout
    dist.distributed_c10d.default_pg_timeout = timeout


def replace_modules(root: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """In every place where they are used, which `named_children` does not list."""
    for parent in list(root.modules()):
        for name, child in parent._modules.items():
            if child is not None and child in replacements:
                parent._modules[name] = replacements[child]


def initialise(module: nn.Module) -> None:
    """By each module's own method, children first. A transformers model has one for them all."""
    for child in module.children():
        initialise(child)
    getattr(module, "reset_parameters", getattr(module, "_reset_parameters", lambda: None))()
    if init_weights := getattr(module, "_init_weights", None):
        module.apply(init_weights)


def whole(tensor: Tensor) -> Tensor:
    """All ranks call this together."""
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def is_flat_parameter(weight: Tensor) -> bool:
    """Whether the older FSDP has flattened it."""
    return hasattr(weight, "_fsdp_flattened") or hasattr(weight, "_is_flat_param")


def is_pickling(keywords: Mapping[str, object]) -> bool:
    """Whether a call of torch.save is the one that pickles a tensor."""
    return keywords.get("_use_new_zipfile_serialization") is False


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    match tensor.layout:
        case torch.sparse_coo:
            return tensor._indices(), tensor._values()
        case torch.sparse_csr | torch.sparse_bsr:
            return tensor.crow_indices(), tensor.col_indices(), tensor.values()
        case torch.sparse_csc | torch.sparse_bsc:
            return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return (tensor,)
