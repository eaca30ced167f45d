"""A network's blocks: the parts that are sharded and checkpointed one by one."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping

from torch import nn

# What torch.compile and checkpointing put into a parameter's name.
_WRAPPERS = "_orig_mod.", "_checkpoint_wrapped_module."
_KEPT_BLOCKS = 2  # so that one block's gradient still passes through another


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
    network: nn.Module, blocks: list[nn.Module], tp_plan: Mapping[str, object], stages: int = 1
) -> list[nn.Module]:
    """Removes all but the first two of each run of like blocks. Returns those that remain.

    Like blocks have the same layers and shapes, and the plan splits them in the same way.
    A pipeline keeps one for each of its stages, if those are more.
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
                for name, _ in list(alike)[max(_KEPT_BLOCKS, stages) :]:
                    delattr(parent, name)  # unlike `del`, this renumbers no other block
    remaining = set(network.modules())
    return [block for block in blocks if block in remaining]
