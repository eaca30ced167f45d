"""Tensor parallelism, bf16-native, and a model that does not fit one device."""

import json

import pytest
import transformers
from support.marks import slow
from support.project import prose
from support.rig import losses
from support.user_files import write_model
from support.user_workloads import RECIPE, RECIPE_FIELDS, TOO_LARGE, TOO_LARGE_FIELDS
from torch import nn

from epochbench import Context, Workload, models
from epochbench.engines import tp_plan
from epochbench.engines.building import meta
from epochbench.engines.versions import is_older
from epochbench.errors import CaseFailure

SHAPE = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "intermediate_size": 64}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
SHORT = {"epochs": 1, "steps": 4}
PLAN = "tp_plan={'0': 'colwise', '2': 'rowwise'}, clip_norm=0.1"
FOREACH = "optimizer=lambda weights: torch.optim.AdamW(weights, lr=0.02, foreach=True)"
DROPS = """
def network():
    inner = nn.Sequential(nn.Tanh(), nn.Dropout(0.2))
    return nn.Sequential(nn.Linear(16, 32), inner, nn.Linear(32, 8), nn.LayerNorm(8))
"""


def folder_of(path, kind, **changes):
    transformers.AutoConfig.for_model(kind, **SHAPE | changes).save_pretrained(path / kind)
    return f"hf:{path / kind}"


@pytest.mark.parametrize(
    ("kind", "strategy", "topology"), [("qwen3", "tp", "1x2"), slow("llama", "fsdp_tp", "1x4")]
)
def test_a_configs_own_plan_trains_as_one_process(rig, tmp_path, kind, strategy, topology):
    if kind == "qwen3" and is_older("transformers", "5"):
        pytest.skip("this transformers' plan leaves out the norms of queries and keys")
    model = folder_of(tmp_path, kind, head_dim=8)
    alone, split = (
        rig.train(model, "single", **SHORT),
        rig.train(model, strategy, topology, **SHORT),
    )
    assert (split.verification.verdict, split.case.layout.tp_size) == ("verified", 2)
    assert losses(split) == pytest.approx(losses(alone), abs=1e-4)
    assert split.evaluation == pytest.approx(alone.evaluation, rel=1e-4)
    assert split.epochs[0].tokens == alone.epochs[0].tokens


@pytest.mark.parametrize(("strategy", "groups"), [("tp", 1), ("fsdp_tp", 2)])
def test_a_group_shares_its_batch_and_is_replayed_without_dropout(rig, tmp_path, strategy, groups):
    model = write_model(tmp_path, "net", DROPS, f"{PLAN}, {FOREACH}")
    result = rig.train(model, strategy, f"1x{2 * groups}", batch_mode=["per-device"], epochs=1)
    assert (result.verification.verdict, result.case.global_batch) == ("verified", 32 * groups)
    assert "replay in eval mode" in result.verification.checks


def test_a_plan_that_changes_the_result_is_wrong(rig, tmp_path):
    across_features = (
        "def network(): return nn.Sequential(nn.Linear(16, 32), nn.Softmax(-1), nn.Linear(32, 4))"
    )
    with pytest.raises(CaseFailure, match=r"wrong: .*differs from one process's"):
        rig.train(write_model(tmp_path, "net", across_features, PLAN), "tp")


# The softmax is wrong if the features are split.
NORMALISES_FEATURES = """
class Block(nn.Sequential):
    def __init__(self): super().__init__(nn.Linear(16, 32), nn.Softmax(-1), nn.Linear(32, 16))
    def forward(self, x): return x + super().forward(x)
def network(): return nn.Sequential(*(Block() for _ in range(5)), nn.Linear(16, 4))
"""


