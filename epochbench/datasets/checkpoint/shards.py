"""Finds the files of a folder that hold its weights, and requires all of them."""

import os
import re
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from epochbench import files
from epochbench.errors import InputError
from epochbench.record import first_problem

_FORMATS = ("model", "safetensors"), ("pytorch_model", "bin")  # in transformers' order
_OTHER_WEIGHTS = re.compile(r"\.(safetensors|bin|pth?|ckpt|distcp|gguf|h5|msgpack|onnx|npz)\b")
_NOT_WEIGHTS = re.compile(r"training_args\.bin|.*\.json")
_LFS_POINTER = b"version https://git-lfs"


class _Index(BaseModel):
    weight_map: dict[str, str] = Field(min_length=1)


def find(folder: Path, how_to_get: str, *, named: str | None = None) -> list[Path]:
    """Empty only if nothing there looks like weights. `named` is the file that the config names."""
    refuse_adapter(folder)
    if named:
        paths = _indexed(folder / named) if named.endswith(".json") else [folder / named]
    else:
        paths = _usual(folder)
    missing = [path.name for path in paths if not path.is_file()]
    if missing:
        others = f" and {len(missing) - 1} more of its weights' files" if missing[1:] else ""
        raise InputError(f"{folder} lacks {missing[0]}{others}. {how_to_get}")
    for path in paths:
        refuse_pointer(path)
    return paths


def refuse_adapter(folder: Path) -> None:
    if any(folder.glob("adapter_model.*")):
        raise InputError(
            f"{folder} holds a peft adapter, which would be left out. Merge it into its base model "
            "with merge_and_unload(), and save that in a folder of its own."
        )


def refuse_pointer(path: Path) -> None:
    with files.reading(path), path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise InputError(
            f"{path} is a git-lfs pointer, and not the file itself. Run `git lfs install` and "
            "`git lfs pull` in its folder, or download the model with `epochbench fetch hf:NAME`."
        )


def has_weights(folder: Path) -> bool:
    """Of any kind and in any state. An index alone is not weights."""
    return bool(_weight_like(folder))


def _weight_like(folder: Path) -> list[str]:
    with files.reading(folder):
        names = sorted(path.name for path in folder.iterdir())
    return [n for n in names if _OTHER_WEIGHTS.search(n) and not _NOT_WEIGHTS.fullmatch(n)]


def _usual(folder: Path) -> list[Path]:
    present = _weight_like(folder)
    expected: list[Path] = []
    for stem, suffix in _FORMATS:
        paths = _of_format(folder, present, stem, suffix)
        if any(path.name in present for path in paths):
            return paths
        expected = expected or paths  # an index is often downloaded without its format's shards
    if present and not expected:
        raise InputError(
            f"{folder} has {present[0]}, and no model.safetensors or pytorch_model.bin. Save the "
            "model with save_pretrained. For random weights, give a folder with only its config."
        )
    if not expected:
        _refuse_weights_below(folder)
    return expected


def in_second_format(folder: Path) -> list[Path]:
    """The files of pytorch_model.bin, which transformers passes over if there are safetensors."""
    return _of_format(folder, _weight_like(folder), *_FORMATS[1])


def _refuse_weights_below(folder: Path) -> None:
    """Trainer, DeepSpeed and FSDP save into a folder of their own, beside the config."""
    subfolders = (path for path in sorted(folder.iterdir()) if path.is_dir())
    for subfolder in subfolders:
        names = _weight_like(subfolder) if os.access(subfolder, os.R_OK) else []
        if names:
            raise InputError(
                f"{folder} has no weights of its own, but {subfolder.name} in it has {names[0]}. "
                "Name that folder, or gather its weights and save the model with save_pretrained."
            )


def _of_format(folder: Path, present: list[str], stem: str, suffix: str) -> list[Path]:
    whole, index = folder / f"{stem}.{suffix}", folder / f"{stem}.{suffix}.index.json"
    own = [name for name in present if name.startswith(stem) and name.endswith(f".{suffix}")]
    shards = _indexed(index) if index.exists() else _numbered(folder, own)
    if whole.name in present:
        # Saving in one layout leaves the other's files behind, so either may be the stale one.
        if shards and whole not in shards and all(shard.exists() for shard in shards):
            raise ambiguous(folder, whole.name, shards[0].name)
        return [whole]
    if not shards and len(own) > 1:
        raise ambiguous(folder, *own[:2])
    return shards or [folder / name for name in own]


def _indexed(index: Path) -> list[Path]:
    refuse_pointer(index)
    try:
        names = _Index.model_validate_json(files.read_text(index, limit_mib=64)).weight_map.values()
    except ValidationError as error:
        raise InputError(
            f"{index} is damaged ({first_problem(error)[:200]}). Copy or download it again."
        ) from None
    return [index.parent / name for name in sorted(set(names))]


def _numbered(folder: Path, names: list[str]) -> list[Path]:
    """Without an index, a shard's name says which others there must be."""
    matches = filter(None, (re.fullmatch(r"(.*-)(\d+)-of-(\d{1,6})(\.\w+)", n) for n in names))
    sets = {match.group(1, 3, 4): match for match in matches}
    if len(sets) > 1:
        raise ambiguous(folder, *[match[0] for match in sets.values()][:2])
    return [
        folder / f"{start}{number:0{len(match[2])}}-of-{total}{suffix}"
        for (start, total, suffix), match in sets.items()
        for number in range(1, int(total) + 1)
    ]


def ambiguous(folder: Path, one: str, other: str) -> InputError:
    return InputError(
        f"{folder} has two sets of weights, in {one} and in {other}. Move the stale one away."
    )
