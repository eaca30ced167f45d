"""The CUDA path: `make test-gpu`."""

import os
from contextlib import closing

import pytest
from support.rig import Rig
from support.user_files import write_model

from epochbench.errors import CaseFailure
from epochbench.plan.profiler import Profiler

pytestmark = pytest.mark.gpu

STRATEGIES = ["dataparallel", "ddp", "fsdp", "hsdp", "deepspeed_zero1", "deepspeed_zero2"]
STRATEGIES += ["deepspeed_zero3", "deepspeed_zero2_offload", "deepspeed_zero3_offload"]


@pytest.fixture(scope="module")
def cuda(gpu_count, tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("cuda"), "cuda")
    yield rig
    rig.launcher.close()


@pytest.fixture(scope="module")
def topology(gpu_count):
    return f"1x{min(2, gpu_count)}"


@pytest.fixture
def project(cold_project):
    project = cold_project
    del project.env["CUDA_VISIBLE_DEVICES"]
    project.env |= {k: v for k, v in os.environ.items() if k == "CUDA_VISIBLE_DEVICES"}
    return project


def test_the_main_job(gpu_count, project):
    assert project.bench("-k", "ddp", "--preset=quick", "--benchmark-save=gpu").returncode == 0
    saved = project.saved("gpu")
    assert {b["extra_info"]["device"] for b in saved.benchmarks} == {"cuda"}
    assert {b["extra_info"]["verification"] for b in saved.benchmarks} == {"baseline", "verified"}
    node = saved.json["machine_info"]["nodes"][0]
    assert len(node["gpus"]) == gpu_count
    assert all(node["software"][name] for name in ("driver", "cuda", "nccl"))


@pytest.fixture(scope="module")
def lstm_baseline(cuda):
    return cuda.train("mnist_rnn", "single")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_cudnns_lstm_under_each_strategy(cuda, topology, lstm_baseline, strategy):
    result = cuda.train("mnist_rnn", strategy, topology)
    assert result.verification.verdict == "verified"
    # An LSTM that goes on computing with its first weights learns much less.
    assert result.final_loss == pytest.approx(lstm_baseline.final_loss, abs=0.15)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3"])
@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
def test_each_precision(cuda, topology, tmp_path, strategy, precision):
    if precision not in cuda.launcher.allocation.surveys[0].gpus[0].precisions:
        pytest.skip(f"this GPU has no {precision}")
    result = cuda.train(write_model(tmp_path, "net"), strategy, topology, precision=precision)
    assert result.verification.verdict == "verified"
    assert result.final_loss < result.starting_loss


def test_the_clock_waits_for_the_gpu(cuda, tmp_path):
    """No GPU runs at 4 GHz, so spinning for 10**8 cycles takes at least 25 ms."""
    result = cuda.train(
        write_model(tmp_path, "net", "def hook(step): torch.cuda._sleep(10**8)"), "single"
    )
    assert result.step_seconds > 0.025
    assert result.seconds_outside_steps < 0.02 * result.epoch_seconds + 0.02


def test_running_out_of_gpu_memory(cuda, tmp_path):
    greedy = "def hook(step): torch.empty(2**40, device='cuda')"
    with pytest.raises(CaseFailure, match=r"oom: rank 0 .*CUDA out of memory"):
        cuda.train(write_model(tmp_path, "net", greedy), "single")


def test_peak_memory_is_the_gpus(cuda, tmp_path):
    model = write_model(tmp_path, "net", "def hook(step): torch.empty(2**28, device='cuda')")
    assert 2**30 <= cuda.train(model, "single").peak_memory_bytes < 1.2 * 2**30


def test_a_fork_still_reaches_cuda_after_deepspeed_is_imported(cuda, tmp_path):
    cuda.train(write_model(tmp_path, "net"), "deepspeed_zero2", "1x1")
    cuda.launcher.confirm_fork()
    assert not cuda.launcher.cold


def test_the_trace_has_kernels(cuda, topology):
    profile = cuda.ranks("siamese_resnet", "ddp", topology).profile(Profiler(trace=True))
    assert (profile.error, profile.unavailable) == (None, None)
    assert profile.breakdown.device == "cuda"
    assert 0 < profile.breakdown.computation_fraction <= 1


def test_nvml_reads_the_card_that_trained(cuda, tmp_path):
    busy = write_model(tmp_path, "net", "def hook(step): torch.cuda._sleep(5 * 10**8)")
    (card,) = [s for s in cuda.train(busy, "single").runs[0].sensors if s.kind == "gpu"]
    assert card.utilisation_percent > 50
    assert 5 < card.mean_power_watts < 1500


def test_cudnns_lstm_has_the_cpus_flops(cuda, rig):
    on_gpu, on_cpu = (where.ranks("mnist_rnn", "single").count_flops() for where in (cuda, rig))
    assert on_gpu == on_cpu


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3"])
def test_convolutions_round_alike_in_the_check(cuda, topology, strategy):
    assert cuda.train("siamese_resnet", strategy, topology).verification.verdict == "verified"


def test_the_harness_never_waits_for_the_gpu_inside_an_epoch(cuda, tmp_path):
    """Steps 6 to 13 are the first epoch, and in this mode torch raises at any wait."""
    strict = "def hook(step): torch.cuda.set_sync_debug_mode(2 * (6 <= step < 13))"
    result = cuda.train(write_model(tmp_path, "net", strict), "single")
    assert result.final_loss < result.starting_loss


def test_prefetched_batches_are_the_resident_ones(cuda, tmp_path):
    spin = "def hook(step): torch.cuda._sleep(10**7)\n"
    loaded = spin + "def dataset(): return list(zip(inputs, targets))"
    resident, prefetched = (
        cuda.train(write_model(tmp_path, "net", extra), "single") for extra in (spin, loaded)
    )
    assert prefetched.epoch_losses == pytest.approx(resident.epoch_losses, rel=1e-5)


def test_a_library_that_starts_cuda_at_import_leads_to_cold_starts(
    gpu_count, tmp_path, monkeypatch
):
    (tmp_path / "eager.py").write_text("import torch; torch.cuda.init()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    rig = Rig(tmp_path, "cuda")
    with closing(rig.launcher) as launcher:
        launcher.import_ahead(["eager"])
        launcher.confirm_fork()
        assert "started cold" in launcher.notes[0]
        assert rig.train(write_model(tmp_path, "net"), "single").peak_memory_bytes > 0


def test_the_largest_batch_under_a_limit(cuda, tmp_path):
    """Each sample takes 16 MiB, so 2 GiB hold 128 of them, less cuBLAS's workspace."""
    greedy = """
        def loss(model, batch):
            held = [torch.ones(2**22, device="cuda") for _ in batch[0]]
            return cross_entropy(model(batch[0]), batch[1])
    """
    model = write_model(tmp_path, "net", greedy)
    result = cuda.train(model, "single", largest_batch=True, memory_limit=2**31)
    assert 100 <= result.case.batch <= 128


def test_accepting_this_node(gpu_count, project):
    files = "bench/test_devices.py", "bench/test_links.py"
    project.run("pytest", *files, "--device-seconds=10", "--benchmark-save=node")
    infos = [benchmark["extra_info"] for benchmark in project.saved("node").benchmarks]
    assert [info["part"] for info in infos] == ["device"] * gpu_count + ["within"] * (gpu_count > 1)
    assert infos[0]["evidence"].keys() >= {"SM clock", "temperature", "power limit", "PCIe link"}
