"""Whole commands on one machine's GPUs, started as a user starts them."""

import os
from contextlib import closing

import pytest
from support.machine import FASHION_MNIST, ON_STAND_IN, needs_images, needs_stand_in
from support.rig import Rig
from support.user_files import write_model

pytestmark = pytest.mark.gpu


@needs_images
def test_the_main_job_on_real_images(gpu_count, project):
    options = "--model=mnist_rnn", "--data", FASHION_MNIST, "--preset=quick", "--steps=40"
    run = project.bench("-k", "ddp", "--device=cuda", *options, "--benchmark-save=gpu")
    assert run.returncode == 0
    saved = project.saved("gpu")
    infos = [benchmark["extra_info"] for benchmark in saved.benchmarks]
    assert {info["device"] for info in infos} == {"cuda"}
    assert {info["verification"] for info in infos} == {"baseline", "verified"}
    assert {info["hardware"].startswith("Stand-in ") for info in infos} == {ON_STAND_IN}
    node = saved.json["machine_info"]["nodes"][0]
    assert len(node["gpus"]) == gpu_count
    assert all(node["software"][name] for name in ("driver", "cuda", "nccl"))


@pytest.mark.parametrize("model", ["siamese_resnet", "bert_qa"])
@pytest.mark.slow
def test_a_built_in_model_is_verified(cuda, topology, model):
    result = cuda.train(model, "ddp", topology, epochs=1, steps=2)
    assert result.verification.verdict == "verified"


@needs_stand_in
def test_a_card_with_no_published_peak_has_it_measured(project):
    run = project.bench("--model", project.model("net"), "--strategy=single", "--benchmark-save=x")
    info = project.saved("x")["net-single"]
    assert info["peak_tflops_source"] == "measured"
    assert info["mfu"] == pytest.approx(info["flops_per_second"] / info["peak_tflops"] / 1e12)
    assert 0 < info["mfu"] < 1
    assert "MFU is against a matrix product timed on this GPU" in run.stdout


def test_a_fork_still_reaches_cuda_after_deepspeed_is_imported(cuda, tmp_path):
    cuda.train(write_model(tmp_path, "net"), "deepspeed_zero2", "1x1", epochs=1)
    cuda.nodes.confirm_fork()
    assert not cuda.nodes.launcher.cold


@pytest.mark.slow
def test_a_library_that_starts_cuda_at_import_leads_to_cold_starts(tmp_path, monkeypatch):
    (tmp_path / "eager.py").write_text("import torch; torch.cuda.init()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    rig = Rig(tmp_path, "cuda")
    with closing(rig):
        runner = rig.runner(write_model(tmp_path, "net"), "single")
        forked = runner.train()
        rig.nodes.import_ahead(["eager"])
        rig.nodes.confirm_fork()
        assert "started cold" in rig.nodes.notes[0]
        assert runner.train().final_loss == pytest.approx(forked.final_loss, rel=1e-5)


@pytest.mark.slow
def test_accepting_this_node(gpu_count, project):
    files = "bench/test_devices.py", "bench/test_links.py"
    # Other tests run beside this one, so only a device that fails outright fails it.
    options = "--preset=quick", "--device-seconds=2", "--device-tolerance=1000"
    assert project.run("pytest", *files, *options, "--benchmark-save=node").returncode == 0
    infos = [benchmark["extra_info"] for benchmark in project.saved("node").benchmarks]
    assert [info["part"] for info in infos] == ["device"] * gpu_count + ["within"] * (gpu_count > 1)
    assert len({info["uuid"] for info in infos[:gpu_count]}) == gpu_count
    assert infos[0]["evidence"].keys() >= {"SM clock", "temperature", "power limit", "PCIe link"}
    for link in infos[gpu_count:]:
        assert max(transfer["size_bytes"] for transfer in link["transfers"]) > 2**27
