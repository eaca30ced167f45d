"""`epochbench import`: what each column is taken for, and what cannot be told."""

import json
import re
from pathlib import Path

import pytest
from support.project import cli

from epochbench import InputError
from epochbench.importing import timings

pytestmark = pytest.mark.usefixtures("in_empty_folder")


def imported(table, *options):
    """A slash with spaces around it ends a line."""
    Path("t.csv").write_text(table.replace(" / ", "\n"))
    cli("import", "t.csv", "--name=run", *options)
    return json.loads(cli("report", "run", "--format=json").stdout)


@pytest.mark.parametrize(
    ("titles", "one", "two", "topology"),
    [
        *((t, 1, 2, "1x2") for t in ("num_gpus", "# GPUs", "n_gpu", "global_world_size")),
        *((t, 1, 2, "1x2") for t in ("num_replicas", "No. of devices", "num_workers")),
        ("nodes,devices_per_node,num_workers", "1,1,4", "1,2,4", "1x2"),
        ("gpus,workers", "1,8", "2,8", "1x2"),
        ("nnodes,world_size", "1,1", "2,8", "2x4"),
        ("nodes,gpus", "1,1", "2,8", "2x4"),
        ("gpus_per_node,gpus", "4,1", "4,8", "2x4"),
    ],
)
def test_counts_of_devices(titles, one, two, topology):
    rows = imported(f"strategy,{titles},epoch_time / single,{one},100 / ddp,{two},50")
    assert [(row["topology"], row["speedup"]) for row in rows] == [("1x1", 1), (topology, 2)]


@pytest.mark.parametrize(
    ("title", "cell", "seconds"),
    [
        ("Epoch time (h)", "1:30", 5400),
        ("Epoch time [hh:mm]", "1:30", 5400),
        ("Epoch time (h)", "1:30:10", 5410),
        ("Epoch time (min)", "1:30", 90),
        ("epoch_time (mm:ss)", "1:30", 90),
        ("min/epoch", "2", 120),
        ("Time (s/epoch)", "2", 2),
        ("Time per epoch in hours", "2", 7200),
    ],
)
def test_units(title, cell, seconds):
    assert imported(f"strategy,{title} / single,{cell}")[0]["epoch_seconds"] == seconds


@pytest.mark.parametrize(
    ("title", "cells", "options"),
    [
        ("samples/s", (100, 160), ()),
        ("Throughput (img/sec)", (100, 160), ("--batch=8", "--batch-mode=global")),
        ("images/s/GPU", (100, 80), ()),
        ("it/s", (10, 8), ("--batch=10", "--batch-mode=per-device")),
        ("ms/step", (100, 62.5), ("--batch=10", "--batch-mode=global")),
        ("s/it", (0.1, 0.125), ("--batch=10", "--batch-mode=per-device")),
    ],
)
def test_throughput_and_step_times(title, cells, options):
    rows = imported(f"strategy,gpus,{title} / single,1,{cells[0]} / ddp,2,{cells[1]}", *options)
    assert [row["samples_per_second"] for row in rows] == pytest.approx([100, 160])
    assert rows[1]["speedup"] == pytest.approx(1.6)


@pytest.mark.parametrize(
    ("table", "settles", "expected"),
    [
        ("epoch,total_time / 10,600", "epoch=epochs", {"epochs": 10, "epoch_seconds": 60}),
        (
            "epoch_id,total_time / 3,180 / 1,60 / 2,120",
            "total_time=cumulative_time",
            {"epochs": 3, "epoch_seconds": 60},
        ),
        ("epoch,Time (min) / 0,1 / 1,2", "'Time (min)=cumulative_time'", {"total_seconds": 120}),
        ("name,num_workers,epoch_time / ddp,4,9", "num_workers=unused", {"topology": "1x1"}),
        ("name,workers,epoch_time / single,4,9", "workers=unused", {"topology": "1x1"}),
        ("name,GPU,epoch_time / ddp,2,9", "GPU=devices", {"topology": "1x2"}),
        ("name,cards,epoch_time / single,1,9 / ddp,2,5", "cards=devices", {"topology": "1x2"}),
        ("name,N,epoch_time / single,1,9 / ddp,2,5 / fsdp,2,6", "N=nodes", {"topology": "2x1"}),
        (
            "name,nodes,gpus,epoch_time / ddp,1,4,9 / ddp,2,4,5",
            "gpus=devices_per_node",
            {"topology": "2x4"},
        ),
        (
            "name,nodes,gpus,world_size,epoch_time / ddp,2,4,8,5",
            "world_size=unused",
            {"topology": "2x2"},
        ),
        (
            "name,topology,gpus,epoch_time / ddp,2x2,2,5",
            "gpus=devices_per_node",
            {"topology": "2x2"},
        ),
    ],
)
def test_what_is_unclear_names_the_option_that_settles_it(table, settles, expected):
    with pytest.raises(InputError, match=re.escape(f"--column {settles}")):
        imported(table)
    assert not Path(".benchmarks").exists()
    assert imported(table, "--column", settles.strip("'"))[-1].items() >= expected.items()


