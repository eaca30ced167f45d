"""`epochbench report`, `compare` and `pin`, on written results and on the saved example run."""

import csv
import html
import io
import json
import math
import os
import random
import re
import shutil
import subprocess
import tomllib

import pytest
from scipy import stats
from support.machine import ROOT
from support.project import cli, prose
from support.written import STEADY, make_case, save, timed

from epochbench import InputError
from epochbench.expectations import limits_file
from epochbench.report import summary
from epochbench.results.breakdown import Breakdown
from epochbench.results.case_record import CaseRecord
from epochbench.results.result import Profile
from epochbench.results.spread import Spread, ratio_interval
from epochbench.results.telemetry import Sensor
from epochbench.results.verification import Verification

HOSTILE = "=1+1<script>document.title='run'</script>|[x](y)$\\frac$\x1b[31m"


pytestmark = pytest.mark.usefixtures("in_empty_folder")


@pytest.fixture
def table():
    def energy(wh):
        return [Sensor(kind="cpu", id="0", host="a", energy_wh=wh)]

    times = {"idle_us": 10, "compute_us": 50, "communication_us": 45, "data_us": 2}
    parts = Breakdown(device="cpu", span_us=100, exposed_communication_us=40, **times)
    return save(
        "table",
        timed("single", "1x1", 8, sensors=energy(3)),
        timed("ddp", "1x2", 3.8, sensors=energy(2)),
        timed("ddp", "2x2", 3.5, sensors=energy(4), profile=Profile(breakdown=parts)),
        timed("fsdp", "2x2", 3.51, oversubscribed=True),
        unmeasured=[CaseRecord.without_time(make_case(strategy="fsdp"), "oom", "rank 1 ran out")],
    )


def test_the_findings_follow_from_the_figures(table):
    report = prose("report")
    for sentence in [
        "Caution: 1 of these 4 cases were oversubscribed",
        "3.51 s (2.28x), oversubscribed",
        "The fastest is ddp at 2x2, though not beyond the noise: 10.5 s for the whole recipe",
        "Tied with the fastest, within the noise: fsdp at 2x2 (by the spread between repeats).",
        "The cheapest is ddp at 1x2: 0.00633 device-hours.",
        "Amdahl's law limits the speedup to 4.",
        "Scaling flattens for ddp from 2 to 4 devices (1.09 times as fast).",
        "Efficiency is 57% for ddp at 2x2.",
        "Its profiled steps spend 40% on exposed communication",
        "1x2 3.80 s (2.11x) oom",
        "fsdp at 1x2: rank 1 ran out",
        "Baseline: the one-device run",
    ]:
        assert sentence in report


def test_csv_and_json_have_a_row_for_each_case(table):
    rows = json.loads(cli("report", "--format", "json").stdout)
    lines = list(csv.DictReader(io.StringIO(cli("report", "--format", "CSV").stdout)))
    assert [line["id"] for line in lines] == [row["id"] for row in rows]
    assert [row["marks"] for row in rows] == [[], ["superlinear"], [], ["oversubscribed"], []]
    ddp = rows[1]
    assert (ddp["run"], ddp["epoch_seconds"], ddp["total_seconds"]) == (
        "table",
        pytest.approx(3.8),
        pytest.approx(11.4),
    )
    assert ddp["speedup_interval"][0] < ddp["speedup"] == pytest.approx(8 / 3.8)
    assert float(lines[1]["efficiency"]) == pytest.approx(4 / 3.8)
    assert (lines[4]["status"], lines[4]["epoch_seconds"]) == ("oom", "")


def test_the_other_baseline(table):
    rows = json.loads(cli("report", "--format=json", "--baseline=smallest").stdout)
    assert (rows[2]["speedup"], rows[2]["efficiency"]) == pytest.approx((3.8 / 3.5, 1.9 / 3.5))


def test_different_work_is_not_compared_and_the_setting_is_named():
    save("a", timed("single", "1x1", 8, hardware="Slow"))
    save("b", timed("single", "1x1", 2, hardware="Fast"))
    save("c", timed("single", "1x1", 1, hardware="Other", case={"precision": "bf16"}))
    rows = json.loads(cli("report", "--format=json").stdout)
    assert [row["hardware_speedup"] for row in rows] == [1, pytest.approx(4), None]
    assert "on Slow and on Other is not compared: precision is fp32 against bf16" in prose("report")


