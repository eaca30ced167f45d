"""Finds the transformers decoder in a network, and its blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from torch import Tensor, nn
from transformers import PreTrainedModel

from epochbench.errors import InputError

M = TypeVar("M", bound=nn.Module)
Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # a call's arguments, and its keywords

# Outputs that are collected from each block, where a rank has only part of them.
_FROM_EACH_BLOCK = "output_router_logits", "output_hidden_states", "output_attentions"
_NEEDS_WHOLE_BLOCKS = (
    "{option} needs every block's whole output on one rank. Turn it off, or use fsdp or ep"
)


@dataclass(frozen=True)
class Decoder:
    model: Any  # with its head, if it has one
    blocks: list[nn.Module]

    @classmethod
    def of(cls, network: nn.Module) -> Self:
        """For a network that has no `problems`."""
        (model,) = _outermost(network, PreTrainedModel)
        (blocks,) = _outermost(model, nn.ModuleList)
        return cls(model, list(blocks.children()))

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def token_embedding(self) -> nn.Embedding | None:
        """None if it is something more, such as one with an adapter."""
        embedding = self.model.get_input_embeddings()
        return embedding if isinstance(embedding, nn.Embedding) else None

    def refuse_outputs_of_blocks(self) -> None:
        """From now on. `problems` sees them only if the config asks for them."""

        def refuse(_: nn.Module, __: object, keywords: dict[str, Any]) -> None:
            for option in filter(keywords.get, _FROM_EACH_BLOCK):
                raise InputError(_NEEDS_WHOLE_BLOCKS.format(option=option) + ".")

        for module in self.model.modules():
            if isinstance(module, PreTrainedModel):
                module.register_forward_pre_hook(refuse, with_kwargs=True)


def problems(network: nn.Module) -> Iterator[str]:
    """Why the network's blocks cannot be run in parts."""
    models = _outermost(network, PreTrainedModel)
    if len(models) != 1:
        yield f"it needs one transformers decoder, and the model holds {len(models)}. Use fsdp"
        return
    lists = _outermost(models[0], nn.ModuleList)
    if len(lists) != 1:
        name = type(models[0]).__name__
        yield f"it needs one list of blocks, and {name} has {len(lists)}. Use fsdp"
        return
    decoder = Decoder.of(network)
    for option in _FROM_EACH_BLOCK:
        if getattr(decoder.config, option, False):
            yield _NEEDS_WHOLE_BLOCKS.format(option=option)
    if getattr(decoder.config, "layerdrop", 0):
        yield "with layerdrop, ranks would skip different blocks. Set it to 0, or use fsdp"
    if any(getattr(module, "gradient_checkpointing", False) for module in network.modules()):
        yield (
            "the model's own gradient checkpointing would repeat the exchanges between ranks. "
            "Turn it off, and use --activation-checkpointing"
        )


def hidden_states(inputs: Inputs) -> Tensor:
    """Among a block's inputs."""
    arguments, keywords = inputs
    hidden: Tensor = arguments[0] if arguments else keywords["hidden_states"]
    return hidden


def with_hidden_states(inputs: Inputs, hidden: Tensor) -> Inputs:
    arguments, keywords = inputs
    if arguments:
        return (hidden, *arguments[1:]), keywords
    return arguments, keywords | {"hidden_states": hidden}


def _outermost(module: nn.Module, kind: type[M]) -> list[M]:
    if isinstance(module, kind):
        return [module] if list(module.parameters()) else []
    found = (inner for child in module.children() for inner in _outermost(child, kind))
    return list(dict.fromkeys(found))
