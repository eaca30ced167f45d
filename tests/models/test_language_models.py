"""causal_lm, --model hf:NAME, text as data, and a loss that is a mean over tokens."""

import re

import pytest
import transformers
from support.machine import ROOT
from support.marks import slow
from support.rig import losses

from epochbench import Context, models
from epochbench.engines.building import meta
from epochbench.errors import CaseFailure
from epochbench.plan.source import find_model

TINY = {"vocab_size": 256, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


def changed(folder, fields):
    (path := folder / "changed.py").write_text(
        "import dataclasses, torch\nfrom epochbench import models\n"
        "def workload(context):\n    base = models.load('causal_lm', context)\n"
        f"    return dataclasses.replace(base, {fields})"
    )
    return str(path)


@pytest.fixture(scope="module")
def alone(rig):
    return rig.train("causal_lm", "single", epochs=1)


@pytest.mark.parametrize(
    ("strategy", "parts"),
    [("single", 4), slow("ddp", 1), ("ddp", 2), slow("fsdp", 2), ("deepspeed_zero3", 2)],
)
def test_unequal_lengths_train_as_in_one_process(rig, alone, strategy, parts):
    result = rig.train("causal_lm", strategy, epochs=1, grad_accum=parts)
    assert result.verification.verdict in ("verified", "baseline")
    assert not result.remarks
    assert losses(result) == pytest.approx(losses(alone), abs=1e-4)
    assert result.evaluation == pytest.approx(alone.evaluation, rel=1e-4)
    labels = models.load("causal_lm", result.case.context).dataset().datasets["labels"]
    tokens = result.tokens_per_second * result.epoch_seconds
    assert tokens == pytest.approx(int((labels >= 0).sum()) - len(labels))


@pytest.mark.parametrize("tokens", ["None", "lambda batch: batch['labels'].numel()"])
def test_without_the_right_count_they_do_not(rig, alone, tmp_path, tokens):
    result = rig.train(changed(tmp_path, f"tokens={tokens}"), epochs=1, grad_accum=2)
    assert abs(result.final_loss - alone.final_loss) > 1e-3
    assert result.verification.loss_depends_on_split


def test_a_share_with_no_tokens_counts_for_nothing(rig, tmp_path):
    columns = "base.dataset().datasets"
    blank = f"{columns}['labels'].where(torch.arange(128)[:, None] % 2 == 0, -100)"
    dataset = f"torch.utils.data.StackDataset(input_ids={columns}['input_ids'], labels={blank})"
    model = changed(tmp_path, f"dataset=lambda: {dataset}")
    whole, parts = rig.train(model, "single", steps=4), rig.train(model, steps=4, grad_accum=4)
    assert losses(parts) == pytest.approx(losses(whole), abs=1e-4)


def test_a_count_that_is_no_number_is_refused(rig, tmp_path):
    with pytest.raises(CaseFailure, match=r"tokens\(\) returned shape \(8, 64\)"):
        rig.train(changed(tmp_path, "tokens=lambda batch: batch['labels']"), "single")


def test_flops_count_attention_and_leave_out_frozen_weights(rig, tmp_path):
    length, width, layers = 64, 64, 2
    weights = layers * (3 * width * width + 3 * width * 128) + 256 * width
    attention = layers * 14 * length * length * width
    found = rig.runner("causal_lm", "single").count_flops().value
    assert found == pytest.approx(6 * weights * length + attention, rel=0.01)
    head_only = (
        "model=lambda: [m := base.model().requires_grad_(False), m.model.norm.requires_grad_()][0]"
    )
    found = rig.runner(changed(tmp_path, head_only), "single").count_flops().value
    backward = 2 * 256 * width * length
    assert found == pytest.approx(2 * weights * length + attention * 2 / 7 + backward, rel=0.01)


@pytest.mark.parametrize(("preset", "millions"), [("standard", 135), ("full", 1100)])
def test_the_presets_sizes(preset, millions):
    network = meta.outline(models.load("causal_lm", Context(preset=preset)))
    assert round(network.num_parameters() / 1e6) == millions


@pytest.mark.parametrize(
    ("kind", "strategy"), [("llama", "fsdp"), ("gpt2", "deepspeed_zero3"), ("mixtral", "ddp")]
)
def test_a_stock_model_trains_from_its_config_under_checkpointing(rig, tmp_path, kind, strategy):
    shape = {**TINY, "num_key_value_heads": 2, "intermediate_size": 32}
    transformers.AutoConfig.for_model(kind, **shape).save_pretrained(tmp_path / kind)
    as_it_comes = "model=lambda: __import__('transformers').AutoModelForCausalLM.from_config("
    as_it_comes += f"__import__('transformers').AutoConfig.from_pretrained('{tmp_path / kind}'))"
    model = changed(tmp_path, f"{as_it_comes}, find_unused_parameters={kind == 'mixtral'}")
    result = rig.train(model, strategy, steps=2, epochs=1, activation_checkpointing=True)
    assert result.verification.verdict == "verified"


def test_a_folder_gives_its_weights_if_it_has_them_and_says_so(tmp_path):
    context, folder = Context(preset="quick"), tmp_path / "my model"
    saved = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**TINY))
    saved.config.save_pretrained(folder)
    assert "from its config with random weights" in models.load(f"hf:{folder}", context).remark
    saved.bfloat16().save_pretrained(folder)
    workload = models.load(f"hf:{folder}/", context)
    assert "pretrained weights" in workload.remark
    assert workload.model().lm_head.weight.equal(saved.lm_head.weight.float())
    assert find_model(f"HF: {folder}/").name == "my model"


@pytest.mark.slow
def test_lora_on_pretrained_weights_and_real_text(project):
    assert project.run("epochbench", "fetch", "examples/lora.py").returncode == 0
    options = "--model=examples/lora.py", "--strategy=ddp", "--steps=2", "--batch=2", "--epochs=1"
    (project.path / "text.txt").write_text((ROOT / "README.md").read_text()[:1500])
    run = project.bench(*options, "--data=text.txt", "--peak-tflops=0.1", "--benchmark-save=a")
    assert re.search(
        r"tokens/s +tokens/s/device +final loss +perplexity .*memory.* MFU", run.stdout
    )
    assert "it starts from its pretrained weights" in run.stdout
    found = project.saved("a")["lora-ddp"]
    assert found["verification"] == "verified"
    assert found["starting_loss"] < 6  # 10.8 from random weights
    assert found["tokens_per_second"] == pytest.approx(63 * found["samples_per_second"])
    assert found["tokens_per_second"] == pytest.approx(2 * found["tokens_per_second_per_device"])
