"""Context, pipeline and expert parallelism in whole runs, as a user starts them."""

import pytest
import transformers
from support.decoders import write_decoder

pytestmark = pytest.mark.slow

LAYOUTS = "cp", "fsdp_cp", "pp", "fsdp_pp", "ep"
MIXTRAL = {"kind": "mixtral", "num_local_experts": 4, "num_hidden_layers": 4}


@pytest.mark.slurm
def test_every_layout_runs_across_two_nodes(cluster):
    options = f"--model={write_decoder(cluster.path, **MIXTRAL)}", "--device=cpu", "--topology=2x2"
    options += f"--strategy={','.join(LAYOUTS)}", "--batch=16", "--grad-accum=4", "--min-speedup=0"
    job = cluster.submit("slurm/nodes.sbatch", *options, "--benchmark-save=layouts")
    output = cluster.await_job(job)
    alone, *found = (benchmark["extra_info"] for benchmark in cluster.saved("layouts").benchmarks)
    sizes = [(info["cp_size"], info["pp_size"], info["ep_size"]) for info in found]
    assert sizes == [(4, 1, 1), (2, 1, 1), (1, 4, 1), (1, 2, 1), (1, 1, 4)]
    for info in found:
        assert (info["verification"], info["hosts"]) == ("verified", ["node1", "node2"])
        assert info["final_loss"] == pytest.approx(alone["final_loss"], rel=1e-4)
    assert "bubble" in output
    assert "imbalance" in output


def test_a_sequence_that_is_too_long_for_fsdp_is_verified_under_cp(project):
    shape = {"hidden_size": 64, "intermediate_size": 512, "num_hidden_layers": 12}
    config = transformers.LlamaConfig(**shape, num_attention_heads=2, vocab_size=256)
    config.save_pretrained(project.path / "long")
    options = "--model=hf:long", "--strategy=fsdp,cp", "--topology=1x2", "--seq-len=1536"
    options += "--batch=1", "--batch-mode=per-device", "--steps=2", "--epochs=1", "--min-speedup=0"
    project.bench(*options, "--memory-limit=190MiB", "--benchmark-save=long")
    saved = project.saved("long")
    assert {entry["strategy"]: entry["status"] for entry in saved.unmeasured} == {
        "single": "oom",
        "fsdp": "oom",
    }
    (found,) = (benchmark["extra_info"] for benchmark in saved.benchmarks)
    assert (found["strategy"], found["verification"]) == ("cp", "verified")
    assert found["tokens_per_second"] > 0


@pytest.mark.parametrize("strategy", LAYOUTS)
def test_a_layout_resumes_from_its_checkpoint(rig, tmp_path, strategy):
    model = write_decoder(tmp_path, **MIXTRAL | {"num_hidden_layers": 2}, attention_dropout=0.1)
    found = rig.checkpoint(model, strategy, grad_accum=2)
    assert (found.verification, found.update_difference) == ("verified", 0)
