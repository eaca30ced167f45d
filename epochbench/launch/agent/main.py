"""Starts, watches and ends jobs where it runs, on the leader's orders.

The agent is also the warm parent. It imports the libraries once and forks every job, so it has
one thread, never touches CUDA, and never runs a user's file itself.
"""

import gc
import importlib
import os
import select
import signal
import socket
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from epochbench import files
from epochbench.errors import InputError
from epochbench.launch import messages, network, rendezvous
from epochbench.launch.agent import child, orphans
from epochbench.launch.agent.process import Process
from epochbench.launch.channel import Channel
from epochbench.launch.job import LAUNCHER_VARIABLE, LIMIT_SIGNALS
from epochbench.launch.sandbox import node
from epochbench.launch.sandbox.mounts import OverlayError

REPORT_SECONDS = 0.5
_STACK_SECONDS = 0.5


def command(*arguments: str) -> list[str]:
    # -P: a `random.py` or `models/` in the user's folder must not shadow a library.
    return [sys.executable, "-u", "-P", "-m", "epochbench.launch.agent.main", *arguments]


class Agent:
    def __init__(self, connection: socket.socket) -> None:
        self._leader = Channel(connection, messages.Order)
        self._running: list[Process] = []
        self._listener: socket.socket | None = None
        self._sandbox: node.Sandbox | None = None
        self._wakeup, self._waker = socket.socketpair()

    def serve(self) -> None:
        """Obey the leader until its connection closes, however that comes about."""
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno())
        signal.signal(signal.SIGCHLD, lambda *_: None)
        orphans.adopt()
        try:
            while True:
                self._turn()
        except (ConnectionError, TimeoutError):
            pass
        except Exception as error:
            reason = str(error) if isinstance(error, InputError) else traceback.format_exc()
            self._leader.send(messages.Lost(reason=reason))
        finally:
            self._stop(self._running[:])
            if self._sandbox:  # the leader has gone, and cannot remove what the script wrote
                files.remove_tree(self._sandbox.entrance.plan.scratch)
                self._sandbox.close()

    def _turn(self) -> None:
        timeout = REPORT_SECONDS if self._running else None
        readable, _, _ = select.select([self._leader.connection, self._wakeup], [], [], timeout)
        if self._wakeup in readable:
            self._wakeup.recv(4096)
        if self._leader.connection in readable:
            for order in self._leader.receive():
                self._obey(order)
        if self._running:
            jobs = {process.job: process.heartbeat.read() for process in self._running}
            working = [p.has_worked() for p in self._running if not jobs[p.job].is_stepping]
            self._leader.send(messages.Advanced(jobs=jobs, working=any(working)))
        for process in self._running:
            process.update_log()
        orphans.reap(jobs=[process.pid for process in self._running])
        for process in [p for p in self._running if p.has_exited()]:
            self._leader.send(self._end(process))

    def _obey(self, order: messages.Order) -> None:
        match order:
            case messages.Warm():
                _warm(order)
                self._leader.send(messages.Ready())
            case messages.Listen():
                address = network.address_towards(order.peer) if order.peer else network.LOOPBACK
                self._listener = socket.create_server((address, 0), backlog=4096)
                port = self._listener.getsockname()[1]
                self._leader.send(messages.Listening(address=address, port=port))
            case messages.Start():
                # The port goes, still open, to the next job: rank 0. Nobody can take it meanwhile.
                private = self._leader.connection, self._wakeup, self._waker
                self._running.append(Process(order, self._listener, private))
                if self._listener:
                    self._listener.close()
                    self._listener = None
            case messages.ProbeSandbox():
                self._leader.send(messages.SandboxProbed(abilities=node.abilities()))
            case messages.OpenSandbox():
                self._leader.send(self._open_sandbox(order))
            case messages.CloseSandbox():
                if self._sandbox:
                    self._sandbox.close()
                    self._sandbox = None
                self._leader.send(messages.Ready())
            case messages.DumpStacks():
                asked = [process for process in self._running if process.job in order.jobs]
                for process in asked:
                    process.ask_for_stack()
                time.sleep(_STACK_SECONDS)
                self._leader.send(messages.Stacks(jobs={p.job: p.stack() for p in asked}))
            case messages.Stop():
                self._stop([process for process in self._running if process.job in order.jobs])
                self._leader.send(messages.Ready())

    def _stop(self, processes: list[Process]) -> None:
        for process in processes:
            process.kill()
        for process in processes:
            self._end(process)

    def _end(self, process: Process) -> messages.Ended:
        self._running.remove(process)
        ended = process.end()
        if not self._running:
            orphans.end_all()
        return ended

    def _open_sandbox(self, order: messages.OpenSandbox) -> messages.SandboxOpened:
        try:
            self._sandbox = node.Sandbox(order.plan)
        except OSError as error:
            failed = isinstance(error, OverlayError)
            return messages.SandboxOpened(error=str(error), overlay_failed=failed)
        return messages.SandboxOpened(entrance=self._sandbox.entrance)


def _warm(order: messages.Warm) -> None:
    os.environ.update(order.environment)
    gc.disable()  # imports make many objects and little garbage
    import torch

    torch.set_num_threads(1)  # an OpenMP pool does not survive a fork
    for name in order.libraries:
        # This is only a head start: a job that needs the library imports it, and reports why not.
        with suppress(Exception):
            importlib.import_module(name)
    gc.freeze()  # or each rank's first collection would copy every page of the heap
    gc.enable()


def main(how: str, where: str, task: str = "0") -> None:
    """With --join-step, `task` is the step's first, which keeps several steps' tasks apart."""
    # The leader decides when to stop, and saves first. An agent leaves when the leader does.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    for number in LIMIT_SIGNALS:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, a script does not inherit this
    # Without this, torch.cuda.is_available() starts CUDA, and no fork could use it afterwards.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for name in list(filter(LAUNCHER_VARIABLE.fullmatch, os.environ)):
        del os.environ[name]
    if how == "--fd":
        child.signal_at_parents_death(signal.SIGCONT)  # if it was stopped, it must still clean up
        connection = socket.socket(fileno=int(where))
        connection.set_inheritable(False)
    else:
        try:
            offset = int(os.environ["SLURM_PROCID"]) if how == "--join-step" else 0
            connection = rendezvous.join(Path(where), int(task) + offset)
        except InputError as error:
            sys.exit(f"epochbench agent on {socket.gethostname()}: {error}")
    silence = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1, 2):
        os.dup2(silence, fd)
    Agent(connection).serve()
    os._exit(0)  # unloading torch takes a second


if __name__ == "__main__":
    main(*sys.argv[1:])
