"""Writes a script's batches and tensors to a file, and reads them back in another process.

A value becomes a JSON tree that points to raw bytes. Nothing is unpickled: reading imports no
module and calls no constructor. An object is made empty, from a class that is already imported.
"""

import hashlib
import json
import sys
from collections import UserDict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from functools import reduce
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Tree = Any  # JSON

_PLAIN = type(None), bool, int, float, str
_NOT_DATA = type, ModuleType, FunctionType, MethodType, nn.Module
_DEEPEST = 8


class Tape:
    """Equal tensors are written once. With no file, nothing is written."""

    def __init__(self, file: Path | None) -> None:
        self.size_bytes = 0
        self.problem: str | None = None  # raising on one rank would leave the others waiting
        self._file = file
        self._offsets: dict[str, int] = {}

    def put(self, value: Any, depth: int = _DEEPEST) -> Tree:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, Tensor):
            return self._put_tensor(value)
        if isinstance(value, Enum):
            return {"kind": "enum", "class": _name_of(value), "name": value.name}
        if isinstance(value, bytes):
            return {"kind": "bytes", "hex": value.hex()}
        if hasattr(value, "__array_interface__"):  # an image too
            return self._put_array(value)
        if not depth or isinstance(value, _NOT_DATA):
            return None
        kind, items = "object", []
        if isinstance(value, dict):
            kind, items = "dict", [part for pair in value.items() for part in pair]
        elif isinstance(value, list | tuple):
            kind, items = "list" if isinstance(value, list) else "tuple", list(value)
        elif isinstance(value, UserDict):  # a tokenizer's, whose other fields are compiled objects
            fields = dict.fromkeys(vars(value)) | {"data": self.put(value.data, depth - 1)}
            return {"kind": kind, "class": _name_of(value), "items": [], "fields": fields}
        return {
            "kind": kind,
            "class": _name_of(value),
            "items": [self.put(item, depth - 1) for item in items],
            "fields": {name: self.put(field, depth - 1) for name, field in _fields_of(value)},
        }

    def _put_tensor(self, tensor: Tensor) -> Tree:
        if tensor.is_nested or tensor.is_meta:
            return None
        dense = tensor.detach().as_subclass(Tensor).to_dense().cpu().resolve_conj()
        flat = dense.reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        return {
            "kind": "tensor",
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": list(tensor.shape),
            "on_host": tensor.is_cpu,
            "is_sparse": tensor.is_sparse,
            **self._write(flat.view(torch.uint8).numpy()),
        }

    def _put_array(self, value: Any) -> Tree:
        array = np.asarray(value)
        if array.dtype.hasobject:
            return self.put(array.tolist())
        raw = np.frombuffer(array.tobytes(), np.uint8)
        form = {"dtype": array.dtype.str, "shape": list(array.shape)}
        return {"kind": "array", **form, **self._write(raw)}

    def _write(self, raw: np.ndarray[Any, Any]) -> dict[str, Any]:
        digest = hashlib.sha256(raw.data).hexdigest()[:16]
        if self._file is None:
            return {"digest": digest}
        if digest not in self._offsets:
            self._offsets[digest] = self.size_bytes
            self.size_bytes += raw.size
            try:
                with self._file.open("ab") as file:
                    file.write(raw.data)
            except OSError as error:
                self.problem = error.strerror
        place = {"file": self._file.name, "offset": self._offsets[digest], "size": raw.size}
        return {"digest": digest, **place}


class UnjoinableError(Exception):
    """The batches do not have one row for each sample in every tensor."""


