"""--seq-len, --lora, --padded and --precision bf16-true."""

import json

import pytest
import torch
import transformers
from support.marks import slow
from support.rig import losses

from epochbench import Context, InputError, models
from epochbench.engines.building import meta
from epochbench.errors import CaseFailure

TINY = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
SHORT = {"steps": 3, "epochs": 1, "seq_len": 16}


def saved(folder, kind, *, weights=False, **more):
    config = transformers.AutoConfig.for_model(kind, **TINY | more)
    network = transformers.AutoModelForCausalLM.from_config(config) if weights else None
    (network or config).save_pretrained(folder)
    return network


def trained_names(network):
    return {name for name, weight in network.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize(
    ("kind", "projections"),
    [
        ("llama", "q_proj k_proj v_proj o_proj"),
        ("gpt2", "c_attn c_proj"),
        ("gpt_neox", "query_key_value dense"),
        ("opt", "q_proj k_proj v_proj out_proj"),
        ("mixtral", "q_proj k_proj v_proj o_proj"),
    ],
)
def test_adapters_go_on_the_attention_alone(tmp_path, kind, projections):
    saved(tmp_path, kind)
    network = meta.outline(models.load(f"hf:{tmp_path}", Context(preset="quick", lora=4)))
    names = trained_names(network)
    assert {name.split(".")[-4] for name in names} == set(projections.split())
    assert len(names) == 2 * len(projections.split())


def test_a_model_with_no_attention_is_refused(tmp_path):
    saved(tmp_path, "mamba")
    with pytest.raises(InputError, match="MambaForCausalLM has none"):
        models.load(f"hf:{tmp_path}", Context(preset="quick", lora=4)).model()


@pytest.mark.parametrize("safetensors", [True, False])
def test_with_adapters_it_starts_as_the_pretrained_model(tmp_path, safetensors):
    original = saved(tmp_path, "llama", weights=True, intermediate_size=32)
    if not safetensors:
        (tmp_path / "model.safetensors").unlink()
        torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    workload = models.load(f"hf:{tmp_path}", Context(preset="quick", lora=4))
    network, tokens = workload.model(), torch.arange(8)[None]
    assert network(tokens).logits.equal(original(tokens).logits)
    assert all(w.any() == ("lora_B" not in name) for name, w in network.named_parameters())
    if safetensors:  # an engine then reads and shards the frozen weights one by one
        unfilled = meta.build(workload)[0]
        assert all(w.is_meta != w.requires_grad for w in unfilled.parameters())


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        slow("ddp", {"lora": 4}),
        ("fsdp", {"lora": 4, "precision": "bf16-true", "padded": True}),
        ("deepspeed_zero3", {"lora": 4, "precision": "bf16-true"}),
        slow("fsdp", {"precision": "bf16-true"}),
        ("deepspeed_zero2", {"precision": "bf16-true", "grad_accum": 2}),
    ],
)
def test_it_trains_as_in_one_process(rig, strategy, settings):
    alone = rig.train("causal_lm", "single", **SHORT, **settings)
    result = rig.train("causal_lm", strategy, **SHORT, **settings)
    assert result.verification.verdict == "verified"
    assert losses(result) == pytest.approx(losses(alone), abs=2e-3)


@pytest.mark.parametrize("strategy", ["ddp", "deepspeed_zero1", "deepspeed_zero3"])
def test_bf16_true_keeps_the_weights_the_gradients_and_the_state_in_bf16(rig, tmp_path, strategy):
    (model := tmp_path / "strict.py").write_text(
        """
import dataclasses, torch
from epochbench import models

def check(optimizer, *_):
    for weight, state in optimizer.state.items():
        assert weight.dtype == state["exp_avg"].dtype == torch.bfloat16

def make(weights):
    optimizer = torch.optim.AdamW(weights)
    optimizer.register_step_post_hook(check)
    return optimizer

def workload(context):
    return dataclasses.replace(models.load("causal_lm", context), optimizer=make)
"""
    )
    result = rig.train(str(model), strategy, precision="bf16-true", **SHORT)
    assert result.verification.verdict == "verified"
    assert not result.remarks


def test_bf16_true_catches_a_wrong_update_that_is_smaller_than_a_weights_rounding(rig, tmp_path):
    (model := tmp_path / "slow.py").write_text(
        "import dataclasses, torch\nfrom epochbench import models\n"
        "def workload(context):\n    base = models.load('causal_lm', context)\n"
        "    return dataclasses.replace(base, optimizer=lambda w: torch.optim.AdamW(w, 2e-5))"
    )
    (strategy := tmp_path / "undoes.py").write_text(
        """
from epochbench.engines.ddp import DDP

class Undoes(DDP):
    def step(self):
        weight = self.objective.network.model.layers[0].mlp.up_proj.weight.data
        before = weight.clone()
        super().step()
        weight.lerp_(before, 0.5)

strategy = Undoes
"""
    )
    with pytest.raises(CaseFailure, match=r"the update of .*up_proj.weight differs"):
        rig.train(str(model), str(strategy), precision="bf16-true", **SHORT)


def test_tokens_per_second_leave_out_padding_and_prompts(rig, tmp_path):
    (data := tmp_path / "a.jsonl").write_text(
        f"{json.dumps({'prompt': 'four', 'completion': 'abc'})}\n" * 20
    )
    result = rig.train("causal_lm", "single", data=data, padded=True, seq_len=16, epochs=1)
    assert result.tokens_per_second == pytest.approx(4 * result.samples_per_second)
    assert result.case.id.endswith("-realdata-seq16-padded")
    assert "seq-len=16 padded" in result.work
    assert (
        "it trains on the prompt and completion of a.jsonl: 16 padded sequences of 16 tokens, "
        "with 50% padding and 25% prompts, which tokens/s leaves out"
    ) in result.remarks


def test_a_length_beyond_the_positions_is_refused(rig, tmp_path):
    saved(tmp_path, "gpt2", n_positions=32)
    with pytest.raises(InputError, match="--seq-len 33 is beyond the 32 positions"):
        rig.runner(f"hf:{tmp_path}", seq_len=[32, 33])
    assert models.load(f"hf:{tmp_path}", Context(preset="quick")).seq_len == 32


@pytest.mark.parametrize("setting", [{"seq_len": 8}, {"lora": 4}, {"padded": True}])
def test_a_model_that_would_ignore_a_setting_is_refused(rig, setting):
    with pytest.raises(InputError, match="would not change mnist_rnn"):
        rig.runner("mnist_rnn", **setting)
