"""The leader's connections to its agents."""

import ipaddress
import selectors
import socket
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TypeVar

from epochbench.launch.channel import Channel
from epochbench.launch.messages import Lost, Notice, Order

N = TypeVar("N", bound=Notice)


class Cluster:
    """Agents are known by their position in `connections`."""

    def __init__(self, connections: Sequence[socket.socket], hosts: Sequence[str]) -> None:
        self.agents = range(len(connections))
        self.hosts = dict(enumerate(hosts))
        self.lost: dict[int, str] = {}
        self.heard_at: dict[int, float] = {}
        self._channels = [Channel(connection, Notice) for connection in connections]
        self._backlog: list[tuple[int, Notice]] = []  # what came while `ask` was waiting
        self._selector = selectors.DefaultSelector()
        for agent, channel in enumerate(self._channels):
            self._selector.register(channel, selectors.EVENT_READ, agent)

    @property
    def alive(self) -> list[int]:
        return [agent for agent in self.agents if agent not in self.lost]

    def send(self, agent: int, order: Order) -> None:
        if agent not in self.lost:
            try:
                self._channels[agent].send(order)
            except OSError as error:
                self.lose(agent, str(error))

    def poll(self, timeout: float) -> list[tuple[int, Notice]]:
        backlog, self._backlog = self._backlog, []
        return backlog + self._receive(0 if backlog else timeout)

    def ask(
        self, agents: Collection[int], order: Order, answer: type[N], timeout: float
    ) -> dict[int, N]:
        """Give an order and collect the answers. An agent that gives none in time is lost."""
        for agent in agents:
            self.send(agent, order)
        answers: dict[int, N] = {}
        waiting, others = set(agents), []
        deadline = time.monotonic() + timeout
        while waiting and (left := deadline - time.monotonic()) > 0:
            waiting.difference_update(self.lost)
            for agent, notice in self._receive(left if waiting else 0):
                if isinstance(notice, answer) and agent in waiting:
                    waiting.remove(agent)
                    answers[agent] = notice
                else:
                    others.append((agent, notice))
        self._backlog += others
        for agent in waiting:
            self.lose(agent, f"it did not answer for {timeout:g} s")
        return answers

    def lose(self, agent: int, reason: str) -> None:
        if agent not in self.lost:
            self.lost[agent] = reason
            self._selector.unregister(self._channels[agent])
            self._channels[agent].connection.close()  # should it wake up, it ends its ranks

    def address_of(self, host: str) -> str:
        """That from which its agent came, as a cloud machine's name often does not resolve."""
        for agent in (agent for agent in self.alive if self.hosts[agent] == host):
            if (connection := self._channels[agent].connection).family == socket.AF_INET:
                with suppress(OSError):
                    if not ipaddress.ip_address(address := connection.getpeername()[0]).is_loopback:
                        return str(address)
        return host

    def describe_loss(self, agent: int) -> str:
        return f"the agent on {self.hosts[agent]} was lost: {self.lost[agent]}"

    def _receive(self, timeout: float) -> list[tuple[int, Notice]]:
        notices = []
        for key, _ in self._selector.select(timeout):
            agent = key.data
            self.heard_at[agent] = time.monotonic()
            try:
                received = self._channels[agent].receive()
            except (OSError, ValueError) as error:
                received = [Lost(reason=str(error))]
            for notice in received:
                if isinstance(notice, Lost):
                    self.lose(agent, notice.reason)
                else:
                    notices.append((agent, notice))
        return notices
