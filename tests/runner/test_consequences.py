"""What a verdict and a fingerprint decide: ranking, pins, comparisons and resuming."""

import random
import re

import pytest
from support.project import cli, prose
from support.user_files import write_model, write_strategy
from support.written import make_case, make_result, record_of, save, timed, with_losses

from epochbench import InputError
from epochbench.expectations import limits_file
from epochbench.expectations.expected import Expected
from epochbench.report.analysis import comparison
from epochbench.results.fingerprint import Fingerprint, differences
from epochbench.results.storage.saved import SavedRun
from epochbench.results.verification import Verification

pytestmark = pytest.mark.usefixtures("in_empty_folder")

UNSURE = Verification(verdict="not verified", reason="it draws noise")
LOSSY = Verification(verdict="approximate", difference=0.73)
ONE = Fingerprint(network="a", trained_parameters="b", optimizer="c", schedule="d")
OTHER = ONE.model_copy(update={"network": "z"})
FREEZES = "def network(made=network): (m := made())[0].requires_grad_(False); return m"


def test_only_exact_cases_are_ranked_recommended_or_pinned(tmp_path):
    exact = timed("single", "1x1", 8), timed("ddp", "1x2", 5)
    unsure, lossy = (
        timed("fsdp", "1x2", 1, verification=UNSURE),
        timed("hsdp", "1x2", 2, verification=LOSSY),
    )
    save("run", *exact, unsure, lossy)
    report = prose("report")
    assert "The fastest is ddp at 1x2" in report
    assert re.search(r"least time ddp .* fewest device-hours single ", report)
    assert report.count("fsdp at 1x2: not verified: it draws noise") == 1
    assert report.count("hsdp at 1x2: approximate: ") == 1
    assert re.search(r"fsdp 1x2 [^a-z]* s [^a-z]* s .* 8.00 .* not verified", report)
    assert "by up to 0.73 of their norm" in report

    assert "fsdp-cpu-1x2-e3-quick was not pinned, as it is not verified: it draws noise" in (
        cli("pin", "run", "--expectations=e.toml").stderr
    )
    assert "-ddp-" in (pins := (tmp_path / "e.toml").read_text())
    assert "-fsdp-" not in pins
    save("again", *exact, unsure)
    assert "the new run is not verified: it draws noise" in prose("compare", "run", "again")


def test_a_run_shows_its_checks_and_what_it_did_not_assert(project):
    project.model("net")
    project.model(
        "odd", "def hook(step): assert step > 1 or '/check' not in os.readlink('/proc/self/fd/1')"
    )
    lossy = write_strategy(project.path, "lossy", "approximate = True")
    options = "--model=net.py,odd.py", f"--strategy=ddp,{lossy}", "--batch-mode=per-device"
    run = project.bench(*options, "-k", "net or ddp", "--require-verified", "--benchmark-save=a")
    assert "2 failed, 3 passed" in run.stdout
    saved = project.saved("a")
    assert saved["net-ddp"]["verification_checks"][0] == "start"
    checks = "start, replay, updates, state, gradient audit, counters, replicas."
    assert f"Checks of ddp at 1x2: {checks}" in run.stdout
    assert saved["net-lossy"]["reason"] == "--require-verified: this case is approximate"
    assert (saved["odd-ddp"]["status"], saved["odd-ddp"]["speedup"] > 0) == ("failed", True)
    assert re.search(r"(?s)The check of odd-ddp\S+ raised.*Traceback.*odd.py.*in hook", run.stdout)
    assert "Not asserted: epoch time in 5 cases; " in run.stdout
    assert re.search("--batch-mode global. in 3 cases; .* `epochbench pin a`", run.stdout)


@pytest.mark.parametrize(
    ("final", "closing", "is_wrong", "remarks"),
    [
        (1.9, 2.1, False, 0),
        (2.5, 1.9, False, 0),
        (9.9, 9.9, False, 1),
        (11, 3, False, 1),
        (11, 11, True, 1),
    ],
)
def test_a_loss_that_did_not_fall_is_a_remark_until_it_diverges(final, closing, is_wrong, remarks):
    result = with_losses(make_result(), final=final, closing=closing)
    assert (final not in Expected(limits=limits_file.LimitsFile()).progress(result)) == is_wrong
    assert sum("did not fall" in line for line in record_of(result).remarks) == remarks


