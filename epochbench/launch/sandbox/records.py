"""What the leader, an agent and a rank tell each other about a sandbox."""

from pathlib import Path
from typing import Literal

from epochbench.record import Record

SHARED_MEMORY = Path("/dev/shm")
# These hold no files of the user's, apart from /dev/shm, and CUDA and NCCL write to them.
KERNEL_FOLDERS = Path("/proc"), Path("/sys"), Path("/dev")
# Where the working folder is covered, links in the cover lead to these two.
ORIGINALS = SHARED_MEMORY / ".epochbench/originals"  # the user's folder, read-only
OUTPUTS = SHARED_MEMORY / ".epochbench/outputs"  # the case's results, by their path below it
PRIVATE_PREFIX = ".epochbench-"  # of a folder that stands in for the temporary one that it is in


class Abilities(Record):
    """Of one agent. Each `no_` field holds the reason, or None if the kernel has the feature."""

    no_namespace: str | None
    no_landlock: str | None
    mount_namespace: str  # the agent's own. Agents in two containers cannot share a new one


class Plan(Record):
    """One launch's sandbox, alike on all of its nodes."""

    working_folder: Path
    # overlay: `scratch` holds the upper layer. copy: it holds a copy of the working folder.
    # direct: the user has allowed writes to the working folder itself.
    method: Literal["overlay", "copy", "direct"]
    scratch: Path
    has_namespace: bool  # without one, Landlock alone guards the files
    uncopied: tuple[Path, ...] = ()  # folders that are mounted into the copy, read-only
    outputs: tuple[Path, ...] = ()  # folders for the case's results
    allowed: tuple[Path, ...] = ()  # by --allow-writes

    @property
    def has_own_shared_memory(self) -> bool:
        return self.has_namespace and not self.allows(SHARED_MEMORY)

    @property
    def in_place(self) -> bool:
        """Whether the overlay or copy is mounted over the working folder, and so has its path."""
        return self.has_own_shared_memory and self.method != "direct"

    def allows(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.allowed))

    def users_path(self, path: Path) -> Path:
        """The user's own path for one that the script sees."""
        for seen, real in ((ORIGINALS, self.working_folder), (self.scratch / "copy", Path("/"))):
            if path.is_relative_to(seen):
                path = real / path.relative_to(seen)
        return Path(*(part for part in path.parts if not part.startswith(PRIVATE_PREFIX)))

    @property
    def written(self) -> Path:
        """Where the script's writes below its working folder land."""
        if self.method == "overlay":
            return self.scratch / "upper"
        return self.scratch / "copy" / self.working_folder.relative_to("/")

    @property
    def script_folder(self) -> Path:
        """The working folder as the script sees it."""
        is_moved = self.method == "copy" and not self.in_place
        return self.written if is_moved else self.working_folder

    @property
    def originals(self) -> Path:
        """What the links in a copy point into."""
        return ORIGINALS if self.in_place else self.working_folder


class Entrance(Record):
    """How a rank enters the sandbox that is open on its node."""

    plan: Plan
    namespaces: tuple[Path, ...]  # to join, in this order
    writable: tuple[Path, ...]
    environment: dict[str, str]
    # Without a namespace /dev/shm is everyone's, so the ranks list here what they make in it.
    shared_memory_list: Path | None = None
    shared_memory_before: frozenset[Path] = frozenset()
