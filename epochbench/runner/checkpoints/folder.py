"""The fresh folder in which a run's checkpoints are written, and which goes with the run."""

import re
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from epochbench import files, tasks, text
from epochbench.errors import CaseFailure, InputError
from epochbench.launch.watch import Job
from epochbench.runner.nodes import Nodes, environment_for

_NO_ROOM = re.compile("No space left on device|Disk quota exceeded")
_ANOTHER = "give another --checkpoint-dir"


class Folder:
    def __init__(self, parent: Path) -> None:
        self.parent = parent
        try:
            self._path = Path(tempfile.mkdtemp(prefix="epochbench-", dir=parent))
        except OSError as error:
            raise InputError(
                f"cannot write in {parent}: {error.strerror}. Mend that, or {_ANOTHER}."
            ) from None

    def remove(self) -> None:
        files.remove_tree(self._path)

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self._path).free

    def problems(self, nodes: Nodes, hosts: Collection[str]) -> dict[str, str]:
        """By host, why it cannot use the folder."""
        task = tasks.TryFolder(folder=self._path)
        agents = [min(nodes.allocation.nodes[host]) for host in hosts]
        groups = [[Job(agent, task, environment_for(None))] for agent in agents]
        endings = nodes.launcher.run_side_by_side(groups, tasks.FolderTried)
        found = {}
        for host, ending in zip(hosts, endings, strict=True):
            if not isinstance(ending, list):
                found[host] = f"{host} could not try {self.parent}: {text.plain(str(ending))}"
            elif not ending[0].exists:
                found[host] = (
                    f"{host} does not share {self.parent} with the node that runs pytest. Give a "
                    "--checkpoint-dir that all nodes see."
                )
            elif ending[0].error:
                problem = f"{host} cannot write in {self.parent}: {ending[0].error}"
                found[host] = f"{problem}. Mend that, or {_ANOTHER}."
        return found

    @contextmanager
    def fresh(self, name: str) -> Iterator[Path]:
        """A folder in it, for one use. A failure in there that a full disk explains says so."""
        path = self._path / name
        with files.writing(path):
            path.mkdir()
        try:
            yield path
        except CaseFailure as failure:
            # torch.save does not pass the kernel's reason on.
            is_full = failure.raised and self.free_bytes < files.MIB // 16
            if is_full or _NO_ROOM.search(failure.reason):
                reason = f"the disk of {self.parent} is full, or its quota is used up"
                raise CaseFailure("crashed", f"{reason}. Make room, or {_ANOTHER}.") from None
            raise
        finally:
            files.remove_tree(path)
