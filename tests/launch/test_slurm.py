"""epochbench on a real Slurm: nodes in network namespaces, from scripts/slurm-lab.sh."""

import re
import shutil
from xml.etree import ElementTree

import psutil
import pytest
from support.belongings import restricted
from support.lab import LAB, SlurmProject, running_lab
from support.project import finish, wait_until
from support.user_files import HOLDS, on_rank_one
from support.user_workloads import TOO_LARGE, TOO_LARGE_FIELDS

from epochbench.launch import rendezvous

pytestmark = pytest.mark.slurm


def hosts_by_topology(saved, strategy="ddp"):
    infos = [benchmark["extra_info"] for benchmark in saved.benchmarks]
    return {info["topology"]: info["hosts"] for info in infos if info["strategy"] == strategy}


BOTH = ["node1", "node2"]
WHOLE_TABLE = {"1x2": ["node1"], "2x1": BOTH, "2x2": BOTH}
BENCH = (
    "pytest",
    "bench",
    "--model",
    "net.py",
    "--device",
    "cpu",
    "--strategy=ddp",
    "--min-speedup=0",
)


def test_a_script_runs_across_two_nodes(cluster):
    script = "--script=examples/train_ddp.py --batch-size=8", "--steps=10", "--topology=2x1,2x2"
    options = "--device=cpu", "--min-speedup=0", "--benchmark-save=script"
    assert "3 passed" in cluster.await_job(cluster.submit("slurm/nodes.sbatch", *script, *options))
    saved = cluster.saved("script")
    assert hosts_by_topology(saved, "script") == {"2x1": BOTH, "2x2": BOTH}
    four = saved["train_ddp-script-cpu-2x2"]
    assert (four["verification"], four["global_batch"]) == ("verified", 32)


@pytest.mark.slow
def test_a_script_on_two_nodes_keeps_the_files_of_a_user_who_is_not_root(cluster, belongings):
    own = belongings(cluster)
    own.give_to_user()
    before = own.state()
    launch = "srun", "-N2", "--ntasks-per-node=1", *restricted("user")
    run = cluster.run(*launch, "pytest", "bench", *own.options, "--device=cpu", "--topology=2x1")
    assert re.search(r"script +2x1 .* verified", run.stdout)
    own.require_intact(before)


@pytest.mark.slow
def test_a_model_too_large_for_one_device_runs_across_two_nodes(cluster):
    model = cluster.model("large", TOO_LARGE, TOO_LARGE_FIELDS)
    options = f"--model={model}", "--device=cpu", "--topology=2x2", "--memory-limit=200MiB"
    options += "--strategy=ddp,fsdp,deepspeed_zero3,tp,fsdp_tp", "--benchmark-save=large"
    cluster.await_job(cluster.submit("slurm/nodes.sbatch", *options))
    saved = cluster.saved("large")
    assert {entry["strategy"]: entry["status"] for entry in saved.unmeasured} == {
        "single": "oom",
        "ddp": "oom",
    }
    found = [benchmark["extra_info"] for benchmark in saved.benchmarks]
    assert [(info["verification"], info["hosts"]) for info in found] == [("verified", BOTH)] * 4
    assert [info["tp_size"] for info in found] == [1, 1, 4, 2]
    losses = [info["final_loss"] for info in found]
    assert losses == pytest.approx([losses[0]] * 4, rel=1e-4)


