"""Notes the files that a script reads, as they are part of its work.

Python's audit events tell what Python opens, anywhere, also in a loader's forked workers.
inotify adds what compiled libraries and child processes read: in the working folder, at the paths
that the arguments, the code or a config name, and beside a config. What is open or mapped at the
end adds some of the rest.
"""

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from epochbench import locations
from epochbench.launch.sandbox import caches, shared_memory
from epochbench.launch.sandbox.records import SHARED_MEMORY, Plan
from epochbench.results.inputs import CONFIG_SUFFIXES
from epochbench.results.script import Reads
from epochbench.worker import loading
from epochbench.worker.script.access.inotify import ReadFiles

_MOST_PATHS = 20_000  # for each process
_MOST_CONFIGS, _LARGEST_CONFIG_BYTES = 200, 2**18  # that are searched for paths
_PATH_IN_TEXT = re.compile(r"(?<![\w/:}])(?:~|\.\.)?/[\w@+.-][\w@+./-]*")


class ReadLog:
    def __init__(self, arguments: Sequence[str], plan: Plan | None, *, for_node: bool) -> None:
        """One rank watches the folders `for_node`, as the kernel tells it of all ranks' reads."""
        self._plan = plan
        self._noted: set[str] = set()
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115, workers share it
        self._kernel: ReadFiles | None = None
        self._problem: str | None = None
        self._configs_left = _MOST_CONFIGS
        # A forked worker could not tell this process of the watches that it added.
        os.register_at_fork(after_in_child=self._stop_searching)
        if for_node:
            try:
                self._kernel = ReadFiles([Path.cwd(), *_folders_named_in(arguments)])
            except OSError as error:  # the user's limit on watches
                self._problem = error.strerror
        sys.addaudithook(self._hear)

    def finish(self) -> Reads:
        logged = os.pread(self._log.fileno(), os.fstat(self._log.fileno()).st_size, 0)
        names = [os.fsdecode(name) for name in logged.split(b"\0") if name]
        read = [Path(name) for name in names if not name.endswith("/")]
        read += loading.own_modules().values()
        read += self._kernel.paths() if self._kernel else ()
        read += shared_memory.files_in_use(modes=("r", "r+"))
        return Reads(
            files=self._as_the_user_knows_them(read),
            folders=self._as_the_user_knows_them(Path(n) for n in names if n.endswith("/")),
            problem=self._problem,
        )

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
                self._note(path)
        elif event in ("os.scandir", "os.listdir"):
            self._note(arguments[0] or ".", suffix="/")
        elif event == "sqlite3.connect":
            self._note(arguments[0])

    def _note(self, path: object, suffix: str = "") -> None:
        if len(self._noted) >= _MOST_PATHS or not isinstance(path, str | bytes | os.PathLike):
            return
        with suppress(OSError, ValueError):  # the script's own call will say what is wrong
            name = os.path.abspath(os.fsdecode(path)) + suffix  # noqa: PTH100, Path is slower
            if name not in self._noted and locations.is_users(name):
                self._noted.add(name)
                self._log.write(os.fsencode(name) + b"\0")
                if name.endswith((".py", *CONFIG_SUFFIXES)):
                    self._watch_what_it_names(Path(name))

    def _watch_what_it_names(self, config: Path) -> None:
        """Weights and tokenizers are read by compiled code, from a path that a config gives."""
        if not (self._kernel and self._configs_left and config.is_file()):
            return
        self._configs_left -= 1
        if config.suffix != ".py" and _is_apart(config.parent):
            self._kernel.watch(config.parent)
        with config.open("rb") as file:
            names = _PATH_IN_TEXT.findall(os.fsdecode(file.read(_LARGEST_CONFIG_BYTES)))
        for path in _folders_named_in(list(map(os.path.expanduser, names))):
            self._kernel.watch(path)

    def _stop_searching(self) -> None:
        self._configs_left = 0

    def _as_the_user_knows_them(self, paths: Iterable[Path]) -> tuple[Path, ...]:
        # A name that is not UTF-8 cannot be stored. Its folder's listing still covers it.
        own = (p for p in dict.fromkeys(paths) if locations.is_users(str(p)) and _is_text(p))
        return tuple(map(self._plan.users_path, own)) if self._plan else tuple(own)


def _folders_named_in(arguments: Sequence[str]) -> Iterator[Path]:
    """Those outside the working folder. For a file, inotify watches that alone."""
    for name in (part for argument in arguments for part in re.split("[=,]", argument)):
        path = Path(os.path.abspath(name))  # noqa: PTH100, it must drop each ..
        if os.path.exists(path) and _is_apart(path):  # noqa: PTH110, which takes any text
            yield path


def _is_apart(path: Path) -> bool:
    """From the working folder, and from the folders that every program uses."""
    working = Path.cwd()
    if path.is_relative_to(working) or path in working.parents:
        return False
    return path not in (Path.home(), *caches.temporary_folders(), SHARED_MEMORY)


def _is_text(path: Path) -> bool:
    return not re.search("[\ud800-\udfff]", str(path))