def test_runs_by_name_number_or_path():
    paths = [save(name, timed("single", "1x1", n)) for n, name in enumerate("aab", start=1)]
    for wanted, seconds in [("a", 2), ("1", 1), ("0003", 3), (paths[0], 1)]:
        (row,) = json.loads(cli("report", wanted, "--format=json").stdout)
        assert row["epoch_seconds"] == pytest.approx(seconds)
    with pytest.raises(InputError, match="unknown run 'c'"):
        cli("report", "c")


def test_bad_files_are_passed_over_and_a_newer_schema_is_refused(table):
    text = table.read_text()
    bad = {"cut": text[:-99], "foreign": '{"benchmarks": []}', "odd": text.replace('"1x2"', "7")}
    for name, content in bad.items():
        table.with_name(f"0002_{name}.json").write_text(content)
    run = cli("report")
    assert sorted(re.findall(r"skipped: \S*_(\w+)\.json", run.stderr)) == sorted(bad)
    assert "The fastest" in run.stdout

    table.write_text(text.replace('"schema": 1', '"schema": 2'))
    with pytest.raises(InputError, match="none of the 4 runs could be read"):
        cli("report")
    with pytest.raises(InputError, match="has schema 2"):
        cli("report", table)
    os.truncate(table, 2**30)
    with pytest.raises(InputError, match="limit of 64 MiB"):
        cli("report", table)


def test_names_stay_text():
    save("x", timed("single", "1x1", 2), timed("ddp", "1x2", 1), model=HOSTILE, strategy=HOSTILE)
    assert "\x1b" not in cli("report").stdout
    assert (
        next(csv.DictReader(io.StringIO(cli("report", "--format=csv").stdout)))["model"][0] == "'"
    )
    markdown = cli("report", "--format=md").stdout
    assert r"=1+1&lt;script&gt;document.title='run'&lt;/script&gt;\|\[x\](y)\$" in markdown
    assert "<script>" not in cli("report", "--format=html").stdout


def test_markdown_links_to_the_saved_plots(table, tmp_path):
    cli("report", "--output", "out/report.md", "--plots", "out/my plots")
    links = re.findall(r"!\[(.*)\]\(my%20plots/(.*)\)", (tmp_path / "out/report.md").read_text())
    titles = ["Throughput", "Average epoch time", "Speedup", "Efficiency", "Peak memory"]
    titles += ["Compute against communication", "Energy", "Loss"]
    assert [title for title, _ in links] == titles
    for _, name in links:
        png = tmp_path / "out/my plots" / name
        assert png.read_bytes().startswith(b"\x89PNG")
        assert b"<svg" in png.with_suffix(".svg").read_bytes()