@pytest.mark.parametrize(
    ("extra", "fields", "part"),
    [
        ("# a comment\ndef network(made=network): return made()", "epochs=9", None),
        ("", "optimizer=lambda w: torch.optim.Adam(w, lr=0.02, fused=True)", None),
        ("def network(): return nn.Linear(16, 4)", "", "network"),
        (FREEZES, "", "trained parameters"),
        ("", "optimizer=lambda w: torch.optim.Adam(w, lr=0.02, eps=1e-6)", "optimizer"),
        ("", "clip_norm=1", "optimizer"),
        ("", "schedule=lambda done, _: 0.1 if done > 30 else 1", "schedule"),
    ],
)
def test_a_fingerprint_follows_the_work_and_not_the_text(rig, tmp_path, extra, fields, part):
    one = rig.fingerprint(write_model(tmp_path, "net"))
    other = rig.fingerprint(write_model(tmp_path, "net", extra, fields))
    assert differences(one, other) == (f"the workloads differ in their {part}" if part else "")


def test_two_networks_of_one_name_share_no_ratio(tmp_path):
    save("first", timed("single", "1x1", 8, fingerprint=ONE))
    save("second", fast := timed("ddp", "1x2", 1, fingerprint=OTHER))
    save("abroad", timed("single", "1x1", 2, fingerprint=OTHER, hardware="Other"))
    report = prose("report")
    assert re.findall(r"ddp 1x2 [^a-z]* s [^a-z]* s \S+ \S+ (\S+)", report) == ["1.00"]  # not 8
    assert "not compared with the run first: the workloads differ in their network" in report
    assert "on Other is not compared: the workloads differ in their network" in report
    assert "Recommendation" not in report

    save("third", timed("ddp", "1x2", 1, fingerprint=ONE))
    with pytest.raises(InputError, match="nothing could be compared"):
        cli("compare", "second", "third")
    cli("pin", "third", "--expectations=e.toml")
    pins, case = limits_file.load(tmp_path / "e.toml"), (fast.hardware, fast.case.id, fast.work)
    assert pins.why_none(*case, workload=ONE) is None
    assert "another network" in pins.why_none(*case, workload=OTHER)


def test_a_run_with_no_fingerprint_is_compared_as_before():
    save("old", timed("single", "1x1", 8), timed("fsdp", "1x2", 1))
    save("new", timed("ddp", "1x2", 4, fingerprint=ONE), timed("fsdp", "1x2", 1, fingerprint=ONE))
    assert re.search(r"ddp 1x2 [^a-z]* s [^a-z]* s \S+ \S+ 2.00 ", prose("report"))
    assert "No regression." in prose("compare", "old", "new", "--allow-missing")


def test_resuming_refuses_other_code_and_other_libraries(project):
    (library := project.path / "site-packages/mylib-1.0.dist-info").mkdir(parents=True)
    (library / "top_level.txt").write_text("mylib")
    texts = {
        library / "METADATA": "Name: mylib\nVersion: 1.0\n",
        library.parent / "mylib.py": "",
        project.path / "width.py": "WIDTH = 32\n",
    }
    for path, content in texts.items():
        path.write_text(content)
    project.env["PYTHONPATH"] += f":{library.parent}"
    network = (
        "def network(): import width; return nn.Linear(16, width.WIDTH + int(os.environ['MORE']))"
    )
    imports = f"import sys; sys.path.append({str(library.parent)!r}); import mylib"
    strategy = write_strategy(project.path, "mine", "size = 32")
    options = "--model", project.model("net", f"{imports}\n{network}"), "--strategy", strategy
    options += "--benchmark-save=run", "--min-speedup=0"
    assert project.bench(*options, MORE="0").returncode == 0

    edits = {
        project.path / "width.py": ("32", "64", "code, as width.py has changed"),
        project.path / "mine.py": ("32", "64", "code, as mine.py has changed"),
        library / "METADATA": ("1.0", "2.0", "versions of mylib: '1.0' then, and '2.0' now"),
    }
    for path, (old, new, message) in edits.items():
        path.write_text((content := path.read_text()).replace(old, new))
        assert message in project.bench(*options, "--resume", MORE="0").stdout
        path.write_text(content)
    assert "differ in their network" in project.bench(*options, "--resume", MORE="1").stdout
    assert "Resumed with 2 of 2" in project.bench(*options, "--resume", MORE="0").stdout


