"""The usual recipes train under every engine, or get one line on the cause and the fix."""

import pytest
from support.marks import slow
from support.rig import losses
from support.user_files import write_model, write_strategy
from support.user_workloads import EXPERTS, RECIPE, RECIPE_FIELDS
from support.written import make_case, make_result, record_of
from torch import nn

from epochbench import InputError, Workload
from epochbench.engines.building import optimizers
from epochbench.errors import CaseFailure

SHARDED = "fsdp", "deepspeed_zero2", "deepspeed_zero3"


@pytest.fixture(scope="module")
def recipe(rig, tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("recipe"), "net", RECIPE, RECIPE_FIELDS)
    return model, rig.train(model, "single")


@pytest.mark.parametrize("strategy", ["ddp", *SHARDED])
def test_groups_a_scalar_and_a_hook_train_as_in_one_process(rig, recipe, strategy):
    model, alone = recipe
    result = rig.train(model, strategy)
    assert result.verification.verdict == "verified"
    assert losses(result) == pytest.approx(losses(alone), rel=1e-4)
    assert result.evaluation == pytest.approx(alone.evaluation, rel=1e-4)
    assert result.evaluation["loss"] < 0.8 * result.starting_loss  # the EMA has followed


def test_a_hook_that_the_engine_hides_its_weights_from_is_wrong(rig, recipe, tmp_path):
    body = "stage = 3\ndef editing_weights(self): return torch.no_grad()"
    clamps = write_model(tmp_path, "net", RECIPE.replace("max=1.05", "max=0.5"), RECIPE_FIELDS)
    with pytest.raises(CaseFailure, match="wrong: at step 1, the update of scale differs"):
        rig.train(clamps, write_strategy(tmp_path, "hides", body, "Zero"))


def test_a_hook_may_change_a_layers_mode(rig, tmp_path):
    freezes = "after_step=lambda model: steps > 2 and model[0].eval()"
    assert rig.train(write_model(tmp_path, "net", "", freezes)).verification.verdict == "verified"


def of_network(network, **fields):
    return Workload(model=network, dataset=list, loss=max, batch_size=1, **fields)


def test_parameters_are_grouped_by_name():
    network = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4))
    workload = of_network(None, parameter_group=lambda name: {"lr": 1} if "bias" in name else None)
    groups = optimizers.make(workload, network, [*network.parameters()]).param_groups
    found = [(group["lr"], [weight.ndim for weight in group["params"]]) for group in groups]
    assert found == [(1e-3, [2, 2]), (1, [1, 1])]
    with pytest.raises(InputError, match=r"has one optimizer.* use --script"):
        optimizers.make(of_network(None, optimizer=lambda _: []), network, [])


@pytest.mark.parametrize(
    "strategy", ["ddp", "fsdp", slow("deepspeed_zero2"), slow("deepspeed_zero3")]
)
def test_ranks_may_use_different_experts(rig, tmp_path, strategy):
    model = write_model(tmp_path, "net", EXPERTS, "find_unused_parameters=True, batch_size=8")
    result = rig.train(model, strategy, steps=6, grad_accum=2)
    if "zero" in strategy:
        assert "no rank used 0.experts." in result.verification.reason
        assert "replay" in result.verification.checks
    else:
        assert result.verification.verdict == "verified"
        alone = rig.train(model, "single", steps=6)
        assert losses(result) == pytest.approx(losses(alone), rel=1e-4)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3"])
def test_without_the_setting_for_that_the_failure_names_it(rig, tmp_path, strategy):
    message = r"different modules, such as 0\.experts\.\d+\. Set .*find_unused_parameters=True.*$"
    with pytest.raises(CaseFailure, match=message):
        rig.train(write_model(tmp_path, "net", EXPERTS, "batch_size=8"), strategy)


READS_AHEAD = "def loss(model, batch): return model(batch[0] + model[0].weight[0]).mean()"
FACTORED = "optimizer=lambda w: __import__('transformers').Adafactor(w)"


def test_what_an_engine_cannot_do_gets_one_line(rig, tmp_path):
    message = "^crashed: the optimizer Adafactor cannot take sharded weights.*$"
    with pytest.raises(CaseFailure, match=message):
        rig.train(write_model(tmp_path, "net", "", FACTORED), "fsdp")


def test_a_weight_may_be_read_before_its_block_runs(rig, tmp_path):
    result = rig.train(write_model(tmp_path, "net", READS_AHEAD), "fsdp", steps=4)
    assert result.verification.verdict == "verified"
    assert "1 of its 2 blocks stay gathered" in result.remarks[0]


def test_a_refused_model_does_not_end_the_others(project):
    models = project.model("good"), project.model("unread", "1 / 0"), project.model("no_data")
    project.model("no_data", "def dataset(): return 3")
    run = project.bench("--model", ",".join(models), "--strategy=ddp", "--benchmark-save=a")
    assert (run.returncode, "2 failed, 2 passed" in run.stdout) == (1, True)
    assert "ERROR: unread has no cases: " in run.stdout
    assert "dataset() returned an object" in project.saved("a")["no_data-ddp"]["reason"]
    assert project.bench("--model", ",".join(models[:2]), "--strategy=single").returncode == 1


@pytest.mark.parametrize(
    ("settings", "size", "advice"),
    [
        ({}, 400, "3 steps, which is too few to trust. Use --preset full or --batch-mode global"),
        ({"steps": 48}, 9000, "3 steps, which is too few to trust. Use --steps 160"),
        ({}, 1280, None),
    ],
)
def test_too_few_steps_are_named_with_the_option_for_more(settings, size, advice):
    weak = {"preset": "standard", "batch": 8, "batch_mode": "per-device", **settings}
    result = make_result(make_case(strategy="ddp", topology="4x4", **weak), dataset_size=size)
    said = [line for line in record_of(result).remarks if "too few" in line]
    assert said == ([f"an epoch has only {advice}"] if advice else [])
