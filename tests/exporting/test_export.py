"""`epochbench export`, on written runs."""

import json
from pathlib import Path

import pytest
import yaml
from support.project import cli
from support.written import make_case, save, timed

from epochbench import InputError
from epochbench.exporting import TARGETS
from epochbench.plan.choice import Choice
from epochbench.plan.layout import Axes
from epochbench.results.case_record import CaseRecord
from epochbench.results.search import Search
from epochbench.results.verification import Verification

pytestmark = pytest.mark.usefixtures("in_empty_folder")

CONFIGS = [target for target in TARGETS if target != "fabric"]
UNVERIFIED = Verification(verdict="not verified", reason="the check raised")
ZERO = {"train_batch_size": 64, "gradient_accumulation_steps": 1, "gradient_clipping": 0.0}


def export(target, *options):
    result = cli("export", "run", "--to", target, *options)
    return yaml.safe_load(result.stdout), result.stderr


def one_case(strategy, topology="1x2", changes=(), **settings):
    stored = {"engine_settings": {"block_classes": ["Layer"], "deepspeed": ZERO}, **dict(changes)}
    save("run", timed(strategy, topology, 1, case=settings), **stored)


def auto(seconds=5, **winner):
    choice = Choice(**{"strategy": "ddp", "micro_batch": 8, "grad_accum": 4} | winner)
    return timed("auto", "1x2", seconds, search=Search(candidates=1, winner=choice))


def test_it_takes_the_named_case_or_else_auto_or_else_the_fastest_verified():
    unverified = timed("hsdp", "1x2", 1, verification=UNVERIFIED)
    others = timed("ddp", "1x2", 3), timed("fsdp", "1x2", 2), unverified
    save("run", *others)
    assert "mnist_rnn-fsdp-" in export("trainer")[1]
    save("run", *others, auto())
    assert export("trainer")[0]["gradient_accumulation_steps"] == 4
    for name in "ddp", others[0].case.id:
        assert export("trainer", "--case", name)[0]["per_device_train_batch_size"] == 32
    with pytest.raises(InputError, match=r"hsdp.* is not verified: the check raised"):
        export("trainer", "--case=hsdp")
    with pytest.raises(InputError, match=r"no case 'tp'\. It has mnist_rnn-ddp"):
        export("trainer", "--case=tp")


def test_an_auto_case_that_failed_is_refused_and_not_replaced():
    failed = CaseRecord.without_time(make_case(strategy="auto"), "oom", "nothing fits")
    save("run", timed("ddp", "1x2", 1), unmeasured=[failed])
    with pytest.raises(InputError, match=r"only a verified case .* is oom: nothing fits"):
        export("trainer")


def test_it_does_not_choose_between_different_work():
    save("run", timed("ddp", "1x2", 1), timed("ddp", "1x2", 2, case={"batch": 8}))
    with pytest.raises(InputError, match=r"differ in their work.* Name one with --case"):
        export("trainer")


def test_it_overwrites_a_file_only_when_asked():
    one_case("ddp")
    Path("mine.json").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        export("trainer", "--output=mine.json")
    assert Path("mine.json").read_text() == "mine"
    assert export("trainer", "--output=mine.json", "--overwrite")[0] is None
    assert json.loads(Path("mine.json").read_text()) == export("trainer")[0]


def test_a_workload_that_does_not_clip_is_not_clipped_by_a_default():
    one_case("deepspeed_zero2")
    arguments = export("trainer")[0]
    inline = export("accelerate")[0]["deepspeed_config"]["deepspeed_config_file"]
    lightning = export("lightning")[0]["strategy"]["init_args"]["config"]
    configs = arguments["deepspeed"], json.loads(inline), lightning, export("deepspeed")[0]
    assert [config["gradient_clipping"] for config in configs] == [0] * 4
    assert arguments["max_grad_norm"] == 0


@pytest.mark.parametrize("target", CONFIGS)
@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"strategy": "mine"}, "the strategy mine"),
        ({"later_size": 2}, "later_size=2"),
        *(({axis: 2}, field.title) for axis, field in Axes.model_fields.items()),
    ],
)
def test_an_engine_or_axis_that_a_target_lacks_is_refused_by_name(target, changes, named):
    one_case("deepspeed_zero2", changes=changes)
    with pytest.raises(InputError, match=f"{target} cannot express {named}"):
        export(target)


def test_a_refusal_names_the_targets_that_can():
    one_case("hsdp", "2x2")
    with pytest.raises(InputError, match=r"hsdp's replica.* These targets can: accelerate\."):
        export("trainer")
    assert list(export("accelerate")[0]["parallelism_config"].values()) == [2, 2]


@pytest.mark.parametrize("target", CONFIGS)
@pytest.mark.parametrize(
    "setting",
    [
        {"activation_checkpointing": True},
        {"compile": True},
        {"seq_len": 512},
        {"lora": 16},
        *({"precision": name} for name in ("tf32", "bf16", "fp16", "bf16-native", "bf16-true")),
    ],
    ids=str,
)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero2"])
def test_no_setting_is_dropped_silently(target, setting, strategy):
    def exported(**settings):
        native = {"bf16": {"enabled": True}} if settings.get("precision") == "bf16-native" else {}
        changes = {"engine_settings": {"deepspeed": ZERO | native}}
        one_case(strategy, changes=changes, device="cuda", **settings)
        config, notes = export(target)
        return config, notes.splitlines()[1:]  # the first has the case's id

    try:
        assert exported(**setting) != exported()
    except InputError as refusal:
        assert f"{target} cannot express" in str(refusal)  # noqa: PT017


@pytest.mark.parametrize("target", ["trainer", "accelerate", "lightning"])
@pytest.mark.parametrize(
    ("winner", "shown"),
    [
        ({"bucket_scale": 4}, "bucket_cap_mb"),
        ({"strategy": "fsdp", "reshards": False}, "reshard_after_forward"),
        ({"later_knob": 3}, "later_knob=3"),
    ],
)
def test_nor_is_a_winners_knob(target, winner, shown):
    save("run", auto(**winner))
    config, notes = export(target)
    assert shown in f"{config} {notes}"
    assert "reshard_after_forward': True" not in str(config)
