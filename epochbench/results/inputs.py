"""The user's files that a script read, described well enough to notice a change.

A name is a path, relative if it is below the working folder. `data/` stands for the names in a
folder that the script listed, and `data/*` for the files of a folder of which it read many.
"""

import hashlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from epochbench.record import Record

LOG_SUFFIXES = ".log", ".out", ".err", ".lock"
CONFIG_SUFFIXES = ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".gin"
_SAMPLES, _SAMPLE_BYTES = 16, 4096


class FileState(Record):
    size: int  # in bytes, or a folder's entries
    sample: str  # a digest of a few parts of a file, or of a folder's names
    digest: str | None  # of all of a file, unless that was too much to read
    modified_ns: int

    def differs_from(self, other: "FileState") -> bool:
        """For certain."""
        if self.digest and other.digest:
            return self.digest != other.digest
        return (self.size, self.sample) != (other.size, other.sample)

    def may_differ_from(self, other: "FileState") -> bool:
        """Where the content was only sampled, the time of the last change decides."""
        is_sampled = not (self.digest and other.digest)
        return self.differs_from(other) or (is_sampled and self.modified_ns != other.modified_ns)


Inputs = Mapping[str, FileState]


def describe(name: str, *, whole: bool) -> FileState | None:
    """None if it cannot be read. A file is read in full only if `whole` is set."""
    try:
        if name.endswith(("/", "/*")):
            return _of_folder(Path(name.removesuffix("*")), with_files=name.endswith("*"))
        return _of_file(Path(name), whole) if Path(name).is_file() else None
    except OSError:
        return None


def first_changed(inputs: Inputs) -> str | None:
    for name, then in inputs.items():
        now = describe(name, whole=then.digest is not None)
        if now is None or now.may_differ_from(then):
            return name
    return None


def other_data(old: Inputs | None, new: Inputs | None) -> list[str]:
    """The files that make it other work. Changed code does not: that is what people compare."""
    if not (old and new):
        return []
    shared = (name for name in old if name in new and not name.endswith(".py"))
    changed = [name for name in shared if old[name].differs_from(new[name])]
    # Shuffling may give two runs other samples to read, but not other configs.
    return changed + sorted(name for name in old.keys() ^ new.keys() if _is_config(name))


def _is_config(name: str) -> bool:
    """In a folder, a JSON file may be one of many samples."""
    return name.endswith(CONFIG_SUFFIXES) and not (name.endswith(".json") and "/" in name)


def differences(old: Inputs | None, new: Inputs | None) -> list[str]:
    """In words. A run that did not record its inputs agrees with any."""
    if old is None or new is None:
        return []
    shared = [name for name in old if name in new]
    changed = [name for name in shared if old[name].differs_from(new[name])]
    touched = [n for n in shared if n not in changed and old[n].may_differ_from(new[n])]
    groups = (
        (changed, "differs"),
        (touched, "has another modification time, and may differ"),
        ([name for name in old if name not in new], "was read only by the old run"),
        ([name for name in new if name not in old], "was read only by the new run"),
    )
    return [_first_few(names, what) for names, what in groups if names]


def _first_few(names: list[str], what: str, most: int = 5) -> str:
    sentences = [f"{name} {what}" for name in names[:most]]
    if len(names) > most:
        sentences.append(f"likewise {len(names) - most:,} more")
    return "; ".join(sentences)


def _of_file(path: Path, whole: bool) -> FileState:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        last = max(0, status.st_size - _SAMPLE_BYTES)
        offsets = dict.fromkeys(last * index // (_SAMPLES - 1) for index in range(_SAMPLES))
        sample = _digest(os.pread(file.fileno(), _SAMPLE_BYTES, offset) for offset in offsets)
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16] if whole else None
    return FileState(
        size=status.st_size, sample=sample, digest=digest, modified_ns=status.st_mtime_ns
    )


def _of_folder(folder: Path, *, with_files: bool) -> FileState:
    entries = sorted(
        entry
        for entry in folder.iterdir()
        if not entry.name.startswith((".", "__pycache__")) and entry.suffix not in LOG_SUFFIXES
    )
    names = _digest(os.fsencode(entry.name) + b"/" for entry in entries)
    if not with_files:
        return FileState(size=len(entries), sample=names, digest=names, modified_ns=0)
    newest = max((entry.stat().st_mtime_ns for entry in entries if entry.is_file()), default=0)
    return FileState(size=len(entries), sample=names, digest=None, modified_ns=newest)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
