"""From options and an allocation to cases and slots. Written agents stand in for GPU nodes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.written import T4, allocation, make_case, node

from epochbench import InputError
from epochbench.launch import slurm
from epochbench.launch.job import LAUNCHER_VARIABLE, of_launcher
from epochbench.plan import matrix
from epochbench.plan.allocation import NoRoom
from epochbench.plan.layout import Axes, Layout
from epochbench.plan.options import Options
from epochbench.plan.topology import Topology, ladder
from epochbench.worker.data.sampling import Sampler
from epochbench.worker.telemetry import cgroups


class Files:
    """Stands in for the processes that read model and strategy files."""

    def recipe(self, model, context, device):
        return make_case().recipe.model_copy(update={"min_batch_size": 2})

    def review(self, strategy, cases):
        return matrix.Review(
            one_process=strategy.name == "dataparallel",
            takes_deepspeed_config=strategy.name.startswith("deepspeed"),
            skip_reasons=[None] * len(cases),
            known_faults=[None] * len(cases),
            axes=[Axes()] * len(cases),
        )


def plan(where, **typed):
    flags = {f"--{name.replace('_', '-')}": text for name, text in typed.items()}
    options = Options.read(({"--model": "mnist_rnn"} | flags).get)
    return matrix.build(options.settings, where, Files())


def reasons(cases):
    return {case.id.removeprefix("mnist_rnn-"): reason for case, reason in cases.items()}


@pytest.mark.parametrize(
    ("whole", "expected"),
    [
        ("1x1", "1x1"),
        ("1x2", "1x2"),
        ("1x6", "1x2 1x4 1x6"),
        ("2x1", "2x1"),
        ("2x2", "1x2 2x1 2x2"),
        ("4x4", "1x2 1x4 2x1 2x4 4x4"),
    ],
)
def test_default_topologies(whole, expected):
    assert " ".join(map(str, ladder(Topology.parse(whole)))) == expected


def test_one_gpu_still_measures_ddp():
    assert reasons(plan(allocation(node(gpus=[0])), strategy="ddp")) == {
        "single-cuda-1x1-e3-standard": None,
        "ddp-cuda-1x1-e3-standard": None,
    }


def test_lists_add_axes_and_every_case_has_its_own_id_after_its_baseline():
    typed = {"epochs": "1,2", "batch": "64, 32", "precision": "fp32,BF16", "device": "cpu,cuda"}
    cases = list(plan(allocation(node(gpus=[0, 1])), strategy="DDP, FSDP,ddp", **typed))
    assert len(cases) == len({case.id for case in cases}) == 3 * 2**4
    assert all(cases.index(case.baseline()) <= index for index, case in enumerate(cases))
    assert cases[-1].id == "mnist_rnn-fsdp-cuda-1x2-e2-standard-b32-bf16"


def test_every_setting_shows_in_the_id(tmp_path):
    case = make_case(
        data=tmp_path,
        batch_mode="per-device",
        steps=7,
        grad_accum=2,
        activation_checkpointing=True,
        compile=True,
        seed=3,
        deepspeed_config="{}",
    )
    suffix = "realdata-per_device-steps7-accum2-ckpt-compile-seed3-config44136f"
    assert case.id == f"mnist_rnn-ddp-cpu-1x2-e3-quick-{suffix}"


def test_a_share_too_small_for_the_model_is_skipped():
    found = reasons(plan(allocation(node()), strategy="ddp", batch="8,max", topology="1x4,1x8"))
    assert [name for name in found if found[name]] == ["ddp-cpu-1x8-e3-quick-b8"]
    assert "min_batch_size of 2" in found["ddp-cpu-1x8-e3-quick-b8"]


def test_a_t4_skips_bf16():
    found = reasons(plan(allocation(node(gpus=[0], precisions=T4)), precision="bf16,fp16"))
    assert found["ddp-cuda-1x1-e3-standard-bf16"] == "Card has no hardware support for bf16"
    assert found["ddp-cuda-1x1-e3-standard-fp16"] is None


def test_dataparallel_needs_one_task_that_sees_its_gpus():
    own = allocation(*(node(host, gpus=[gpu]) for host in "ab" for gpu in (0, 1)))
    assert "--gres=gpu:2" in reasons(plan(own))["dataparallel-cuda-1x2-e3-standard"]
    shared = reasons(plan(allocation(node("a", gpus=[0, 1]), node("b", gpus=[0, 1]))))
    assert shared["dataparallel-cuda-1x2-e3-standard"] is None
    assert "cannot span nodes" in shared["dataparallel-cuda-2x2-e3-standard"]


@pytest.mark.parametrize(
    ("views", "expected"),
    [
        ([[0, 1], [0, 1]], [(0, 0), (1, 1)]),  # --gres=gpu:2
        ([[0], [1]], [(0, 0), (1, 0)]),  # --gpus-per-task=1
        ([[0, 1]], [(0, 0), (0, 1)]),  # one task a node
    ],
)
def test_each_rank_gets_its_own_gpu_under_an_agent_that_sees_it(views, expected):
    slots = allocation(*(node(gpus=view) for view in views)).place("cuda", Topology.parse("1x2"))
    assert [(slot.agent, slot.gpus[0].index) for slot in slots] == expected


def test_two_tasks_that_see_one_gpu_have_one_gpu():
    with pytest.raises(NoRoom, match="needs 2 GPUs a node, and a has 1"):
        allocation(node(gpus=[0]), node(gpus=[0])).place("cuda", Topology.parse("1x2"))


@pytest.mark.parametrize(
    ("where", "typed", "threads"),
    [
        (allocation(node()), {}, 4),
        (allocation(node()), {"topology": "1x2,1x4"}, 2),
        (allocation(node()), {"strategy": "single"}, 8),
        (allocation(node(), tasks=8), {}, 1),
        (allocation(node(core_limit=4)), {}, 2),
        (allocation(node(cores=range(4)), node(cores=range(4, 8))), {"topology": "1x1"}, 4),
        (allocation(node("a"), node("b", kernel_id="a")), {}, 2),
    ],
)
def test_threads_are_the_same_in_every_case(where, typed, threads):
    assert {case.threads for case in plan(where, **typed)} == {threads}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ({"device": "cuda"}, "--device cuda: torch finds no GPU on a"),
        ({"topology": "2x1"}, "--topology 2x1: it needs 2 nodes and this run has 1"),
        ({"topology": "1x999"}, "limit is 4 ranks a core"),
        ({"seed": ",".join(map(str, range(2000)))}, "the limit is 10,000"),
    ],
)
def test_asking_for_what_is_not_there_is_an_error(typed, message):
    with pytest.raises(InputError, match=message):
        plan(allocation(node()), **typed)


def test_a_broken_gpu_is_no_cpu_run_unless_that_is_asked_for():
    broken = allocation(node(gpu_problem="it is broken."))
    with pytest.raises(InputError, match="on a, it is broken"):
        plan(broken)
    assert {case.device for case in plan(broken, device="cpu")} == {"cpu"}


@given(
    ranks=st.integers(1, 4),
    parts=st.integers(1, 3),
    micro=st.integers(1, 3),
    size=st.integers(36, 200),
    steps=st.none() | st.integers(1, 9),
)
def test_with_a_global_batch_every_topology_takes_the_baselines_steps(
    ranks, parts, micro, size, steps
):
    batch = ranks * parts * micro
    case = make_case(topology=f"1x{ranks}", batch=batch, grad_accum=parts, steps=steps)
    together = torch.cat([Sampler(case, size, r).epoch(1).flatten(1) for r in range(ranks)], dim=1)
    assert together.equal(Sampler(case.baseline(), size, 0).epoch(1).flatten(1))
    assert len(together.unique()) == min(steps or size, size // batch) * batch


@given(st.lists(st.tuples(st.integers(1, 128), st.integers(1, 9)), min_size=1))
def test_slurms_task_counts(runs):
    text = ",".join(f"{count}(x{times})" if times > 1 else str(count) for count, times in runs)
    assert slurm.counts(text) == [count for count, times in runs for _ in range(times)]


def test_the_shell_of_a_newer_salloc_is_not_a_task():
    env = {
        "SLURM_JOB_ID": "7",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_STEP_ID": "4294967290",
        "SLURM_STEP_NUM_TASKS": "1",
        "SLURM_TASKS_PER_NODE": "64(x2)",
        "SLURMD_NODENAME": "n1",
    }
    job = slurm.current_job(env)
    assert (job.role, job.nodes, job.tasks_per_node) == ("shell", 2, 1)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_a_cgroup_quota_limits_the_cores(tmp_path, membership, files, cores):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert cgroups.cores(tmp_path, tmp_path / "membership") == cores


@pytest.mark.parametrize(
    ("held", "count"),
    [
        ("", 0),
        ("gpu:2(IDX:0-1)", 2),
        ("gpu:a100:3(IDX:0,2-3)", 3),
        ("gpu:1g.5gb:7(IDX:0-6)", 7),
        ("nvme:1(CNT:1),gpu:a100:2(IDX:0-1),gpu:t4:1(IDX:2)", 3),
        ("shard:8(8/8,0/8)", 0),
    ],
)
def test_the_gpus_that_a_job_holds_on_a_node(held, count):
    description = (
        "   NumNodes=3 NumCPUs=3\n   JOB_GRES=gpu:a100:9\n"
        f"     Nodes=rack[1-2]-a CPU_IDs=0-3,8 Mem=0 GRES={held}\n"
        "     Nodes=b CPU_IDs=0 Mem=0 GRES=gpu:a100:1(IDX:0)\n"
    )
    assert slurm.gpus_in(description) == [("rack[1-2]-a", count), ("b", 1)]


def test_ranks_that_share_a_model_take_the_same_samples(monkeypatch):
    case = make_case(topology="1x4", batch=8, batch_mode="per-device")
    monkeypatch.setattr(type(case), "layout", Layout(ranks=4, tp_size=2))
    shares = [Sampler(case, 64, rank).epoch(1) for rank in range(4)]
    assert (case.global_batch, case.micro_batch, case.batch_parts) == (16, 8, 2)
    assert [share.equal(shares[0]) for share in shares] == [True, True, False, False]
    assert len(torch.cat(shares).unique()) == 64


class Strided(Layout):
    """As a pipeline with a stage on each node would order its ranks."""

    def dp_rank(self, rank):
        return rank % self.dp_size


@pytest.mark.parametrize(
    ("kind", "readers", "peers"),
    [(Layout, [0, 2, 4], [2, 3, 4, 5, 0, 1]), (Strided, [0, 1, 2], [1, 2, 0, 4, 5, 3])],
)
def test_which_ranks_share_samples_follows_from_dp_rank_alone(kind, readers, peers):
    layout = kind(ranks=6, tp_size=2)
    assert layout.one_per_batch(range(6)) == readers
    assert [layout.next_dp_peer(rank) for rank in range(6)] == peers


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}, 4096),
        ("4:memory:/job", {"memory/job/memory.limit_in_bytes": "512"}, 512),
        ("0::/", {"memory.max": "max"}, None),
    ],
)
def test_a_cgroup_limits_the_memory(tmp_path, membership, files, limit):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert cgroups.memory_bytes(tmp_path, tmp_path / "membership") == limit


@pytest.mark.parametrize(
    ("env", "mib"),
    [
        ({"SLURM_MEM_PER_NODE": "300"}, 300),
        ({"SLURM_MEM_PER_CPU": "100", "SLURM_CPUS_ON_NODE": "4"}, 400),
        ({"SLURM_MEM_PER_NODE": "0"}, None),
    ],
)
def test_slurm_limits_the_memory(env, mib):
    assert slurm.granted_memory_bytes(env) == (mib and mib * 2**20)


TORCHRUN = {"TORCHELASTIC_RUN_ID": "none", "RANK": "5", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}
OPEN_MPI = {"RANK": "5", "SIZE": "8", "LOCAL_SIZE": "4", "LOCAL_RANK": "1"}
MPICH = {"PMI_RANK": "5", "PMI_SIZE": "8", "MPI_LOCALNRANKS": "4", "MPI_LOCALRANKID": "1"}


@pytest.mark.parametrize(
    "env", [TORCHRUN, MPICH, {f"OMPI_COMM_WORLD_{name}": n for name, n in OPEN_MPI.items()}]
)
def test_a_launchers_task_is_read_and_hidden_from_the_ranks(env):
    found = of_launcher({"RANK": "0", "WORLD_SIZE": "2"} | env)
    assert (found.task, found.tasks, found.nodes, found.tasks_per_node) == (5, 8, 2, 4)
    assert all(map(LAUNCHER_VARIABLE.fullmatch, env))


@pytest.mark.parametrize(
    "env",
    [
        {"RANK": "3", "WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4", "MASTER_ADDR": "gone"},
        {"PMI_RANK": "1", "PMI_SIZE": "2"},  # srun sets these too
        TORCHRUN | {"RANK": "0", "WORLD_SIZE": "1"},
    ],
)
def test_stale_variables_and_a_lone_task_are_no_launcher(env):
    assert of_launcher(env) is None


def test_the_tasks_that_srun_says_have_ended():
    output = "srun: error: n[2-4]: tasks 1-2,7: Exited\nx\nsrun: error: n9: task 8: Killed"
    assert slurm.ended_tasks(output) == 4
