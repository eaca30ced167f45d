"""Tokens, streams, hooks and the evaluation, with the ranks on GPUs."""

import pytest
from support.rig import losses
from support.user_files import write_model
from support.user_workloads import ENDLESS, EXPERTS, RECIPE, RECIPE_FIELDS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "strategy", ["dataparallel", "ddp", "fsdp", "deepspeed_zero3_offload", "deepspeed_zero2"]
)
@pytest.mark.slow
def test_a_recipe_on_a_stream_trains_as_on_one_gpu(cuda, topology, tmp_path, strategy):
    weighted = """
def loss(model, batch):
    counts = batch[1] > 0
    each = cross_entropy(model(batch[0]), batch[1], reduction="none")
    return (each * counts).sum() / counts.sum().clamp(min=1)
def evaluate(model, batch): return {"loss": cross_entropy(model(batch[0]), batch[1])}
"""
    fields = RECIPE_FIELDS.replace("=dataset", "=lambda: TensorDataset(inputs[:99], targets[:99])")
    fields += "tokens=lambda batch: (batch[1] > 0).sum(), samples=256"
    model = write_model(tmp_path, "net", RECIPE + ENDLESS + weighted, fields)
    alone, result = cuda.train(model, "single"), cuda.train(model, strategy, topology, grad_accum=2)
    assert (result.verification.verdict, result.remarks) == ("verified", ())
    assert losses(result) == pytest.approx(losses(alone), rel=1e-3)
    assert result.evaluation == pytest.approx(alone.evaluation, rel=1e-3)
    assert result.epochs[0].tokens == alone.epochs[0].tokens


@pytest.mark.parametrize("count", ["(batch[1] >= 0).sum()", "len(batch[1])"])
def test_counting_tokens_never_waits_for_the_gpu(cuda, topology, tmp_path, count):
    strict = """
        def hook(step):
            is_timed = "/rank" in os.readlink("/proc/self/fd/1") and 6 <= step < 13
            torch.cuda.set_sync_debug_mode(2 * is_timed)
    """
    model = write_model(tmp_path, "net", strict, f"tokens=lambda batch: {count}")
    assert cuda.train(model, "ddp", topology).epochs[0].tokens == 256


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_zero3"])
@pytest.mark.slow
def test_ranks_may_use_different_experts(cuda, topology, tmp_path, strategy):
    model = write_model(tmp_path, "net", EXPERTS, "find_unused_parameters=True, batch_size=8")
    found = cuda.train(model, strategy, topology, steps=4).verification
    assert found.verdict == "verified" if strategy == "fsdp" else "no rank used" in found.reason


@pytest.mark.parametrize(("model", "name"), [("causal_lm", "perplexity"), ("bert_qa", "f1")])
def test_a_language_model_is_verified_and_evaluated(cuda, topology, model, name):
    runner = cuda.runner(model, "fsdp", topology, steps=2, epochs=1)
    result = runner.train()
    assert (result.verification.verdict, name in result.evaluation) == ("verified", True)
    assert runner.count_flops().value > 0
