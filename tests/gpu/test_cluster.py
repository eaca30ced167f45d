"""Two nodes of a real Slurm, each with two stand-in GPUs."""

import re

import pytest
from support import mpi
from support.lab import LAB
from support.machine import needs_stand_in
from support.project import finish

pytestmark = [pytest.mark.gpu, pytest.mark.slurm, needs_stand_in]

BENCH = "pytest", "bench", "--model=net.py", "--batch-mode=global", "--min-speedup=0"


def gpus_by_node(doctors_output):
    found = re.findall(r"devices +(node\d): (.*)", doctors_output)
    return {node: line.count("Stand-in A100") for node, line in found}


def test_one_sbatch_fills_the_whole_table(cluster):
    strategies = "--strategy=ddp,hsdp,deepspeed_zero3", "--benchmark-save=table"
    job = cluster.submit("--gpus=4", "slurm/nodes.sbatch", *BENCH[2:], *strategies)
    assert "10 passed" in cluster.await_job(job)
    saved = cluster.saved("table")
    infos = [benchmark["extra_info"] for benchmark in saved.benchmarks]
    assert {(info["device"], info["topology"], len(info["hosts"])) for info in infos[1:]} == {
        ("cuda", "1x2", 1),
        ("cuda", "2x1", 2),
        ("cuda", "2x2", 2),
    }
    for info in infos[1:]:
        assert info["verification"] == "verified"
        assert info["final_loss"] == pytest.approx(infos[0]["final_loss"], rel=1e-3)
    nodes = saved.json["machine_info"]["nodes"]
    assert len({gpu["uuid"] for node in nodes for gpu in node["gpus"]}) == 4


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        ("--gpus=a100:4", [2, 2]),
        ("--gpus=3", [1, 2]),
        ("--ntasks=3 --gpus-per-task=1", [1, 2]),
        ("--exclusive --gres=gpu:1", [2, 2]),
    ],
)
@pytest.mark.slow
def test_the_agents_hold_every_gpu_of_the_job(cluster, flags, counts):
    output = cluster.await_job(cluster.submit("-N2", *flags.split(), "--wrap=epochbench doctor"))
    assert sorted(gpus_by_node(output).values()) == counts
    assert "an all-reduce over NCCL" in output
    assert "FAIL" not in output


def test_a_step_that_lacks_some_of_the_jobs_gpus_says_so(cluster):
    run = cluster.run("salloc", "-N2", "--gres=gpu:2", "srun", "--gres=gpu:1", *BENCH, "-k=single")
    assert run.returncode == 0
    assert "This run sees 2 of the 4 GPUs that Slurm granted" in run.stdout
    assert "node1 has 1 of 2" in run.stdout


def test_tasks_that_cannot_see_each_others_gpu_are_told_the_fix(cluster):
    launch = "srun", "-N1", "--ntasks=2", "--gpus-per-task=1"
    run = cluster.run(*launch, *BENCH, "--strategy=ddp", "--benchmark-save=bound")
    case = cluster.saved("bound")["net-ddp"]
    assert case["status"] == "crashed"
    assert "invalid device ordinal" in case["reason"]
    assert "--gpus-per-node" in case["reason"].partition("\n")[0]
    assert "On node1, a Slurm task does not see the other tasks' GPUs" in run.stdout


def uuids_of_node1(cluster):
    code = "import pynvml as n; n.nvmlInit()\n"
    code += "for i in 0, 1: print(n.nvmlDeviceGetUUID(n.nvmlDeviceGetHandleByIndex(i)))"
    (cluster.path / "uuids.py").write_text(code)
    return cluster.run(LAB, "on", "node1", "python uuids.py").stdout.split()


@pytest.mark.slow
def test_the_first_nodes_uuids_do_not_hide_the_other_nodes_gpus(cluster):
    """PBS sets them, and Hydra copies them to every node."""
    uuids = uuids_of_node1(cluster)
    doctor = "MPICH", mpi.pbs(cluster), "epochbench", "doctor"
    whole = finish(mpi.start(cluster, *doctor, CUDA_VISIBLE_DEVICES=",".join(uuids)))
    assert (whole.returncode, gpus_by_node(whole.stdout)) == (0, {"node1": 2, "node2": 2})

    # One of node2's GPUs is another job's, and nothing says which.
    half = finish(mpi.start(cluster, *doctor, CUDA_VISIBLE_DEVICES=uuids[1]))
    assert half.returncode == 1
    assert re.search(f"FAIL .* on node2, .* CUDA_VISIBLE_DEVICES={uuids[1]}", half.stdout)
