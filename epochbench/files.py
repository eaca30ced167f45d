"""Reading text as people save it, and writing so that a failure leaves the old file whole."""

import gzip
import hashlib
import io
import json
import os
import shutil
import uuid
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from epochbench.errors import InputError

MIB = 2**20


def read_bytes(path: Path, *, limit_mib: int) -> bytes:
    require_size(path, limit_mib=limit_mib)
    with reading(path), path.open("rb") as file:
        raw = file.read(limit_mib * MIB + 1)
    if len(raw) > limit_mib * MIB:  # a pipe or a device, which has no size to ask for
        raise _too_large(path, limit_mib)
    return raw


def decode(raw: bytes, errors: str = "strict") -> str:
    """UTF-8, or UTF-16 as Windows tools write it: the encodings that `json.loads` takes."""
    return io.TextIOWrapper(io.BytesIO(raw), json.detect_encoding(raw), errors).read()


def read_text(path: Path, *, limit_mib: int) -> str:
    raw = read_bytes(path, limit_mib=limit_mib)
    try:
        return decode(raw)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}, is not UTF-8 text. Save it as UTF-8.") from error


def digest(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.is_file() else None


def read_python(path: Path) -> str | bytes:
    """For `compile`, which decodes bytes as the file declares, but refuses UTF-16's zero bytes."""
    raw = read_bytes(path, limit_mib=64)
    return decode(raw) if b"\0" in raw else raw


@contextmanager
def unpacked(path: Path) -> Iterator[io.BufferedIOBase]:
    """Browsers unpack and rename, so a file's content says whether it is gzipped."""
    with reading(path), path.open("rb") as raw:
        try:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        except (zlib.error, gzip.BadGzipFile) as error:
            raise EOFError(error) from error  # as gzip does for a file that is cut short


def is_gzipped(file: io.BufferedIOBase) -> bool:
    """Of a file from `unpacked`."""
    return isinstance(file, gzip.GzipFile)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into a message that names it."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error


def require_size(path: Path, *, limit_mib: int) -> None:
    if path.is_file() and path.stat().st_size > limit_mib * MIB:
        raise _too_large(path, limit_mib)


def _too_large(path: Path, limit_mib: int) -> InputError:
    return InputError(f"{path} is larger than the limit of {limit_mib} MiB.")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write under `path` into a message that names it."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}. Earlier files are not changed."
        ) from error


@contextmanager
def draft_in(folder: Path, content: bytes) -> Iterator[Path]:
    """A hidden file that holds `content` on disk, ready to be renamed into place."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    with writing(path), draft_in(path.parent, content) as draft:
        draft.replace(path)


def walk(folder: Path, *, follow_links: bool = False) -> Iterator[os.DirEntry[str]]:
    """All below it, nearest first, so that a caller can stop early. It skips tools' folders."""
    waiting = deque([folder])
    entered: set[Path] = set()
    while waiting:
        current = waiting.popleft()
        with suppress(OSError):
            if current.resolve() in entered or (entered and is_tools_folder(current)):
                continue
            entered.add(current.resolve())
            with os.scandir(current) as entries:
                for entry in entries:
                    yield entry
                    if entry.is_dir(follow_symlinks=follow_links):
                        waiting.append(Path(entry))


def is_tools_folder(folder: Path) -> bool:
    """git's, a Python environment, or one of our own runs."""
    marks = ["pyvenv.cfg"], ["conda-meta"], ["run.json", ".lock"]
    has_mark = any(all(os.path.lexists(folder / name) for name in names) for names in marks)
    return has_mark or folder.name == ".git"


def remove_tree(folder: Path) -> None:
    """Also where a program has left folders in it that their owner may not write or read."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def write_anywhere(path: Path, content: bytes) -> None:
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        with writing(path):
            path.write_bytes(content)
    else:
        write_atomically(path.resolve(), content)
