"""Smooths over what a script would notice of its sandbox. The kernel does the protecting."""

import errno
import os
import shutil
import sqlite3
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from epochbench import files
from epochbench.launch.sandbox import shared_memory
from epochbench.launch.sandbox.records import SHARED_MEMORY, Entrance

_WRITING = os.O_WRONLY | os.O_RDWR
# Audit events that Landlock lets through, and where each has its dir_fd.
_CHANGING_ATTRIBUTES = {"os.chmod": 2, "os.chown": 3, "os.utime": 3}
_REMOVING = {"os.remove": 1, "os.rmdir": 1}


class Writes:
    def __init__(self, entrance: Entrance) -> None:
        self._entrance, self._plan = entrance, entrance.plan
        self._databases: list[Path] = []
        torch.save = self._saving(torch.save, "f")
        safetensors.torch.save_file = self._saving(safetensors.torch.save_file, "filename")
        os.rename, os.replace = _across_mounts(os.rename), _across_mounts(os.replace)
        sys.addaudithook(self._hear)

    def explain(self, error: BaseException) -> None:
        """SQLite does not say which file it could not write, or why."""
        if isinstance(error, sqlite3.OperationalError) and self._databases:
            _raise_if_refused(self._databases[-1], error)

    def _saving(self, save: Callable[..., None], keyword: str) -> Callable[..., None]:
        """These open their file in compiled code, and leave its path out of their errors."""

        @wraps(save)
        def wrapper(*args: Any, **kwargs: Any) -> None:
            path = _as_path(args[1] if len(args) > 1 else kwargs.get(keyword))
            if path:
                self._before_writing(path, keeps_content=False)
            try:
                save(*args, **kwargs)
            except Exception as error:
                if path:
                    _raise_if_refused(path, error)
                raise

        return wrapper

    def _hear(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            target, _, flags = arguments
            path = _as_path(target) if flags & _WRITING else None
            if path:
                self._before_writing(path, keeps_content=not flags & os.O_TRUNC)
        elif event == "os.truncate":
            path = _as_path(arguments[0])
            if path:
                self._before_writing(path, keeps_content=True)
        elif event == "sqlite3.connect":
            self._databases += filter(None, [_as_path(arguments[0])])
        elif not self._plan.has_namespace:
            self._cover_for_landlock(event, arguments)

    def _before_writing(self, path: Path, *, keeps_content: bool) -> None:
        if self._plan.method == "copy":
            self._replace_link(path, keeps_content)
        if self._entrance.shared_memory_list and SHARED_MEMORY in path.parents:
            self._refuse_if_users_shared_memory(path)
            shared_memory.note(self._entrance.shared_memory_list, [path])

    def _replace_link(self, path: Path, keeps_content: bool) -> None:
        """In a copy of the working folder, a large file is a link until it is written."""
        with suppress(OSError, ValueError):  # no link, or another rank has just replaced it
            original = path.readlink()
            is_ours = original.is_relative_to(self._plan.originals) and original.is_file()
            if not is_ours:
                self._replace_link(path.parent / original, keeps_content)
            elif not self._plan.allows(self._plan.users_path(original)):
                with files.draft_in(path.parent, b"") as draft:
                    if keeps_content:
                        shutil.copy2(original, draft)
                    if path.is_symlink():
                        draft.replace(path)

    def _cover_for_landlock(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Landlock does not guard a file's mode, owner and times, and must leave /dev/shm open."""
        if event == "os.mkdir":
            path = _as_path(arguments[0], arguments[2])
            if path and self._entrance.shared_memory_list:
                shared_memory.note(self._entrance.shared_memory_list, [path])
        elif event in _REMOVING:
            path = _as_path(arguments[0], arguments[_REMOVING[event]])
            if path:
                self._refuse_if_users_shared_memory(path)
        elif event == "os.rename":
            source, target = map(_as_path, arguments[:2], arguments[2:])
            if source and target:
                self._refuse_if_users_shared_memory(source)
                self._refuse_if_users_shared_memory(target)
                if self._entrance.shared_memory_list:
                    shared_memory.note(self._entrance.shared_memory_list, [target])
        elif event in _CHANGING_ATTRIBUTES:
            path = _as_path(arguments[0], arguments[_CHANGING_ATTRIBUTES[event]])
            if path:
                self._before_writing(path, keeps_content=True)
                own = (*self._entrance.writable, SHARED_MEMORY)
                if not any(map(path.resolve().is_relative_to, own)):
                    raise _refusal(path)

    def _refuse_if_users_shared_memory(self, path: Path) -> None:
        is_own = any(map(path.is_relative_to, self._entrance.writable))
        if not is_own and any(map(path.is_relative_to, self._entrance.shared_memory_before)):
            raise _refusal(path)


def _across_mounts(rename: Callable[..., None]) -> Callable[..., None]:
    """The sandbox parts /tmp from the working folder, and an overlay cannot rename a folder."""

    @wraps(rename)
    def wrapper(src: Any, dst: Any, **folders: int | None) -> None:
        try:
            rename(src, dst, **folders)
        except OSError as error:
            if error.errno != errno.EXDEV or folders:
                raise
            source, target = Path(os.fsdecode(src)), Path(os.fsdecode(dst))
            draft = target.with_name(f".{target.name}.{os.getpid()}")
            if source.is_dir() and not source.is_symlink():
                shutil.copytree(source, draft, symlinks=True)
                rename(draft, target)
                shutil.rmtree(source)
            else:
                shutil.copy2(source, draft, follow_symlinks=False)
                rename(draft, target)
                source.unlink()

    return wrapper


def _raise_if_refused(path: Path, cause: BaseException) -> None:
    """Has the kernel say why, with the path."""
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
    except OSError as error:
        if error.errno in (errno.EROFS, errno.EACCES):
            raise error from cause


def _refusal(path: Path) -> PermissionError:
    return PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def _as_path(target: object, folder_fd: int | None = None) -> Path | None:
    """None for a descriptor or a buffer."""
    if not isinstance(target, str | bytes | os.PathLike):
        return None
    is_in_folder = folder_fd is not None and folder_fd >= 0
    folder = Path(f"/proc/self/fd/{folder_fd}").readlink() if is_in_folder else Path()
    return (folder / os.fsdecode(target)).absolute()
