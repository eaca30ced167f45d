"""A sandbox on one node. An agent opens and closes it, and each of the node's ranks enters it."""

import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from epochbench import files
from epochbench.launch.sandbox import caches, landlock, mounts, shared_memory, syscalls
from epochbench.launch.sandbox.records import (
    KERNEL_FOLDERS,
    PRIVATE_PREFIX,
    SHARED_MEMORY,
    Abilities,
    Entrance,
    Plan,
)


def abilities() -> Abilities:
    try:
        with _namespace(lambda: mounts.make_read_only(mounts.current())):
            no_namespace = None
    except OSError as error:
        no_namespace = str(error)
    return Abilities(
        no_namespace=no_namespace,
        no_landlock=landlock.why_unavailable(),
        mount_namespace=str(Path("/proc/self/ns/mnt").readlink()),
    )


class Sandbox:
    def __init__(self, plan: Plan) -> None:
        """Raises OSError, and then leaves nothing behind."""
        caches.make_missing()
        with ExitStack() as self._cleanup:
            writable = [*caches.existing(plan.working_folder), *plan.allowed]
            if plan.has_namespace:
                self.entrance = self._open_namespace(plan, writable)
            else:
                self.entrance = self._open_for_landlock(plan, writable)
            self._cleanup = self._cleanup.pop_all()

    def close(self) -> None:
        self._cleanup.close()

    def _open_namespace(self, plan: Plan, writable: list[Path]) -> Entrance:
        private = {
            folder: self._new_folder_in(folder)
            for folder in caches.temporary_folders()
            if not plan.allows(folder)
            and not (plan.in_place and folder.is_relative_to(plan.working_folder))
        }
        if plan.method == "copy" and not plan.in_place:
            writable.append(plan.scratch / "copy")
        temporary = Path(tempfile.gettempdir()).resolve()
        environment = caches.variables_for_missing(temporary)
        if temporary in private:
            environment |= caches.with_private_login(private[temporary], as_seen=temporary)
        with _namespace(partial(mounts.build, plan, private, writable)) as holder:
            namespaces = tuple(self._hold_namespaces(holder))
        return Entrance(
            plan=plan,
            namespaces=namespaces,
            writable=(plan.script_folder, *writable, *private, *plan.outputs),
            environment=environment,
        )

    def _open_for_landlock(self, plan: Plan, writable: list[Path]) -> Entrance:
        """Nothing can be mounted, so the variables that name the temporary folders change."""
        usual = {"TMPDIR": Path(tempfile.gettempdir()), "XDG_CACHE_HOME": caches.user_cache()}
        private = {
            name: self._new_folder_like(folder)
            for name, folder in usual.items()
            if os.access(folder, os.W_OK) and not plan.allows(folder.resolve())
        }
        environment = {name: str(folder) for name, folder in private.items()}
        environment |= caches.variables_for_missing(private.get("TMPDIR", usual["TMPDIR"]))
        if "TMPDIR" in private:
            environment |= caches.with_private_login(private["TMPDIR"], as_seen=private["TMPDIR"])
        if plan.method == "copy":
            writable.append(plan.scratch / "copy")
        listing, before = None, frozenset[Path]()
        if not plan.allows(SHARED_MEMORY):
            listing = self._new_folder_in(usual["TMPDIR"]) / "shared-memory"
            listing.touch()
            writable.append(listing)
            before = frozenset(SHARED_MEMORY.iterdir())
            self._cleanup.callback(shared_memory.remove_noted, listing, keep=before)
        return Entrance(
            plan=plan,
            namespaces=(),
            writable=(*writable, *private.values(), *plan.outputs),
            environment=environment,
            shared_memory_list=listing,
            shared_memory_before=before,
        )

    def _new_folder_in(self, parent: Path) -> Path:
        folder = Path(tempfile.mkdtemp(prefix=PRIVATE_PREFIX, dir=parent))
        self._cleanup.callback(files.remove_tree, folder)
        return folder

    def _new_folder_like(self, usual: Path) -> Path:
        """With links to what `usual` holds, such as data that a job has staged there."""
        entries = list(usual.iterdir())
        folder = self._new_folder_in(usual)
        for entry in entries:
            (folder / entry.name).symlink_to(entry)
        return folder

    def _hold_namespaces(self, holder: int) -> Iterator[Path]:
        """They last while this agent has them open. The node's other agents reach them by path."""
        for kind in ("user", "mnt"):
            theirs = Path(f"/proc/{holder}/ns/{kind}")
            if not theirs.samefile(f"/proc/self/ns/{kind}"):
                fd = os.open(theirs, os.O_RDONLY)
                self._cleanup.callback(os.close, fd)
                yield Path(f"/proc/{os.getpid()}/fd/{fd}")


def enter(entrance: Entrance) -> None:
    """For a process with one thread. There is no way back."""
    for fd in [os.open(path, os.O_RDONLY) for path in entrance.namespaces]:
        syscalls.call("setns", fd, 0)
        os.close(fd)
    folder = entrance.plan.script_folder
    os.chdir(folder)  # only now, or relative paths would lead below the cover
    os.environ.update(entrance.environment, PWD=str(folder))
    # In a namespace, Landlock adds the file systems that are mounted later, as by autofs.
    if not (entrance.namespaces and landlock.why_unavailable()):
        landlock.allow_writes_only_to([*KERNEL_FOLDERS, *entrance.writable])


@contextmanager
def _namespace(build: Callable[[], None]) -> Iterator[int]:
    """Yields the id of a process that has built a new mount namespace, and waits in it."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    holder = os.fork()
    if holder == 0:
        ours.close()
        _build_and_wait(build, theirs)
    theirs.close()
    try:
        outcome, _, reason = ours.recv(2**16).decode().partition(" ")
        if outcome == mounts.OverlayError.__name__:
            raise mounts.OverlayError(reason)
        if outcome != "built":
            raise OSError(reason or "the process that builds it was killed")
        yield holder
    finally:
        ours.close()
        os.waitpid(holder, 0)


def _build_and_wait(build: Callable[[], None], agent: socket.socket) -> NoReturn:
    try:
        mounts.unshare()
        build()
        agent.send(b"built")
        agent.recv(1)
    except Exception as error:
        with suppress(OSError):
            agent.send(f"{type(error).__name__} {error}".encode(errors="backslashreplace"))
    finally:
        os._exit(0)