def test_two_topologies_never_become_one():
    with pytest.raises(InputError, match=r"'layout' tells rows apart.* --column layout=setting"):
        imported("name,layout,epoch_time / ddp,small,9 / ddp,large,5")


@pytest.mark.parametrize(
    ("option", "message"),
    [("cards", "TITLE=ROLE"), ("cards=devises", "mean devices"), ("card=devices", "no column")],
)
def test_a_bad_mapping(option, message):
    with pytest.raises(InputError, match=message):
        imported("name,cards,epoch_time / ddp,2,5", "--column", option)


def test_the_last_epoch_gives_the_loss_in_any_order():
    assert imported("epoch,time,loss / 2,5,0.1 / 1,6,0.9")[0]["final_loss"] == 0.1


def test_a_failed_run_has_its_status_and_no_time():
    rows = imported(
        "name,epoch_time,State / a,CUDA OOM, / b,3,FAILED / c,9,TIMEOUT / d,5,COMPLETED"
    )
    found = {row["strategy"]: (row["status"], row["epoch_seconds"]) for row in rows}
    assert found == {
        "a": ("oom", None),
        "b": ("crashed", None),
        "c": ("timeout", None),
        "d": ("passed", 5),
    }


def test_a_row_that_only_looks_like_a_comment_is_read_and_the_reading_is_printed():
    Path("t.csv").write_text("run,name,s/epoch\n#1,ddp,5\n# a note, with, many, commas\n# x,fsdp,6")
    run = cli("import", "t.csv", "--name=t")
    assert "  run: repeat\n  name: strategy\n  s/epoch: epoch_time, in s\nImported 1" in run.stdout
    assert "left out as comments: 4" in run.stderr


def test_several_files_and_the_tables_of_a_readme():
    table = "| strategy | GPUs | s/epoch |\n|:--|--:|--:|\n| {} |\n\n"
    rows = "`single` | 1 | 40", "ddp | 2 | **20**"
    Path("a.md").write_text("# Ours\n" * 60 + "Text | more\n\n".join(map(table.format, rows)))
    as_one = "a.md", "--model=m", "--column=heading=unused"
    rows = imported("name,gpus,epoch_time / ddp,4,10", *as_one)
    assert sorted((row["speedup"], row["imported"]) for row in rows) == [
        (1, "a.md"),
        (2, "a.md"),
        (4, "t.csv"),
    ]
    with pytest.raises(InputError, match=r"repeats the case in t\.csv, row 2"):
        imported("name,gpus,epoch_time / ddp,2,10", *as_one)


@pytest.mark.parametrize(("cases", "length"), [(timings.MOST_CASES + 1, 1), (120, 65_000)])
def test_no_run_is_written_that_could_not_be_read(cases, length):
    name = "m" + "\\" * length  # JSON doubles each of these
    rows = "".join(f" / {name}{number},1" for number in range(cases))
    with pytest.raises(InputError, match="Split"):
        imported(f"model,epoch_time{rows}")
    assert not Path(".benchmarks").exists()


def test_a_run_that_is_too_large_or_too_new_hides_no_other():
    imported("name,epoch_time / single,5")
    with Path(".benchmarks/0002_large.json").open("w") as large:
        large.truncate(65 * 2**20)
    Path(".benchmarks/0003_new.json").write_text('{"epochbench": {"schema": 99}}')
    run = cli("report", "--format=json")
    assert (len(json.loads(run.stdout)), run.stderr.count("skipped")) == (1, 2)
