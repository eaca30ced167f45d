"""A run's folder under results/. Each result lands there as its case ends, ready for --resume."""

import fcntl
import itertools
import os
import re
import uuid
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Literal, Self, TypeVar

from pydantic import ValidationError

from epochbench import files
from epochbench.errors import InputError
from epochbench.plan.script_case import AnyCase
from epochbench.record import Record, first_problem
from epochbench.results.result import Result
from epochbench.results.storage import secrets

R = TypeVar("R", bound=Record)


class _Manifest(Record):
    format: Literal[1] = 1
    name: str | None
    saved_as: Path | None = None
    id: str | None = None

    def write_to(self, folder: Path) -> None:
        files.write_atomically(folder / "run.json", self.model_dump_json().encode())


class Journal:
    def __init__(self, folder: Path, manifest: _Manifest) -> None:
        self.folder = folder
        self.scratch = folder / ".scratch"  # seen by every node, and removed at the end
        self.id = manifest.id
        self._manifest = manifest
        with files.writing(folder):
            self._lock = _lock(folder / ".lock")
            self.began_ns = os.fstat(self._lock).st_mtime_ns  # by the file system's own clock
            files.remove_tree(self.scratch)  # a killed run leaves it behind
            self.scratch.mkdir(mode=0o700, exist_ok=True)

    @classmethod
    def begin(cls, results: Path, name: str | None) -> Self:
        """In results/NAME, or results/NAME.2 and so on if that is taken."""
        stem = name or f"{datetime.now():%Y%m%d-%H%M%S}"
        with files.writing(results):
            results.mkdir(parents=True, exist_ok=True)
            taken = max(_numbered(results, stem), default=0)
            for number in itertools.count(taken + 1):
                folder = results / (stem if number == 1 else f"{stem}.{number}")
                with suppress(FileExistsError):
                    folder.mkdir()
                    break
        journal = cls(folder, manifest := _Manifest(name=name, id=uuid.uuid4().hex))
        manifest.write_to(folder)
        return journal

    @classmethod
    def resume(cls, results: Path, name: str) -> Self:
        """The latest run of this name."""
        for _, folder in sorted(_numbered(results, name).items(), reverse=True):
            file = folder / "run.json"
            if file.exists() and (manifest := read(file, _Manifest)).name == name:
                return cls(folder, manifest)
        raise InputError(
            f"--resume: {results} has no run named {name!r}. Check --benchmark-save and "
            "--results-dir, or remove --resume to start the run."
        )

    @property
    def saved_as(self) -> Path | None:
        """The file that this run saved before it was resumed, and now completes."""
        return self._manifest.saved_as

    def note_saved(self, path: Path) -> None:
        self._manifest = self._manifest.model_copy(update={"saved_as": path})
        self._manifest.write_to(self.folder)

    def case_folder(self, case: AnyCase) -> Path:
        return self.folder / case.id

    def store(self, result: Result) -> None:
        content = result.model_dump_json(indent=2, by_alias=True).encode()
        files.write_atomically(self.case_folder(result.case) / "result.json", content)

    def results(self) -> list[Result]:
        paths = sorted(self.folder.glob("*/result.json"))
        return [secrets.mask_result(read(path, Result)) for path in paths]

    def discard_scratch(self) -> None:
        files.remove_tree(self.scratch)


def _numbered(results: Path, stem: str) -> dict[int, Path]:
    pattern = re.compile(rf"{re.escape(stem)}(?:\.(\d+))?")
    folders = results.iterdir() if results.is_dir() else ()
    return {int(m[1] or 1): path for path in folders if (m := pattern.fullmatch(path.name))}


def read(path: Path, kind: type[R]) -> R:
    try:
        return kind.model_validate_json(files.read_text(path, limit_mib=64))
    except ValidationError as error:
        raise InputError(
            f"--resume: {path} is damaged or from a newer epochbench "
            f"({first_problem(error)[:200]}). Delete it to run that part again."
        ) from None


def _lock(path: Path) -> int:
    """Held until this process ends, however it does."""
    fd = os.open(path, os.O_CREAT | os.O_WRONLY, 0o644)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(
            f"--resume: the run in {path.parent} is still running. Wait for it to end."
        ) from None
    except OSError:
        pass  # Lustre is often mounted without locks, and the lock only guards against a slip
    return fd