def test_one_sbatch_fills_the_whole_table(cluster):
    strategies = ["ddp", "fsdp", "hsdp", "deepspeed_zero2", "deepspeed_zero3", "horovod"]
    options = "--strategy", ",".join(strategies), "--benchmark-save=table"
    job = cluster.submit("slurm/nodes.sbatch", *BENCH[2:], *options)
    assert not re.search("failed|error", cluster.await_job(job))
    saved = cluster.saved("table")
    absent = {entry["strategy"] for entry in saved.unmeasured}
    assert absent <= {"horovod"}
    for strategy in set(strategies) - absent:
        assert hosts_by_topology(saved, strategy) == WHOLE_TABLE
    for benchmark in saved.benchmarks[1:]:
        info = benchmark["extra_info"]
        assert info["verification"] == "verified"
        assert info["final_loss"] == pytest.approx(saved["net-single"]["final_loss"], rel=1e-3)
    assert saved.json["machine_info"]["slurm_job"] == job
    assert [node["host"] for node in saved.json["machine_info"]["nodes"]] == BOTH


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ("srun -N2 --ntasks-per-node=2 -m cyclic", WHOLE_TABLE),
        ("srun -N2 --ntasks-per-node=1", WHOLE_TABLE),
        ("srun --ntasks=3", {"1x2": ["node1"], "1x3": ["node1"]}),
        ("salloc -N2 --ntasks-per-node=2", WHOLE_TABLE),
        ("salloc -N2 --ntasks-per-node=2 srun -N1 -n1", {"1x2": ["node1"]}),
    ],
)
def test_a_way_of_launching_gives_one_output_and_one_of_each_file(cluster, launch, expected):
    options = "-k", "ddp", "--batch", "48", "--benchmark-save=one", "--junitxml=junit.xml"
    run = cluster.run(*launch.split(), *BENCH, *options)
    assert run.returncode == 0
    assert run.stdout.count("test session starts") == 1
    assert hosts_by_topology(cluster.saved("one")) == expected
    assert len(ElementTree.parse(cluster.path / "junit.xml").findall(".//testcase")) == 1 + len(
        expected
    )


def test_an_interactive_shell_uses_its_whole_allocation(cluster):
    inner = " ".join([*BENCH, "-k 2x2 --benchmark-save=pty"])
    shell = f"srun -N2 --ntasks-per-node=2 --pty bash -c '{inner}'"
    assert cluster.run("script", "-qec", shell, "/dev/null").returncode == 0
    assert hosts_by_topology(cluster.saved("pty")) == {"2x2": BOTH}


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["-x", "--max-epoch-seconds", "1e-9"], 1, "stopping after 1 failures"),
        (["-k", "nothing"], 5, "4 deselected / 0 selected"),
        (["--epochs", "0"], 4, "is not a whole number"),
        (["--help"], 0, "Run only the cases that"),
    ],
)
def test_ending_early_under_srun_leaves_no_task_waiting(cluster, arguments, code, message):
    run = cluster.run("srun", "-N2", "--ntasks-per-node=1", *BENCH, *arguments)
    assert run.returncode == code
    assert run.stdout.count(message) == 1


def test_gpus_that_slurm_granted_and_torch_cannot_use_are_an_error(cluster):
    if shutil.which("nvidia-smi"):
        pytest.skip("this machine's real GPUs would answer for the lab's dummies")
    run = cluster.run("srun", "--gres=gpu:a100:1", "pytest", "bench", "--model", "net.py")
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "Slurm granted GPUs but torch" in run.stdout


def test_failures_on_the_other_node_and_then_its_loss(cluster):
    lose_node = on_rank_one("os.kill(os.getppid(), signal.SIGKILL); time.sleep(99)")
    faults = {
        "raises": on_rank_one("raise ValueError('planted')"),
        "killed": on_rank_one("os.kill(os.getpid(), signal.SIGKILL)"),
        "allocates": on_rank_one("torch.empty(2**50)"),
        "hangs": on_rank_one("time.sleep(10**6)"),
        "healthy": "",
        "loses": lose_node,
        "after": "",
    }
    models = ",".join(cluster.model(name, extra) for name, extra in faults.items())
    options = "-k", "2x1 or (after and 1x2)", "--hang-timeout=5", "--benchmark-save=faults"
    job = cluster.submit("slurm/nodes.sbatch", *BENCH[4:], "--model", models, *options)
    cluster.await_job(job)
    saved = cluster.saved("faults")
    statuses = {"raises": "crashed", "killed": "crashed", "allocates": "oom", "hangs": "timeout"}
    for name, status in statuses.items():
        assert saved[f"{name}-ddp"]["status"] == status
        assert "rank 1 on node2" in saved[f"{name}-ddp"]["reason"]
    assert saved["healthy-ddp"]["status"] == saved["after-ddp-cpu-1x2"]["status"] == "passed"
    assert "the agent on node2 was lost" in saved["loses-ddp"]["reason"]
    assert saved["after-ddp-cpu-2x1"]["hosts"] == BOTH


