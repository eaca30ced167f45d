"""How agents on other nodes find their leader, and how each proves itself to the other.

The leader leaves its address and a secret in a file that only the user can read. Each side then
answers the other's random challenge, so the secret never crosses the network.
"""

import hmac
import os
import queue
import resource
import secrets
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from epochbench import files
from epochbench.errors import InputError
from epochbench.launch import slurm
from epochbench.launch.network import LOOPBACK
from epochbench.record import Record

JOIN_SECONDS = 180  # shared file systems may hide a new file from other nodes for a minute
_HANDSHAKE_SECONDS = 10
_STALE_SECONDS = 30  # for the leader to replace the file of an earlier job of the same name
_TOKEN_BYTES = 32  # a challenge, and also a SHA-256 proof
_TASK_BYTES = 4
_NODE_BYTES = 255


class Invitation(Record):
    host: str | None  # None: the host on which srun ran
    port: int
    secret: str


class Reception:
    """The leader's side. It listens only until every agent has joined."""

    def __init__(self, file: Path, host: str | None) -> None:
        # There is a connection for each agent, and the usual soft limit is 1,024.
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        self.nodes: dict[socket.socket, str] = {}  # as Slurm names them
        self._file = file
        self._secret = secrets.token_hex(_TOKEN_BYTES)
        self._joined: queue.Queue[tuple[int, socket.socket]] = queue.Queue()
        self._listener = socket.create_server((host if host == LOOPBACK else "", 0), backlog=4096)
        port = self._listener.getsockname()[1]
        try:
            _post(Invitation(host=host, port=port, secret=self._secret), file)
        except InputError:
            self._listener.close()
            raise
        threading.Thread(target=self._accept, daemon=True).start()

    def wait_for(self, agents: int, ended: Callable[[], int] = lambda: 0) -> list[socket.socket]:
        """The connections of those that joined in time, in the order of their tasks.

        `ended` counts the tasks that have exited, and so never will.
        """
        joined: dict[int, socket.socket] = {}
        deadline = time.monotonic() + JOIN_SECONDS
        try:
            while len(joined) + ended() < agents and time.monotonic() < deadline:
                with suppress(queue.Empty):
                    task, connection = self._joined.get(timeout=0.1)
                    joined[task] = connection
        finally:
            self._file.unlink(missing_ok=True)
            self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
        return [joined[task] for task in sorted(joined)]

    def _accept(self) -> None:
        while self._listener.fileno() != -1:
            try:
                connection, _ = self._listener.accept()
            except OSError:  # closed, or out of descriptors until the strays time out
                time.sleep(0.05)
                continue
            # A thread each, so that a silent stranger holds up nobody.
            threading.Thread(target=self._admit, args=(connection,), daemon=True).start()

    def _admit(self, connection: socket.socket) -> None:
        try:
            _authenticate(connection, self._secret, own=b"leader", other=b"agent")
            task = int.from_bytes(_read(connection, _TASK_BYTES))
            self.nodes[connection] = _read(connection, _NODE_BYTES).decode().strip()
        except OSError:
            connection.close()
        else:
            self._joined.put((task, _for_long_use(connection)))


def _post(invitation: Invitation, file: Path) -> None:
    """Replaces the invitation of a leader that was killed, and never that of a live one."""
    with files.writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            earlier = file.read_bytes()
            age_seconds = time.time() - file.stat().st_mtime
            is_stale = not _is_live(earlier, age_seconds, invitation)
            if is_stale and file.read_bytes() == earlier:  # another leader may have been faster
                file.unlink()
        try:
            with open(file, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as out:
                out.write(invitation.model_dump_json())
        except FileExistsError:
            raise InputError(
                f"another job is starting with the same id, and its tasks are joining it through "
                f"{file}. Give each job a --results-dir of its own, or start this one later."
            ) from None


def _is_live(content: bytes, age_seconds: float, own: Invitation) -> bool:
    """Whether the leader that wrote this invitation still answers."""
    try:
        invitation = Invitation.model_validate_json(content)
        if (invitation.host, invitation.port) == (own.host, own.port):
            return False
        address = invitation.host or LOOPBACK, invitation.port
        with socket.create_connection(address, _HANDSHAKE_SECONDS) as connection:
            _authenticate(connection, invitation.secret, own=b"agent", other=b"leader")
    except (ConnectionError, PermissionError):  # nobody has the port, or a stranger has
        return False
    except (OSError, ValidationError):  # out of reach, or half written
        return age_seconds < JOIN_SECONDS
    return True


def join(file: Path, task: int) -> socket.socket:
    """The agent's side."""
    deadline = time.monotonic() + _STALE_SECONDS
    while True:
        invitation = _await_invitation(file)
        host = invitation.host or os.environ["SLURM_LAUNCH_NODE_IPADDR"]
        try:
            connection = socket.create_connection((host, invitation.port), _HANDSHAKE_SECONDS)
            _authenticate(connection, invitation.secret, own=b"agent", other=b"leader")
            node = slurm.own_node().encode().ljust(_NODE_BYTES)
            connection.sendall(task.to_bytes(_TASK_BYTES) + node)
            return _for_long_use(connection)
        except OSError as error:
            if not (isinstance(error, ConnectionRefusedError) and time.monotonic() < deadline):
                raise InputError(
                    f"cannot join the leader at {host}:{invitation.port}: {error}. Its name must "
                    "resolve on this node, and no firewall may block the job's nodes."
                ) from error
        time.sleep(0.5)


def _await_invitation(file: Path) -> Invitation:
    deadline = time.monotonic() + JOIN_SECONDS
    while time.monotonic() < deadline:
        with suppress(FileNotFoundError, ValidationError), file.open() as opened:
            status = os.fstat(opened.fileno())
            if status.st_uid != os.getuid() or status.st_mode & 0o077:
                raise InputError(
                    f"{file} holds the job's secret but is not private to you. Put "
                    "--results-dir on a file system that keeps owners and permissions."
                )
            return Invitation.model_validate_json(opened.read())
        time.sleep(0.1)
    raise InputError(
        f"the first task never invited this one: {file} did not appear. If that task has printed "
        "no error, check that all nodes share this folder, which is --results-dir."
    )


def _authenticate(connection: socket.socket, secret: str, *, own: bytes, other: bytes) -> None:
    connection.settimeout(_HANDSHAKE_SECONDS)
    ours = secrets.token_bytes(_TOKEN_BYTES)
    connection.sendall(ours)
    theirs = _read(connection, _TOKEN_BYTES)
    # The role is in the proof, so that nobody can pass by echoing it.
    connection.sendall(hmac.digest(secret.encode(), own + theirs + ours, "sha256"))
    expected = hmac.digest(secret.encode(), other + ours + theirs, "sha256")
    if not hmac.compare_digest(_read(connection, _TOKEN_BYTES), expected):
        raise PermissionError("the other side does not know this job's secret")


def _read(connection: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (chunk := connection.recv(size - len(received))):
            raise ConnectionError("the other side closed the connection")
        received += chunk
    return received


def _for_long_use(connection: socket.socket) -> socket.socket:
    """Have the kernel notice within two minutes that the other node has vanished."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_KEEPIDLE, 30),
        (socket.TCP_KEEPINTVL, 10),
        (socket.TCP_USER_TIMEOUT, 120_000),
        (socket.TCP_NODELAY, 1),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)
    return connection
