"""The profiling pass, its files and its breakdown; and TensorBoard."""

import csv
import gzip
import json
import re
import shutil
import sqlite3
import urllib.request
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.project import wait_until
from support.user_files import write_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from epochbench import InputError
from epochbench.plan.profiler import Profiler, Schedule

STRATEGIES = ["ddp", "fsdp", "deepspeed_zero3"]
LABELLED = """
def loss(model, batch):
    with torch.profiler.record_function("=my label"):
        return cross_entropy(model(batch[0]), batch[1])
"""
HANDLER = """
import os
def keep(profiler):
    profiler.export_chrome_trace(f"own-{os.environ['WORLD_SIZE']}-{profiler.step_num}.json")
"""


def labels(trace):
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    return Counter(e["name"] for e in events if e.get("cat") == "user_annotation")


@pytest.fixture(scope="module")
def run(shared_project):
    (shared_project.path / "handler.py").write_text(HANDLER)
    model = shared_project.model("net", LABELLED, "schedule=lambda done, _: 0.5 ** int(done)")
    run = shared_project.bench(
        *("--model", model, "--strategy", ",".join(STRATEGIES), "--benchmark-save=prof"),
        *("--profiling", "--ptensorboard", "--memory-debug", "--prof-handler", "handler.py:keep"),
        *("--prof-schedule", "wait=5, warmup=1, active=3, repeat=2, skip_first=10"),
        *("--peak-tflops", "0.001", "--min-speedup", "0"),
    )
    assert run.returncode == 0
    return run


@pytest.fixture(params=STRATEGIES)
def folder(request, run, shared_project):
    return shared_project.path / f"results/prof/net-{request.param}-cpu-1x2-e2-quick"


def test_two_cycles_give_two_traces_of_three_labelled_steps_on_each_rank(folder):
    traces = sorted(folder.glob("profile/*.json.gz"))
    assert [t.name for t in traces] == [
        f"trace_rank{r}_cycle{c}.json.gz" for r in "01" for c in "12"
    ]
    for trace in traces:
        found = labels(trace)
        names = "train_step", "data", "forward", "backward", "optimizer", "=my label"
        assert [found[name] for name in names] == [3] * 6
    assert {"ProfilerStep#16", "ProfilerStep#18"} <= labels(traces[0]).keys()
    assert len(list(folder.glob("profile/tensorboard/*.pt.trace.json.gz"))) == 4


def test_the_summary_and_its_csv(folder):
    rows = list(csv.DictReader((folder / "profile/profiler_summary.csv").open()))
    times = [int(row["self_cpu_time_us"]) for row in rows]
    assert times == sorted(times, reverse=True)
    by_name = {row["name"]: row for row in rows}
    assert by_name["'=my label"]["calls"] == "6"
    assert int(by_name["aten::addmm"]["cpu_memory_bytes"]) > 0
    summary = (folder / "profile/profiler_summary.txt").read_text()
    assert re.search(r"aten::addmm.*Memory overview\n  resident: \d+ MiB", summary, re.DOTALL)
    log = (folder / "profile/memory_rank1.log").read_text()
    assert re.findall(r"step 1 after (\w+): resident", log) == ["forward", "backward", "optimizer"]


def test_deepspeeds_own_report(run, shared_project):
    (report,) = shared_project.path.glob("results/prof/*/profile/profiler_ds.txt")
    assert "zero3" in str(report)
    # 16 samples through 16x32 and 32x4 weights
    assert re.search(r"fwd MACs per GPU: +10\.24 KMACs", report.read_text())
    assert "Memory after the step" in report.read_text()


def test_the_breakdown_is_saved_and_shown(run, shared_project):
    saved = shared_project.saved("prof")
    assert saved["net-single"]["breakdown"]["communication_us"] == 0
    for strategy in STRATEGIES:
        info = saved[f"net-{strategy}"]
        parts = info["breakdown"]
        assert parts["communication_us"] >= parts["exposed_communication_us"] > 0
        whole = parts["compute_us"] + parts["exposed_communication_us"] + parts["idle_us"]
        assert whole == pytest.approx(parts["span_us"])
        assert re.search(
            rf"{strategy} +1x2 .* {info['computation_fraction']:.0%} +verified", run.stdout
        )
        assert re.search(rf"(?m)^{strategy} +1x2( +\d+%){{4}} +{parts['bottleneck']}$", run.stdout)
        assert info["mfu"] == pytest.approx(info["flops_per_second"] / 2e9)


def test_a_users_handler_may_export_the_trace_too(run, shared_project):
    own = sorted(shared_project.path.glob("own-1-*.json"))
    assert len(own) == 2
    assert json.loads(own[0].read_text())["traceEvents"]


