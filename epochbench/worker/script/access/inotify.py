"""Has the kernel say which files of some folders are read, by any library or process."""

import itertools
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from epochbench import files
from epochbench.launch.sandbox import syscalls

_READ, _CLOSED_UNWRITTEN, _OF_A_FOLDER = 0x1, 0x10, 0x40000000
_EVENT = struct.Struct("iIII")  # the watch, the mask, a cookie and the length of the name
_MOST_ENTRIES, _MOST_WATCHES = 100_000, 2000


class ReadFiles:
    """The events wait in the kernel until the end, so that no thread competes with training."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._fd = syscalls.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        self._watched: dict[int, Path] = {}
        # All are listed first, as listing a watched folder would fill the queue.
        for path in [path for folder in folders for path in _to_watch(folder)]:
            self.watch(path)

    def watch(self, path: Path) -> None:
        """A file, or the files that a folder itself holds."""
        with suppress(FileNotFoundError, PermissionError):
            events = _READ | _CLOSED_UNWRITTEN
            watch = syscalls.call("inotify_add_watch", self._fd, os.fsencode(path), events)
            self._watched.setdefault(watch, path)

    def paths(self) -> Iterator[Path]:
        with suppress(BlockingIOError):
            while True:
                yield from self._parse(os.read(self._fd, files.MIB))

    def _parse(self, events: bytes) -> Iterator[Path]:
        offset = 0
        while offset < len(events):
            watch, mask, _, length = _EVENT.unpack_from(events, offset)
            offset += _EVENT.size + length
            if watch in self._watched and not mask & _OF_A_FOLDER:
                name = events[offset - length : offset].rstrip(b"\0")
                yield self._watched[watch] / os.fsdecode(name)


def _to_watch(folder: Path) -> list[Path]:
    """Its folders, and its links, as a linked file's events go to the folder that it is in."""
    entries = itertools.islice(files.walk(folder, follow_links=True), _MOST_ENTRIES)
    below = (Path(entry) for entry in entries if entry.is_symlink() or entry.is_dir())
    wanted = (path for path in below if not files.is_tools_folder(path))
    return [folder, *itertools.islice(wanted, _MOST_WATCHES)]
