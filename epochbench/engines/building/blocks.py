"""A network's blocks: the parts that are sharded and checkpointed one by one."""

import inspect
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from torch import nn

from epochbench.plan.layout import Axes

# What torch.compile and checkpointing put into a parameter's name.
_WRAPPERS = "_orig_mod.", "_checkpoint_wrapped_module."
_KEPT_BLOCKS = 2  # so that one block's gradient still passes through another
_DATA_PARALLEL = Axes()
_IS_POSITION = re.compile(r"(^|_)(idx|index|id|num|number)$")  # as in layer_idx


def unwrapped(name: str) -> str:
    for wrapper in _WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def default_blocks(network: nn.Module) -> list[nn.Module]:
    """The members of the outermost ModuleLists and Sequentials that are safe to shard alone."""
    total_uses = Counter(weight for _, weight in network.named_parameters(remove_duplicate=False))

    def stands_alone(block: nn.Module) -> bool:
        block_uses = Counter(weight for _, weight in block.named_parameters(remove_duplicate=False))
        is_tied = any(total_uses[weight] > uses for weight, uses in block_uses.items())
        # An embedding's weight is often read outside its forward, as an output layer.
        return bool(block_uses) and not is_tied and not isinstance(block, nn.Embedding)

    return [block for block in _members(network) if stands_alone(block)]


def is_experts(module: nn.Module) -> bool:
    """As transformers has them: weights stacked by expert, and (tokens, choices, their weights)."""
    count = getattr(module, "num_experts", None)
    weights = list(module.parameters(recurse=False))
    is_stacked = all(weight.shape[:1] == (count,) for weight in weights)
    has_matrices = any(weight.ndim == 3 for weight in weights)
    is_leaf = len(weights) == len(list(module.parameters()))
    if not (is_stacked and has_matrices and is_leaf):
        return False
    return len(inspect.signature(module.forward).parameters) == 3


def _members(module: nn.Module) -> Iterator[nn.Module]:
    children = list(module.children())
    for child, following in zip(children, [*children[1:], None], strict=False):
        is_member = isinstance(module, nn.ModuleList | nn.Sequential)
        if not is_member or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _members(child)
        # An in-place layer after the block can drop FSDP's hook on the block's output.
        elif not getattr(following, "inplace", False):
            yield child


def shorten(
    network: nn.Module,
    blocks: list[nn.Module],
    tp_plan: Mapping[str, object],
    axes: Axes = _DATA_PARALLEL,
) -> list[nn.Module]:
    """Removes all but the first two of each run of like blocks. Returns those that remain.

    Like blocks have the same layers and shapes, and the plan splits them in the same way.
    A pipeline keeps one for each of its stages, if those are more. Whether a block can run on a
    part of a sequence, or in a stage, also depends on its settings, so one of each is kept then.
    """
    styles = {network.get_submodule(name): style for name, style in tp_plan.items()}

    def kind(child: tuple[str, nn.Module]) -> object:
        _, block = child
        layers = [(type(layer), styles.get(layer)) for layer in block.modules()]
        shapes = [
            (name, weight.shape, weight.requires_grad) for name, weight in block.named_parameters()
        ]
        return (layers, shapes) if block in blocks else child

    for parent in list(network.modules()):
        if isinstance(parent, nn.ModuleList | nn.Sequential):
            weighted = [
                (name, child) for name, child in parent.named_children() if list(child.parameters())
            ]
            for _, alike in itertools.groupby(weighted, kind):
                seen: list[object] = []
                for number, (name, block) in enumerate(list(alike)):
                    settings = _settings(block) if axes.cp_size * axes.pp_size > 1 else None
                    if number >= max(_KEPT_BLOCKS, axes.pp_size) and settings in seen:
                        delattr(parent, name)  # unlike `del`, this renumbers no other block
                    seen.append(settings)
    remaining = set(network.modules())
    return [block for block in blocks if block in remaining]


def _settings(block: nn.Module) -> list[tuple[str, object]]:
    """Such as a window, or whether it has rotary positions. Its own number is not among them."""
    return [
        (name, value)
        for layer in block.modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | str | None) and not _IS_POSITION.search(name)
    ]
