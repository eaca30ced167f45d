"""Picks the user's own files from all that a script's ranks read, and describes them."""

import importlib.util
import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from epochbench import locations, masking
from epochbench.files import MIB
from epochbench.launch.sandbox import caches
from epochbench.results import inputs
from epochbench.results.inputs import FileState
from epochbench.results.script import Reads
from epochbench.results.storage.journal import Journal

_MOST_FILES, _MOST_FILES_A_FOLDER, _MOST_FOLDERS = 1000, 100, 100
_WHOLLY_READ_BYTES = 1024 * MIB  # over all files, the smallest first
_SYSTEM = "/bin /etc /lib /lib64 /proc /run /sbin /sys /usr /var/cache /var/lib"
_LIBRARIES = frozenset({"site-packages", "dist-packages"})
_TOOLS = frozenset({".git", ".benchmarks", ".pytest_cache"})  # a backup of the code reads these


class ScriptInputs:
    def __init__(self, journal: Journal, allowed: Sequence[Path]) -> None:
        self._working = Path.cwd()
        self._run_folder = journal.folder
        self._saved_runs = [journal.saved_as] if journal.saved_as else []
        self._began_ns = journal.began_ns
        self._allowed = allowed

    def describe(self, reads: Sequence[Reads]) -> dict[str, FileState]:
        read = self._users_own(path for rank in reads for path in rank.files)
        data_folders = {folder for path in read if path.suffix != ".py" for folder in path.parents}
        # New logs and reports come to these all the time.
        data_folders -= {self._working, *self._working.parents, self._run_folder.parent}
        listed = sorted(data_folders.intersection(f for rank in reads for f in rank.folders))
        singly, crowded = _by_crowding(read)

        states, budget = {}, _WHOLLY_READ_BYTES
        for path in sorted(singly, key=read.__getitem__):
            budget -= read[path]
            states[self._name(path)] = inputs.describe(self._name(path), whole=budget >= 0)
        listed.sort(key=lambda folder: len(folder.parts))
        names = [f"{self._name(folder)}/" for folder in listed[:_MOST_FOLDERS]]
        names += [f"{self._name(folder)}/*" for folder in crowded[:_MOST_FOLDERS]]
        states |= {name: inputs.describe(name, whole=False) for name in names}
        return {name: state for name, state in sorted(states.items()) if state}

    def _users_own(self, paths: Iterable[Path]) -> dict[Path, int]:
        """With their sizes. What the script made itself is not among the user's files."""
        runs = [manifest.parent for manifest in self._run_folder.parent.glob("*/run.json")]
        others = [*self._foreign_folders(), *runs, *self._saved_runs]
        by_real_path: dict[Path, tuple[Path, int]] = {}
        for path in dict.fromkeys(map(_source_of, paths)):
            if any(map(path.is_relative_to, others)) or not self._counts(path):
                continue
            by_real_path.setdefault(path.resolve(), (path, path.stat().st_size))
        return dict(by_real_path.values())

    def _foreign_folders(self) -> Iterator[Path]:
        """The system's, Python's and the libraries' caches. The user may work below one of them."""
        python = sys.prefix, sys.base_prefix, str(locations.ENGINES.parent)
        folders = [*map(Path, [*_SYSTEM.split(), *python]), *caches.existing(self._working)]
        folders += [Path.home() / name for name in (".config", ".aws", ".ssh", ".netrc")]
        yield from (folder for folder in folders if not self._working.is_relative_to(folder))

    def _counts(self, path: Path) -> bool:
        is_library = _LIBRARIES.intersection(path.parts) or ".so" in path.suffixes
        is_outside = not path.is_relative_to(self._working)
        if (is_library and is_outside) or _TOOLS.intersection(path.parts):
            return False
        if not os.path.isfile(path):  # noqa: PTH113, which takes any text
            return False
        if path.suffix != ".py" and masking.is_secret_file(path.name):
            return False  # a new token makes no other work, and a digest could betray a password
        is_output = path.suffix in inputs.LOG_SUFFIXES or any(
            map(path.resolve().is_relative_to, self._allowed)
        )
        return not (is_output and path.stat().st_mtime_ns > self._began_ns)

    def _name(self, path: Path) -> str:
        return str(path.relative_to(self._working) if path.is_relative_to(self._working) else path)


def _source_of(path: Path) -> Path:
    """Python reads a module's cached bytecode, if it has any."""
    try:
        return Path(importlib.util.source_from_cache(str(path))) if path.suffix == ".pyc" else path
    except ValueError:
        return path


def _by_crowding(paths: Collection[Path]) -> tuple[list[Path], list[Path]]:
    """The files to describe one by one, and the folders of samples to describe as a whole."""
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[path.parent].append(path)
    singly: list[Path] = []
    crowded = []
    # Configs and modules are near the top, in small numbers.
    for folder in sorted(by_folder, key=lambda folder: (len(folder.parts), len(by_folder[folder]))):
        own = by_folder[folder]
        fits = len(own) <= _MOST_FILES_A_FOLDER and len(singly) + len(own) <= _MOST_FILES
        if fits or folder == Path.cwd():
            singly += own[:_MOST_FILES]
        else:
            crowded.append(folder)
    return singly, crowded
