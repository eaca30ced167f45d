"""Bad input gets one clear message, and a file as people save it reads like a clean one."""

import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.user_files import write_model

from epochbench import InputError, locations
from epochbench.errors import CaseFailure
from epochbench.expectations import limits_file
from epochbench.plan import parsers as options
from epochbench.plan.topology import Topology

SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-without-bom": lambda text: text.encode("utf-16-le"),
}


def assert_one_message(run, message):
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert run.stdout.count(message) == 1
    assert "Traceback" not in run.stdout
    assert "passed" not in run.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model mnist", "--model: unknown model 'mnist'. Did you mean mnist_rnn?"),
        ("--model absent.py", "there is no model file"),
        ("--strategy zero2", "Use auto, cp, dataparallel, ddp, deepspeed_zero1"),
        ("--device gpu", "Use cpu, cuda."),
        ("--epochs 0", "--epochs: '0' is not a whole number from 1"),
        ("--batch 1,024", "Write 1000, not 1,000"),
        ("--topology 2", "Write NxD"),
        ("--min-speedup nan", "is not a number of 0 or more"),
        ("--memory-limit 16", "Write it like 500MiB"),
        ("--data absent", "does not exist"),
        ("--resume", "add --benchmark-save=NAME"),
        ("-n 2 --benchmark-save=x", "--benchmark-save cannot be used with -n"),
        ("--expectations pytest.ini", "pytest.ini is not valid TOML"),
    ],
)
def test_a_bad_option(shared_project, arguments, message):
    assert_one_message(shared_project.bench(*arguments.split()), message)


def test_a_model_file_that_raises(project):
    (project.path / "broken.py").write_text("x = 1\nx / 0\n")
    run = project.bench("--model", "broken.py")
    assert_one_message(run, "broken.py, line 2, raised ZeroDivisionError while being imported")


def test_missing_data_stops_the_run_before_any_training(project):
    (project.path / "empty").mkdir()
    run = project.bench("--model", "mnist_rnn", "--data", "empty")
    assert_one_message(run, "`epochbench fetch mnist_rnn --data")
    assert not list(project.path.glob("results/*/*/*.log"))


@pytest.mark.parametrize(
    ("extra", "fields", "message"),
    [
        ("def broken(:", "", "raised SyntaxError"),
        ("import sys; sys.exit(2)", "", "raised SystemExit"),
        ("Workload = dict", "", "defines no workload. Add `workload = Workload"),
        ("", "model=network()", "model must be a function, not a Sequential"),
        ("", "batch_size=0", "batch_size = 0: Input should be greater than 0"),
        ("", "batchsize=8", "unexpected keyword argument 'batchsize'"),
        ("def dataset(): return iter([])", "", "a stream .* with no length"),
        ("def dataset(): open('absent.csv')", "", "FileNotFoundError while building its data set"),
    ],
)
def test_a_bad_model_file(rig, tmp_path, extra, fields, message):
    with pytest.raises(InputError, match=message):
        rig.train(write_model(tmp_path, "net", extra, fields))


def test_a_loss_that_is_not_one_number(rig, tmp_path):
    model = write_model(tmp_path, "net", "def loss(model, batch): return model(batch[0])")
    with pytest.raises(CaseFailure, match=r"loss\(\) returned shape \(32, 4\)"):
        rig.train(model, "single")


def test_a_file_with_no_strategy(rig, tmp_path):
    model = write_model(tmp_path, "net")
    with pytest.raises(InputError, match="defines no strategy"):
        rig.train(model, model)


def test_deepspeeds_own_objection_comes_before_training(rig, tmp_path):
    config = '{"zero_optimization": {"reduce_bucket_sise": 1}}'
    with pytest.raises(InputError, match=r"(?s)DeepSpeed refuses it.*reduce_bucket_sise"):
        rig.train(write_model(tmp_path, "net"), "deepspeed_zero2", deepspeed_config=config)


