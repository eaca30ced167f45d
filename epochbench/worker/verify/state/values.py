"""Copies, compares and restores plain values: numbers, tensors, generators and containers."""

import copy
import json
import random
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from epochbench.accelerator import host_random
from epochbench.accelerator.torch_private import dense_parts

_SCALARS = bool, int, float, str, type(None), np.number, np.bool_
_SEQUENCES = list, tuple, deque, set
_MAPPINGS = dict, defaultdict, OrderedDict, Counter
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator


class NoValue(Enum):
    ABSENT = "there is no such attribute"
    NOT_PLAIN = "it cannot be copied"


@dataclass(frozen=True)
class TensorCopy:
    on_host: Tensor
    device: torch.device


@dataclass(frozen=True)
class GeneratorCopy:
    generator: Any
    state: bytes


def is_container(value: object) -> bool:
    return type(value) in _SEQUENCES or type(value) in _MAPPINGS


def leaves(value: Any, depth: int = 16) -> Iterator[Any]:
    """A mapping's keys too. The depth is limited, as a container may hold itself."""
    if not (depth and is_container(value)):
        yield value
        return
    for part in value.items() if type(value) in _MAPPINGS else value:
        yield from leaves(part, depth - 1)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """The same containers around changed leaves. A mapping keeps its keys."""
    if type(value) in _MAPPINGS:
        changed = copy.copy(value)
        for key, part in value.items():
            changed[key] = mapped(change, part)
        return changed
    if type(value) is deque:
        return deque((mapped(change, part) for part in value), value.maxlen)
    if type(value) in _SEQUENCES:
        return type(value)(mapped(change, part) for part in value)
    return change(value)


def is_plain(value: object) -> bool:
    return _is_own_generator(value) or all(map(_is_plain_leaf, leaves(value)))


def _is_plain_leaf(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind in "biuf"
    if type(leaf) is Tensor:
        return _has_values(leaf)
    return isinstance(leaf, (*_SCALARS, torch.device, torch.dtype))


def _has_values(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
        return False
    # A view of a weight has no memory once FSDP has freed the weight.
    is_dense = tensor.layout == torch.strided and tensor.numel() > 0
    return not is_dense or tensor.untyped_storage().nbytes() > 0


def _is_own_generator(value: object) -> bool:
    return type(value) in _GENERATORS and not host_random.is_global(value)


def copied(value: Any) -> Any:
    """Of a plain value, or of a parameter."""
    if type(value) in _GENERATORS:
        return GeneratorCopy(copy.deepcopy(value), _state_of(value))
    return mapped(_copied_leaf, value)


def _copied_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return TensorCopy(leaf.detach().to("cpu", copy=True), leaf.device)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        state: object = generator.getstate()
    elif isinstance(generator, np.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.bit_generator.state
    return json.dumps(state, default=np.ndarray.tolist).encode()


def digest(value: Any) -> int:
    """Equal for equal values, in any process. It takes a value or its copy."""
    total = 0
    for leaf in leaves(value):
        for part in _bytes_of(leaf):
            total = zlib.crc32(part, total)
    return total


def _bytes_of(leaf: Any) -> Iterator[Any]:
    tensor = as_tensor(leaf) if isinstance(leaf, Tensor | TensorCopy | np.ndarray) else None
    if tensor is not None:
        yield f"{tensor.dtype}{tuple(tensor.shape)}".encode()
        for part in dense_parts(tensor):
            flat = part.new_empty(part.numel(), device="cpu").copy_(part.reshape(-1))
            yield flat.view(torch.uint8).numpy()
    elif isinstance(leaf, GeneratorCopy):
        yield leaf.state
    elif type(leaf) in _GENERATORS:
        yield _state_of(leaf)
    elif isinstance(leaf, torch.device):
        yield leaf.type.encode()  # each rank has another index
    else:
        yield f"{leaf!a},".encode()


def as_tensor(leaf: Any) -> Tensor | None:
    """None for a leaf that holds no numbers."""
    if isinstance(leaf, TensorCopy):
        return leaf.on_host
    if isinstance(leaf, Tensor):
        return leaf.detach()
    if isinstance(leaf, np.ndarray | np.number | np.bool_):
        return torch.from_numpy(np.array(leaf))
    if isinstance(leaf, int) and abs(leaf) < 2**63:
        return torch.tensor(leaf)
    if isinstance(leaf, int | float):
        return torch.tensor(float(leaf), dtype=torch.float64)
    return None


def tensors(value: Any) -> list[Tensor]:
    return [tensor for tensor in map(as_tensor, leaves(value)) if tensor is not None]


def size_bytes(value: Any) -> int:
    arrays = (leaf for leaf in leaves(value) if isinstance(leaf, Tensor | TensorCopy | np.ndarray))
    return sum(part.nbytes for tensor in tensors(list(arrays)) for part in dense_parts(tensor))


def put_in_place(current: Any, kept: Any) -> bool:
    """So that other references to `current` see the value too. Returns whether that worked."""
    if isinstance(kept, GeneratorCopy) and type(current) is type(kept.generator):
        _set_generator(current, kept.generator)
    elif isinstance(kept, TensorCopy) and _can_hold(current, kept.on_host):
        current.data = kept.on_host.to(current.device, copy=True)  # its shape may have changed
    elif isinstance(kept, np.ndarray) and isinstance(current, np.ndarray):
        if current.shape != kept.shape or not current.flags.writeable:
            return False
        current[...] = kept
    elif is_container(kept) and type(current) is type(kept) and type(kept) is not tuple:
        current.clear()
        if isinstance(current, list | deque):
            current.extend(revived(kept))
        else:
            current.update(revived(kept))
    else:
        return False
    return True


def _can_hold(current: object, values: Tensor) -> bool:
    if type(current) not in (Tensor, nn.Parameter):
        return False
    assert isinstance(current, Tensor)
    return current.is_leaf and current.layout == values.layout == torch.strided


def _set_generator(generator: Any, source: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(source.getstate())
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = source.bit_generator.state
    else:
        generator.set_state(source.get_state())


def seeded(kept: GeneratorCopy) -> GeneratorCopy:
    """A generator of the same kind, in a state that is the same in every process."""
    generator = copy.deepcopy(kept.generator)
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(0).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(0)
    else:
        generator.seed(0)
    return GeneratorCopy(generator, _state_of(generator))


def revived(kept: Any) -> Any:
    """A new value from its copy."""

    def revive(leaf: Any) -> Any:
        if isinstance(leaf, TensorCopy):
            return leaf.on_host.to(leaf.device, copy=True)
        if isinstance(leaf, GeneratorCopy):
            return copy.deepcopy(leaf.generator)
        return _copied_leaf(leaf)

    return mapped(revive, kept)
