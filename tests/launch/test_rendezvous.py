"""Only the job's own agents join its leader, and only its own leader commands them."""

import os
import pickle
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from epochbench import InputError
from epochbench.launch import rendezvous
from epochbench.launch.channel import Channel
from epochbench.launch.messages import Notice, Order, Stop


@pytest.fixture
def file(tmp_path):
    return tmp_path / "invitation"


def invitation(file):
    return rendezvous.Invitation.model_validate_json(file.read_text())


def test_strangers_are_dropped_and_the_agents_still_join_in_order(file):
    reception = rendezvous.Reception(file, "127.0.0.1")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    address = "127.0.0.1", invitation(file).port
    with socket.create_connection(address), socket.create_connection(address) as echo:
        for _ in range(2):  # hand the leader its own challenge, and then its own proof
            echo.sendall(echo.recv(32, socket.MSG_WAITALL))
        assert echo.recv(1) == b""
        agents = {task: rendezvous.join(file, task) for task in (2, 1)}
        joined = reception.wait_for(2)

    for task, agent in agents.items():
        agent.sendall(bytes([task]))
    assert [connection.recv(1) for connection in joined] == [b"\1", b"\2"]
    assert not file.exists()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)


def test_an_agent_refuses_another_jobs_leader(file, tmp_path):
    reception = rendezvous.Reception(tmp_path / "other", "127.0.0.1")
    ours = invitation(tmp_path / "other").model_copy(update={"secret": "ours"})
    file.touch(mode=0o600)
    file.write_text(ours.model_dump_json())
    with ThreadPoolExecutor() as pool, pytest.raises(InputError, match="does not know this job's"):
        pool.submit(rendezvous.join, file, 1).result()
    assert reception.wait_for(0) == []


def test_a_live_invitation_is_never_replaced(file):
    reception = rendezvous.Reception(file, "127.0.0.1")
    os.utime(file, (0, 0))  # the file server's clock may be far off
    before = invitation(file)
    with pytest.raises(InputError, match="another job is starting with the same id"):
        rendezvous.Reception(file, "127.0.0.1")
    assert invitation(file) == before
    with rendezvous.join(file, 1) as agent:
        (connection,) = reception.wait_for(1)
        assert connection.getpeername() == agent.getsockname()


@pytest.mark.parametrize("is_port_taken", [False, True])
def test_the_invitation_of_a_killed_leader_is_replaced(file, tmp_path, is_port_taken):
    stranger = rendezvous.Reception(tmp_path / "other", "127.0.0.1")
    stale = invitation(tmp_path / "other").model_copy(update={"secret": "forgotten"})
    file.write_text(stale.model_dump_json())
    if not is_port_taken:
        stranger.wait_for(0)
    reception = rendezvous.Reception(file, "127.0.0.1")
    with rendezvous.join(file, 1):
        assert len(reception.wait_for(1)) == 1
    if is_port_taken:
        assert stranger.wait_for(0) == []


def test_a_half_written_invitation_is_live_until_its_leader_would_have_given_up(file):
    file.touch()
    with pytest.raises(InputError, match="another job is starting"):
        rendezvous.Reception(file, "127.0.0.1")
    os.utime(file, (0, 0))
    reception = rendezvous.Reception(file, "127.0.0.1")
    assert invitation(file).host == "127.0.0.1"
    reception.wait_for(0)


def test_a_secret_that_others_can_read_is_refused(file):
    reception = rendezvous.Reception(file, "127.0.0.1")
    file.chmod(0o644)
    with pytest.raises(InputError, match="not private to you"):
        rendezvous.join(file, 1)
    reception.wait_for(0)


def test_only_known_orders_are_read():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        leader, agent = Channel(ours, Notice), Channel(theirs, Order)
        leader.send(stop := Stop(jobs={1}))
        assert agent.receive() == [stop]
        for line in (b"Ready {}\n", pickle.dumps(stop, protocol=0) + b"\n"):
            ours.sendall(line)
            with pytest.raises(ValueError, match="is not a known message"):
                agent.receive()
