"""Has the kernel refuse writes outside given paths, with no privilege. See landlock(7)."""

import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from epochbench.launch.sandbox import syscalls

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # on every architecture
_ASK_FOR_VERSION = _RULE_PATH_BENEATH = 1
_OLDEST_VERSION = 3  # Linux 6.2. Earlier ones let a process truncate any file

_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_MAKE_REMOVE_AND_RENAME = sum(1 << bit for bit in range(4, 14))
_FILE_RIGHTS = _WRITE_FILE | _TRUNCATE
_FOLDER_RIGHTS = _FILE_RIGHTS | _MAKE_REMOVE_AND_RENAME


def why_unavailable() -> str | None:
    try:
        version = syscalls.call("syscall", _CREATE_RULESET, None, 0, _ASK_FOR_VERSION)
    except OSError as error:
        return os.strerror(error.errno or 0)
    if version < _OLDEST_VERSION:
        return f"version {version} cannot stop a file from being truncated"
    return None


def allow_writes_only_to(paths: Iterable[Path]) -> None:
    """For this thread, and all that it starts from now on."""
    handled = struct.pack("Q", _FOLDER_RIGHTS)
    ruleset = syscalls.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    for path in paths:
        _allow(ruleset, path)
    syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
    syscalls.call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _allow(ruleset: int, path: Path) -> None:
    fd = os.open(path, os.O_PATH)
    rights = _FOLDER_RIGHTS if stat.S_ISDIR(os.fstat(fd).st_mode) else _FILE_RIGHTS
    rule = struct.pack("=Qi", rights, fd)
    syscalls.call("syscall", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0, path=path)
    os.close(fd)
