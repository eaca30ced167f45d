"""The folders outside its working folder where a script's libraries expect to write."""

import getpass
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# Only these caches are written for real. All of ~/.cache would be too much, as some projects
# keep their checkpoints there. In a default, {cache} is ~/.cache and {tmp} the temporary folder.

# These are made if they are missing, or every case would download or compile the same again.
_DOWNLOADS = {
    "HF_HOME": "{cache}/huggingface",
    "TORCH_HOME": "{cache}/torch",
    "TORCH_EXTENSIONS_DIR": "{cache}/torch_extensions",
}
# If one of these is missing, its variable points to a temporary folder.
_MINOR = {
    "TORCHINDUCTOR_CACHE_DIR": "{tmp}/torchinductor_{user}",
    "TRITON_HOME": "~/.triton",
    "TRITON_CACHE_DIR": "~/.triton/cache",
    "CUDA_CACHE_PATH": "~/.nv/ComputeCache",
    "CUPY_CACHE_DIR": "~/.cupy/kernel_cache",
    "MPLCONFIGDIR": "~/.config/matplotlib",
    "WANDB_CONFIG_DIR": "~/.config/wandb",
    "WANDB_DATA_DIR": "~/.local/share/wandb",
    "KERAS_HOME": "~/.keras",
}
# These count only if they are set, or exist.
_OPTIONAL = {
    "HF_HUB_CACHE": None,
    "HUGGINGFACE_HUB_CACHE": None,
    "HF_DATASETS_CACHE": None,
    "HF_MODULES_CACHE": None,
    "HF_XET_CACHE": None,
    "TRANSFORMERS_CACHE": None,
    "TIKTOKEN_CACHE_DIR": "{tmp}/data-gym-cache",
    "NUMBA_CACHE_DIR": None,
    "PYTHONPYCACHEPREFIX": None,
    "PYTORCH_KERNEL_CACHE_PATH": None,
    "WANDB_CACHE_DIR": "{cache}/wandb",
    "NSYS_TMPDIR": "{tmp}/nvidia",
    "CUDA_MPS_PIPE_DIRECTORY": "/tmp/nvidia-mps",
}


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


def temporary_folders() -> list[Path]:
    """Each gets a private one in its place. /dev/shm is apart, as it must stay in memory."""
    candidates = Path(tempfile.gettempdir()), Path("/tmp"), Path("/var/tmp"), user_cache()
    folders = dict.fromkeys(folder.resolve() for folder in candidates)
    folders.pop(Path("/dev/shm").resolve(), None)
    return [folder for folder in folders if os.access(folder, os.W_OK)]


def existing(working_folder: Path) -> list[Path]:
    """A variable that names the home or working folder itself does not make that a cache."""
    precious = working_folder, Path.home().resolve()
    return [
        folder
        for folder in dict.fromkeys(_folders())
        if folder.is_dir() and not any(path.is_relative_to(folder) for path in precious)
    ]


def make_missing() -> None:
    named = [name for name in (*_MINOR, *_OPTIONAL) if os.environ.get(name)]
    for name in (*_DOWNLOADS, *named):
        folder = _folder(name)
        if folder:
            with suppress(OSError):  # a read-only home, where the library will say so itself
                folder.mkdir(parents=True, exist_ok=True)


def variables_for_missing(temporary: Path) -> dict[str, str]:
    folders = {name: _folder(name) for name in _MINOR}
    missing = [name for name, folder in folders.items() if folder and not folder.is_dir()]
    return {name: str(temporary / f".{name.lower()}") for name in missing}


def with_private_login(private: Path, as_seen: Path) -> dict[str, str]:
    """Hugging Face keeps its token among its caches, and a script's `login` would replace it."""
    home = _folder("HF_HOME")
    token = os.environ.get("HF_TOKEN_PATH") or (home and home / "token")
    (private / ".huggingface").mkdir(mode=0o700, exist_ok=True)
    if token:
        with suppress(OSError):  # the user is not logged in
            shutil.copyfile(Path(token).expanduser(), private / ".huggingface/token")
    return {"HF_TOKEN_PATH": str(as_seen / ".huggingface/token")}


def _folders() -> Iterator[Path]:
    yield from filter(None, map(_folder, (*_DOWNLOADS, *_MINOR, *_OPTIONAL)))


def _folder(name: str) -> Path | None:
    """None if it has no default, or is relative and so goes with the working folder."""
    default = (_DOWNLOADS | _MINOR | _OPTIONAL)[name] or ""
    places = {"cache": user_cache(), "tmp": tempfile.gettempdir(), "user": _user()}
    folder = Path(os.environ.get(name) or default.format(**places)).expanduser()
    return folder.resolve() if folder.is_absolute() else None


def _user() -> str:
    """As torch names it, also in a container whose user has no name."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"uid_{os.getuid()}"
