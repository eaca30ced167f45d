"""Gets files onto the disk and out of the page cache, so that a time is the file system's."""

import ctypes
import mmap
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from epochbench.files import MIB
from epochbench.launch.heartbeat import Heartbeat
from epochbench.launch.sandbox import mounts, syscalls

# These have no cache but the kernel's. Others have their own, or a server's, which we cannot empty.
_LOCAL_DISKS = "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "xfs"
_IN_MEMORY = "tmpfs", "ramfs"


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def size_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in files_in(folder))


def file_system(folder: Path) -> str:
    mounted = mounts.current()
    above = (mounted[path].kind for path in (folder, *folder.parents) if path in mounted)
    return next(above, "unknown")


def sync(paths: Sequence[Path]) -> None:
    """Writes out what this node has written to these files, and the entries for them."""
    for path in (*paths, *{path.parent for path in paths}):
        with _opened(path) as fd:
            os.fsync(fd)


def evict(folder: Path, paths: Sequence[Path]) -> str | None:
    """Returns why a read of these files may still come from memory."""
    still_cached = False
    for path in paths:
        with _opened(path) as fd:
            os.fsync(fd)  # the kernel keeps pages that it has not written
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
            still_cached = still_cached or is_cached(fd)
    kind = file_system(folder)
    if kind in _IN_MEMORY:
        return f"the folder is in memory ({kind})"
    if still_cached:
        return "the kernel kept the files in its page cache"
    if kind not in _LOCAL_DISKS:
        return f"the page cache was emptied, but {kind} or its servers have caches of their own"
    return None


def is_cached(fd: int) -> bool:
    """Whether any page of the file is in this node's page cache."""
    size = os.fstat(fd).st_size
    if not size:
        return False
    pages = ctypes.create_string_buffer(-(-size // mmap.PAGESIZE))
    with mmap.mmap(fd, size, prot=mmap.PROT_READ) as mapping:
        address = np.frombuffer(mapping, np.uint8).ctypes.data
        syscalls.call("mincore", address, size, ctypes.addressof(pages))
    return bool((np.frombuffer(pages.raw, np.uint8) & 1).any())


@contextmanager
def ticking_while_bytes_move(heartbeat: Heartbeat) -> Iterator[None]:
    """A large checkpoint takes longer than --hang-timeout, and is no hang."""
    process, is_over = psutil.Process(), threading.Event()

    def watch() -> None:
        at_last_tick = 0
        while not is_over.wait(1):
            counters = process.io_counters()
            moved = counters.read_chars + counters.write_chars + counters.read_bytes
            if moved > at_last_tick + MIB // 16:  # reading the counters moves them a little
                at_last_tick = moved
                heartbeat.tick()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)
