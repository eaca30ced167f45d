"""Lists the tensors in a checkpoint's files without reading their values, and reads them."""

import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from epochbench import files, text
from epochbench.errors import InputError

# What DDP, torch.compile, Fabric, FSDP and activation checkpointing put into a state dict's names.
_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))_(?:orig_mod|(?:forward|fsdp_wrapped|checkpoint_wrapped)_module)\."
)
_DDP = re.compile(r"^(?:module\.)+")
_TENSORS_COMPARED = 16
_PLAIN_FLOATS = {"F16", "BF16", "F32", "F64", "float16", "bfloat16", "float32", "float64"}


@dataclass(frozen=True)
class Stored:
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str  # as its file spells it

    @property
    def is_plain_float(self) -> bool:
        return self.dtype in _PLAIN_FLOATS

    @property
    def can_stream(self) -> bool:
        return _is_safetensors(self.path)

    def read(self) -> Tensor:
        if not self.can_stream:
            return _unpickled(self.path)[self.key]
        with safe_open(self.path, "pt") as file:  # anew, or its pages would stay
            tensor: Tensor = file.get_tensor(self.key)
        return tensor


def listed(paths: Sequence[Path], how_to_get: str) -> dict[str, Stored]:
    """By their names without wrappers."""
    found: dict[str, Stored] = {}
    for path in paths:
        for stored in _in_file(path, how_to_get):
            name = _DDP.sub("", _WRAPPERS.sub("", stored.key))
            first = found.setdefault(name, stored)
            if first != stored:
                raise InputError(
                    f"{name} is stored twice: as {first.key} in {first.path}, and as {stored.key} "
                    f"in {path.name}. These may be parts of two checkpoints. Save the model again."
                )
    return found


def read_all(tensors: Mapping[str, Stored]) -> dict[str, Tensor]:
    names_in: defaultdict[Path, list[str]] = defaultdict(list)
    for name, stored in tensors.items():
        names_in[stored.path].append(name)
    state: dict[str, Tensor] = {}
    for path, names in names_in.items():
        content = load_file(path) if _is_safetensors(path) else _unpickled(path)
        state |= {name: content[tensors[name].key] for name in names}
    return state


def agree(first: Mapping[str, Stored], second: Mapping[str, Stored]) -> bool:
    """Whether two sets have the same values, by a sample of the tensors that both hold."""
    shared = sorted(first.keys() & second.keys())
    sample = shared[:: max(1, len(shared) // _TENSORS_COMPARED)]
    others = read_all({name: second[name] for name in sample})
    return all(_are_same(first[name].read(), others[name]) for name in sample)


def _are_same(first: Tensor, second: Tensor) -> bool:
    """One may have been saved in half precision."""
    if first.shape != second.shape:
        return False
    narrower = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
    return first.to(narrower).equal(second.to(narrower))


def _in_file(path: Path, how_to_get: str) -> Iterator[Stored]:
    if not _is_safetensors(path):
        for key, tensor in _unpickled(path, how_to_get).items():
            yield Stored(path, key, tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
        return
    try:
        with files.reading(path), safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                header = file.get_slice(key)
                yield Stored(path, key, tuple(header.get_shape()), header.get_dtype())
    except SafetensorError as error:
        raise _damaged(path, f"is cut short or damaged ({error})", how_to_get) from None


def _unpickled(path: Path, how_to_get: str = "") -> dict[str, Tensor]:
    try:
        content: Any = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except MemoryError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        how = "is cut short, is damaged, or holds objects other than tensors"
        raise _damaged(path, f"{how} ({type(error).__name__})", how_to_get) from None
    entries = content.items() if isinstance(content, Mapping) else [("its content", content)]
    for key, value in entries:
        if not (isinstance(key, str) and isinstance(value, Tensor)) or value.is_meta:
            raise InputError(
                f"{path} is not a model's state dict: {text.plain(str(key))} is not a tensor with "
                "values. Save the model with save_pretrained."
            )
    return dict(entries)


def _damaged(path: Path, how: str, how_to_get: str) -> InputError:
    """The Hugging Face cache links to its files, and downloads none that it still has."""
    first = f"Move {path.resolve()} away, which it links to. " if path.is_symlink() else ""
    return InputError(f"{path} {how}. {first}{how_to_get}")


def _is_safetensors(path: Path) -> bool:
    return path.suffix == ".safetensors"
