"""Our use of torch's private parts. Tested from torch 2.9."""

import hmac
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import DTensor
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.optim.optimizer import (
    Optimizer,
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data._utils.fetch import _MapDatasetFetcher as Fetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

__all__ = ["BatchNorm", "Convolution", "TorchDispatchMode", "checkpoint_wrapper"]
__all__ += ["Fetcher", "LoaderIterator", "tree_leaves", "tree_map_only"]

NEEDS_VALUES = DataDependentOutputException, DynamicOutputShapeException  # of fake tensors

# What DDP, Fabric, torch.compile and the older FSDP put into a parameter's name.
WRAPPERS = {"module", "_forward_module", "_original_module", "_orig_mod", "_fsdp_wrapped_module"}
COMPILED, CHECKPOINT_WRAPPER = "_orig_mod", "_checkpoint_wrapped_module"

LAZY_IMPORTS = "torch._dynamo", "torch.utils.serialization.config"  # slow, and at first use

# Frames of a stack, by their file inside torch and their function.
MODULE_CALL = "nn/modules/module.py", "_call_impl"
COMPILED_CALL = "_dynamo/eval_frame.py", "compile_wrapper"
FUNCTIONAL_COLLECTIVES = "distributed/_functional_collectives.py"
COLLECTIVE_INTERFACE = "/distributed_c10d.py", "/c10d_logger.py"  # such as dist.all_reduce

_COLLECTIVE = re.compile(r"_?(all|reduce|gather|scatter|broadcast|send|recv|\w*barrier)\w*")
_SIGNATURE_BYTES = 32  # of SHA-256

builtin_linear = torch._C._nn.linear
cudnn_rnn, cudnn_rnn_backward = torch.ops.aten._cudnn_rnn, torch.ops.aten._cudnn_rnn_backward
grouped_mm = torch.ops.aten._grouped_mm
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def set_default_timeout(timeout: timedelta) -> None:
    """For the process groups that engines make without one of their own."""
    dist.distributed_c10d.default_pg_nccl_timeout = timeout
    dist.distributed_c10d.default_pg_timeout = timeout


def collectives() -> list[tuple[Any, str]]:
    """The owner and name of each function through which Python starts or awaits a collective."""
    starts = filter(_COLLECTIVE.fullmatch, vars(dist.ProcessGroup))
    of_ddp_buffers = dist, "_broadcast_coalesced"
    return [*((dist.ProcessGroup, name) for name in starts), (dist.Work, "wait"), of_ddp_buffers]


def after_gradients(callback: Callable[[], None]) -> None:
    """From within a backward pass. Callbacks run in order, once its last gradient is computed."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def fake_tensors() -> FakeTensorMode:
    """Within it, a tensor has a shape and a type, and neither values nor memory."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def arguments_of(operator: Any, values: Sequence[Any]) -> dict[str, Any]:
    return {
        spec.name: value for spec, value in zip(operator._schema.arguments, values, strict=False)
    }


def written_by(operator: Any, values: Sequence[Any], keywords: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call changes in place."""
    if not operator._schema.is_mutable:
        return []
    given = {**arguments_of(operator, values), **keywords}
    specs = (spec for spec in operator._schema.arguments if spec.alias_info)
    written = [given.get(spec.name) for spec in specs if spec.alias_info.is_write]
    return [tensor for tensor in tree_leaves(written) if isinstance(tensor, Tensor)]


@contextmanager
def watching_world_size() -> Iterator[Mock]:
    """The mock is called whenever `get_world_size` is, under whatever name it was imported."""
    module = dist.distributed_c10d
    with (
        # Every DataLoader asks, and only its DataPipes use the answer.
        patch("torch.utils.data.dataloader._get_distributed_settings", return_value=(1, 0)),
        patch.object(module, "_get_group_size", wraps=module._get_group_size) as mock,
    ):
        yield mock


@contextmanager
def signing_objects(key: bytes) -> Iterator[None]:
    """Within it, torch's collectives of objects unpickle only what a holder of `key` has sent."""
    module: Any = dist.distributed_c10d
    encode, decode = module._object_to_tensor, module._tensor_to_object

    def signature_of(payload: Tensor) -> bytes:
        return hmac.digest(key, payload.cpu().numpy().tobytes(), "sha256")

    def encode_signed(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        payload, size = encode(*arguments, **options)
        signature = payload.new_tensor(list(signature_of(payload)))
        return torch.cat([signature, payload]), size + _SIGNATURE_BYTES

    def decode_signed(message: Tensor, size: Tensor, *arguments: Any, **options: Any) -> Any:
        signature, payload = message[:_SIGNATURE_BYTES], message[_SIGNATURE_BYTES : int(size)]
        if not hmac.compare_digest(bytes(signature.tolist()), signature_of(payload)):
            raise RuntimeError("an object arrived that no rank of this case has signed")
        return decode(payload, len(payload), *arguments, **options)

    with patch.multiple(module, _object_to_tensor=encode_signed, _tensor_to_object=decode_signed):
        yield


def local(tensor: Tensor) -> Tensor:
    """This rank's part, without an operator."""
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def replace_modules(root: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """In every place where they are used, which `named_children` does not list."""
    for parent in list(root.modules()):
        for name, child in parent._modules.items():
            if child is not None and child in replacements:
                parent._modules[name] = replacements[child]


def initialise(lineage: Sequence[nn.Module]) -> None:
    """A module, by its own method and then by those of its parents, which follow it."""
    done = set()
    for depth, module in enumerate(lineage, 1):
        getattr(module, "reset_parameters", getattr(module, "_reset_parameters", lambda: None))()
        # A transformers model has one method for all of its parts, and so has its base model.
        if (method := getattr(type(module), "_init_weights", None)) and method not in done:
            done.add(method)
            for part in lineage[:depth]:
                module._init_weights(part)  # type: ignore[operator]


def stored_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Its own, that a checkpoint holds."""
    own = module.named_buffers(recurse=False)
    return [(name, b) for name, b in own if name not in module._non_persistent_buffers_set]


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


def has_step_hooks(optimizer: Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return any([*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks])


def set_loss_scale(scaler: Any, scale: float) -> None:
    """Of a GradScaler that has been used. Its own `update` would also forget an overflow."""
    if scaler._scale is not None:
        scaler._scale.fill_(scale)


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
