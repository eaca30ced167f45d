"""`epochbench import`: the published tables, and files as people save and type them."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.machine import ROOT
from support.project import cli

from epochbench import InputError
from epochbench.importing import sheet
from epochbench.importing.numbers import Numbers

TIMINGS = ROOT / "examples/timings"


pytestmark = pytest.mark.usefixtures("in_empty_folder")


def imported(file, *options):
    cli("import", file, "--name", "run", *options)
    return json.loads(cli("report", "run", "--format=json").stdout)


def by_case(rows):
    return {(row["strategy"], row["topology"]): row for row in rows}


def test_bert_across_hardware():
    rows = {row["hardware"]: row for row in imported(TIMINGS / "bert-hardware.csv")}
    speedups = {name: round(row["hardware_speedup"], 2) for name, row in rows.items()}
    assert speedups == {"A100": 22.69, "RTX5070": 23.08, "T4": 5.32, "Xeon 8352Y": 1}
    assert (rows["Xeon 8352Y"]["final_loss"], rows["T4"]["total_seconds"]) == (None, 3520)
    assert re.search(r"A100 .* 4\.26 +imported", cli("report", "--against", "t4").stdout)


def test_siamese_across_strategies():
    rows = by_case(imported(TIMINGS / "siamese-strategies.csv", "--includes-startup"))
    right = {
        "1x2": [1.835, 0.918, 1.757, 0.879, 0.858, 0.429],
        "2x1": [1.825, 0.913, 1.784, 0.892, 1.069, 0.534],
        "2x2": [3.261, 0.815, 3.140, 0.785, 1.766, 0.442],
    }
    for topology, figures in right.items():
        cases = [rows[strategy, topology] for strategy in ("ddp", "fsdp", "deepspeed_zero2")]
        assert [round(row[f], 3) for row in cases for f in ("speedup", "efficiency")] == figures
    assert [round(rows["deepspeed_zero3", t]["speedup"], 3) for t in ("1x2", "2x1")] == [0.321] * 2
    assert rows["deepspeed_zero3", "2x2"]["epoch_seconds"] is None
    assert round(rows["dataparallel", "1x2"]["speedup"], 3) == 0.236
    assert [rows["dataparallel", t]["speedup"] for t in ("2x1", "2x2")] == [None, None]
    assert "include start-up" in " ".join(cli("report").stdout.split())


def test_virgo_against_each_strategys_smallest_run():
    rows = by_case(imported(TIMINGS / "virgo-epoch-time.csv", "--devices-per-node=4"))
    at_eight = {name: round(row["speedup"], 2) for (name, at), row in rows.items() if at == "8x4"}
    assert at_eight == {"deepspeed": 6.22, "horovod": 3.57, "ddp": 7.08}
    assert [case for case, row in rows.items() if "superlinear" in row["marks"]] == [("ddp", "4x4")]
    assert "Baseline: each strategy's smallest run" in " ".join(cli("report").stdout.split())


def test_pytest_benchmark_compare_marks_an_import(project):
    project.run("epochbench", "import", TIMINGS / "bert-hardware.csv", "--name=bert")
    assert re.search(r"imported\[.*T4\] +704\.0", project.run("pytest-benchmark", "compare").stdout)


@pytest.mark.parametrize(("column", "small", "large"), [("nodes", 1, 2), ("workers", 4, 8)])
def test_itwinais_epoch_files(tmp_path, column, small, large):
    lines = [f"epoch_id,time,name,{column}", f"0,9,torch-ddp,{small}", f"1,7,torch-ddp,{small}"]
    lines += [lines[0], f"0,5,torch-ddp,{large}", f"1,5,torch-ddp,{large}"]  # two files, joined
    (tmp_path / "t.csv").write_text("\n".join(lines))
    row = by_case(imported("t.csv", "--devices-per-node=4"))["ddp", "2x4"]
    assert (row["epochs"], row["total_seconds"], row["speedup"]) == (2, 10, 1.6)


CLEAN = "strategy,nodes,epochs,time,final_loss\nsingle,1,2,186.619,0.25\nddp,2,2,101.687,0.5\n"
SAVED_AS = {
    "german": CLEAN.replace(",", ";").replace(".", ",").encode(),
    "quoted commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN).encode(),
    "tabs in utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "title": f"Our times, by strategy,,,\n\n{CLEAN},,,,\n\n".encode(),
    "capitals": CLEAN.upper().replace("_", " ").replace(",", " , ").encode(),
    "pasted": f"```\n{CLEAN}```".replace("ddp,2", "\uff24DP.,2E+00").encode(),
    "time's": CLEAN.replace("186.619", "3m6.619s").replace("101.687", "1:41.687").encode(),
    "unit": CLEAN.replace("time", "Time (ms)").replace("6.6", "66").replace("1.6", "16").encode(),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_file_as_people_save_it(tmp_path, way):
    (tmp_path / "t.csv").write_bytes(SAVED_AS[way])
    row = by_case(imported("t.csv"))["ddp", "2x1"]
    found = row["total_seconds"], row["speedup"], row["final_loss"]
    assert found == pytest.approx((101.687, 186.619 / 101.687, 0.5))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
@pytest.mark.parametrize(
    ("typed", "name"),
    [("Zoë™®°", "Zoë™®°"), ("\x1b[1mA\x1b[0m", "A"), ("\u200b\xa0x", "x"), ("显卡", "显卡")],
)
def test_a_name_is_the_same_in_every_encoding(tmp_path, encoding, typed, name):
    content = f"hardware,epoch_time\n{typed},1\n".encode(encoding, "ignore")
    (tmp_path / "t.csv").write_bytes(content)
    expected = name.encode(encoding, "ignore").decode(encoding)
    assert sheet.read(tmp_path / "t.csv", {})[0].rows[0].cells[0] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name;epoch_time\nddp;1,234", "row 2: in '1,234' the separator could be for decimals"),
        ("name;epoch_time\nddp;1.234", "--decimal"),
        ("name,epoch_time\nddp,59,01", "row 2, has more cells than the header"),
        ("Title\n\nname,epoch_time\nddp,1\n\nDDP,2", "row 6: it repeats the case .* row 4"),
        ("name,time\nddp,5", "row 2: its time could be one epoch's or the whole run's"),
        ("name,epoch_time\nddp,soon", "row 2: 'soon' is not a time"),
        ("name,epoch_time\nddp,-5", "'-5' is not a time"),
        ("name,epoch_time\nddp,0", "cannot be a time"),
        ("name,nodes,epoch_time\nddp,,1", "its nodes is empty"),
        ("name,nodes,epoch_time\nddp,1.5,1", "not a whole number"),
        ("a,b\n1,2", "no header row"),
        pytest.param("x" * (8 * 2**20 + 1), "limit of 8 MiB", id="too large"),
    ],
)
def test_what_is_unclear_names_the_row_and_saves_nothing(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        imported("t.csv")
    assert not (tmp_path / ".benchmarks").exists()


@pytest.mark.parametrize(
    ("columns", "assumed"),
    [("nodes", ["one device a node"]), ("workers", ["one node"]), ("nodes,workers", [])],
)
def test_an_assumed_topology_is_stated(tmp_path, columns, assumed):
    (tmp_path / "t.csv").write_text(
        f"name,epoch_time,{columns}\nddp,1,{re.sub('[a-z]+', '2', columns)}"
    )
    assert re.findall(r"assumed (.*?)\.", cli("import", "t.csv", "--name=t").stderr) == assumed


def test_the_decimal_mark_can_be_told(tmp_path):
    (tmp_path / "t.csv").write_text("name;epoch_time\nddp;1.234")
    assert imported("t.csv", "--decimal", ",")[0]["epoch_seconds"] == 1234


@given(st.integers(1, 10**8), st.sampled_from(".,"))
def test_every_spelling_of_a_time(hundredths, mark):
    seconds = hundredths / 100
    minutes, rest = divmod(hundredths, 6000)
    spellings = [
        f"{seconds:.2f}",
        f"{seconds:,.2f} S",
        f"{minutes}m{rest / 100:.3f}s" if minutes else f"{rest * 10} ms",
        f"{minutes} min {rest / 100:.2f} sec",
        f"{minutes}:{rest / 100:06.3f}",
        f"{minutes // 1440}-{minutes // 60 % 24:02}:{minutes % 60:02}:{rest / 100:05.2f}",
    ]
    for text in spellings:
        cell = text.translate(str.maketrans(".,", ",.")) if mark == "," else text
        assert Numbers([cell], ";").seconds(cell) == pytest.approx(seconds)


@given(st.text() | st.from_regex(r"[\d.,:hms e-]{1,12}", fullmatch=True))
def test_any_text_is_a_time_or_a_message(cell):
    try:
        seconds = Numbers([cell], ",").seconds(cell)
    except InputError:
        return
    assert 0 < seconds < float("inf")
