"""A copy of a script's files as they were just after a save, which they can be put back to."""

import os
import shutil
import stat
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from epochbench import files, tasks, text
from epochbench.errors import CaseFailure

_POLL_SECONDS = 0.05
_QUIET_SECONDS = 0.3  # a thread of the script's may still be writing
_MOST_WAITS = 100

_Listing = dict[Path, tuple[object, ...]]


class Snapshot:
    def __init__(self, roots: Sequence[Path], store: Path) -> None:
        """The roots must be folders of our own, as `restore` removes what is newer."""
        self._copies = {root: store / str(number) for number, root in enumerate(roots)}
        self._store = store
        self._listings: dict[Path, _Listing] = {}

    @contextmanager
    def taken_when_asked(self, flags: Path) -> Iterator[None]:
        """Rank 0 asks with a file in `flags`. A thread answers, as the leader is watching ranks."""
        is_over = threading.Event()

        def answer() -> None:
            while flags / tasks.SAVED_FLAG not in flags.iterdir():
                if is_over.wait(_POLL_SECONDS):
                    return
            try:
                self._take()
            finally:
                (flags / tasks.COPIED_FLAG).touch()

        with ThreadPoolExecutor(1) as thread:
            answering = thread.submit(answer)
            try:
                yield
            finally:
                is_over.set()
        answering.result()

    def restore(self) -> None:
        for root, copy in self._copies.items():
            wanted, now = self._listings[root], _list(root)
            for path in (path for path in now if now[path] != wanted.get(path)):
                if (root / path).is_dir() and not (root / path).is_symlink():
                    files.remove_tree(root / path)
                else:
                    (root / path).unlink(missing_ok=True)
            kept = _list(root)
            _copy([path for path in wanted if path not in kept], copy, root)

    def _take(self) -> None:
        for _ in range(_MOST_WAITS):
            earlier, self._listings = self._listings, {root: _list(root) for root in self._copies}
            if earlier == self._listings:
                break
            time.sleep(_QUIET_SECONDS)
        needed_bytes = sum(
            (root / path).lstat().st_size for root in self._copies for path in self._listings[root]
        )
        free_bytes = shutil.disk_usage(self._store).free
        if needed_bytes > free_bytes:
            raise CaseFailure(
                "crashed",
                f"a copy of its files takes {text.file_size(needed_bytes)}, and the disk has "
                f"{text.file_size(free_bytes)} free. Make room, or give another --checkpoint-dir.",
            )
        for root, copy in self._copies.items():
            copy.mkdir()
            _copy(list(self._listings[root]), root, copy)


def _list(root: Path) -> _Listing:
    """What tells each folder, link and file from a changed one. Parents come first."""
    found: _Listing = {}
    for parent, folders, names in os.walk(root):
        for path in (Path(parent, name) for name in (*folders, *names)):
            with suppress(FileNotFoundError):
                status = path.lstat()
                if stat.S_ISLNK(status.st_mode):
                    found[path.relative_to(root)] = "link", path.readlink()
                elif stat.S_ISDIR(status.st_mode):
                    found[path.relative_to(root)] = ("folder",)
                elif stat.S_ISREG(status.st_mode):
                    found[path.relative_to(root)] = "file", status.st_size, status.st_mtime_ns
    return found


def _copy(paths: Sequence[Path], source: Path, target: Path) -> None:
    """With their times, by which a script may pick its latest checkpoint."""
    folders = [p for p in paths if (source / p).is_dir() and not (source / p).is_symlink()]
    try:
        for path in folders:
            (target / path).mkdir()
        for path in set(paths).difference(folders):
            shutil.copy2(source / path, target / path, follow_symlinks=False)
        for path in folders:
            shutil.copystat(source / path, target / path)
    except OSError as error:
        raise CaseFailure("crashed", f"its files could not be copied: {error}") from None
