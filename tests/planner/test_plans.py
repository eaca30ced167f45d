"""`epochbench plan`. perf/plan.py sets it against all of the published runs."""

import json
import re
import runpy
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.machine import ROOT, reference_data
from support.project import cli
from support.user_files import write_model
from transformers import AutoConfig

from epochbench import InputError
from epochbench.plan import cards, parsers, speed
from epochbench.planner import local
from epochbench.results.telemetry import peak_tflops

pytestmark = pytest.mark.usefixtures("in_empty_folder")

SMALL = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 1024}
ONE_PLAN = "--strategy=fsdp", "--topology=1x8", "--batch=2", "--grad-accum=1"
ONE_PLAN += ("--no-activation-checkpointing",)


def llama(folder, **sizes):
    AutoConfig.for_model("llama", **SMALL | sizes).save_pretrained(folder / "tiny")
    return f"--model=hf:{folder / 'tiny'}"


def plans(*options):
    return json.loads(cli("plan", *options, "--format=json").stdout)


def test_it_searches_what_was_not_given_and_leads_with_the_answer(tmp_path):
    options = llama(tmp_path), "--hardware=a100-80gb", "--topology=1x1,2x2", "--precision=bf16"
    options += "--seq-len=2048", "--tokens=1B", "--price=$2.50"
    found = plans(*options)
    assert {"single", "ddp", "hsdp", "deepspeed_zero3", "tp", "cp", "fsdp_pp"} <= {
        plan["strategy"] for plan in found
    }
    ddp = {
        (plan["micro_batch"], plan["activation_checkpointing"]): plan
        for plan in found
        if plan["strategy"] == "ddp"
    }
    assert {plan["global_batch"] for plan in ddp.values()} == {8}
    for smaller in (ddp[1, False], ddp[2, True]):
        assert smaller["peak_allocated_bytes"] < ddp[2, False]["peak_allocated_bytes"]
        assert smaller["tokens_per_second"] < ddp[2, False]["tokens_per_second"]
    for plan in found:
        low, high = plan["tokens_per_second_interval"]
        assert low < plan["tokens_per_second"] < high
        assert plan["hours"] == pytest.approx(1e9 / plan["tokens_per_second"] / 3600)
        devices = 1 if plan["topology"] == "1x1" else 4
        assert plan["cost"] == pytest.approx(2.5 * devices * plan["hours"])

    lines = cli("plan", *options).stdout.splitlines()
    cheapest, fastest = (min(found, key=lambda plan: plan[key]) for key in ("cost", "hours"))
    assert lines[2].startswith("Cheapest: single at 1x1, an estimated")
    assert f"${cheapest['cost']:.2f}" in lines[2]
    assert (lines[3].strip(), lines[5].strip()) == (cheapest["command"], fastest["command"])


def test_a_plans_command_is_that_one_plan(tmp_path):
    options = llama(tmp_path), "--seq-len=256", "--lora=4", "--strategy=fsdp", "--topology=1x2,1x4"
    plan = plans(*options, "--hardware=h100", "--activation-checkpointing")[-1]
    assert plan["grad_accum"] == 2
    assert plans(*shlex.split(plan["command"])[2:], "--hardware=h100") == [plan]


@pytest.mark.slow
def test_when_nothing_fits_each_remedy_does(tmp_path):
    options = llama(tmp_path, hidden_size=2048, num_hidden_layers=16), "--hardware=t4"
    options += "--seq-len=256", "--memory-limit=4GiB", "--batch=1", "--activation-checkpointing"
    output = cli("plan", *options, "--topology=1x1").stdout
    assert "Nothing fits" in output
    remedies = dict(re.findall(r"- (.*): (.*), which needs", output))
    assert list(remedies) == ["more devices", "LoRA"]  # a T4 has no bf16
    for remedy in remedies.values():
        assert any(plan["fits"] for plan in plans(*options, "--topology=1x1", *remedy.split()))


