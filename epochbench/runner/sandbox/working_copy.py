"""Copies the working folder for one launch of a script, where an overlay cannot be had.

What is too large to copy stays readable: a file through a link, and a folder through a read-only
mount. Where nothing can be mounted, such a folder gets a link for each file, or else is a link.
"""

import itertools
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from epochbench import files
from epochbench.launch.sandbox.records import Plan

MOST_ENTRIES, MOST_BYTES = 5000, 512 * files.MIB
# A larger folder at the top is still made writable, if it has no more entries of its own.
_MOST_ENTRIES_AT_THE_TOP = 1000
_MOST_LINKS = 100_000


def make(plan: Plan, *, shared: Collection[Path], left_out: Collection[Path]) -> tuple[Path, ...]:
    """Returns the folders to mount into the copy. The paths in `shared` are never copied."""
    copier = _Copier(plan, shared, left_out)
    copier.copy_folder(plan.working_folder, is_top=True)
    copier.copy_files()
    if not plan.in_place:
        _link_surroundings(plan)
    return tuple(copier.uncopied)


class _Copier:
    def __init__(self, plan: Plan, shared: Collection[Path], left_out: Collection[Path]) -> None:
        self.uncopied: list[Path] = []
        self._plan = plan
        self._shared = shared
        self._left_out = left_out
        self._on_the_way = {folder for path in (*shared, *left_out) for folder in path.parents}
        self._entries_left = MOST_ENTRIES
        self._links_left = 0 if plan.in_place else _MOST_LINKS
        self._files: list[tuple[int, Path]] = []

    def copy_folder(self, folder: Path, *, is_top: bool = False) -> None:
        self._copy_of(folder).mkdir(exist_ok=True)
        subfolders = []
        for entry in set(folder.iterdir()).difference(self._left_out):
            self._entries_left -= 1
            if entry.is_symlink():
                self._copy_link(entry)
            elif entry in self._shared or not os.access(entry, os.R_OK):
                self._leave(entry)
            elif entry.is_dir():
                subfolders.append(entry)
            elif entry.is_file():
                self._files.append((entry.stat().st_size, entry))
            else:
                self._leave(entry)
        # The smallest first, so that a data set does not use up what the checkpoints need.
        for entries, subfolder in sorted((self._count(path), path) for path in subfolders):
            if self._is_copied(subfolder, entries, is_top):
                self.copy_folder(subfolder)
            elif not self._link_each_file(subfolder):
                self._leave(subfolder)

    def copy_files(self) -> None:
        bytes_left = MOST_BYTES
        for number, (size, path) in enumerate(sorted(self._files)):
            bytes_left -= size
            if bytes_left < 0 or number >= MOST_ENTRIES:
                self._leave(path)
            else:
                with suppress(FileNotFoundError):  # another program has just removed it
                    shutil.copy2(path, self._copy_of(path))

    def _is_copied(self, folder: Path, entries: int, is_top: bool) -> bool:
        if folder in self._on_the_way:
            return True
        if files.is_tools_folder(folder):
            return False
        if entries <= self._entries_left:
            return True
        # Not where its subfolders would become links, which Path.rglob and os.walk pass over.
        if not (is_top and self._plan.in_place):
            return False
        with os.scandir(folder) as listing:
            return next(itertools.islice(listing, _MOST_ENTRIES_AT_THE_TOP, None), None) is None

    def _count(self, folder: Path) -> int:
        """Its entries at any depth, counted no further than is needed."""
        return sum(1 for _ in itertools.islice(files.walk(folder), max(0, self._entries_left) + 1))

    def _copy_link(self, link: Path) -> None:
        target = link.readlink()
        if target.is_relative_to(self._plan.working_folder):
            target = self._plan.script_folder / self._relative(target)
        self._copy_of(link).symlink_to(target)

    def _leave(self, path: Path) -> None:
        if self._plan.in_place and path.is_dir():
            self._copy_of(path).mkdir()
            self.uncopied.append(self._relative(path))
        else:
            self._copy_of(path).symlink_to(self._plan.originals / self._relative(path))

    def _link_each_file(self, folder: Path) -> bool:
        """If they are few enough. `find` and Path.rglob pass over a folder that is a link."""
        if files.is_tools_folder(folder):
            return False
        entries = list(itertools.islice(files.walk(folder), self._links_left + 1))
        if len(entries) > self._links_left:
            return False
        self._links_left -= len(entries)
        self._copy_of(folder).mkdir()
        for entry in entries:
            path = Path(entry)
            if entry.is_dir(follow_symlinks=False) and not files.is_tools_folder(path):
                self._copy_of(path).mkdir()
            else:
                self._leave(path)
        return True

    def _copy_of(self, path: Path) -> Path:
        return self._plan.written / self._relative(path)

    def _relative(self, path: Path) -> Path:
        return path.relative_to(self._plan.working_folder)


def _link_surroundings(plan: Plan) -> None:
    """So that a path such as ../data leads from the copy to the same data."""
    for folder, copy in zip(plan.working_folder.parents, plan.written.parents, strict=False):
        with suppress(PermissionError):  # a folder of all users' homes may not be listed
            for entry in itertools.islice(folder.iterdir(), MOST_ENTRIES):
                with suppress(FileExistsError):
                    (copy / entry.name).symlink_to(entry)
