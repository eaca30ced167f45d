"""What a report answers: cost, history, seeds, strong against weak, and a form to hand in."""

import json
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.machine import ROOT
from support.project import cli, prose
from support.written import make_case, save, timed

from epochbench import InputError
from epochbench.report.analysis import prices
from epochbench.results.case_record import CaseRecord

pytestmark = pytest.mark.usefixtures("in_empty_folder")

CARDS = ["NVIDIA A100-SXM4-80GB", "NVIDIA A10", "Tesla T4"]


def pair(**more):
    return timed("single", "1x1", 1200, **more), timed("ddp", "1x4", 480, **more)


def test_cost_is_for_the_whole_recipe_however_little_of_it_was_timed():
    """The recipe is three epochs of 100 steps."""
    short = {"case": {"steps": 10, "epochs": 1}}
    save("run", timed("single", "1x1", 120, **short), timed("ddp", "1x4", 48, **short))
    rows = json.loads(cli("report", "--price=2.5", "--format=json").stdout)
    assert [row["device_hours"] for row in rows] == pytest.approx([1, 1.6])
    assert [row["cost"] for row in rows] == pytest.approx([2.5, 4])
    assert rows[1]["serial_fraction"] == pytest.approx(0.2)
    answer = cli("report", "--price=€2.5").stdout.split("\n\n")[1].replace("\n", " ")
    assert answer == (
        "The fastest is ddp at 1x4: 24m00s for the whole recipe, 2.50 times as fast as single at "
        "1x1. The cheapest is single at 1x1: 1 device-hours, costing €2.50."
    )


def test_the_cheapest_hardware_is_by_its_price():
    save("a", timed("single", "1x1", 1200, hardware=CARDS[0]))
    save("t", timed("single", "1x1", 4800, hardware=CARDS[2]))
    for price, cheapest in [("t4=0.5", CARDS[2]), ("t4=1", CARDS[0])]:
        assert f"is cheapest on {cheapest}" in prose("report", "--price", f"a100=3, {price}")
    assert "no price for Tesla T4" in cli("report", "--price=a100=3").stderr


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (["2"], [2, 2, 2]),
        (["a10=1", ".5"], [0.5, 1, 0.5]),
        (["nvidia = $2, NVIDIA A10=1.25,T4=0"], [2, 1.25, 0]),
    ],
)
def test_prices(typed, expected):
    assert [price.per_device_hour for price in prices.parse(typed, CARDS).values()] == expected


@pytest.mark.parametrize("typed", ["2,50", "t4=2,50", "-1", "nan", "", "h100=2", "t4=$1,a10=€1"])
def test_a_price_that_could_be_misread_is_refused(typed):
    with pytest.raises(InputError):
        prices.parse([typed], CARDS)


def day(number, seconds, torch="2.9", **more):
    around = {"datetime": f"2026-03-{number:02}T10:00:00+00:00"}
    save("ci", timed("ddp", "1x2", seconds, **more), around=around, libraries={"torch": torch})


def test_history_marks_a_change_and_what_came_with_it():
    for number, seconds, torch in [(3, 1.3, "2.10"), (1, 1, "2.9"), (2, 1.02, "2.9")]:
        day(number, seconds, torch)
    report = prose("report", "--plots=plots")
    assert re.findall(r"ddp at 1x2 (\d+_ci .*?2.10)", report) == [
        "0001_ci (2026-03-03) +27% torch went from 2.9 to 2.10"
    ]
    assert "changed beyond the noise" in Path("plots/01-history.svg").read_text()


def test_history_does_not_mark_what_a_machine_does_every_day():
    draw = random.Random(0)
    for number in range(1, 21):
        day(number, draw.uniform(1, 1.3))
    assert "20 runs of a case: no time changed beyond the noise" in prose("report")
    day(21, 2.5, repeats=[[1]])
    assert "0021_ci (2026-03-21) +" in prose("report")


def seeds(*times, **more):
    for seed, seconds in enumerate(times):
        case = {"case": {"seed": seed}, "repeats": [[1]]}
        results = timed("single", "1x1", 8, **case), timed("ddp", "1x2", seconds, **case)
        save("run", *results, setup_code=f"manual_seed({seed})", final_loss=seed / 10, **more)


def test_seeds_are_pooled_and_the_loop_is_not_the_luckiests():
    seeds(6, 4, 5)
    report = prose("report")
    assert report.count("strong scaling ===") == 1
    assert re.search(r"ddp 1x2 15.0 s 5.00 s ± 1.00 s 1,280 0.1000 ± 0.1 1.60 \(", report)
    assert set(re.findall(r"manual_seed\(\d\)", report)) == {"manual_seed(0)"}
    assert "History" not in report
    assert len(json.loads(cli("report", "--format=json").stdout)) == 6


def test_one_wrong_seed_keeps_a_case_from_being_ranked():
    seeds(1, 1)
    wrong = CaseRecord.without_time(make_case(seed=2), "wrong", "it diverged")
    save("run", timed("single", "1x1", 8, case={"seed": 2}), unmeasured=[wrong])
    report = prose("report")
    assert "seed 2 is wrong: it diverged" in report
    assert "not verified: with seed 2" in report
    assert "fastest is ddp" not in report


def test_a_winner_is_not_tied_with_itself():
    save("a", *pair())
    save("b", *pair(case={"epochs": 5}))
    report = prose("report")
    assert "strong scaling, 5 epochs" in report
    assert "Tied" not in report
    assert report.count("Baseline: the one-device run") == 1


def test_strong_and_weak_scaling_side_by_side(project):
    options = "--model", project.model("net"), "--strategy=ddp", "--batch-mode=strong,WEAK"
    assert project.bench(*options, "--seed=0,1", "--benchmark-save=both").returncode == 0
    report = prose("report", project.saved("both").path)
    assert re.findall(r"(\w+) scaling ===", report) == ["strong", "weak", "weak"]
    assert re.search(r"case strong scaling, batch \d+ weak scaling, batch \d+ a device -", report)
    assert "over up to 2 seeds" in report
    assert "--batch-mode=strong,WEAK" in report
    assert "quick" not in report.partition("How the runs were made")[0]


def test_the_example_run_is_not_among_the_users_own():
    shutil.copytree(ROOT / ".benchmarks", ".benchmarks", ignore=shutil.ignore_patterns("*"))
    shutil.copy(next(ROOT.glob(".benchmarks/*/0001_xeon-2-cores.json")), ".benchmarks")
    assert "this is the example" in cli("report").stderr
    save("mine", *pair())
    assert "Xeon" not in prose("report")
    assert "Xeon" in prose("report", "xeon-2-cores")


def test_a_suffix_that_is_no_format_gets_a_note():
    save("run", *pair())
    assert "x.pdf gets terminal text" in cli("report", "--output=x.pdf", "--title=Mine").stderr
    assert Path("x.pdf").read_text().startswith("Mine\n====\n")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and pdftotext")
def test_the_latex_compiles_and_names_stay_text():
    name = r"[a]&b_c%#$x^2~{\input{nothing}}"
    save("run", *pair(hardware=name), strategy=name, setup_code="\\end{verbatim}\n\n  x_1 = {}")
    cli("report", "--output=r.tex", "--plots=my plots", "--title", f"Lab 3 {name}")
    subprocess.run(["pdflatex", "-halt-on-error", "r.tex"], check=True, capture_output=True)
    shown = subprocess.run(["pdftotext", "r.pdf", "-"], capture_output=True, text=True).stdout
    assert shown.startswith("Lab 3 [a]&b")
    assert r"\input{nothing}" in shown
