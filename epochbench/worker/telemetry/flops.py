"""Counts the floating-point operations that the model needs for one sample."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from epochbench import tasks
from epochbench.accelerator import torch_private
from epochbench.launch.heartbeat import Heartbeat
from epochbench.results.telemetry import Measurement
from epochbench.worker.data.batches import every_tensor
from epochbench.worker.probing import model_and_batches

Shape = Sequence[int]


def count(task: tasks.CountFlops, heartbeat: Heartbeat) -> Measurement:
    # Recomputed activations are work that the model does not need.
    case = task.case.baseline().with_batch(task.case.batch)
    case = case.model_copy(update={"activation_checkpointing": False})
    if task.data.file:  # all samples have one shape, so two do as well as a batch
        case = case.with_batch(min(2, case.micro_batch) * case.grad_accum)
    by_shapes: dict[tuple[Shape, ...], int] = {}
    counts = []
    with model_and_batches(task, case, heartbeat, is_fake=task.on_fake_tensors) as (model, batches):
        model.turn_dropout_off()
        for batch in batches:
            shapes = tuple(tensor.shape for tensor in every_tensor(batch))
            if shapes not in by_shapes:
                with FlopCounterMode(display=False, custom_mapping=UNCOUNTED_BY_TORCH) as counter:
                    model(batch).backward()
                by_shapes[shapes] = counter.get_total_flops()
            counts.append(by_shapes[shapes])
    if not any(counts):
        return Measurement(
            reason="the model has no matrix product, convolution or attention to count"
        )
    return Measurement(value=fmean(counts) / case.micro_batch)


def _recurrent(inputs: Shape, weights: Sequence[Shape]) -> int:
    """Every step of every sequence goes through each weight matrix once."""
    tokens = math.prod(inputs[:-1])
    return 2 * tokens * sum(math.prod(weight) for weight in weights if len(weight) == 2)


def _mkldnn_rnn(inputs: Shape, *rest: Any, **_: Any) -> int:
    return _recurrent(inputs, rest[:2])


def _cudnn_rnn(inputs: Shape, weights: Sequence[Shape], *_: Any, **__: Any) -> int:
    return _recurrent(inputs, weights)


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


_aten = torch.ops.aten
UNCOUNTED_BY_TORCH: dict[Any, Any] = {
    _aten.mkldnn_rnn_layer: _mkldnn_rnn,
    _aten.mkldnn_rnn_layer_backward: lambda *shapes, **_: 2 * _mkldnn_rnn(*shapes),
    torch_private.cudnn_rnn: _cudnn_rnn,
    torch_private.cudnn_rnn_backward: lambda *shapes, **_: 2 * _cudnn_rnn(*shapes),
    torch_private.cpu_attention: _attention,
    # Five matrix products to the forward pass's two, as torch counts the CUDA kernels.
    torch_private.cpu_attention_backward: (lambda _, *shapes, **__: 5 * _attention(*shapes) // 2),
}
