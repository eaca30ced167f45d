"""The floating-point operations of one operator."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from epochbench.accelerator import torch_private
from epochbench.worker.telemetry.flops import UNCOUNTED_BY_TORCH

ATTENTION = torch_private.cpu_attention, torch_private.cpu_attention_backward


def flops(operator: Any, args: Any, kwargs: Any, outputs: Any) -> float:
    """0 unless it is a matrix product, a convolution, attention or a recurrent layer."""
    packet = operator.overloadpacket
    if packet is torch_private.grouped_mm:  # each row goes through one expert
        left, right = args[:2]
        return 2 * math.prod(left.shape) * int(right.size(-1))
    if packet in UNCOUNTED_BY_TORCH:
        shapes = torch_private.tree_map_only(Tensor, torch.Tensor.size, args)
        return float(UNCOUNTED_BY_TORCH[packet](*shapes))
    if packet in flop_registry:
        return float(flop_registry[packet](*args, **kwargs, out_val=outputs))
    return 0