def test_a_lost_task_of_srun_stops_the_run_as_incomplete(cluster):
    lose = on_rank_one("os.kill(os.getppid(), signal.SIGKILL); time.sleep(99)")
    options = f"--model={cluster.model('loses', lose)},net.py", "-k", "2x1", "--benchmark-save=cut"
    run = cluster.run("srun", "-N2", *BENCH, *options)
    assert "only Slurm can start its task again" in run.stdout
    assert "--resume --benchmark-save=cut" in run.stdout
    saved = cluster.saved("cut")
    assert [entry["status"] for entry in saved.unmeasured] == ["crashed", "skipped", "skipped"]
    assert not saved.json["epochbench"]["complete"]


def test_a_task_that_exits_before_it_joins_is_not_waited_for(cluster):
    wrapper = """sh -c '[ $SLURMD_NODENAME = node1 ] && exec "$@"' sh"""
    process = cluster.start("salloc", "-N2", *BENCH, EPOCHBENCH_WRAPPER=wrapper)
    assert "the agent on node2 never joined" in finish(process, rendezvous.JOIN_SECONDS - 30).stdout


# bubblewrap is a real container runtime. Only inside does /mnt hold the mark.
CONTAINER = "bwrap --dev-bind / / --tmpfs /mnt --dir /mnt/inside"


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
@pytest.mark.parametrize("through", ["sbatch", "salloc"])
def test_every_rank_runs_inside_the_wrapper(cluster, through):
    cluster.model("net", "assert Path('/mnt/inside').exists()")
    options = *BENCH[2:], "-k", "2x1", "--benchmark-save=inside"
    if through == "sbatch":
        with (cluster.path / "slurm/site.sh").open("a") as site:
            site.write(f'export EPOCHBENCH_WRAPPER="{CONTAINER}"')
        cluster.await_job(cluster.submit("slurm/nodes.sbatch", *options))
    else:
        cluster.run("salloc", "-N2", *BENCH[:2], *options, EPOCHBENCH_WRAPPER=CONTAINER)
    assert hosts_by_topology(cluster.saved("inside")) == {"2x1": BOTH}


def test_torchrun_fills_the_whole_table(cluster):
    torchrun = "torchrun", "--nnodes=2", "--master-addr=10.77.0.1", "--no-python"
    tasks = [
        cluster.start(
            LAB,
            "on",
            host,
            torchrun[0],
            f"--node-rank={rank}",
            *torchrun[1:],
            *BENCH,
            "--benchmark-save=torch",
        )
        for rank, host in enumerate(BOTH)
    ]
    runs = list(map(finish, tasks))
    assert [(run.returncode, "4 passed" in run.stdout) for run in runs] == [(0, True), (0, False)]
    assert hosts_by_topology(cluster.saved("torch")) == WHOLE_TABLE


def test_scancel_saves_and_resume_completes_the_run(cluster):
    (cluster.path / "hold").touch()
    cluster.model("held", HOLDS)
    options = *BENCH[4:], "--model", "net.py,held.py", "-k", "2x1", "--benchmark-save=cut"
    job = cluster.submit("slurm/nodes.sbatch", *options)
    wait_until((cluster.path / "reached1").exists)
    cluster.run("scancel", job)
    cluster.await_job(job)
    partial = cluster.saved("cut")
    assert len(partial.benchmarks) == 3
    assert partial["held-ddp"]["status"] == "skipped"
    wait_until(lambda: not cluster.processes(), seconds=30)

    (cluster.path / "hold").unlink()
    cluster.await_job(cluster.submit("slurm/nodes.sbatch", *options, "--resume"))
    whole = cluster.saved("cut")
    assert (len(whole.benchmarks), whole.unmeasured) == (4, [])
    assert whole.benchmarks[:3] == partial.benchmarks


