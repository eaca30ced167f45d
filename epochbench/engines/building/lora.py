"""LoRA adapters on a transformers decoder, also while its weights are on the meta device."""

from collections.abc import Callable
from typing import Any

import peft
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from epochbench.engines.building import meta
from epochbench.errors import InputError

_ADAPTER = "default"
_ALPHA_PER_RANK = 2


def adapted(model: Callable[[], nn.Module], rank: int) -> Callable[[], nn.Module]:
    """A workload's `model`, frozen and with adapters. An engine can still shard it as it loads."""
    if not isinstance(model, meta.OnMeta):
        return lambda: add_adapters(model(), rank)
    build, read = model.build, model.weights

    def read_frozen(name: str) -> Tensor | None:
        """peft moves a projection's own weights into its `base_layer`."""
        return read(name.replace(".base_layer.", ".")) if read else None

    return meta.OnMeta(lambda: add_adapters(build(), rank), read and read_frozen)


def add_adapters(network: Any, rank: int) -> nn.Module:
    """The network keeps its class, so a strategy still finds its blocks and its plans."""
    projections = _attention_projections(network)
    if not projections:
        raise InputError(
            f"--lora puts adapters on the attention, and {type(network).__name__} has none. "
            "Add your own in a model file, as examples/lora.py does."
        )
    config = peft.LoraConfig(
        r=rank,
        lora_alpha=_ALPHA_PER_RANK * rank,
        target_modules=list(projections),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in projections.values()),
    )
    peft.inject_adapter_in_model(config, network, _ADAPTER)
    if not meta.is_outlining():
        for layer in network.modules():
            if isinstance(layer, LoraLayer):
                _initialise(layer)
    made: nn.Module = network
    return made


def _attention_projections(network: Any) -> dict[str, nn.Module]:
    """Architectures name their projections differently, but all call the parent an attention."""
    decoder = network.get_decoder()  # not a vision tower, which text never reaches
    attentions = [module for module in decoder.modules() if "Attention" in type(module).__name__]
    inside = {layer for attention in attentions for layer in attention.modules()}
    return {
        name: layer
        for name, layer in network.named_modules()
        if layer in inside and isinstance(layer, nn.Linear | Conv1D)
    }


def _initialise(layer: LoraLayer) -> None:
    """Left on the meta device, B would get the model's random start in place of peft's zeros."""
    layer.lora_A.to_empty(device="cpu")
    layer.lora_B.to_empty(device="cpu")
    layer.reset_lora_parameters(_ADAPTER, init_lora_weights=True)
