"""What a task makes of its launcher's and its scheduler's variables."""

import socket
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import mpi, written
from support.written import node

from epochbench import InputError
from epochbench.launch import pals, schedulers
from epochbench.launch.job import LAUNCHER_VARIABLE, of_launcher, refuse_unknown_launcher
from epochbench.runner import unused

HYDRA = {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "1", "MPI_LOCALRANKID": "0"}
PALS = {"PALS_APID": "f3a1", "PALS_RANKID": "0", "PALS_LOCAL_SIZE": "2"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "RANK": "1", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}


@pytest.mark.parametrize(
    "env", [PALS | {"PMI_SIZE": "4"}, HYDRA | {"I_MPI_HYDRA_UUID": "a41a"}, TORCHRUN]
)
def test_a_launchers_own_id_ignores_what_only_the_first_node_has(env):
    first_node = {"PBS_JOBID": "7", "SLURM_JOB_ID": "8", "JOB_ID": "9"}
    assert of_launcher(env | first_node).id == of_launcher(env).id


def test_without_such_an_id_the_elements_of_an_array_still_differ():
    assert of_launcher(HYDRA | mpi.lsf(1)).id != of_launcher(HYDRA | mpi.lsf(2)).id


@pytest.mark.parametrize(
    "env", [HYDRA | {"MPI_LOCALNRANKS": "2"}, TORCHRUN | {"MASTER_ADDR": "127.0.0.1"}]
)
def test_jobs_of_one_node_differ_by_their_node(env, monkeypatch):
    here = of_launcher(env)
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    assert of_launcher(env).id != here.id


def test_pals_is_told_its_size_or_counts_its_nodes_or_is_refused(tmp_path):
    (tmp_path / "nodes").write_text("a\na\nb\nc\n")
    in_pbs = PALS | {"PBS_NODEFILE": str(tmp_path / "nodes")}
    assert of_launcher(in_pbs).tasks == 6
    assert of_launcher(in_pbs | {"PMI_SIZE": "4"}).tasks == 4
    assert of_launcher(in_pbs | {"PMI_SIZE": "1"}) is None
    for rank in "01":
        with pytest.raises(InputError, match="--env PMI_SIZE=4"):
            of_launcher(PALS | {"PALS_RANKID": rank})
    assert all(map(LAUNCHER_VARIABLE.fullmatch, PALS))


@pytest.mark.parametrize("content", [b"", b"\1\0\0\0", b"\1" + bytes(200), b"\7" * 200])
def test_a_short_empty_or_newer_pals_file_gives_no_size(tmp_path, content):
    (tmp_path / "apinfo").write_bytes(content)
    assert pals.tasks_in_apinfo(tmp_path / "apinfo") is None


@pytest.mark.parametrize("name", ["PMI_ID", "PMIX_RANK", "FLUX_TASK_RANK", "PALS_RANKID"])
def test_a_task_of_an_unknown_launcher_does_not_lead_a_second_run(name):
    with pytest.raises(InputError, match=f"{name}=1 says"):
        refuse_unknown_launcher({name: "1", "SLURM_PROCID": "0"})
    refuse_unknown_launcher({name: "1", "SLURM_PROCID": "1"})
    refuse_unknown_launcher({name: "0"})


def test_pytest_gives_that_as_a_usage_error(project):
    run = project.bench(FLUX_TASK_RANK="3")
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "a launcher that epochbench does not know" in run.stdout


@given(slots=st.dictionaries(st.integers(0, 999).map("n{}".format), st.integers(1, 4), min_size=1))
def test_each_scheduler_lists_its_nodes_in_its_own_way(tmp_path_factory, slots):
    folder = tmp_path_factory.getbasetemp()
    by_slot = [host for host, count in slots.items() for _ in range(count)]
    by_host = [f"{host} {count}" for host, count in slots.items()]
    (folder / "by_slot").write_text("\n".join(by_slot) + "\n\n")
    (folder / "by_host").write_text("".join(f"{line} all.q UNDEFINED\n" for line in by_host))
    for scheduler, name, value in [
        ("PBS", "PBS_NODEFILE", folder / "by_slot"),
        ("LSF", "LSB_MCPU_HOSTS", " ".join(by_host)),
        ("LSF", "LSB_HOSTS", " ".join(by_slot)),
        ("LSF", "LSB_DJOB_HOSTFILE", folder / "by_slot"),
        ("Grid Engine", "PE_HOSTFILE", folder / "by_host"),
        ("Slurm", "SLURM_JOB_NUM_NODES", len(slots)),
    ]:
        assert schedulers.grant({name: str(value)}) == (scheduler, len(slots))


def test_a_bare_run_in_a_job_of_two_nodes_says_so_at_both_ends(project):
    options = "--model", project.model("net"), "--strategy=single"
    output = project.bench(*options, **mpi.lsf()).stdout
    before, _, after = output.partition("collected 1 item")
    for part in (before, after):
        assert "WARNING: This run uses 1 of the 2 nodes that LSF granted" in part


def test_doctor_fails_in_such_a_job(project):
    run = project.run("epochbench", "doctor", **mpi.pbs(project))
    (failure,) = [line for line in run.stdout.splitlines() if line.startswith("FAIL")]
    assert "1 of the 2 nodes that PBS granted" in failure
    assert run.returncode == 1


def test_gpus_and_nodes_that_the_default_cases_leave_out_are_named():
    allocation = written.allocation(node("a", gpus="wxyz"), node("b"), node("c", gpus="xyz"))
    (warning,) = unused.warnings(SimpleNamespace(job=None, absent={}), allocation)
    assert warning.startswith("No case on GPUs uses b,")
    (note,) = unused.notes(allocation)
    assert note.endswith("(a has 4, c has 3), so the default cases end at 2x3.")