@pytest.mark.parametrize("way", ["bom", "crlf", "utf-16"])
def test_a_model_file_as_windows_saves_it(rig, tmp_path, way):
    path = tmp_path / "my net (1).py"
    path.write_bytes(SAVED_AS[way]((locations.ROOT / "examples/my_model.py").read_text()))
    assert rig.train(str(path), "single", epochs=1, steps=2).dataset_size == 8192


def test_a_model_file_in_the_encoding_that_it_declares(rig, tmp_path):
    path = Path(write_model(tmp_path, "net", "assert 'я' == '\\u044f'"))
    path.write_bytes(f"# coding: koi8-r\n{path.read_text()}".encode("koi8-r"))
    assert rig.train(str(path), "single", epochs=1).dataset_size == 256


@given(st.integers(1, 9999), st.integers(1, 200), st.sampled_from(["x", "X", " x ", "\u00d7"]))
def test_a_topology_as_people_type_it(nodes, devices, times):
    assert str(Topology.parse(f" {nodes}{times}{devices} ")) == f"{nodes}x{devices}"


@given(st.lists(st.integers(1, 10**9), min_size=1, unique=True), st.sampled_from([",", " , "]))
def test_a_list_of_counts_reads_back(counts, comma):
    assert options.list_of(options.count)(comma.join(map(str, counts))) == counts


@given(st.floats(min_value=0, exclude_min=True, allow_infinity=False))
def test_a_positive_number_reads_back(number):
    assert options.positive(f" {number!r} ") == number


@given(st.text("abdgx!-+. ", max_size=6) | st.sampled_from(["0", "-1", "nan", "inf", "0x0", "1 2"]))
@pytest.mark.parametrize("parse", [Topology.parse, options.count, options.positive])
def test_what_is_no_positive_value_gets_a_message(parse, text):
    with pytest.raises(InputError):
        options.list_of(parse)(text)


EXPECTATIONS = """
[[expect]]
hardware = "a100"
max_epoch_seconds =\N{NO-BREAK SPACE}9

[[expect]]
Hardware = "A100"
case = "*-DDP-*"
Max-Epoch-Seconds = 2.5
"""


@pytest.mark.parametrize("way", SAVED_AS)
def test_expectations_as_people_save_them(tmp_path, way):
    (tmp_path / "e.toml").write_bytes(SAVED_AS[way](EXPECTATIONS))
    known = limits_file.load(tmp_path / "e.toml")
    assert known.find("max_epoch_seconds", "NVIDIA A100-SXM4-40GB", "m-ddp-cuda")[0] == 2.5
    assert known.find("max_epoch_seconds", "NVIDIA A100-SXM4-40GB", "m-fsdp-cuda")[0] == 9
    assert known.find("max_epoch_seconds", "NVIDIA RTX A1000", "m-ddp-cuda") is None
    assert known.find("min_speedup", "NVIDIA A100-SXM4-40GB", "m-ddp-cuda") is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[[expect]]\nhardware = "T4"\nmin_speedup = 1,5', r"line 3.*like 1\.5"),
        ('[[expect]]\nhardware = "T4"\nmin_sped_up = 1', "entry 1: .*Did you mean min_speedup"),
        ('[[expect]]\nhardware = "T4"\nmin_speedup = true', "min_speedup = True"),
        ('[[expect]]\nhardware = "T4"\nmax_epoch_seconds = -1', "greater than 0"),
        ('[[expect]]\nhardware = "T4"', "expects nothing"),
        ("[[expect]]\nmin_speedup = 1", "names no hardware"),
        ("[T4]\nmin_speedup = 1", "outside an entry"),
        pytest.param("#" * (2**20 + 1), "limit of 1 MiB", id="too large"),
    ],
)
def test_bad_expectations(tmp_path, text, message):
    (tmp_path / "e.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        limits_file.load(tmp_path / "e.toml")


@pytest.mark.parametrize("way", SAVED_AS)
def test_deepspeed_json_names_the_same_case_however_it_is_saved(tmp_path, way):
    (tmp_path / "ds.json").write_bytes(SAVED_AS[way]('{\n"b": 1,\n  "a": {}}\n'))
    assert options.json_object(str(tmp_path / "ds.json")) == '{"a": {}, "b": 1}'
