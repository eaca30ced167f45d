"""--deepspeed-config: how it is read, and what in it is refused."""

import json
import re

import pytest
from support.written import make_case

from epochbench import InputError
from epochbench.engines import zero_config
from epochbench.plan.parsers import json_object

NOT_OFFLOADED = {"offload_optimizer": {"device": "none"}, "offload_param": {"device": "none"}}


def overlaid(theirs, stage=2, offload=False, **settings):
    name = f"deepspeed_zero{stage}" + "_offload" * offload
    case = make_case(strategy=name, deepspeed_config=json.dumps(theirs), **settings)
    return zero_config.build(case, stage=stage, offload=offload, clip_norm=None, parameters=1)


def test_it_is_read_as_deepspeed_reads_it_and_keeps_its_digest(tmp_path):
    (tmp_path / "ds.json").write_text('{\n // ours\n "b": {"size": 5e8,}, # too\n a: 1.0\n}')
    assert json_object(str(tmp_path / "ds.json")) == '{"a": 1.0, "b": {"size": 500000000.0}}'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": {"b": 1}', "not valid JSON"),
        ('{"a": 1, "a": 2}', "sets 'a' twice"),
        ("", "must hold a JSON object"),
        ("[1]", "must hold a JSON object"),
        ('{"a": 1e999}', "not valid JSON"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, text, message):
    (tmp_path / "ds.json").write_text(text)
    with pytest.raises(InputError, match=message):
        json_object(str(tmp_path / "ds.json"))


def test_it_is_laid_over_ours():
    config = overlaid(
        {
            "train_batch_size": 64,
            "train_micro_batch_size_per_gpu": "auto",
            "fp16": {"enabled": "auto"},
            "tensor_parallel": {"autotp_size": 1},
            "zero_optimization": {"reduce_bucket_size": 7000, **NOT_OFFLOADED},
        }
    )
    assert (config["train_micro_batch_size_per_gpu"], config["gradient_clipping"]) == (32, 0)
    assert config["zero_optimization"].items() >= {"stage": 2, "reduce_bucket_size": 7000}.items()


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ({"train_batch_size": 128}, "to 128, .* needs 64.* --batch 128 --batch-mode global"),
        ({"train_micro_batch_size_per_gpu": 64}, "--batch 64 --batch-mode per-device"),
        ({"train_batch_size": "64"}, 'to "64", and the case needs 64'),
        ({"gradient_accumulation_steps": 2}, "use --grad-accum 2"),
        ({"zero_optimization": {"stage": 3}}, "--strategy deepspeed_zero3\\."),
        ({"zero_optimization": {"cpu_offload": True}}, "--strategy deepspeed_zero2_offload"),
        ({"zero_optimization": True}, "must be an object"),
        ({"bfloat16": {"enabled": True}}, "--precision bf16-native"),
        ({"gradient_clipping": 1.0}, "clip_norm"),
        ({"tensor_parallel": {"autotp_size": 2}}, "--strategy tp"),
        ({"optimizer": {"type": "Adam"}}, "the same work"),
        ({"zero_optimization": {"reflow": {}}}, "its ranks unpickle"),
    ],
)
def test_what_disagrees_is_refused(theirs, message):
    with pytest.raises(InputError, match=message):
        overlaid(theirs)


def test_a_case_named_offload_must_offload():
    with pytest.raises(InputError, match=r'offload_param.device" to "none".* deepspeed_zero3\.'):
        overlaid({"zero_optimization": NOT_OFFLOADED}, 3, offload=True)


def test_every_conflict_is_named_at_once_with_options_that_end_it():
    theirs = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 8}
    theirs |= {"bf16": {"enabled": True}}
    theirs |= {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}}
    with pytest.raises(InputError) as refusal:
        overlaid(theirs)
    assert re.findall(r"or use (.*)\.", str(refusal.value)) == [
        "--batch 32 --batch-mode per-device --grad-accum 8",
        "--strategy deepspeed_zero3_offload",
        "--precision bf16-native",
    ]
    advised = {"batch": 32, "batch_mode": "per-device", "grad_accum": 8, "precision": "bf16-native"}
    assert overlaid(theirs, 3, offload=True, **advised)["train_batch_size"] == 64