def test_no_rank_on_any_node_outlives_a_killed_leader_and_idle_tasks_use_no_core(cluster):
    (cluster.path / "hold").touch()
    cluster.model("net", HOLDS)
    process = cluster.start("srun", "-N2", "--ntasks-per-node=1", *BENCH, "-k", "1x2")
    wait_until((cluster.path / "reached1").exists)
    members = cluster.processes()
    (idle,) = [p for p in members if p.environ().get("SLURMD_NODENAME") == "node2"]
    switches = idle.num_ctx_switches()
    psutil.cpu_percent(interval=1)
    assert idle.num_ctx_switches() == switches
    (leader,) = [p for p in members if p.name() == "pytest"]
    leader.kill()
    assert finish(process, seconds=60).returncode != 0


def test_two_jobs_in_one_checkout_on_one_node(cluster):
    command = "srun", "-w", "node1", "-n2", *BENCH, "--benchmark-save=twin"
    runs = [finish(process) for process in [cluster.start(*command) for _ in range(2)]]
    assert [run.returncode for run in runs] == [0, 0]
    assert len(cluster.saved_files("twin")) == 2
    assert sorted(path.name for path in (cluster.path / "results").iterdir()) == ["twin", "twin.2"]


def test_doctor_checks_every_node_and_names_a_fix(cluster):
    healthy = cluster.run("srun", "-N2", "epochbench", "doctor", "--device=cpu")
    assert healthy.returncode == 0
    assert re.search("node1.*node2.*all-reduce over gloo at 2x2 gave", healthy.stdout, re.DOTALL)

    broken = {"GLOO_SOCKET_IFNAME": "absent0", "TMPDIR": "/proc"}
    sick = cluster.run("salloc", "-N2", "epochbench", "doctor", "--device=cpu", **broken)
    assert sick.returncode == 1
    assert re.search("FAIL +collective .* Set GLOO_SOCKET_IFNAME", sick.stdout)


@pytest.mark.slow
def test_the_breakdown_blames_a_capped_link(tmp_path):
    """At this rate, one step's 4 MB of gradients take 0.7 s."""
    cluster = SlurmProject(tmp_path)
    wide = "def network(): return nn.Sequential(nn.Linear(16, 50_000), nn.Linear(50_000, 4))"
    cluster.model("net", wide, "optimizer=lambda weights: torch.optim.SGD(weights, lr=1e-4)")
    options = "--topology=2x1", "--steps=1", "--epochs=1", "--min-speedup=0", "--benchmark-save=cap"
    with running_lab(SLURM_LAB_RATE="50mbit") as cluster.env["SLURM_LAB_DIR"]:
        cluster.run("srun", "-N2", *BENCH, *options, "--prof-schedule=wait=0,active=1")
    assert cluster.saved("cap")["net-ddp"]["breakdown"]["bottleneck"] == "communication"


@pytest.mark.alone
def test_accepting_a_cluster_names_the_slow_rank_the_capped_node_and_the_lost_one(tmp_path):
    cluster = SlurmProject(tmp_path)
    faults = """
        def hook(step):
            where = os.uname().nodename, os.environ["LOCAL_RANK"]
            time.sleep(0.3 if where == ("node2", "1") else 0.1)
            if where == ("node4", "0"):
                os.kill(os.getppid(), signal.SIGKILL)
    """
    options = "--model", cluster.model("net", faults), "--device=cpu", "--benchmark-save=accept"
    # Eight ranks share two cores, and that must not pass for a fault.
    options += "--device-seconds=1", "--device-tolerance=60", "--link-tolerance=300"
    lab = {"SLURM_LAB_NODES": "4", "SLURM_LAB_RATE": "200mbit", "SLURM_LAB_SLOW": "node3"}
    with running_lab(**lab) as cluster.env["SLURM_LAB_DIR"]:
        files = "bench/test_devices.py", "bench/test_links.py"
        assert cluster.run("srun", "-N4", "pytest", *files, *options).returncode != 0

    saved = cluster.saved("accept")
    failed = [b["param"] for b in saved.benchmarks if b["extra_info"]["status"] == "failed"]
    assert failed == ["device-cpu-node2-1", "between-cpu-node3"]
    assert len(saved.benchmarks) == 6 + 3 + 3 + 1
    assert saved["between-cpu-node3"]["bus_gb_per_second"] < 0.025
    assert len(saved.unmeasured) == 2 + 1 + 1
    assert all("the agent on node4 was lost" in entry["reason"] for entry in saved.unmeasured)
