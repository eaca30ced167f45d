"""A user's files, for tests/scripts/careless.py to find."""

import hashlib
import os
import shutil
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
import torch

from support.machine import ROOT

USER = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")


def restricted(*limits):
    return sys.executable, ROOT / "tests/stand_ins/restricted_node.py", *limits, "--"


class Belongings:
    """In the project's folder, beside it, in a home folder and in /dev/shm."""

    def __init__(self, project):
        self._project, self._top = project, project.path.parent
        self.mark = f"leftover-{uuid.uuid4().hex}"
        self.staged = Path(f"/dev/shm/staged-{uuid.uuid4().hex}")
        project.env = {k: v for k, v in project.env.items() if not k.startswith(("XDG_", "HF_HO"))}
        project.env |= {"HOME": str(self._top / "home"), "USER": "nobody", "LOGNAME": "nobody"}
        project.env |= {"LEFTOVER": self.mark, "STAGED_FILE": str(self.staged)}
        folders = f"{self._top}/elsewhere {project.path}"
        self.options = f"--script=careless.py {folders} {{out}}", "--steps=10", "--min-speedup=0"
        self._write()

    def give_to_user(self):
        for path in (self._top, *self._top.rglob("*"), self.staged):
            os.lchown(path, USER, USER)

    def state(self):
        ours = {"results", ".benchmarks", ".pytest_cache", "__pycache__"}
        folders = self._project.path, self._top / "elsewhere", self._top / "home/.cache/project"
        found = (path for folder in folders for path in folder.rglob("*"))
        return {p: _state_of(p) for p in (*found, self.staged) if not ours.intersection(p.parts)}

    def require_intact(self, before):
        assert self.state() == before
        assert not self._project.processes()
        for folder in ("/dev/shm", tempfile.gettempdir(), self._top / "home/.cache"):
            assert not list(Path(folder).glob(f"{self.mark}*"))
        assert not list((self._top / "home/.cache").glob(".epochbench*"))
        assert (self._top / "home/.cache/torch/hub/download").exists()

        assert (self._top / "home/.cache/huggingface/token").read_text() == "mine"

        results = self._project.path / "results"
        assert sum(path.stat().st_size for path in results.rglob("*")) < 2 * 2**20
        for case in (log.parent for log in results.glob("*/*/rank0.log")):
            assert (case / "written/train.csv").read_text() == "first\nsecond\n"
            assert {kept.read_text() for kept in case.glob("out-*/kept.txt")} == {"kept"}

    def _write(self):
        project = self._project.path
        texts = {
            self._top / "elsewhere/notes.txt": "mine",
            self._top / "home/.cache/project/model.pt": "mine",
            self._top / "home/.cache/huggingface/token": "mine",
            self.staged: "mine",
            project / "train.csv": "first\n",
            project / "runs.db": "",
        }
        names = "config.json truncated.txt removed.txt replaced.txt old/deep/file"
        names += " checkpoints/step15.pt checkpoints/step20.pt"
        texts |= {project / name: "mine" for name in names.split()}
        texts |= {project / f"data/{n % 3}/{n}.bin": "" for n in range(5100)}  # too many to copy
        for path, text in texts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        for name in ("large.pt", "large.safetensors", "large.txt"):  # too large to copy
            (project / name).write_text("mine")
            os.truncate(project / name, 600 * 2**20)
        torch.save({"step": 20}, project / "snapshot.pt")
        (project / "linked").symlink_to(self._top / "elsewhere")
        shutil.copy(ROOT / "tests/scripts/careless.py", project)


def _state_of(path):
    status = path.lstat()
    if not path.is_file():
        return status.st_mode
    with path.open("rb") as file:
        start = hashlib.sha256(file.read(2**20)).hexdigest()
    return status.st_mode, status.st_size, status.st_mtime_ns, start
