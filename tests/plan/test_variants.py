"""--vary: the commands that it makes, their names, and the table that ranks them."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.machine import ROOT
from support.project import cli

from epochbench import InputError
from epochbench.plan import script, variants
from epochbench.plan.topology import Topology
from epochbench.report import variants as ranking
from epochbench.results.case_record import CaseRecord

TRAIN = shlex.quote(str(ROOT / "examples/train_ddp.py"))


def made(arguments, *options):
    return script.parse([f"{TRAIN} {arguments}"], variants.parse(options))


def test_each_combination_is_a_script_named_by_its_values():
    scripts = made("--workers={w} {amp} --out {out}", "w=0, 4", "amp=,--amp")
    assert {source.name: source.script.real_arguments for source in scripts} == {
        "train_ddp_w_0_amp_": ("--workers=0", "--out", "{out}"),
        "train_ddp_w_0_amp_amp": ("--workers=0", "--amp", "--out", "{out}"),
        "train_ddp_w_4_amp_": ("--workers=4", "--out", "{out}"),
        "train_ddp_w_4_amp_amp": ("--workers=4", "--amp", "--out", "{out}"),
    }


def test_a_scripts_own_braces_pass_through():
    (source,) = made("""'{"a": {"lr": {lr}}}' epoch-{epoch}.pt {} {text}""", "lr=1", "text={text}")
    assert source.script.real_arguments == ('{"a": {"lr": 1}}', "epoch-{epoch}.pt", "{}", "{text}")


@given(values=st.lists(st.text("ab /.,;$`'\"{}\\é").map(str.strip), min_size=1, unique=True))
def test_any_value_is_one_argument_and_gives_a_safe_name(values):
    listed = ",".join('"' + value.replace('"', '""') + '"' for value in values)
    scripts = made("--x={b}", f"b={listed}")
    assert [source.script.real_arguments for source in scripts] == [(f"--x={v}",) for v in values]
    assert len({source.name for source in scripts}) == len(values)
    assert all(source.name.replace(".", "_").isidentifier() for source in scripts)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ("--a 1", ["a=1,2"], "--vary a has nothing to fill"),
        ("--a {a} --b={b}", ["a=1"], r"\{b\} has no values"),
        ("--a {a}", [], r"\{a\} has no values"),
        ("--a {a}", ["a"], "write it like"),
        ("--a {a}", ["a=1", "a=2"], "a is given twice"),
        ("--a {a}", ['a="1'], "stray quote"),
        ("{out}", ["out=1"], "Choose another name"),
        ("{a} {b}", [f"{name}={','.join(map(str, range(40)))}" for name in "ab"], "1,600 commands"),
    ],
)
def test_bad_variations_are_refused(arguments, options, message):
    with pytest.raises(InputError, match=message):
        made(arguments, *options)


def record(value, speed, **changes):
    fields = {"id": value, "model": value, "status": "passed", "rounds": [1.0], "final_loss": 2.0}
    fields |= {"verification": "verified", "global_batch": 8, "samples_per_second": speed}
    variant = script.Variant(script="train", values=(("x", value),))
    return CaseRecord(**fields | changes, topology=str(Topology.parse("1x2")), variant=variant)


def test_the_table_ranks_verified_cases_and_marks_what_changes_the_training():
    table, _ = ranking.blocks([
        record("first", 100), record("same", 150, final_loss=2.0001),
        record("batch", 300, global_batch=16), record("rate", 90, final_loss=2.1),
        record("doubt", 900, verification="not verified"),
        record("wrong", None, status="wrong", rounds=[]),
    ])  # fmt: skip
    assert table.rows == [
        ["batch", "1x2", "global batch", "300", "3.00", "verified"],
        ["same", "1x2", "", "150", "1.50", "verified"],
        ["first", "1x2", "", "100", "1.00", "verified"],
        ["rate", "1x2", "loss", "90", "0.90", "verified"],
        ["doubt", "1x2", "", "900", "", "not verified"],
        ["wrong", "1x2", "", "", "", "wrong"],
    ]


def test_a_run_ranks_its_variants_and_stores_no_secret(project):
    code = (ROOT / "examples/train_ddp.py").read_text()
    (project.path / "train.py").write_text(code.replace("parse_args()", "parse_known_args()[0]"))
    run = project.bench(
        "--script=train.py --batch-size {batch} --password {p}",
        *("--vary", "batch=16,32", "--vary=p=swordfish"),
        *("--topology=1x1", "--steps=3", "--benchmark-save=a"),
    )
    assert run.returncode == 0, run.stdout
    assert "over the first" in run.stdout
    assert "global batch" in run.stdout
    (saved,) = project.saved_files("a")
    cases = [case["extra_info"] for case in json.loads(saved.read_text())["benchmarks"]]
    assert [case["global_batch"] for case in cases] == [16, 32]
    assert "over the first" in cli("report", str(saved)).output
    written = [path.read_bytes() for path in project.path.rglob("*") if path.is_file()]
    assert not any(b"swordfish" in content for content in [*written, run.stdout.encode()])
