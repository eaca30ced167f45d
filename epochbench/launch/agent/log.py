"""Copies what a job prints to its log with the secrets masked, so that none reaches the disk."""

import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from epochbench.masking import Masker


class MaskedLog:
    def __init__(self, path: Path, secrets: Sequence[str], buffer: int) -> None:
        """The job prints to `buffer`, a file in memory. Unlike a pipe, it never makes it wait."""
        fcntl.fcntl(buffer, fcntl.F_SETFL, os.O_APPEND)
        self.buffer = buffer
        self._path = path
        self._masker = Masker(secrets)
        self._copied = 0

    def copy_lines(self) -> None:
        """An unfinished line waits, as it may end in the first half of a secret."""
        new = self._unread()
        self._append(new[: max(new.rfind(b"\n"), new.rfind(b"\r")) + 1])

    def close(self) -> None:
        self._append(self._unread())
        os.close(self.buffer)

    def _unread(self) -> bytes:
        size = os.fstat(self.buffer).st_size
        if size < self._copied:  # the job opened /dev/stdout, which emptied it
            self._copied = 0
        return os.pread(self.buffer, size - self._copied, self._copied)

    def _append(self, content: bytes) -> None:
        self._copied += len(content)
        # A full disk must not end the agent. The leader reports it as it stores the result.
        with suppress(OSError), self._path.open("ab") as log:
            log.write(self._masker.content(content))
