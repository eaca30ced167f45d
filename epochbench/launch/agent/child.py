"""The life of one job's process, from the fork to its exit."""

import ctypes
import errno
import faulthandler
import os
import pkgutil
import re
import signal
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

from epochbench import text
from epochbench.errors import InputError
from epochbench.launch.heartbeat import Heartbeat
from epochbench.launch.messages import Ended, Fault, Start
from epochbench.launch.sandbox import node, shared_memory, syscalls
from epochbench.masking import Masker
from epochbench.record import Record

STACK_SIGNAL = signal.SIGUSR2
LISTENER_VARIABLE = "EPOCHBENCH_LISTENER_FD"
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|bad_alloc"
    r"|_ALLOC(ATION)?_FAILED|Failed to CUDA (calloc|host alloc)",  # cuBLAS and cuDNN; NCCL
    re.IGNORECASE,
)


class Descriptors(NamedTuple):
    """Unnamed files that a job shares with its agent."""

    mailbox: int  # holds the `Start` order, and at the end the `Ended` notice
    heartbeat: int
    stack: int


class Job(Heartbeat):
    """What a task is given. One that cannot return to its caller ends through this."""

    def __init__(self, order: Start, fds: Descriptors) -> None:
        super().__init__(fds.heartbeat)
        self._order, self._fds = order, fds
        self.sandbox = order.sandbox

    def end(self, outcome: Record | BaseException) -> NoReturn:
        order = self._order
        if self.sandbox and self.sandbox.shared_memory_list:
            shared_memory.note_in_use(self.sandbox.shared_memory_list)
        if isinstance(outcome, BaseException):
            _end(Ended(job=order.job, fault=_fault(outcome, order)), self._fds)
        ended = Ended(job=order.job, value=outcome.model_dump_json())
        _end(ended, self._fds, tidily=bool(order.wrapper))


def read_all(fd: int) -> bytes:
    return os.pread(fd, os.fstat(fd).st_size, 0)


def overwrite(fd: int, content: str) -> None:
    os.ftruncate(fd, 0)
    os.pwrite(fd, content.encode(), 0)


def become(
    order: Start, fds: Descriptors, listener: int | None, agent: int, output: int | None
) -> NoReturn:
    """Turn a process just forked from `agent` into the job. It prints to `output`, or its log."""
    try:
        _detach(agent)
        os.environ.update(order.environment)
        if listener is not None and not order.wrapper:  # a wrapper may not pass descriptors on
            os.set_inheritable(listener, True)
            os.environ[LISTENER_VARIABLE] = str(listener)
        if order.log:
            order.log.parent.mkdir(parents=True, exist_ok=True)
            with order.log.open("ab") as log:
                os.dup2(output or log.fileno(), 1)
                os.dup2(output or log.fileno(), 2)
        if order.sandbox:
            node.enter(order.sandbox)
            signal_at_parents_death(signal.SIGKILL)  # joining a user namespace may clear it
        if order.cold or order.wrapper:
            overwrite(fds.mailbox, order.model_dump_json())
            for fd in fds:
                os.set_inheritable(fd, True)
            # A wrapper may not pass descriptors on, and a sandbox hides the agent's.
            owner = os.getpid() if order.sandbox else agent
            paths = [f"/proc/{owner}/fd/{fd}" for fd in fds]
            command = [*order.wrapper, sys.executable, "-u", "-P", "-m", __name__, *paths]
            os.execv(command[0], command)
    except BaseException as error:
        _end(Ended(job=order.job, fault=_fault(error, order)), fds)
    _run(order, fds)


def _detach(agent: int) -> None:
    os.setpgid(0, 0)  # so that one signal ends the job together with its loader workers
    signal_at_parents_death(signal.SIGKILL)
    if os.getppid() != agent:
        os._exit(1)
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    with suppress(OSError):  # when memory runs out, the kernel should pick a rank, not pytest
        Path("/proc/self/oom_score_adj").write_text("1000")


def signal_at_parents_death(number: signal.Signals) -> None:
    syscalls.prctl(syscalls.PR_SET_PDEATHSIG, number)


def _run(order: Start, fds: Descriptors) -> NoReturn:
    job = Job(order, fds)
    try:
        faulthandler.enable(fds.stack, all_threads=False)
        faulthandler.register(STACK_SIGNAL, fds.stack, all_threads=True)
        task = pkgutil.resolve_name(order.task_type).model_validate_json(order.task)
        job.end(pkgutil.resolve_name(task.entry)(task, job))
    except BaseException as error:
        job.end(error)


def _fault(error: BaseException, order: Start) -> Fault:
    at = time.time()
    mask = Masker(order.secrets).text
    if isinstance(error, InputError):
        return Fault(kind="input", summary=text.encodable(mask(str(error))), at=at)
    no_memory = (
        isinstance(error, MemoryError)
        or getattr(error, "errno", None) == errno.ENOMEM
        or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)))
    )
    kind: Literal["oom", "exception"] = "oom" if no_memory else "exception"
    first_line = mask(str(error)).strip().partition("\n")[0]
    return Fault(
        kind=kind,
        summary=text.encodable(f"{type(error).__name__}: {first_line}".removesuffix(": ")),
        traceback=text.encodable(mask("".join(traceback.format_exception(error)))),
        at=at,
    )


def _end(ended: Ended, fds: Descriptors, *, tidily: bool = False) -> NoReturn:
    try:
        overwrite(fds.mailbox, ended.model_dump_json())
        if ended.fault:
            print(ended.fault.traceback or ended.fault.summary, file=sys.stderr)
        sys.stdout.flush()
        if tidily:  # a profiler collects its last events in an exit handler
            ctypes.CDLL(None).exit(0)
    finally:
        os._exit(0)  # the agent's exit handlers are not ours to run


if __name__ == "__main__":
    signal_at_parents_death(signal.SIGKILL)  # the parent may now be a wrapper
    _fds = Descriptors(*(os.open(path, os.O_RDWR) for path in sys.argv[1:]))
    _order = Start.model_validate_json(read_all(_fds.mailbox))
    overwrite(_fds.mailbox, "")
    _run(_order, _fds)