PROBE = """<iframe src="report.html" width="%d" onload="
  const page = contentDocument, root = page.documentElement;
  const title = [...page.querySelectorAll('.text2 th')].find(th => th.textContent == 'epoch');
  const sort = () => (title.firstChild.click(),
    [...title.closest('table').tBodies[0].rows].map(row => row.cells[title.cellIndex].textContent));
  document.body.textContent = JSON.stringify({
    title: page.title, overflows: root.scrollWidth > root.clientWidth,
    images: [...page.images].map(image => image.naturalWidth > 0),
    fetched: contentWindow.performance.getEntriesByType('resource').length,
    hidden: [...page.querySelectorAll('.marked td:last-child')].filter(
      cell => cell.getBoundingClientRect().right > page.documentElement.clientWidth).length,
    sorted: [sort(), sort()],
    contents: [...page.querySelectorAll('nav a')].map(
      a => a.text == page.querySelector(a.hash).innerText),
    text: page.body.innerText})"></iframe>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
@pytest.mark.parametrize("width", [360, 1280])
def test_the_html_in_a_browser(table, tmp_path, width):
    save("x", timed("single", "1x1", 2, hardware=HOSTILE))
    save("y", timed("hsdp", "2x2", 0.9), timed("horovod", "2x2", 130))
    save("z", timed("single", "1x1", 2, case={"precision": "bf16"}))
    cli("report", "--output", "report.html")
    (tmp_path / "probe.html").write_text(PROBE % width)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync allow-file-access-from-files dump-dom"
    flags += " no-sandbox" * (os.geteuid() == 0)
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}/c",
    ]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", (tmp_path / "probe.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    page = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (page["title"], page["overflows"], page["fetched"]) == ("epochbench report", False, 0)
    assert page["hidden"] == 0  # the verdicts stay in view, however wide their table
    assert page["images"] == [True] * 11
    times = ["900 ms", "3.50 s", "3.51 s", "3.80 s", "8.00 s", "2m10s"]
    assert page["sorted"] == [[*times, "-"], [*times[::-1], "-"]]
    assert page["contents"] == [True] * 6
    assert "<script>document.title='run'</script>" in page["text"]


def test_the_example_run_opens_whole_and_without_torch(project):
    (example,) = ROOT.glob(".benchmarks/*/0001_xeon-2-cores.json")
    run = project.run(
        "epochbench", "report", example, "--output=r.json", PYTHONPROFILEIMPORTTIME="1"
    )
    assert not re.search(r"\| +torch$", run.stdout, re.MULTILINE)
    rows = json.loads((project.path / "r.json").read_text())
    for row, benchmark in zip(rows, json.loads(example.read_text())["benchmarks"], strict=True):
        assert row.keys() >= benchmark["extra_info"].keys()
        assert row["speedup"] == pytest.approx(benchmark["extra_info"]["speedup"])


@pytest.mark.parametrize("seed", range(5))
def test_the_interval_is_welchs(seed):
    draw = random.Random(seed)
    one, other = ([draw.lognormvariate(0, 0.1) for _ in range(draw.randint(2, 9))] for _ in "ab")
    logs = ([math.log(time) for time in times] for times in (one, other))
    welch = stats.ttest_ind(*logs, equal_var=False).confidence_interval()
    low, high = ratio_interval(Spread.of(one), Spread.of(other))
    assert math.log(high / low) == pytest.approx(welch.high - welch.low)
    assert math.sqrt(low * high) == pytest.approx(stats.tmean(one) / stats.tmean(other))


@pytest.mark.parametrize(
    ("new", "changes", "verdict", "code"),
    [
        (timed("ddp", "1x2", 1.02), {}, "same", 0),
        (timed("ddp", "1x2", 0.8), {}, "faster", 0),
        (timed("ddp", "1x2", 1.25), {}, "slower", 1),
        (timed("ddp", "1x2", 1.25, [[0.6], [1], [1.4]]), {}, "1 of 1 cases may well be slower", 1),
        (timed("ddp", "1x2", 1.05, [[0.6], [1], [1.4]]), {}, "1 of 1 cases are inconclusive", 0),
        (timed("ddp", "1x2", 1, STEADY * 3 + [[1.5]] * 2), {}, "same", 0),
        (timed("ddp", "1x2", 1), {"final_loss": 0.6}, "final loss rose from 0.5 to 0.6", 1),
        (timed("ddp", "1x2", 1), {"peak_memory_bytes": 2**31}, "peak memory in bytes rose", 1),
    ],
)
def test_compare(new, changes, verdict, code):
    save("old", timed("ddp", "1x2", 1))
    save("new", new, **changes)
    run = cli("compare", "old", "new")
    assert (verdict in run.stdout, run.exit_code) == (True, code)


def test_a_case_that_stopped_working_is_a_regression():
    single, broken = (
        timed("single", "1x1", 1),
        CaseRecord.without_time(make_case(), "crashed", "why"),
    )
    save("old", single, timed("ddp", "1x2", 1))
    save("new", single, unmeasured=[broken])
    run = cli("compare", "old", "new")
    assert ("stopped working" in run.stdout, run.exit_code) == (True, 1)


@pytest.mark.parametrize(
    "new",
    [
        timed("fsdp", "1x2", 1),
        timed("ddp", "1x2", 1, hardware="Chip, 2 threads"),
        timed("ddp", "1x2", 1, data_id="other"),
        timed("ddp", "1x2", 1, [[1]]),
    ],
    ids=["case", "threads", "data", "no spread"],
)
def test_comparing_nothing_is_an_error(new):
    save("old", timed("ddp", "1x2", 1))
    save("new", new)
    with pytest.raises(InputError, match="nothing could be compared"):
        cli("compare", "old", "new")


def test_pinning_keeps_the_users_entries_and_replaces_its_own(tmp_path):
    own = '# mine\n[[expect]]\nhardware = "T4"  # the old card\nmin_speedup = 1.5\n'
    (file := tmp_path / "e.toml").write_text(own)
    ddp = timed("ddp", "1x2", 1)
    for seconds in (4, 2):
        save("run", timed("single", "1x1", seconds), ddp)
        cli("pin", "run", "--expectations", file)
    assert file.read_text().startswith(own)
    assert len(tomllib.loads(file.read_text())["expect"]) == 3
    known, case = limits_file.load(file), (ddp.case.id, ddp.work)
    limits = "max_epoch_seconds", "min_speedup", "max_final_loss"
    assert [known.find(limit, ddp.hardware, *case)[0] for limit in limits] == [1.2, 1.389, 0.6]
    assert known.find("min_speedup", f"Other {ddp.hardware}", *case) is None
    assert known.why_none(ddp.hardware, *case) is None
    assert known.why_none(ddp.hardware, *case, ["max_step_seconds"]) == "no entry names it"
    assert "and this is 'more work'" in known.why_none(ddp.hardware, ddp.case.id, "more work")


@pytest.mark.slow
def test_the_gates_on_real_runs(project):
    """Save and pin a run, slow the model down, and see each gate fail for that reason."""
    project.model("net", "def hook(step): time.sleep(float(os.environ['NAP']))")
    options = "--model=net.py", "--strategy=single", "--threads=1", "--repeats=3"
    assert project.bench(*options, "--benchmark-save=old", NAP="0.01").returncode == 0
    saved = project.saved("old")
    assert saved.benchmark("net")["stats"]["rounds"] == 6
    assert len(saved["net"]["repeat_epoch_seconds"]) == 3
    assert project.run("epochbench", "pin", "old", "--allow-disturbed").returncode == 0
    elsewhere = saved.path.read_text().replace("1 thread", "64 threads")
    saved.path.with_name("0002_elsewhere.json").write_text(elsewhere)

    gate = "--benchmark-compare-fail=mean:50%"
    slow = project.bench(*options, "--benchmark-compare", gate, "--benchmark-save=new", NAP="0.1")
    assert slow.returncode != 0
    assert re.search(r"epoch time is .*\(entry 1 of .*expectations\.toml", slow.stdout)
    assert "The expectations cover 1 of 1 cases." in slow.stdout
    assert re.search(r"(?s)Performance has regressed.*Compared with \S*0001_old", slow.stdout)
    compared = project.run("epochbench", "compare", "old", "new")
    assert (compared.returncode, "slower" in compared.stdout) == (1, True)

    unpinned = project.bench(*options, "--threads=2", "--require-expectations", NAP="0.1")
    assert unpinned.returncode == pytest.ExitCode.USAGE_ERROR
    assert re.search("its entry is for .* 1 thread', and this is .* 2 threads", unpinned.stdout)

    refused = project.bench(*options, "--benchmark-compare=0002", gate, NAP="0")
    assert refused.returncode == pytest.ExitCode.USAGE_ERROR
    assert re.search("no saved case matches.*64 threads", refused.stdout)


def test_pytests_summary_and_the_report_show_the_same_of_a_case():
    def cells(output):
        header, _, *rows = (
            re.search(r"(?s)strategy  topology.*?\n\n", output)[0].strip().splitlines()
        )
        titles = [*re.split("  +", header), "verdict"]
        return [dict(zip(titles, re.split("  +", row), strict=True)) for row in rows]

    unchecked = Verification(verdict="not verified", reason="it draws noise")
    results = timed("single", "1x1", 8), timed("ddp", "1x2", 5, verification=unchecked)
    save("run", *results)
    ours = "\n".join(summary.lines({r.case: CaseRecord.of(r, results[0]) for r in results}))
    report = cli("report").stdout
    for short, long in zip(cells(ours), cells(report), strict=True):
        assert short.items() < long.items()
    assert cells(ours)[1]["verdict"] == "not verified"
    assert all("- ddp at 1x2: not verified: it draws noise" in text for text in (ours, report))
