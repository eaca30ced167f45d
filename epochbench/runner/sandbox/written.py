"""Keeps the small files that a script wrote, such as its own logs, with no secret in them."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from epochbench import files
from epochbench.launch.sandbox.records import Plan
from epochbench.masking import Masker

_LARGEST_BYTES, _MOST_BYTES, _MOST_FILES = files.MIB, 16 * files.MIB, 1000


def keep(plan: Plan, folder: Path, masker: Masker) -> None:
    """In `folder`, in place of those of the launch before."""
    files.remove_tree(folder)
    bytes_left = _MOST_BYTES
    for path in itertools.islice(_small_and_changed(plan), _MOST_FILES):
        bytes_left -= path.stat().st_size
        if bytes_left < 0:
            break
        kept = folder / path.relative_to(plan.written)
        with suppress(OSError):  # they are no part of the result
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, kept)
    mask(folder, masker)


def mask(folder: Path, masker: Masker) -> None:
    for path in _regular_files(folder):
        with suppress(OSError):
            path.chmod(path.stat().st_mode | 0o600)
            masker.file(path)
    for entry in reversed(list(files.walk(folder))):  # the deepest first
        name = masker.text(entry.name)
        if name != entry.name:
            with suppress(OSError):
                Path(entry).rename(Path(entry).with_name(name))


def _small_and_changed(plan: Plan) -> Iterator[Path]:
    for path in _regular_files(plan.written):
        now = path.stat()
        if now.st_size > _LARGEST_BYTES or "__pycache__" in path.parts:
            continue
        with suppress(OSError):
            before = (plan.working_folder / path.relative_to(plan.written)).stat()
            if (before.st_size, before.st_mtime_ns) == (now.st_size, now.st_mtime_ns):
                continue
        yield path


def _regular_files(folder: Path) -> list[Path]:
    return [Path(entry) for entry in files.walk(folder) if entry.is_file(follow_symlinks=False)]
