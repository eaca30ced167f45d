"""A workload's network and loss as one module, which is what every engine is given."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from epochbench.accelerator import torch_private
from epochbench.accelerator.transfer import map_tensors
from epochbench.engines import tp_plan
from epochbench.engines.building import meta, optimizers
from epochbench.engines.building.blocks import default_blocks, shorten
from epochbench.errors import InputError
from epochbench.plan.case import Case
from epochbench.plan.precision import NUMERICS
from epochbench.workload import Workload

AUTOCAST_DTYPES: dict[str, torch.dtype] = {
    precision: getattr(torch, numerics.dtype_name)
    for precision, numerics in NUMERICS.items()
    if numerics.dtype_name
}


class Objective(nn.Module):
    """Maps a batch to its loss.

    With the loss inside `forward`, it may call the network twice or reach into its parts, and the
    engine still sees one pass. With autocast inside, a precision is the same under every engine.
    """

    def __init__(
        self, workload: Workload, case: Case, *, on_meta: bool = False, in_bf16: bool = False
    ) -> None:
        """With `on_meta` the engine calls `materialising`. With `in_bf16` it casts the weights."""
        super().__init__()
        self.network, weights = meta.build(workload)
        self._initialiser = meta.Initialiser(self.network, weights)
        self.zero_grad()  # building it may have taken a backward pass, as pruning does
        self.train()  # from_pretrained leaves a model in eval mode
        self.blocks = list((workload.blocks or default_blocks)(self.network))
        self.all_blocks = len(self.blocks)
        self.block_classes = tuple(sorted({type(block).__name__ for block in self.blocks}))
        if case.fewer_blocks:
            plan = tp_plan.of(self.network, workload) if case.layout.tp_size > 1 else {}
            self.blocks = shorten(self.network, self.blocks, plan, case.layout)
        self.in_bf16 = in_bf16
        self._passes_in_bf16 = in_bf16 or case.numerics.casts_weights
        if case.numerics.casts_weights:
            _cast_weights(self.network)
        # The mean count over a step's passes on all ranks. None leaves the loss unweighted.
        self.tokens_per_pass: Tensor | None = None
        self._workload = workload
        self._evaluate: Callable[[nn.Module, Any], Any] | None = None
        self._device_type = case.device
        self._dtype = None if in_bf16 else AUTOCAST_DTYPES.get(case.precision)
        if case.activation_checkpointing:
            self.checkpoint_blocks()
        if not (on_meta and self.is_on_meta()):
            list(self.materialising())

    def materialising(self) -> Iterator[nn.Module]:
        """Each module, children first, as soon as it has values. An engine then shards it."""
        for module in meta.children_first(self):
            self._initialiser.fill(module)
            if self._passes_in_bf16:
                for name, buffer in torch_private.stored_buffers(module):
                    setattr(module, name, _in_bf16(buffer))
            yield module

    def forward(self, batch: Any, *_: Tensor) -> Any:
        """Further inputs are for an engine's hooks."""
        if self._passes_in_bf16:
            batch = map_tensors(_in_bf16, batch)
        with torch.autocast(self._device_type, self._dtype) if self._dtype else nullcontext():
            if self._evaluate:
                return self._evaluate(self.network, batch)
            # Before the loss, which may take the labels out of the batch.
            tokens = None if self.tokens_per_pass is None else self.tokens(batch)
            loss = _scalar(self._workload.loss(self.network, batch))
        if self._dtype or self._passes_in_bf16:
            loss = loss.float()
        if tokens is None or self.tokens_per_pass is None:
            return loss
        weight = tokens / self.tokens_per_pass.to(loss.device)
        return torch.where(weight > 0, loss * weight, 0)  # a mean over no tokens is NaN

    def alone(self, batch: Any) -> Any:
        """A pass with no engine, from the weights in the type that the engine would pass."""
        if not self.in_bf16:
            return self(batch)
        rounded = {
            name: _in_bf16(weight)
            for name, weight in self.named_parameters()
            if not is_lazy(weight)
        }
        loss = torch.func.functional_call(self, rounded, (batch,))
        for name, weight in self.named_parameters():
            if name in rounded and not weight.requires_grad:
                _keep_edits(weight, rounded[name])
        return loss

    def tokens(self, batch: Any) -> Tensor | int:
        assert self._workload.tokens
        count = self._workload.tokens(batch)
        if isinstance(count, Tensor) and count.numel() == 1:
            return count.reshape(()).long()
        if isinstance(count, Integral):
            return int(count)
        raise InputError(
            f"tokens() returned {_described(count)}. It must return one count for the batch, such "
            "as (labels != -100).sum()."
        )

    def make_optimizer(self, weights: list[nn.Parameter]) -> Optimizer:
        return optimizers.make(self._workload, self.network, weights)

    def begin_evaluation(self) -> None:
        """From now on a pass gives the workload's `evaluate`, with the engine's hooks around it."""
        self.eval()
        self._evaluate = self._workload.evaluate

    def is_on_meta(self) -> bool:
        return any(tensor.is_meta for tensor in (*self.parameters(), *self.buffers()))

    def trainable(self) -> list[nn.Parameter]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def has_batch_norm(self) -> bool:
        return any(isinstance(module, torch_private.BatchNorm) for module in self.modules())

    def has_convolutions(self) -> bool:
        return any(isinstance(module, torch_private.Convolution) for module in self.modules())

    def turn_dropout_off(self) -> None:
        self.eval()  # setting Dropout.p would miss the dropout inside attention
        for module in self.modules():
            if isinstance(module, nn.RNNBase):  # cuDNN refuses their backward in eval mode
                module.dropout = 0.0
                module.train()

    def leave_weights_in_place(self) -> None:
        """For engines that own the weights' memory.

        cuDNN would move a recurrent layer's weights to a buffer of its own, where no later update
        reaches them.
        """
        for module in self.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters = lambda: None  # type: ignore[method-assign]

    def checkpoint_blocks(self) -> None:
        if not self.blocks:
            raise InputError(
                "--activation-checkpointing needs blocks. Set the workload's `blocks`."
            )
        wrapped = {block: torch_private.checkpoint_wrapper(block) for block in self.blocks}
        torch_private.replace_modules(self, wrapped)
        self.blocks = list(wrapped.values())
        for module in self.modules():  # a recomputed block would add to a key-value cache again
            config: Any = getattr(module, "config", None)
            if getattr(config, "use_cache", False):
                config.use_cache = False


def _in_bf16(tensor: Tensor) -> Tensor:
    return tensor.bfloat16() if tensor.is_floating_point() else tensor


def _cast_weights(network: nn.Module) -> None:
    """peft's adapters stay in fp32, as peft keeps them beside a model in bf16."""
    adapters = {
        weight
        for layer in network.modules()
        for name in getattr(layer, "adapter_layer_names", ())
        for weight in getattr(layer, name).parameters()
    }
    for weight in network.parameters():
        if weight not in adapters:
            weight.data = _in_bf16(weight.data)


@torch.no_grad()
def _keep_edits(weight: Tensor, rounded: Tensor) -> None:
    """A pass may edit a frozen weight, as a teacher's. It then edited the rounded copy."""
    if not rounded.equal(_in_bf16(weight)):
        weight.copy_(rounded)


def _scalar(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        returned = _described(loss if isinstance(loss, Tensor) else output)
        raise InputError(
            f"loss() returned {returned}. It must return the batch's mean loss as a tensor of one "
            "element, or an output that holds it under 'loss'."
        )
    return loss.reshape(()) if loss.ndim else loss


def _described(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
