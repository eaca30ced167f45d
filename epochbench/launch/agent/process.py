"""An agent's handle on one job's process."""

import os
import re
import signal
import socket
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import ValidationError

from epochbench.launch import heartbeat
from epochbench.launch.agent import child
from epochbench.launch.agent.log import MaskedLog
from epochbench.launch.messages import Ended, Fault, Start
from epochbench.launch.sandbox import shared_memory

_LOG_TAIL_BYTES = 1000
_WORKING_CPU_SECONDS = 0.035  # in the half second between two reports
_LEAST_READING_SECONDS = 0.4  # between two readings, as each one lists all the machine's processes


class Process:
    def __init__(
        self, order: Start, listener: socket.socket | None, private: Iterable[socket.socket]
    ) -> None:
        """Fork the job. It inherits `listener`, and closes the agent's `private` sockets."""
        self.job = order.job
        self._log = order.log
        self._masked_log = None
        if order.log and order.secrets:
            self._masked_log = MaskedLog(order.log, order.secrets, _memory_file())
        self._shared_memory_list = order.sandbox.shared_memory_list if order.sandbox else None
        self._cpu_seconds = 0.0
        self._read_at = time.monotonic()
        self._fds = child.Descriptors(_memory_file(), _memory_file(), _memory_file())
        os.ftruncate(self._fds.heartbeat, heartbeat.SIZE_BYTES)
        self.heartbeat = heartbeat.Heartbeat(self._fds.heartbeat)
        self.heartbeat.begin()
        self._oom_kills_before = _oom_kills()
        agent = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            for connection in private:
                connection.close()
            output = self._masked_log.buffer if self._masked_log else None
            child.become(order, self._fds, listener.fileno() if listener else None, agent, output)

    def update_log(self) -> None:
        if self._masked_log:
            self._masked_log.copy_lines()

    def ask_for_stack(self) -> None:
        os.kill(self.pid, child.STACK_SIGNAL)

    def stack(self) -> str:
        """The main thread's stack, which faulthandler writes last."""
        dump = child.read_all(self._fds.stack).decode(errors="replace")
        stacks = [part for part in dump.split("\n\n") if "most recent call first" in part]
        return stacks[-1].strip() if stacks else ""

    def has_worked(self) -> bool:
        """Since the last reading. A deadlocked rank's threads still wake a little."""
        now = time.monotonic()
        if now < self._read_at + _LEAST_READING_SECONDS:
            return False
        self._read_at = now
        try:
            process = psutil.Process(self.pid)
            family = [process, *process.children(recursive=True)]
            used = sum(sum(member.cpu_times()[:4]) for member in family)
            waits_for_disk = any(member.status() == psutil.STATUS_DISK_SLEEP for member in family)
        except psutil.Error:  # one of them has just ended
            return True
        before, self._cpu_seconds = self._cpu_seconds, used
        return waits_for_disk or abs(used - before) > _WORKING_CPU_SECONDS

    def has_exited(self) -> bool:
        # WNOWAIT keeps the pid ours, so that `end` cannot signal a stranger's group.
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def kill(self) -> None:
        if self._shared_memory_list:
            shared_memory.note_in_use(self._shared_memory_list)
        os.kill(self.pid, signal.SIGKILL)
        with suppress(ProcessLookupError):  # it has not made its group yet
            os.killpg(self.pid, signal.SIGKILL)

    def end(self) -> Ended:
        """Kill what is left of the job, and say how it ended."""
        self.kill()
        code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        if self._masked_log:
            self._masked_log.close()
        try:
            return Ended.model_validate_json(child.read_all(self._fds.mailbox))
        except ValidationError:
            return Ended(job=self.job, fault=self._silent_death(code))
        finally:
            for fd in self._fds:
                os.close(fd)

    def _silent_death(self, code: int) -> Fault:
        now = time.time()
        if code == -signal.SIGKILL and _oom_kills() > self._oom_kills_before:
            return Fault(kind="oom", summary="the kernel killed it for lack of memory", at=now)
        summary = (
            f"killed by signal {-code} ({signal.strsignal(-code)})"
            if code < 0
            else f"exited with code {code} before it had finished"
        )
        evidence = f"{self.stack()}\n{self._last_words()}".strip()
        return Fault(kind="killed", summary=summary, traceback=evidence, at=now)

    def _last_words(self) -> str:
        """C++ code that aborts says why in the log alone."""
        with suppress(OSError), (self._log or Path(os.devnull)).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - _LOG_TAIL_BYTES))
            if tail := log.read().decode(errors="replace").strip():
                return f"The end of {self._log}:\n{tail}"
        return ""


def _memory_file() -> int:
    """A file that needs no disk space and no cleaning up."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("epochbench")
    with tempfile.TemporaryFile(dir="/dev/shm") as file:  # some conda builds lack memfd_create
        return os.dup(file.fileno())


def _oom_kills() -> int:
    """How often the kernel has killed for memory, for the machine or for any cgroup."""
    with suppress(OSError):
        if found := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(found[1])
    return 0
