"""28x28 grey images in ten classes: MNIST or Fashion-MNIST from files, or generated."""

import math
import shlex
import struct
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from epochbench import files
from epochbench.datasets.download import download
from epochbench.errors import InputError

SIDE = 28
CLASSES = 10
GENERATED_ID = "generated-images-v1-seed0"

_URL = "https://ossci-datasets.s3.amazonaws.com/mnist"  # where torchvision gets it
_IMAGES = "train-images-idx3-ubyte"
_Split = dict[str, tuple[int, ...]]  # each file, with the shape of an item
_TRAINING: _Split = {_IMAGES: (SIDE, SIDE), "train-labels-idx1-ubyte": ()}
_TEST: _Split = {name.replace("train", "t10k"): shape for name, shape in _TRAINING.items()}
_FOLDERS = (".", "raw", "MNIST/raw", "FashionMNIST/raw")
_LARGEST_MIB = 1024
_MEAN, _DEVIATION = 0.1307, 0.3081  # of MNIST's training pixels


def load(data: Path | None, samples: int | None) -> tuple[Tensor, Tensor]:
    """Images as bytes, and labels: the first `samples` from `data`, or all for None."""
    return generate(samples or 60_000) if data is None else _read(data, _TRAINING, samples)


def load_test(data: Path | None, samples: int | None) -> tuple[Tensor, Tensor]:
    return generate(samples or 10_000, seed=1) if data is None else _read(data, _TEST, samples)


def _read(data: Path, split: _Split, samples: int | None) -> tuple[Tensor, Tensor]:
    folder = _folder(data)
    paths = {name: _file(folder, name) for name in split}
    for name, path in paths.items():
        if path is None:
            fetch_it = f", or run `epochbench fetch mnist_rnn --data {shlex.quote(str(data))}`"
            raise InputError(
                f"{folder} has no {name} or {name}.gz. Point --data at a folder with all of MNIST "
                f"or Fashion-MNIST{fetch_it * (split is _TRAINING)}."
            )
    images, labels = (read_idx(path, split[name]) for name, path in paths.items() if path)
    if len(images) != len(labels) or labels.max() >= CLASSES:
        raise InputError(
            f"{folder} has {len(images):,} images and {len(labels):,} labels up to "
            f"{int(labels.max())}. Each image needs one label from 0 to {CLASSES - 1}."
        )
    return images[:samples], labels[:samples].long()


def normalised(images: Tensor) -> Tensor:
    return (images.float() - 255 * _MEAN) / (255 * _DEVIATION)


def fetch(data: Path) -> None:
    folder = _folder(data)
    if folder == data and not any(_file(folder, name) for name in _TRAINING):
        folder = data / "MNIST" / "raw"
    # Images that are already there may be Fashion-MNIST's, whose files have the same names.
    is_mnist = not _file(folder, _IMAGES) or folder.parent.name == "MNIST"
    _complete(folder, _TRAINING)
    try:
        _complete(folder, _TEST if is_mnist else {})
    except InputError as error:
        print(f"There will be no test accuracy: {error}")


def _complete(folder: Path, split: _Split) -> None:
    for name, shape in split.items():
        if path := _file(folder, name):
            read_idx(path, shape)
        else:
            download(_URL, folder / f"{name}.gz", partial(read_idx, item_shape=shape))


def generate(samples: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Each class is a pattern of blocks, shifted and under noise.

    Integer arithmetic on NumPy's frozen generator gives the same bytes on every machine.
    """
    random = np.random.RandomState(0)
    patterns = np.kron(random.randint(0, 2, (CLASSES, 7, 7)), np.full((4, 4), 160))
    shifted = np.stack([np.roll(patterns, shift, axis=2) for shift in (-1, 0, 1)]).astype(np.uint8)
    if seed:  # other images of the same patterns
        random.seed(seed)
    labels = random.randint(0, CLASSES, samples)
    noise = random.randint(0, 96, (samples, SIDE, SIDE), dtype=np.uint8)
    images = shifted[random.randint(0, len(shifted), samples), labels] + noise
    return torch.from_numpy(images), torch.from_numpy(labels)


def read_idx(path: Path, item_shape: tuple[int, ...]) -> Tensor:
    def damaged(how: str) -> InputError:
        return InputError(f"{path} {how}. Delete it, and copy or fetch it again.")

    header = struct.Struct(f">{2 + len(item_shape)}I")
    try:
        with files.unpacked(path) as file:
            magic, count, *shape = header.unpack(file.read(header.size))
            if magic != 0x801 + len(item_shape) or tuple(shape) != item_shape or not count:
                raise damaged("is not in MNIST's IDX format, with images of 28x28")
            size = count * math.prod(item_shape)
            if size > _LARGEST_MIB * files.MIB:
                raise InputError(f"{path} claims more than the limit of {_LARGEST_MIB} MiB.")
            content = file.read(size + 1)  # one more, so that gzip checks its checksum
    except (EOFError, struct.error) as error:
        raise damaged("is truncated or damaged") from error
    if len(content) != size:
        how = "truncated" if len(content) < size else "too long"
        raise damaged(f"is {how}: its header announces {size:,} bytes")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8).view(count, *item_shape)


def _folder(data: Path) -> Path:
    if data.is_file():
        raise InputError(f"{data} is a file. For images, --data names the folder that holds them.")
    found = [data / name for name in _FOLDERS if _file(data / name, _IMAGES)]
    if len(found) > 1:
        raise InputError(f"both {found[0]} and {found[1]} hold images. Point --data at one.")
    return found[0] if found else data


def _file(folder: Path, name: str) -> Path | None:
    dotted = name.replace("-idx", ".idx")  # as Windows unpacks it
    candidates = (folder / f"{stem}{suffix}" for stem in (name, dotted) for suffix in ("", ".gz"))
    return next((path for path in candidates if path.is_file()), None)