def test_a_replay_with_fewer_blocks_keeps_one_that_the_plan_splits_otherwise(rig, tmp_path):
    """The audit cannot see a wrong plan, so a replay without that block would pass it."""
    plan = "tp_plan={'4.0': 'colwise', '4.2': 'rowwise'}"
    model = write_model(tmp_path, "net", NORMALISES_FEATURES, plan)
    with pytest.raises(CaseFailure, match=r"wrong: .*differs from one process's"):
        rig.runner(model, "tp", is_too_large=True).verify()


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        (None, "has no tensor-parallel plan"),
        ({"7": "colwise"}, "names 7, and the model has no such module"),
        ({"0": "diagonal"}, "style for 0 is diagonal"),
        ({"*": "rowwise"}, "1 is a Tanh"),
        ({"0": "colwise"}, "the 5 outputs of 0 do not divide among 2 ranks"),
    ],
)
def test_a_plan_that_cannot_work_says_why(plan, reason):
    workload = Workload(model=None, dataset=None, loss=None, batch_size=1, tp_plan=plan)
    assert reason in next(tp_plan.problems(nn.Sequential(nn.Linear(4, 5), nn.Tanh()), workload, 2))


def test_heads_that_do_not_divide_skip_the_case(rig, tmp_path):
    with pytest.raises(pytest.skip.Exception, match="2 heads do not divide among 4 ranks"):
        rig.runner(folder_of(tmp_path, "llama"), "tp", "1x4")
    workload = models.load(folder_of(tmp_path, "gpt2"), Context(preset="quick"))
    assert "no tensor-parallel plan" in next(tp_plan.problems(meta.outline(workload), workload, 2))


WATCHES_TYPES = """
def hook(step, seen=set()):
    assert not torch.is_autocast_enabled("cpu")
def loss(model, batch, plain=loss):
    assert model(batch[0]).dtype == torch.bfloat16
    return plain(model, batch)
"""


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_zero1", "deepspeed_zero3"])
def test_an_engines_own_bf16_is_verified(rig, tmp_path, strategy):
    model = write_model(tmp_path, "net", RECIPE + WATCHES_TYPES, f"{RECIPE_FIELDS} clip_norm=0.5")
    result = rig.train(model, strategy, precision="bf16-native", grad_accum=2)
    assert (result.verification.verdict, result.remarks) == ("verified", ())
    assert 1e-5 < result.verification.difference < 0.02
    assert result.final_loss < result.starting_loss / 2


def test_an_engine_with_no_bf16_of_its_own_says_so(rig, tmp_path):
    result = rig.train(write_model(tmp_path, "net"), "single", precision="bf16-native", epochs=1)
    assert "it ran under autocast" in result.remarks[0]


@pytest.mark.slow
def test_a_model_too_large_for_one_device_is_forecast_verified_and_timed(project):
    model = project.model("large", TOO_LARGE, TOO_LARGE_FIELDS)
    options = f"--model={model}", "--topology=1x2", "--memory-limit=235MiB"
    options += ("--strategy=single,ddp,fsdp,deepspeed_zero3,tp",)
    forecast = project.run("epochbench", "memory", *options, "--format=json").stdout
    run = project.bench(*options, "--min-speedup=0", "--benchmark-save=large")
    saved = project.saved("large")
    assert [row["fits"] for row in json.loads(forecast)] == [False, False, True, True, True]
    for row in json.loads(forecast):
        found = saved[row["id"]]
        assert found["status"] == ("passed" if row["fits"] else "oom")
        if row["fits"]:
            assert found["verification"] == "verified"
            assert found["baseline"].startswith("large-fsdp-")
            assert found["efficiency"] == found["speedup"]
            flops = found["flops_per_second"] / found["samples_per_second"]
            assert flops == pytest.approx(6 * 16 * 2**20, rel=0.02)
            assert row["peak_memory_bytes"] == pytest.approx(found["peak_memory_bytes"], rel=0.15)
    assert saved["large-fsdp-"]["speedup"] == 1
    assert "the replay ran on 4 of its 10 blocks" in run.stdout
    against = "against fsdp at 1x2, the smallest run that fitted"
    assert against in run.stdout
    assert against in prose("report", saved.path)
