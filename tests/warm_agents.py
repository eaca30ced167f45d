"""Spares a test's `pytest bench` the ten seconds in which its agent would import torch.

Run as a script, this imports the libraries once and forks a real agent for each caller. Loaded as
a pytest plugin, it makes the leader such a caller. Tests of starting and stopping go without it.
"""

import json
import os
import signal
import socket
import sys
from unittest.mock import Mock

from epochbench.launch import agent, launcher, startup
from epochbench.launch.messages import Warm


def pytest_configure():
    def call():
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(os.environ["WARM_AGENTS"])
        connection.sendall(json.dumps([os.getcwd(), dict(os.environ)]).encode() + b"\n")  # noqa: PTH109
        connection.recv(1)
        return startup.Agents([connection], Mock(), [socket.gethostname()])

    startup._local = call


def serve(listener):
    libraries = (*launcher._BASE_LIBRARIES, "epochbench.engines.zero")
    agent._warm(Warm(libraries=libraries, environment=launcher.device_environment("cpu")))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            folder, environment = json.loads(connection.makefile().readline())
            os.chdir(folder)
            os.environ.update(environment)
            connection.sendall(b"!")
            agent.main("--fd", str(connection.detach()))
        connection.close()


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
