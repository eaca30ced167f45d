"""Tries a folder from a node, and times writing and reading there."""

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from epochbench import tasks
from epochbench.accelerator import accelerator_for
from epochbench.files import MIB
from epochbench.launch.heartbeat import Heartbeat, Stage
from epochbench.worker import group
from epochbench.worker.checkpoints import disk

_BLOCK_BYTES = 4 * MIB
_WORD_BYTES = 8
_WORDS_IN_A_PAGE = 512


def try_folder(task: tasks.TryFolder, _: Heartbeat) -> tasks.FolderTried:
    try:
        with tempfile.NamedTemporaryFile(dir=task.folder, buffering=0) as file:
            file.write(b"epochbench")
    except FileNotFoundError:
        return tasks.FolderTried(exists=False)
    except OSError as error:
        return tasks.FolderTried(exists=True, error=error.strerror)
    return tasks.FolderTried(exists=True)


class Content:
    """Of one file. It does not compress, and no two pages of any files are alike."""

    def __init__(self, number: int, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        words = min(size_bytes, _BLOCK_BYTES) // _WORD_BYTES
        self._block = np.random.default_rng(number).integers(2**63, size=words)

    def blocks(self) -> Iterator[np.ndarray[tuple[int], np.dtype[np.int64]]]:
        """Each is good until the next is asked for."""
        for offset in range(0, self._size_bytes, _BLOCK_BYTES):
            self._block[::_WORDS_IN_A_PAGE] = offset
            yield self._block[: (self._size_bytes - offset) // _WORD_BYTES]


def time_storage(task: tasks.TimeStorage, heartbeat: Heartbeat) -> tasks.StorageTimes:
    """Each rank writes a file, and reads that of the rank `task.shift` further on."""
    info = task.rank_info
    other = (info.rank + task.shift) % info.ranks
    written, to_read = (task.folder / f"rank{rank}.bin" for rank in (info.rank, other))
    own, expected = (Content(rank, task.size_bytes) for rank in (info.rank, other))
    with group.joined(accelerator_for(info)) as peers:
        heartbeat.enter(Stage.WRITING)
        peers.barrier()
        began = time.perf_counter()
        write(written, own, heartbeat)
        write_seconds = time.perf_counter() - began

        peers.barrier()
        why_cached = disk.evict(task.folder, [written, to_read])
        heartbeat.enter(Stage.READING)
        peers.barrier()
        began = time.perf_counter()
        wrong = check(to_read, expected, heartbeat)
        read_seconds = time.perf_counter() - began
    return tasks.StorageTimes(
        write_seconds=write_seconds,
        read_seconds=read_seconds,
        wrong=wrong,
        why_cached=why_cached,
        file_system=disk.file_system(task.folder),
    )


def write(path: Path, content: Content, heartbeat: Heartbeat) -> None:
    with path.open("xb") as file:
        for block in content.blocks():
            file.write(block.data)
            heartbeat.tick()
        file.flush()
        os.fsync(file.fileno())


def check(path: Path, content: Content, heartbeat: Heartbeat) -> str | None:
    """Reads the file, and returns what is wrong with it."""
    found = np.empty(_BLOCK_BYTES // _WORD_BYTES, np.int64)
    offset = 0
    with path.open("rb") as file:
        for block in content.blocks():
            part = found[: len(block)]
            if file.readinto(part.data) < block.nbytes:
                return f"a file came back shorter than it was written, at {file.tell():,} bytes"
            if not np.array_equal(part, block):
                offset += int(np.argmax(part != block)) * _WORD_BYTES
                return f"other bytes came back than were written, from offset {offset:,}"
            offset += block.nbytes
            heartbeat.tick()
    return None
