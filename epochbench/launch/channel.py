"""Records over a socket, as lines of `ClassName {json}`. Nothing is ever unpickled."""

import socket
from typing import Generic, TypeVar

from epochbench.record import Record

R = TypeVar("R", bound=Record)


def encode(record: Record) -> str:
    return f"{type(record).__name__} {record.model_dump_json()}"


def decode(line: str, family: type[R]) -> R:
    name, _, body = line.partition(" ")
    for member in family.__subclasses__():
        if member.__name__ == name:
            return member.model_validate_json(body)
    raise ValueError(f"{name[:40]!r} is no {family.__name__}")


class Channel(Generic[R]):
    def __init__(self, connection: socket.socket, receives: type[R]) -> None:
        self.connection = connection
        self._family = receives
        self._unfinished = b""

    def fileno(self) -> int:
        return self.connection.fileno()

    def send(self, record: Record) -> None:
        self.connection.sendall(encode(record).encode() + b"\n")

    def receive(self) -> list[R]:
        """The records that one read completes. Call it when the socket is readable."""
        chunk = self.connection.recv(2**20)
        if not chunk:
            raise ConnectionError("the connection closed")
        *lines, self._unfinished = (self._unfinished + chunk).split(b"\n")
        return [decode(line.decode(), self._family) for line in lines]
