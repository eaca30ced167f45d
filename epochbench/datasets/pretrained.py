"""A transformers model's files, in a folder or in the Hugging Face cache."""

import shlex
from collections.abc import Callable
from pathlib import Path

from huggingface_hub import snapshot_download, try_to_load_from_cache
from safetensors import safe_open
from torch import Tensor, nn

from epochbench.errors import InputError

_SMALL_FILES = ["*.json", "merges.txt", "vocab.txt", "*.model"]
_WEIGHTS = "model*.safetensors", "pytorch_model*.bin"  # the first that it has
_TOKENIZERS = "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"


def find(name: str) -> Path | None:
    if Path(name).is_absolute():
        return Path(name) if Path(name, "config.json").is_file() else None
    found = try_to_load_from_cache(name, "config.json")
    return Path(found).parent if isinstance(found, str) else None


def folder(name: str) -> Path:
    if found := find(name):
        return found
    if Path(name).is_absolute():
        raise InputError(f"{name} has no config.json. Save the model with save_pretrained.")
    raise InputError(
        f"{name} has not been downloaded. On a machine with internet access, run "
        f"`epochbench fetch {shlex.quote(f'hf:{name}')}`."
    )


def has_weights(name: str) -> bool:
    found = find(name)
    return bool(found and any(any(found.glob(pattern)) for pattern in _WEIGHTS))


def has_tokenizer(files: Path) -> bool:
    return any((files / name).is_file() for name in _TOKENIZERS)


def reader(files: Path, network: nn.Module) -> Callable[[str], Tensor | None] | None:
    """Reads a tensor by its name in the network. None unless every weight can be read so."""
    stored: dict[str, tuple[Path, list[int]]] = {}
    for path in sorted(files.glob(_WEIGHTS[0])):
        with safe_open(path, "pt") as file:
            stored |= {key: (path, file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    prefix, tensors = f"{network.base_model_prefix}.", network.state_dict(keep_vars=True)
    keys = {  # by tensor, as a tied weight is stored under one of its names
        tensor: key
        for name, tensor in tensors.items()
        for key in (name, name.removeprefix(prefix))
        if key in stored and stored[key][1] == list(tensor.shape)
    }
    if not all(weight in keys for weight in network.parameters()):
        return None
    by_name = {name: keys[tensor] for name, tensor in tensors.items() if tensor in keys}

    def read(name: str) -> Tensor | None:
        if name not in by_name:
            return None
        with safe_open(stored[by_name[name]][0], "pt") as file:  # anew, or its pages would stay
            tensor: Tensor = file.get_tensor(by_name[name])
        return tensor

    return read


def fetch(name: str, *, weights: bool = True) -> None:
    if not Path(name).is_absolute():
        for pattern in _WEIGHTS:
            wanted = [*_SMALL_FILES, *[pattern] * weights]
            snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"])
            if has_weights(name) or not weights:
                break
    folder(name)