def test_a_card_with_no_published_runs_has_a_wider_interval(tmp_path):
    widths = {}
    for card in ("a100-80gb", "l40s"):
        (plan,) = plans(llama(tmp_path), *ONE_PLAN, "--precision=bf16", f"--hardware={card}")
        low, high = plan["tokens_per_second_interval"]
        widths[high / low] = "no published runs" in plan["speed_method"]
    assert list(widths.values()) == [False, True]
    assert next(iter(widths)) == min(widths) <= 1.8


def test_a_users_model_needs_no_tokens_and_an_unknown_card_gets_no_speed(tmp_path):
    model = f"--model={write_model(tmp_path, 'net', 'print(1)')}"
    (known,), (unknown,) = (plans(model, *ONE_PLAN, f"--hardware={gpu}") for gpu in ("t4", "48GiB"))
    assert known["tokens_per_second"] is None
    assert known["hours"] == pytest.approx(2 * 256 / known["samples_per_second"] / 3600)
    assert (unknown["fits"], unknown["hours"]) == (True, None)
    assert "no published figures" in unknown["null_reasons"]["hours"]
    with pytest.raises(InputError, match="net counts no tokens"):
        plans(model, *ONE_PLAN, "--hardware=t4", "--tokens=1B")


def test_a_saved_run_takes_the_place_of_the_published_ones(tmp_path):
    stored = json.loads((ROOT / "tests/stored/format1/0001_run.json").read_text())
    saved = stored["benchmarks"][0]["extra_info"]
    saved |= {"model": "net", "hardware": "Tesla T4", "batch": 32, "global_batch": 32}
    (tmp_path / "run.json").write_text(json.dumps(stored))
    options = "run.json", f"--model={write_model(tmp_path, 'net')}", "--preset=quick"
    options += f"--strategy={saved['strategy']}", f"--topology={saved['topology']}"
    same, halved = plans(*options, "--grad-accum=1,2", "--no-activation-checkpointing")
    assert same["hardware"] == "t4"
    assert same["samples_per_second"] == pytest.approx(saved["samples_per_second"])
    assert halved["samples_per_second"] < same["samples_per_second"]
    with pytest.raises(InputError, match="no verified time of net on l4"):
        plans(*options, "--hardware=l4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "name the model"),
        (["--model=causal_lm", "--tokens=lots"], "not a number of tokens"),
        (["--model=causal_lm", "--hardware=t4", "--price=cheap"], "not a price"),
        (["--model=causal_lm", "--activation-checkpointing", ONE_PLAN[-1]], "not both"),
        (["--model=causal_lm", "--hardware=t4", "--precision=bf16"], "no hardware support"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(InputError, match=message):
        cli("plan", *options)


@given(st.integers(1, 999_999), st.sampled_from(["", "k", "M", "b", "T"]))
def test_tokens_are_read_as_people_write_them(number, suffix):
    factor = 1000 ** ["", "k", "M", "b", "T"].index(suffix)
    assert parsers.tokens(f"{number}{suffix}") == pytest.approx(number * factor, rel=1e-15)


@pytest.mark.parametrize("name", ["NVIDIA A100-SXM4-40GB", "NVIDIA H100 80GB HBM3", "Tesla T4"])
def test_a_cards_peak_is_the_one_that_mfu_uses(name):
    card = cards.named(name)
    assert (card.fp32_tflops, card.half_tflops) == (
        peak_tflops(name, "fp32"),
        peak_tflops(name, "fp16"),
    )


@pytest.mark.slow
def test_the_published_fine_tuning_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    benchmark = runpy.run_path(str(ROOT / "perf/plan.py"))
    rows = benchmark["read"](reference_data("memory/a100-fine-tuning.csv"))
    with local.opened({}, cards.find("a100-80gb")) as planner:
        for row in rows:
            options = benchmark["fine_tuning_options"](tmp_path, row)
            estimate, tokens = benchmark["estimated"](planner, options)
            assert estimate.fits == (row["status"] == "ok")
            if estimate.fits:
                peak_bytes = int(row["peak_allocated_bytes"])
                assert estimate.peak_bytes == pytest.approx(peak_bytes, rel=0.15)
                share = float(row["tokens_per_second"]) * estimate.step_seconds / tokens
                assert speed.INTERVAL[0] < share < speed.INTERVAL[1]
