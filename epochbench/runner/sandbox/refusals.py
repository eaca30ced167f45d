"""Finds, in what a script printed, a write that its sandbox refused."""

import errno
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from epochbench.errors import CaseFailure, InputError
from epochbench.files import MIB
from epochbench.launch.sandbox.records import KERNEL_FOLDERS, SHARED_MEMORY, Plan

_MOST_LOG_BYTES = 16 * MIB
_QUOTED = re.compile(r"""['"\u2018`]([^'"\u2019`]+)['"\u2019`]""")
_BARE_PATH = re.compile(r"[^\s:'\"]*/[^\s:'\"]+")


@contextmanager
def stopping_the_case(script: str, logs: Sequence[Path], plan: Plan) -> Iterator[None]:
    """Also if the script carries on, as it does when a command that it ran has failed."""
    starts = {log: log.stat().st_size if log.exists() else 0 for log in logs}
    try:
        yield
    except (CaseFailure, InputError):
        _require_none(script, starts, plan)
        raise
    _require_none(script, starts, plan)


def _require_none(script: str, starts: Mapping[Path, int], plan: Plan) -> None:
    for log, start in starts.items():
        path = last_in(_read_from(log, start), plan)
        if path:
            raise CaseFailure(
                "crashed",
                f"{script} tried to change {path}, which is protected. Have it write to a new "
                "place below its working folder, or to {out}. To let it write there for real, add "
                f"--allow-writes {shlex.quote(str(_nearest_existing(path)))}",
            )


def _read_from(log: Path, start: int) -> str:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - _MOST_LOG_BYTES))
        return file.read().decode(errors="replace")
    return ""


def last_in(output: str, plan: Plan) -> Path | None:
    """The path, as the user knows it. Any program reports a refusal in the C library's words."""
    numbers = (errno.EROFS, errno.EBUSY) if plan.has_namespace else (errno.EACCES,)
    refusal = re.compile("|".join(map(os.strerror, numbers)))
    for line in filter(refusal.search, reversed(output.splitlines())):
        for path in _paths_in(line, plan):
            if _is_guarded(path, plan):
                return path
    return None


def _paths_in(line: str, plan: Plan) -> Iterator[Path]:
    # The last first, as in "/bin/sh: cannot create PATH" and "FROM -> TO".
    for name in reversed(_QUOTED.findall(line) or _BARE_PATH.findall(line)):
        yield Path(os.path.realpath(plan.users_path(plan.script_folder / name)))


def _is_guarded(path: Path, plan: Plan) -> bool:
    """Whether the write would have succeeded without the sandbox."""
    is_kernels = any(map(path.is_relative_to, KERNEL_FOLDERS))
    if plan.allows(path) or (is_kernels and not path.is_relative_to(SHARED_MEMORY)):
        return False
    if plan.method == "overlay" and path.is_relative_to(plan.working_folder):
        return False
    return os.access(_nearest_existing(path), os.W_OK)


def _nearest_existing(path: Path) -> Path:
    return next(part for part in (path, *path.parents) if os.path.lexists(part))
