"""--strategy auto, with the ranks on GPUs."""

import json

import pytest
from support.machine import needs_stand_in
from support.user_files import write_model

pytestmark = pytest.mark.gpu


@pytest.mark.slow
def test_it_searches_offload_too_and_its_winner_is_verified(cuda, topology, tmp_path):
    model = write_model(tmp_path, "net")
    tuner = cuda.tuner(model, topology, trials=2, steps=4, epochs=1, batch_mode="per-device")
    assert "deepspeed_zero3_offload" in {choice.strategy for choice in tuner.choices.values()}
    result = tuner.train(1, is_too_large=False)
    assert result.verification.verdict == "verified"
    assert all(trial.peak_memory_bytes for trial in result.search.trials)


@pytest.mark.slow
@pytest.mark.slurm
@needs_stand_in
def test_both_commands_on_two_nodes(cluster):
    options = "--model=net.py", "--strategy=auto", "--topology=2x2", "--trials=5", "--steps=8"
    job = cluster.submit("--gpus=4", "slurm/nodes.sbatch", *options, "--benchmark-save=tuned")
    assert "2 passed" in cluster.await_job(job)
    case = cluster.saved("tuned")["net-auto-cuda-2x2"]
    assert (case["verification"], case["hosts"]) == ("verified", ["node1", "node2"])
    cluster.run("epochbench", "export", "tuned", "--to=trainer", "--output=trainer.json")
    arguments = json.loads((cluster.path / "trainer.json").read_text())
    samples = arguments["per_device_train_batch_size"] * arguments["gradient_accumulation_steps"]
    assert 4 * samples == case["global_batch"]
