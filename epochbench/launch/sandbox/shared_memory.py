"""Removes a script's files from a /dev/shm that it shares with the node's other processes.

The user's other jobs make files there too, so only those that were seen in the script's hands go.
"""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from epochbench.launch.sandbox.records import SHARED_MEMORY


def note(listing: Path, paths: Iterable[Path]) -> None:
    below = (path for path in paths if SHARED_MEMORY in path.parents)
    names = {os.fsencode(path.relative_to(SHARED_MEMORY).parts[0]) for path in below}
    if names:
        with listing.open("ab") as file:
            file.write(b"\0".join([*names, b""]))


def note_in_use(listing: Path) -> None:
    """Notes what this process and its descendants have mapped, or opened to write."""
    with suppress(FileNotFoundError):  # another agent has closed the sandbox
        note(listing, files_in_use(modes=("w", "a", "r+", "a+")))


def remove_noted(listing: Path, keep: Collection[Path]) -> None:
    names = set(listing.read_bytes().split(b"\0")) - {b""}
    for path in {SHARED_MEMORY / os.fsdecode(name) for name in names}.difference(keep):
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()


def files_in_use(modes: Collection[str]) -> Iterator[Path]:
    """What this process and its descendants have mapped, or have open in one of these modes."""
    own = psutil.Process()
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.Error, OSError):  # it has just ended
            yield from (Path(file.path) for file in process.open_files() if file.mode in modes)
            yield from (Path(mapping.path) for mapping in process.memory_maps())