def test_tensorboards_reader_finds_every_step(run, shared_project):
    saved = shared_project.saved("prof")
    folder = shared_project.path / "results/prof/net-ddp-cpu-1x2-e2-quick/tensorboard"
    events = EventAccumulator(str(folder)).Reload()
    values = {tag: [s.value for s in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    assert values["train/learning_rate"] == pytest.approx([0.02] * 8 + [0.01] * 8)
    assert sum(values["train/loss"][8:]) / 8 == pytest.approx(saved["net-ddp"]["final_loss"])
    assert len(values["train/step_seconds"]) == 16
    assert values["run/final_loss"] == pytest.approx([saved["net-ddp"]["final_loss"]])
    assert values["run/total_seconds"] == pytest.approx(
        [saved.benchmark("net-ddp")["stats"]["total"]]
    )
    assert (values["run/batch_size"], values["run/epochs"]) == ([32], [2])
    assert b"strategy" in events.PluginTagToContent("hparams")["_hparams_/session_start_info"]


def test_board_serves_every_case_on_loopback(run, shared_project):
    server = shared_project.start("epochbench", "board", "--port", "0")
    try:
        line = next(line for line in server.stdout if "http://" in line)
        url = re.search(r"http://127\.0\.0\.1:\d+/", line)[0]
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        wait_until(lambda: len(json.load(direct.open(f"{url}data/runs"))) == 4)
    finally:
        server.kill()
        server.communicate()


def test_slow_data_is_blamed(rig, tmp_path):
    slow = """
        class dataset(Dataset):
            def __len__(self): return 64
            def __getitem__(self, i):
                time.sleep(0.01)
                return inputs[i], targets[i]
    """
    profile = rig.runner(write_model(tmp_path, "net", slow)).profile(Profiler(trace=True))
    assert profile.breakdown.bottleneck == "data"


def test_chosen_ranks_and_details(rig, tmp_path):
    details = {"shapes", "stacks", "flops", "modules"}
    profiler = Profiler(trace=True, ranks={1}, details=details, folder=tmp_path)
    profile = rig.runner(write_model(tmp_path, "net")).profile(profiler)
    (trace,) = tmp_path.rglob("*.json.gz")
    content = gzip.decompress(trace.read_bytes()).decode()
    assert trace == profile.folder / "trace_rank1_cycle1.json.gz"
    assert all(sign in content for sign in ("Input Dims", "python_function", "nn.Module: Linear"))
    assert "[memory]" not in content
    assert ",flops," in (profile.folder / "profiler_summary.csv").read_text()


def test_a_profile_that_would_fill_the_disk_is_refused(rig, tmp_path, small_disk):
    profiler = Profiler(trace=True, schedule=Schedule(active=200), folder=small_disk)
    profile = rig.runner(write_model(tmp_path, "net")).profile(profiler)
    assert "would fill the disk" in profile.error
    assert not list(small_disk.rglob("*.gz"))


def test_the_fixture_can_be_overridden_and_a_failed_profile_keeps_the_time(project):
    (project.path / "broken.py").write_text("def handle(profiler): 1 / 0")
    (project.path / "bench/conftest.py").write_text(
        "import pytest\n"
        "from epochbench.plan.profiler import Handler, Profiler\n"
        "@pytest.fixture\n"
        "def profiler(): return Profiler(trace=True, handler=Handler.parse('broken.py:handle'))\n"
    )
    project.bench("--model", project.model("net"), "--strategy", "single", "--benchmark-save=own")
    info = project.saved("own").benchmark("net-single")["extra_info"]
    assert info["status"] == "failed"
    assert "ZeroDivisionError" in info["reason"]


@pytest.mark.skipif(not shutil.which("nsys"), reason="needs Nsight Systems")
def test_nsys_records_every_step_of_the_chosen_ranks(rig, tmp_path):
    profiler = Profiler(nsys=("--export=sqlite",), ranks={0})
    profile = rig.runner(write_model(tmp_path, "net")).profile(profiler)
    assert profile.error is None
    assert [path.name for path in profile.folder.glob("*.nsys-rep")] == ["nsys_rank0.nsys-rep"]
    with closing(sqlite3.connect(profile.folder / "nsys_rank0.sqlite")) as events:
        counts = dict(events.execute("select text, count(*) from NVTX_EVENTS group by text"))
    assert counts == dict.fromkeys(["train_step", "data", "forward", "backward", "optimizer"], 11)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--nsys", "nsys is not on PATH"),
        ("--prof-schedule=repeat=0", "for ever"),
        ("--prof-schedule=active=5000", "would fill memory or disk"),
        ("--prof-schedule=activ=5", "Did you mean active?"),
        ("--prof-handler=conftest.py:absent", "defines no function absent"),
        ("--prof_dir= ", "--prof-dir: the path is empty"),
    ],
)
def test_a_bad_setting_is_refused_at_once(shared_project, arguments, message):
    run = shared_project.bench(arguments, PATH=shared_project.env["PATH"].partition(":")[0])
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert message in run.stdout


@given(st.dictionaries(st.sampled_from(list(Schedule.model_fields)), st.integers(1, 40)))
def test_the_pass_takes_just_the_steps_that_torchs_schedule_needs(given):
    import torch

    schedule = Schedule.parse(" , ".join(f"{key.upper()} = {n}" for key, n in given.items()))
    assert schedule.model_dump().items() >= given.items()
    action = torch.profiler.schedule(**schedule.model_dump())
    saves = [n for n in range(schedule.steps + 200) if action(n).name == "RECORD_AND_SAVE"]
    assert (len(saves), saves[-1]) == (schedule.repeat, schedule.steps - 1)


def test_a_schedule_with_no_active_step_is_refused():
    with pytest.raises(InputError, match="active = 0"):
        Schedule.parse("active=0")