def test_a_file_that_is_edited_during_a_run_ends_it(project):
    (project.path / "width.py").write_text("WIDTH = 32")
    edit = "import width\ndef hook(step): step == 9 and Path('width.py').write_text('WIDTH = 64')"
    run = project.bench(
        "--model", project.model("net", edit), "--strategy=ddp", "--benchmark-save=a"
    )
    assert "width.py changed during the run" in run.stdout
    assert [one["params"]["strategy"] for one in project.saved("a").benchmarks] == ["single"]


@pytest.mark.parametrize(("batch", "seconds", "says", "code"), [
    (128, 3, r"slower .* \+200.0% .* REGRESSION: the largest batch fell from 512 to 128", 1),
    (128, 1, "same .* REGRESSION: the largest batch fell", 1),
    (640, 1, "the largest batch went from 512 to 640", 0),
])  # fmt: skip
def test_compare_judges_the_largest_batch(batch, seconds, says, code):
    def largest(batch, seconds):
        case = {"batch": batch, "largest_batch": True, "batch_mode": "per-device"}
        return timed("ddp", "1x2", seconds, case=case, dataset_size=5120)

    save("old", largest(512, 1))
    save("new", largest(batch, seconds))
    run = cli("compare", "old", "new")
    assert (bool(re.search(says, " ".join(run.stdout.split()))), run.exit_code) == (True, code)


def test_compare_lists_what_differs_between_the_runs():
    for name, torch, commit in (("old", "2.9", "a" * 40), ("new", "2.14", "b" * 40)):
        node = {"host": "a", "cpu": "Chip", "cores": 1, "gpus": []}
        node["software"] = {"torch": torch, "driver": "580", "python": "3.11"}
        machine = {"machine_info": {"nodes": [node]}, "commit_info": {"id": commit}}
        save(name, timed("ddp", "1x2", 1), around=machine, libraries={"peft": name})
    assert (
        "Between the runs, peft went from old to new; torch went from 2.9 to 2.14; "
        "commit went from aaaaaaaaaaaa to bbbbbbbbbbbb."
    ) in prose("compare", "old", "new")


NOISES = {
    "lognormal": lambda draw: draw.lognormvariate(0, 0.05),
    "skewed": lambda draw: 1 + draw.expovariate(10),
    "bursts": lambda draw: draw.gauss(1, 0.02) * (1.5 if draw.random() < 0.1 else 1),
}


@pytest.mark.parametrize("repeats", [3, 10, 30])
@pytest.mark.parametrize("noise", NOISES)
def test_the_interval_of_compare_covers_no_change_in_95_of_100(noise, repeats):
    draw, record, pairs = random.Random(repeats), record_of(make_result(make_case())), 1000
    limits = comparison.Thresholds(time=0.1, loss=0.1, memory=0.1)

    def run():
        times = [NOISES[noise](draw) for _ in range(repeats)]
        found = {"repeat_epoch_seconds": times, "composite_epoch_seconds": sorted(times)}
        return SavedRun("run", None, [record.model_copy(update=found)], [])

    intervals = (comparison.compare(run(), run(), limits)[0].interval for _ in range(pairs))
    missed = sum(not low <= 1 <= high for low, high in intervals) / pairs
    assert (0.035 if repeats == 30 else 0.01) < missed < 0.067