class Player:
    """Reads the tapes in one folder. Each read gives a new copy."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder = folder
        self._device = device

    def get(self, tree: Tree) -> Any:
        if not isinstance(tree, dict):
            return tree
        match tree["kind"]:
            case "tensor":
                return self._get_tensor(tree)
            case "array":
                return self._read(tree).view(tree["dtype"]).reshape(tree["shape"])[()]
            case "bytes":
                return bytes.fromhex(tree["hex"])
            case "enum":
                return _class_named(tree["class"])[tree["name"]]
        fields = {name: self.get(field) for name, field in tree["fields"].items()}
        return _build(tree, [self.get(item) for item in tree["items"]], fields)

    def join(self, trees: Sequence[Tree], counts: Sequence[int]) -> Any:
        """One batch of several, which have these numbers of samples."""
        first = trees[0]
        if not isinstance(first, dict) or first["kind"] in ("bytes", "enum"):
            if any(tree != first for tree in trees):
                raise UnjoinableError
            return self.get(first)
        if first["kind"] in ("tensor", "array"):
            shapes = [[count, *first["shape"][1:]] for count in counts]
            if [tree["shape"] for tree in trees] != shapes:
                raise UnjoinableError
            parts = [self.get(tree) for tree in trees]
            return torch.cat(parts) if first["kind"] == "tensor" else np.concatenate(parts)
        lengths = [len(tree["items"]) for tree in trees]
        is_flat = not any(isinstance(item, dict) for item in first["items"])
        if is_flat and lengths == list(counts) and first["kind"] != "dict":  # of names or texts
            return _build(first, [item for tree in trees for item in tree["items"]], {})
        if len(set(lengths)) > 1:
            raise UnjoinableError
        columns = zip(*(tree["items"] for tree in trees), strict=True)
        fields = {
            name: self.join([tree["fields"].get(name) for tree in trees], counts)
            for name in first["fields"]
        }
        return _build(first, [self.join(column, counts) for column in columns], fields)

    def _get_tensor(self, tree: Tree) -> Tensor:
        tensor = torch.empty(tree["shape"], dtype=getattr(torch, tree["dtype"]), device="cpu")
        if tensor.numel():
            tensor.view(-1).view(torch.uint8).copy_(torch.from_numpy(self._read(tree)))
        tensor = tensor.to_sparse() if tree["is_sparse"] else tensor
        return tensor if tree["on_host"] else tensor.to(self._device)

    def _read(self, tree: Tree) -> np.ndarray[Any, Any]:
        file = self._folder / Path(tree["file"]).name
        return np.fromfile(file, np.uint8, count=tree["size"], offset=tree["offset"])


def digest(value: Any) -> str:
    return digest_of_tree(Tape(None).put(value))


def digest_of_tree(tree: Tree) -> str:
    """The same for equal values, on whichever tape they are."""
    return hashlib.sha256(json.dumps(list(_contents(tree))).encode()).hexdigest()[:16]


def _contents(tree: Tree) -> Iterator[Any]:
    if not isinstance(tree, dict):
        yield tree
    elif "digest" in tree:
        yield tree["digest"], tree["shape"]
    elif "items" in tree:
        for part in (*tree["items"], *tree["fields"].values()):
            yield from _contents(part)
    else:
        yield tree


def _fields_of(value: object) -> Iterator[tuple[str, Any]]:
    yield from getattr(value, "__dict__", {}).items()
    for kind in type(value).__mro__:
        for name in vars(kind).get("__slots__", ()):
            if not name.startswith("__") and hasattr(value, name):
                yield name, getattr(value, name)


def _name_of(value: object) -> list[str]:
    return [type(value).__module__, type(value).__qualname__]


def _class_named(name: list[str]) -> Any:
    module, path = name
    with suppress(KeyError, AttributeError):
        found: object = reduce(getattr, path.split("."), sys.modules[module])
        if isinstance(found, type):
            return found
    # One that a function defines can be reached only from its base.
    bases: list[type] = [object]
    while bases:
        kind = bases.pop()
        if [kind.__module__, kind.__qualname__] == name:
            return kind
        bases += type.__subclasses__(kind)
    raise LookupError(f"a batch holds a {path}, which is not defined at 1x1")


def _build(tree: Tree, items: list[Any], fields: dict[str, Any]) -> Any:
    kind = _class_named(tree["class"])
    value: Any
    if kind is torch.Size:
        return torch.Size(items)
    if tree["kind"] == "tuple":
        value = tuple.__new__(kind, items)
    elif tree["kind"] == "list":
        value = list.__new__(kind)
        list.extend(value, items)
    elif tree["kind"] == "dict":
        value = dict.__new__(kind)
        for key, item in zip(items[::2], items[1::2], strict=True):
            value[key] = item
    else:
        try:
            value = object.__new__(kind)
        except TypeError:  # it is compiled, and so had no fields to record
            return None
    for name, field in fields.items():
        object.__setattr__(value, name, field)
    return value
