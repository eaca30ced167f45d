"""Builds a mount namespace in which the user's files are read-only, or covered by private ones."""

import errno
import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from epochbench import files
from epochbench.launch.sandbox import syscalls
from epochbench.launch.sandbox.records import (
    KERNEL_FOLDERS,
    ORIGINALS,
    OUTPUTS,
    SHARED_MEMORY,
    Plan,
)
from epochbench.launch.sandbox.syscalls import mount

_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE = 1, 32, 4096, 16384
_UNBINDABLE, _SLAVE = 1 << 17, 1 << 19
# A user namespace may not clear these, so a remount must repeat them.
_LOCKED_FLAGS = {"nosuid": 2, "nodev": 4, "noexec": 8, "nosymfollow": 256}
_UNREACHABLE = errno.EACCES, errno.ENOENT, errno.EINVAL, errno.ESTALE, errno.ENOTCONN
_MOST_ENTRIES_CHECKED = 10_000
# Others, such as Lustre and GPFS, may be accepted as a layer and then misbehave.
_UPPER_LAYERS = frozenset({"btrfs", "ext4", "f2fs", "tmpfs", "xfs", "zfs"})
_LOWER_LAYERS = _UPPER_LAYERS | {"nfs", "nfs4", "overlay", "squashfs"}


class Mount(NamedTuple):
    kind: str
    options: list[str]


class OverlayError(OSError):
    """This working folder, or the results folder, cannot be a layer of an overlay."""


