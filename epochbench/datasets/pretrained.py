"""A transformers model's files, in a folder or in the Hugging Face cache."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache

from epochbench.datasets.checkpoint import shards, tensors
from epochbench.datasets.checkpoint.weights import Task, Weights
from epochbench.engines.building.meta import shapes_only
from epochbench.errors import InputError

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
_WEIGHTS = "model*.safetensors", "pytorch_model*.bin"  # the first that it has
_TOKENIZERS = "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"
_TOKENIZER_SETTINGS = (
    "merges.txt", "config.json", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json",
)  # fmt: skip


def find(name: str) -> Path | None:
    if Path(name).is_absolute():
        return Path(name) if Path(name, "config.json").is_file() else None
    found = try_to_load_from_cache(name, "config.json")
    return Path(found).parent if isinstance(found, str) else None


def folder(name: str) -> Path:
    if found := find(name):
        shards.refuse_pointer(found / "config.json")
        return found
    if Path(name).is_absolute():
        shards.refuse_adapter(Path(name))
        raise InputError(f"{name} has no config.json. Save the model with save_pretrained.")
    raise InputError(f"{name} has not been downloaded. {_how_to_get(name)}")


def has_weights(name: str) -> bool:
    found = find(name)
    return bool(found and shards.has_weights(found))


def has_tokenizer(files: Path) -> bool:
    return any((files / name).is_file() for name in _TOKENIZERS)


def refuse_tokenizer_pointers(files: Path) -> None:
    """With tokenizer.json, transformers does not read the other vocabularies."""
    vocabularies = _TOKENIZERS[:1] if (files / _TOKENIZERS[0]).is_file() else _TOKENIZERS
    for name in (*vocabularies, *_TOKENIZER_SETTINGS):
        if (files / name).is_file():
            shards.refuse_pointer(files / name)


def weights(name: str, build: Callable[[], Any], task: Task | None = None) -> Weights | None:
    """For the network that `build` makes. None if the model has no weights at all on disk."""
    if not find(name):  # a model's file must load before the download, which is its `fetch`
        return None
    with shapes_only():
        outline = build()
    stored = _stored(name, getattr(outline.config, "transformers_weights", None))
    return None if stored is None else Weights(folder(name), stored, outline, task)


def fetch(name: str, *, weights: bool = True) -> None:
    if not Path(name).is_absolute():
        _download(name, weights=weights)
    folder(name)
    if weights:
        _stored(name)  # refuses files that are missing or damaged


def _download(name: str, *, weights: bool) -> None:
    def get(patterns: list[str]) -> Path:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))

    snapshot = get(_SMALL_FILES)
    if not (snapshot / "config.json").is_file():
        raise InputError(
            f"{name} has no config.json, so it is not a transformers model. If it is a peft "
            "adapter or a GGUF file, name the model that it was made from."
        )
    if weights and not any(any(get([pattern]).glob(pattern)) for pattern in _WEIGHTS):
        raise InputError(
            f"{name} has no model.safetensors or pytorch_model.bin to download. Name the model "
            "that it was made from. To train it from random weights, fetch it with --no-weights."
        )


def _stored(name: str, file: str | None = None) -> dict[str, tensors.Stored] | None:
    if not (Path(name).is_absolute() or has_weights(name)):
        return None  # `fetch --no-weights` gets a sharded model's index too
    how_to_get = _how_to_get(name)
    paths = shards.find(folder(name), how_to_get, named=file)
    if not paths:
        return None
    stored = tensors.listed(paths, how_to_get)
    if Path(name).is_absolute() and not file and paths[0].suffix == ".safetensors":
        _refuse_another_bin(Path(name), paths[0], stored)
    return stored


def _refuse_another_bin(files: Path, used: Path, stored: dict[str, tensors.Stored]) -> None:
    """A published model often has both formats. If they differ, either may be the stale one."""
    try:
        paths = shards.in_second_format(files)
        others = tensors.listed(paths, "")
    except InputError:  # such as a git-lfs pointer, which holds no other weights
        return
    if not tensors.agree(stored, others):
        raise shards.ambiguous(files, used.name, paths[0].name)


def _how_to_get(name: str) -> str:
    if Path(name).is_absolute():
        return "Copy or download the model's files again."
    command = f"epochbench fetch {shlex.quote(f'hf:{name}')}"
    return f"On a machine with internet access, run `{command}`."
