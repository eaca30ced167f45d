"""A report that can be handed in: its method and captions, and `compare` as Markdown."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from support.machine import ROOT
from support.project import cli, prose
from support.written import make_case, save, timed

from epochbench import InputError
from epochbench.report.method import _CHECKS
from epochbench.results.case_record import CaseRecord
from epochbench.results.verification import Verification

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def method(*runs):
    return prose("report", *runs).partition("Method ======")[2]


def test_the_method_of_the_example_run():
    found = method(*ROOT.glob(".benchmarks/*/0001_xeon-2-cores.json"))
    for sentence in [
        "1 node with 2 cores of Intel(R) Xeon(R)",
        "a device is one process with 1 thread",
        "torch 2.14.1",
        "6,400 samples of generated data",
        "A global batch of 64 is divided among the devices (strong scaling)",
        "5 training steps before the clock starts",
        "Each case ran 3 times in fresh processes, for 3 epochs",
        "on the slowest rank",
        "4 verified",
    ]:
        assert sentence in found


def test_the_method_describes_every_check():
    names = set()
    for folder in ("worker", "runner"):
        for path in (ROOT / "epochbench" / folder).rglob("*.py"):
            code = re.sub(r'(?s)""".*?"""', "", path.read_text())
            for line in re.findall(r"checks(?:\.append\(|=\[| \+= ).*", code):
                names.update(re.findall(r'"([a-z ]+)"', line))
    assert names == set(_CHECKS)


def test_the_method_follows_the_run():
    case = {"batch_mode": "per-device", "batch": 8, "precision": "bf16", "epochs": 1, "seed": 7}
    checked = Verification(verdict="verified", checks=("replay", "counters"))
    unsure = Verification(verdict="not verified", reason="why", checks=("counters",))
    once = {"repeats": [[1]], "case": case}
    results = [
        timed("single", "1x1", 8, verification=Verification(verdict="baseline"), **once),
        timed("ddp", "1x2", 5, verification=checked, **once),
        timed("fsdp", "1x2", 5, verification=unsure, **once),
    ]
    wrong = CaseRecord.without_time(make_case(strategy="hsdp", **case), "wrong", "it diverged")
    save("run", *results, unmeasured=[wrong])
    found = method()
    assert "in bf16, with seed 7" in found
    assert "Each device takes a batch of 8" in found
    assert "ran once, for 1 epoch, so the noise between runs is not known" in found
    assert "1 verified, 1 not verified and 1 wrong" in found
    assert re.findall(r"\((replay.*?|counters|replicas)\)", found) == [
        "replay, in 1 of 2 cases",
        "counters",
    ]
    assert "confidence interval" not in found


def test_what_differs_between_tables_names_its_table():
    save("a", timed("ddp", "1x2", 5))
    save("b", timed("ddp", "1x2", 5, case={"batch_mode": "per-device"}))
    found = method()
    assert re.search('For "[^"]*strong scaling", a global batch', found)
    assert re.search('For "[^"]*weak scaling", each device', found)
    assert found.count("training steps before") == 1


def test_the_method_claims_nothing_of_imported_times():
    cli("import", ROOT / "examples/timings/bert-hardware.csv", "--name=bert")
    found = method()
    assert "neither measured nor checked" in found
    assert not re.search("Warm-up:|What was timed|What was checked|Data:", found)


@pytest.mark.parametrize(
    ("form", "table", "figure"),
    [
        ("md", r"(?m)^\|-", r"!\["),
        ("html", "<table", "<img"),
    ],
)
def test_every_table_and_plot_has_a_numbered_caption(form, table, figure):
    save("a", timed("single", "1x1", 8), timed("ddp", "1x2", 5))
    save("b", timed("single", "1x1", 4, hardware="Fast"))
    report = cli("report", f"--format={form}", "--plots=plots").stdout
    for kind, pattern in ("Table", table), ("Figure", figure):
        numbers = re.findall(rf"{kind} (\d+):(?:\*\*|</b>) \w+ \w+", report)
        assert len(numbers) > 3
        assert numbers == [str(n + 1) for n in range(len(re.findall(pattern, report)))]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and pdftotext")
def test_the_pdf_has_captions_indented_code_and_nothing_past_the_margin():
    (example,) = ROOT.glob(".benchmarks/*/0001_xeon-2-cores.json")
    cli("report", example, "--output=r.tex", "--plots=plots", "--title=显")
    subprocess.run(["pdflatex", "-halt-on-error", "r.tex"], check=True, capture_output=True)
    command = ["pdftotext", "-layout", "r.pdf", "-"]
    shown = subprocess.run(command, capture_output=True, text=True).stdout
    assert re.findall(r"Table (\d):", shown) == list("1234")
    assert sorted(re.findall(r"Figure (\d):", shown)) == list("1234567")
    assert "[U+663E]" in shown
    assert re.search(r"\n( *)for epoch in range.*\n\1 +sampler", shown)
    assert "Overfull" not in Path("r.log").read_text(errors="replace")


def test_compare_as_markdown_puts_the_failure_first():
    save("old", timed("single", "1x1", 2), timed("ddp", "1x2", 1))
    save("new", timed("single", "1x1", 2), timed("ddp", "1x2", 1.5))
    run = cli("compare", "old", "new", "--format=md")
    page = MarkdownIt().enable("table").render(run.stdout)
    assert run.exit_code == 1
    assert page.startswith("<h3>epochbench: failed</h3>\n<p><strong>1 of 2 cases regressed.")
    assert re.findall("<td>(slower|same)</td>", page) == ["slower", "same"]
    assert "+50.0%" in page
    save("again", timed("single", "1x1", 2), timed("ddp", "1x2", 1))
    run = cli("compare", "old", "again", "--format=md")
    assert (run.exit_code, run.stdout.splitlines()[0]) == (0, "### epochbench: passed")


def test_a_long_comparison_stays_short_and_names_stay_text():
    for name, last in ("old", 10), ("new", 20):
        rows = [f"m{number},{10 + noise}" for number in range(300) for noise in (0, 0.1)]
        rows += [f"@team <b>|x,{last + noise}" for noise in (0, 0.1)]
        Path("t.csv").write_text("\n".join(["model,epoch_time", *rows]))
        cli("import", "t.csv", "--name", name, "--hardware=h")
    output = cli("compare", "old", "new", "--format=md").stdout
    assert len(output) < 3000
    assert "Not shown: 286 same." in output
    assert output.splitlines()[6].startswith(r"| @&#8203;team &lt;b&gt;\|x")


def test_comparing_nothing_never_says_passed(project):
    save("old", timed("ddp", "1x2", 1, [[1]]))
    save("new", timed("ddp", "1x2", 1, [[1]]))
    storage = f"--storage={Path('.benchmarks').resolve()}"
    run = project.run("epochbench", "compare", "old", "new", "--format=md", storage)
    assert run.returncode == 1
    assert "### epochbench: failed\n\n**Nothing could be compared.**" in run.stdout
    with pytest.raises(InputError, match="html"):
        cli("compare", "old", "new", "--format=html")
