"""What the leader and an agent say to each other."""

from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from epochbench.launch.heartbeat import Progress
from epochbench.launch.sandbox.records import Abilities, Entrance, Plan
from epochbench.record import Record


class Task(Record):
    """The input of a job. Its function also takes a `Heartbeat`, and returns a record."""

    # "module:function". It is given by name, so that the leader need not import that module.
    entry: ClassVar[str]


class Order(Record):
    """From the leader to an agent."""


class Warm(Order):
    """Import these now, so that no process forked later has to. Answered by `Ready`."""

    libraries: tuple[str, ...]
    environment: dict[str, str]


class Listen(Order):
    """Open the port at which a case's ranks will meet. Answered by `Listening`."""

    peer: str | None  # another node that must reach the port; without one, it is on loopback


class Start(Order):
    job: int
    task_type: str  # "module:class"
    task: str = Field(repr=False)  # JSON
    environment: dict[str, str]
    log: Path | None
    cold: bool
    wrapper: tuple[str, ...]  # a command to run a new interpreter under
    sandbox: Entrance | None
    secrets: tuple[str, ...] = Field(repr=False)  # to mask in its log


class ProbeSandbox(Order):
    """Answered by `SandboxProbed`."""


class OpenSandbox(Order):
    """Answered by `SandboxOpened`."""

    plan: Plan


class CloseSandbox(Order):
    """Answered by `Ready`, once its temporary files are gone."""


class DumpStacks(Order):
    """Answered by `Stacks`."""

    jobs: frozenset[int]


class Stop(Order):
    """Answered by `Ready`, once they are gone."""

    jobs: frozenset[int]


class Notice(Record):
    """From an agent to the leader."""


class Ready(Notice):
    pass


class Listening(Notice):
    address: str
    port: int


class SandboxProbed(Notice):
    abilities: Abilities


class SandboxOpened(Notice):
    entrance: Entrance | None = None
    error: str = ""  # why there is no entrance
    overlay_failed: bool = False


class Advanced(Notice):
    jobs: dict[int, Progress]
    working: bool  # whether any of them has used a core or the disk since the last notice


class Stacks(Notice):
    jobs: dict[int, str]


class Fault(Record):
    kind: Literal["input", "exception", "oom", "killed"]
    summary: str
    traceback: str = ""
    at: float  # wall-clock seconds, to tell a cause from its consequences


class Ended(Notice):
    job: int
    value: str | None = None  # JSON
    fault: Fault | None = None


class Lost(Notice):
    reason: str
