"""The trace of a step, which all of the planner's arithmetic starts from."""

import pytest
from transformers import AutoConfig

from epochbench.plan import cards
from epochbench.plan.options import Options
from epochbench.planner import local
from epochbench.worker.estimate import tracing

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 5, "vocab_size": 128}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 4, "pad_token_id": 0}
LORA = {"precision": "bf16-true", "lora": "4", "activation_checkpointing": True}
BATCH, LENGTH = 2, 64


def estimate(folder, config, **options):
    config.save_pretrained(folder)
    typed = {"--model": f"hf:{folder}", "--strategy": "single", "--seq-len": str(LENGTH)}
    typed |= {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    settings = Options.read(typed.get).settings
    with local.opened(settings, cards.find("h100")) as planner:
        (row,) = planner.rows(planner.cases(settings))
    assert row.estimate, row.reason
    return row.estimate


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"precision": "bf16"}),
        pytest.param("llama", LORA, marks=pytest.mark.slow),
        pytest.param("bloom", {}, marks=pytest.mark.slow),  # its blocks return tuples
        pytest.param("gemma2", {}, marks=pytest.mark.slow),  # two kinds of block take turns
    ],
)
def test_skipping_like_blocks_changes_nothing(tmp_path, monkeypatch, kind, options):
    config = AutoConfig.for_model(kind, **SHAPE)
    skipping = estimate(tmp_path, config, batch="16", **options)
    monkeypatch.setattr(tracing, "kind_of", id)
    whole = estimate(tmp_path, config, batch="16", **options)
    assert whole.parts["activations"] > whole.parts["weights"]
    assert skipping.parts == pytest.approx(whole.parts, rel=0.01)
    assert skipping.load.operand_bytes == whole.load.operand_bytes


def test_each_token_goes_through_only_its_own_experts(tmp_path):
    config = AutoConfig.for_model("mixtral", **SHAPE, num_local_experts=8, num_experts_per_tok=2)
    attention, router, expert, head = 4 * 64 * 64, 64 * 8, 3 * 64 * 96, 64 * 128
    active_weights = 5 * (attention + router + 2 * expert) + head
    flops = estimate(tmp_path, config).load.full_flops
    assert flops == pytest.approx(6 * active_weights * BATCH * LENGTH, rel=0.01)


@pytest.mark.parametrize(
    "kind",
    [
        "gpt2", "opt", "gpt_neox", "falcon", "mpt", "phi3", "gemma3_text", "qwen3_moe", "gpt_oss",
        "deepseek_v3", "granitemoe", "jetmoe",
    ],
)  # fmt: skip
@pytest.mark.slow
def test_an_architecture_at_its_published_size(tmp_path, kind):
    found = estimate(tmp_path, AutoConfig.for_model(kind))
    assert found.parts["optimizer_state"] == pytest.approx(2 * found.parts["weights"], rel=0.01)
    assert found.load.full_flops > 0
