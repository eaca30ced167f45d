"""Spares a test's `pytest bench` the ten seconds in which its agent would import torch.

Run as a script, this imports the libraries once and forks a real agent for each caller. Loaded as
a pytest plugin, it makes the leader such a caller. The main job and Slurm go without it.
"""

import json
import os
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from support import unpickling

from epochbench.launch import startup
from epochbench.launch.agent import main as agent
from epochbench.launch.messages import Warm
from epochbench.runner import inspector, nodes

LIBRARIES = (
    *nodes.FIRST_LIBRARIES,
    *inspector.TRAINING_LIBRARIES,
    "torchvision",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "epochbench.engines.fsdp",
    "epochbench.engines.zero",
    "deepspeed.runtime.zero.muon.muon_optimizer",
)


class NotOurChild:
    def __init__(self, pid):
        self.process = psutil.Process(pid)

    def send_signal(self, number):
        with suppress(psutil.NoSuchProcess):
            self.process.send_signal(number)

    def wait(self, seconds):
        _, alive = psutil.wait_procs([self.process], seconds)
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def call(path):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(path)
    caller = str(Path.cwd()), startup._agent_environment(os.environ), list(os.sched_getaffinity(0))
    connection.sendall(json.dumps(caller).encode() + b"\n")
    pid = int.from_bytes(connection.recv(4, socket.MSG_WAITALL))
    return startup.Agents([connection], [NotOurChild(pid)], [socket.gethostname()])


def pytest_configure():
    startup._local = partial(call, os.environ["WARM_AGENTS"])


def serve(listener):
    unpickling.forbid()
    agent._warm(Warm(libraries=LIBRARIES, environment=nodes.environment_for("cpu")))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            folder, environment, cores = json.loads(connection.makefile().readline())
            os.chdir(folder)
            os.environ.update(environment)
            os.sched_setaffinity(0, cores)
            connection.sendall(os.getpid().to_bytes(4))
            agent.main("--fd", str(connection.detach()))
        connection.close()


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