def unshare() -> None:
    """Moves this process to a new mount namespace, inside a user namespace if it needs one."""
    try:
        syscalls.call("unshare", syscalls.CLONE_NEWNS)
    except PermissionError:
        user, group = os.geteuid(), os.getegid()
        syscalls.call("unshare", syscalls.CLONE_NEWUSER | syscalls.CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    mount("none", Path("/"), _RECURSIVE | _SLAVE)  # nothing mounted here shows outside


def build(plan: Plan, temporary: Mapping[Path, Path], writable: Collection[Path]) -> None:
    """`temporary` maps each temporary folder to the private one that covers it.

    All that stays writable is first mounted out of the way. Then every earlier mount becomes
    read-only, and the new ones are put in their places, outermost first.
    """
    earlier = current()
    stage = _Stage(plan.scratch / "stage")
    covers = {folder: stage.bind(private) for folder, private in temporary.items()}
    replacements = {path: stage.bind(path) for path in (*writable, *plan.outputs)}
    if plan.has_own_shared_memory:
        covers[SHARED_MEMORY] = stage.memory(like=SHARED_MEMORY)
    if plan.in_place and plan.method == "overlay":
        _require_layers(plan, earlier)
        replacements[plan.working_folder] = stage.overlay(plan)
    elif plan.in_place:
        replacements[plan.working_folder] = stage.bind(plan.written)

    make_read_only(earlier)
    if plan.in_place:
        _mount_link_targets(plan, covers[SHARED_MEMORY], replacements)
    for path in sorted([*covers, *replacements], key=lambda path: len(path.parts)):
        if path not in replacements:
            _cover(path, covers[path], hidden=temporary.values())
        elif path.exists():
            _bind(replacements[path], path)
        else:  # a cache in the working folder, which this node made after the copy was taken
            _bind_at_new(replacements[path], path)


def current() -> dict[Path, Mount]:
    """The topmost mount at each mount point."""
    found = {}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point, options, kind = fields[4], fields[5], fields[fields.index(b"-") + 1]
        point = re.sub(rb"\\(\d{3})", lambda octal: bytes([int(octal[1], 8)]), point)
        found[Path(os.fsdecode(point))] = Mount(kind.decode(), options.decode().split(","))
    return found


def make_read_only(mounts: Mapping[Path, Mount]) -> None:
    for point, (_, options) in mounts.items():
        is_kernels = any(map(point.is_relative_to, KERNEL_FOLDERS))
        if "ro" in options or (is_kernels and not point.is_relative_to(SHARED_MEMORY)):
            continue
        locked = sum(flag for name, flag in _LOCKED_FLAGS.items() if name in options)
        try:
            mount("none", point, _REMOUNT | _BIND | _READ_ONLY | locked)
        except OSError as error:
            # The script cannot reach a mount that is hidden, out of bounds or dead either.
            if error.errno not in _UNREACHABLE:
                raise


class _Stage:
    """Each method makes a mount, and returns a handle that still works once its path is covered."""

    def __init__(self, folder: Path) -> None:
        mount("tmpfs", folder, 0, "tmpfs")
        mount("none", folder, _UNBINDABLE)  # a bind of a folder above it leaves it out
        self._points = (folder / str(number) for number in itertools.count())

    def bind(self, source: Path) -> Path:
        point = next(self._points)
        _bind_at_new(source, point)
        return _handle(point)

    def memory(self, like: Path) -> Path:
        usual = os.statvfs(like)
        return self._new("tmpfs", f"size={usual.f_blocks * usual.f_frsize}")

    def overlay(self, plan: Plan) -> Path:
        # Handles need no escaping, whatever commas and colons the paths hold.
        folders = plan.working_folder, plan.written, plan.scratch / "work"
        layers = "lowerdir={},upperdir={},workdir={}".format(*map(_handle, folders))
        # Only root gets redirect_dir, which lets a script rename a folder of the user's.
        with suppress(OSError):
            return self._new("overlay", f"{layers},redirect_dir=on")
        _require_own_ids(plan.working_folder)
        try:
            return self._new("overlay", f"{layers},userxattr")
        except OSError as error:
            raise OverlayError(*error.args) from None

    def _new(self, kind: str, options: str) -> Path:
        point = next(self._points)
        point.mkdir()
        mount(kind, point, 0, kind, options)
        if os.statvfs(point).f_flag & os.ST_RDONLY:  # an overlay that cannot use its work folder
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return _handle(point)


def _mount_link_targets(plan: Plan, memory: Path, replacements: dict[Path, Path]) -> None:
    """What the script's view of its working folder links to, or has not copied."""
    working = plan.working_folder
    if plan.method == "copy":
        _bind_at_new(working, memory / ORIGINALS.relative_to(SHARED_MEMORY))
        for folder in plan.uncopied:
            _bind(working / folder, replacements[working] / folder)
    for folder in plan.outputs:
        if folder.is_relative_to(working):
            point = memory / OUTPUTS.relative_to(SHARED_MEMORY) / folder.relative_to(working)
            _bind_at_new(replacements.pop(folder), point)


def _cover(folder: Path, private: Path, hidden: Iterable[Path]) -> None:
    """What `folder` holds stays readable, such as data that a job has staged there."""
    for entry in set(folder.iterdir()).difference(hidden):
        with suppress(FileNotFoundError, PermissionError):  # other processes use the folder too
            if entry.is_symlink():
                (private / entry.name).symlink_to(entry.readlink())
            else:
                _bind_at_new(entry, private / entry.name)
    _bind(private, folder)


def _require_layers(plan: Plan, mounts: Mapping[Path, Mount]) -> None:
    for folder, kinds in ((plan.working_folder, _LOWER_LAYERS), (plan.scratch, _UPPER_LAYERS)):
        below = (mounts[path].kind for path in (folder, *folder.parents) if path in mounts)
        if next(below, None) not in kinds:
            raise OverlayError(errno.EINVAL, f"the file system of {folder} cannot be a layer")
    if any(plan.working_folder in point.parents for point in mounts):
        raise OverlayError(errno.EINVAL, "a mount below the working folder would look empty")
    try:
        os.setxattr(plan.scratch, "user.epochbench", b"")  # an overlay marks folders with these
    except OSError as error:
        raise OverlayError(*error.args) from None


def _require_own_ids(folder: Path) -> None:
    """In a user namespace, an overlay cannot change what has another owner or group."""
    own = os.geteuid(), os.getegid()
    for entry in itertools.islice(files.walk(folder), _MOST_ENTRIES_CHECKED):
        with suppress(FileNotFoundError):
            status = entry.stat(follow_symlinks=False)
            is_foreign = (status.st_uid, status.st_gid) != own and not entry.is_symlink()
            if is_foreign and os.access(entry, os.W_OK):
                raise OverlayError(errno.EOVERFLOW, f"{entry.path} has another owner or group")


def _bind(source: Path, target: Path) -> None:
    mount(source, target, _BIND | _RECURSIVE)


def _bind_at_new(source: Path, point: Path) -> None:
    if source.is_dir():
        point.mkdir(parents=True, exist_ok=True)
    else:
        point.touch()
    _bind(source, point)


def _handle(path: Path) -> Path:
    return Path(f"/proc/self/fd/{os.open(path, os.O_PATH)}")
