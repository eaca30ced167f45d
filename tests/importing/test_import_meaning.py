"""`epochbench import`: nothing in a table or around it changes a figure silently."""

import json
import random
import re
import shlex
from pathlib import Path

import pytest
from support.project import cli

from epochbench import InputError
from epochbench.importing import keys, tables, timings

pytestmark = pytest.mark.usefixtures("in_empty_folder")

GIVEN = dict.fromkeys(["strategy", "devices_per_node", "epochs", "batch", "batch_mode", "decimal"])


def cases(text, *columns):
    """Each case's mean time, or its status. ` // ` ends a line."""
    Path("t.txt").write_text(text.replace(" // ", "\n"))
    given = keys.Given(model="", hardware="", **GIVEN)
    found = timings.read(tables.read([Path("t.txt")], columns, set()), given)
    return {
        " ".join(f"{key.model} {key.hardware} {key.strategy} {key.topology}".split()): (
            timing.failure[0]
            if timing.failure
            else round(sum(timing.rounds) / len(timing.rounds), 6)
        )
        for key, timing in found.items()
    }


def markdown(*rows):
    header, *body = (f"| {row.replace(',', ' | ')} |" for row in rows)
    return "\n".join([header, "|---" * (rows[0].count(",") + 1) + "|", *body]) + "\n\n"


def reported(text, *options):
    Path("t.csv").write_text(text.replace(" // ", "\n"))
    cli("import", "t.csv", "--name=run", *options)
    return json.loads(cli("report", "run", "--format=json").stdout)


HEAD = "strategy,gpus,epoch_time"
BOTH = {"single 1x1": 90, "ddp 1x2": 48}
TWO = markdown(HEAD, "single,1,90"), markdown(HEAD, "ddp,2,48")


@pytest.mark.parametrize(
    "table",
    [
        f"{HEAD} // single,1,90 ± 2 // ddp,2,48.0 +/- 0.5 s",
        f"{HEAD} // single,1 GPU,1.5 min (1.0x) // ddp,2 GPUs,~48s",
        f"{HEAD} // single,1,90* // ddp,2,48² // * after a reboot",
        f"{HEAD},unit // single,1,1.5,minutes // ddp,2,48000,ms",
        f"{HEAD},Einheit // single,1,1.5,min // ddp,2,48,s",
        f"Times are in minutes // {HEAD} // single,1,1.5 // ddp,2,0.8",
        f"{HEAD} // single,1,1.5 // ddp,2,0.8 //  // All times in minutes.",
        f"{HEAD} // ,,(ms) // single,1,90000 // ddp,2,48000",
        f"It took 3 hours, on 2 GPU(s) // {HEAD} // single,1,90 // ddp,2,48",
        f"{HEAD},run // single,1,89,1 // single,1,91,2 // ddp,2,48,1 // ddp,2,48,mean",
        f"{HEAD} // single,1,89 // ddp,2,48 // single,1,91 // Total,,228",
        f"{HEAD},Speedup,Peak memory (GB),Date,Notes // single,1,90,1x,12,2024-01-02,cold cache // "
        "ddp,2,48,1.9x,13,2024-01-03,",
        f",{HEAD},lr // 0,single,1,90,0.1 // 1,ddp,2,48,0.2",
        f"{HEAD},result // single,1,90,No errors // ddp,2,48,✅ done",
        "strategy,gpus,Time for 10 epochs (min) // single,1,15 // ddp,2,8",
        markdown(HEAD, "single,1,90", "ddp,2,48") + f"<!-- old\n\n{markdown(HEAD, 'ddp,8,5')}-->",
        "strategy,gpus,epochs,GPU-hours // single,1,40,1 // ddp,2,75,2",
        'strategy,gpu_ids,s/epoch // single,3,90 // ddp,"0,1",48',
        f"We trained for several hours. The first minutes were slow // {HEAD} // single,1,90 // "
        "ddp,2,48",
        "GPUs,1,2 // Strategy,single,ddp // Epoch time (min),1.5,0.8 // Speedup,1,1.9",
        f"{HEAD},OOM,job // single,1,90,False,4090 // ddp,2,48,False,4091",
        "Setup,s/epoch // 1 GPU (baseline),90 // DDP on 2 GPUs,48",
        "strategy,gpus,time // single,1,90 s/epoch // ddp,2,0.8 min/epoch",
        "strategy  gpus  s/epoch // --------------- // single  1  90 // ddp     2  48",
        "Minutes per epoch // strategy,1 GPU,2 GPUs // single,1.5,- // ddp,,0.8",
        "GPUs,single s/epoch,DDP s/epoch,DDP speedup // 1,90,, // 2,,48,1.9",
        "Epoch times // strategy \\ GPUs,1,2 // single,90, // ddp,,48",
        "s per epoch // strategy,gpus,Run 1,Run 2 // single,1,89,91 // ddp,2,48,",
        markdown(HEAD, "single,1,90<sup>1</sup>", "ddp,2,47<br/>49") + "<sup>1</sup> Cold cache.",
        markdown("strategy,gpus,epoch time<br>(s)", "single,1,~~70~~ **90**", "ddp,2,48[^a]"),
        "## Single\n"
        + markdown("gpus,s/epoch", "1,90")
        + "## DDP\n"
        + markdown("gpus,s/epoch", "2,48"),
    ],
)
def test_the_same_two_runs_however_they_are_written(table):
    assert cases(table) == BOTH


@pytest.mark.parametrize(
    ("table", "first", "second"),
    [
        (f"# Ours\n## Small\n{TWO[0]}## Large\n{TWO[1]}", "Small", "Large"),
        (f"**A100**\n\n{TWO[0]}**V100**\n\n{TWO[1]}", "A100", "V100"),
        ("".join(TWO), "table 1", "table 2"),
        (f"Small // {HEAD} // single,1,90 //  // Large // {HEAD} // ddp,2,48", "Small", "Large"),
        (f"{HEAD} // Small,, // single,1,90 // Large,, // ddp,2,48", "Small", "Large"),
        (f"{HEAD} // # BERT // single,1,90 // # GPT-2 // ddp,2,48", "BERT", "GPT-2"),
        (f"net,{HEAD} // vgg16,single,1,90 // swin_b,ddp,2,48", "vgg16", "swin_b"),
        (f"cluster,{HEAD} // north,single,1,90 // south,ddp,2,48", "north", "south"),
        (f"seq_len,{HEAD} // 128,single,1,90 // 512,ddp,2,48", "(seq_len=128)", "(seq_len=512)"),
        ("strategy,hardware,s/epoch // single,1x T4,90 // ddp,2 x A100,48", "T4", "A100"),
    ],
)
def test_two_pieces_of_work_stay_apart(table, first, second):
    assert cases(table) == {f"{first} single 1x1": 90, f"{second} ddp 1x2": 48}


@pytest.mark.parametrize(
    ("column", "first", "second"),
    [
        ("variant", "small", "large"),
        ("amp", "false", "true"),
        ("compiled", "", "yes"),
        ("layers", "12", "24"),
        ("fraction", "0.1", "0.5"),
        ("params", "1.3B", "6.7B"),
        ("torch", "2.1", "2.4"),
        ("host", "alpha", "beta"),
        ("multiplier", "1000", "1000"),
        ("notes", "", "extrapolated from 10 steps"),
        ("comment", "", "killed at the time limit"),
        ("notes", "", "in minutes"),
        ("notes", "", "on a V100"),
        ("run_name", "bert-single", "gpt2-ddp"),
        ("status", "ok", "wobbly"),
        ("status", "ok", ""),
    ],
)
def test_a_column_that_may_matter_is_refused_with_the_option_that_settles_it(column, first, second):
    table = f"{HEAD},{column} // single,1,90,{first} // ddp,2,48,{second}"
    with pytest.raises(InputError, match=f"--column '?{column}=unused"):
        cases(table)
    assert cases(table, f"{column}=unused") == BOTH


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (f"{HEAD} // ddp,2,48 // ddp,2,140", "differs by a factor of 2.9"),
        (f"{HEAD},notes // ddp,2,48, // ddp,2,44,with AMP", "tells this row from row 2"),
        (f"{HEAD} // ddp,2,48† // † Estimated", "footnote"),
        (f"{HEAD} // ddp,2,48 ms/step", "not a unit of 'epoch_time'"),
        (f"It converges in minutes. // {HEAD} // ddp,2,48", "leaves it open"),
        (f"Zeiten in Minuten // {HEAD} // ddp,2,48", "leaves it open"),
        (f"{HEAD} // ddp,2,10³", "may be a power"),
        ("s/epoch // ,a,a,b,b // gpus,ddp,fsdp,ddp,fsdp // 2,5,6,5,6", "have one title"),
        (f"{HEAD} // ddp,2,-1", "write - for a run that has none"),
        ("strategy,gpus,batch_per_device,k,s/step // ddp,4,8,2,1", "--column k=grad_accum"),
        (f"{HEAD} // single,1,2.469 // ddp,4,640", "--decimal"),
        (f"Minutes, or hours // {HEAD} // ddp,2,48", r"'epoch_time=epoch_time \(h\)'"),
        ("In thousands // strategy,img/s // single,4", "may be scaled"),
        ("strategy,1 GPU,2 GPUs // ddp,90,48", "--column cells=epoch_time"),
        (markdown(HEAD, "ddp<br>fsdp,2,48<br>50"), "several lines"),
        (markdown(HEAD, "ddp,2,1,48"), "more cells than the header"),
        (f"{HEAD} // ddp,8192,4", "--devices-per-node"),
    ],
)
def test_what_cannot_be_told_is_refused(table, message):
    with pytest.raises(InputError, match=message):
        cases(table)


@pytest.mark.parametrize(
    ("column", "cell", "status"),
    [
        ("status", "RUNNING", "skipped"),
        ("status", "preempted", "crashed"),
        ("State", "OUT_OF_MEMORY", "oom"),
        ("status", "not completed", "crashed"),
        ("success", "0", "crashed"),
        ("oom", "True", "oom"),
        ("ExitCode", "0:9", "crashed"),
    ],
)
def test_a_run_that_did_not_succeed_has_no_time(column, cell, status):
    assert cases(f"{HEAD},{column} // ddp,2,9,{cell}") == {"ddp 1x2": status}


@pytest.mark.parametrize(("other", "seconds"), [("1.234,5", 3125), ("0.5", 3.125), ("", 3.125)])
def test_another_column_settles_the_decimal_mark(other, seconds):
    assert cases(f"strategy\tepoch_time\tcost // ddp\t3.125\t{other}") == {"ddp 1x1": seconds}


def test_merged_cells_and_sizes_in_words():
    table = "model,strategy,gpus,s/epoch // a,ddp,8 (2 nodes),9 // ,,2 nodes x 8 GPUs,5"
    assert cases(table) == {"a ddp 2x4": 9, "a ddp 2x8": 5}


def test_accumulation_is_part_of_the_global_batch():
    head = "strategy,gpus,micro_batch,accumulate_grad_batches,s/step"
    rows = reported(f"{head} // single,1,8,4,1.2 // ddp,4,8,1,0.4")
    assert [(row["global_batch"], round(row["speedup"], 6)) for row in rows] == [(32, 1), (32, 3)]


def test_devices_that_split_a_model_share_a_batch():
    rows = reported("strategy,gpus,TP,micro_batch,s/step // megatron,2,2,8,1 // megatron,8,2,8,1")
    assert [(row["global_batch"], row["speedup"]) for row in rows] == [(8, 1), (32, 4)]


def test_a_lower_bound_is_no_time():
    assert cases(f"{HEAD} // ddp,2,>600") == {"ddp 1x2": "timeout"}


def test_runs_that_differ_only_in_accumulation_are_no_repeats():
    table = "strategy,batch_per_device,grad_accum,s/step // single,8,4,1.2 // single,32,1,1"
    assert sorted(cases(table).values()) == [1, 1.2]


def test_rates_in_cells_and_of_tokens():
    rows = reported("strategy,gpus,throughput // single,1,800 tok/s // ddp,2,0.7k tokens/s/GPU")
    assert [row["tokens_per_second"] for row in rows] == pytest.approx([800, 1400])
    assert [row["samples_per_second"] for row in rows] == [None, None]
    assert rows[1]["speedup"] == pytest.approx(1.75)


def test_repeats_give_an_interval_and_one_that_failed_is_named():
    times = "single,1,90 // single,1,92 // ddp,2,48 // ddp,2,OOM // ddp,2,50"
    _, row = reported(f"{HEAD} // {times}")
    assert row["repeat_epoch_seconds"] == [48, 50]
    assert row["speedup_interval"][0] < 91 / 49 < row["speedup_interval"][1]
    assert "OOM" in row["remarks"][0]


def test_repeats_of_epochs():
    (row,) = reported("run,epoch,time // 1,1,12 // 2,1,14 // 1,2,10 // 2,2,10")
    assert (row["epochs"], row["repeat_epoch_seconds"], row["total_seconds"]) == (2, [11, 12], 23)


def test_files_are_one_piece_of_work_only_if_something_says_so():
    for name, row in {"a": "ddp,2,48", "ddp_2gpu": "ddp,2,48", "single": "single,1,90"}.items():
        Path(f"{name}.csv").write_text(f"{HEAD}\n{row}")

    def speedups(*arguments):
        cli("import", "single.csv", *arguments, "--name=run")
        return [row["speedup"] for row in json.loads(cli("report", "run", "--format=json").stdout)]

    with pytest.raises(InputError, match=r"--model.*--column file=model"):
        speedups("a.csv")
    assert speedups("a.csv", "--column=file=model") == [1, 1]
    assert speedups("a.csv", "--model=m") == speedups("ddp_2gpu.csv") == [1, 90 / 48]


def written(draw, truth):
    """One of the many ways to write these times down."""
    unit, factor = draw.choice([("s", 1), ("ms", 1000), ("min", 1 / 60)])
    place = draw.choice(["title", "cell", "above", "below"])
    delimiter = draw.choice(";\t|")
    mark = draw.choice(".,")

    def cell(seconds):
        figure = f"{seconds * factor:.2f}".replace(".", mark)
        figure += draw.choice(["", f" ± 0{mark}1"]) + f" {unit}" * (place == "cell")
        return figure + draw.choice(["", "", "¹", " [2]", "†"])

    title = draw.choice(["epoch_time", "Time per epoch"]) + f" ({unit})" * (place == "title")
    strategies, counts = (list(dict.fromkeys(part)) for part in zip(*truth, strict=True))
    if draw.random() < 0.4:
        rows = [["strategy", *(f"{title}, {count} GPUs" for count in counts)]]
        rows += [[name, *(cell(truth[name, count]) for count in counts)] for name in strategies]
    else:
        size = draw.choice(["{}", "{} GPUs", "1x{}"])
        rows = [[name, size.format(n), cell(time), f"{n}x"] for (name, n), time in truth.items()]
        draw.shuffle(rows)
        order = draw.sample(range(4), 4)
        rows = [[row[i] for i in order] for row in [["Strategy", "GPUs", title, "Speedup"], *rows]]
    lines = [delimiter.join(row) for row in rows]
    if delimiter == "|":
        lines.insert(1, "|".join("-" * len(rows[0])).replace("-", "---"))
    caption = f"All times are in {unit}."
    return "\n".join(
        [*[caption, ""] * (place == "above"), *lines, "", caption * (place == "below")]
    )


@pytest.mark.parametrize("seed", range(150))
def test_any_way_of_writing_a_table_gives_its_times(seed):
    draw = random.Random(seed)
    sizes = draw.sample([1, 2, 4, 8], draw.randint(2, 4))
    truth = {(name, n): 6 * draw.randint(1, 500) for name in ("ddp", "fsdp") for n in sizes}
    expected = {f"{name} 1x{n}": seconds for (name, n), seconds in truth.items()}
    assert cases(written(draw, truth)) == pytest.approx(expected)


@pytest.mark.parametrize("seed", range(60))
def test_an_unknown_column_of_words_never_pools_two_groups(seed):
    draw = random.Random(seed)
    title, first, second = ("".join(draw.choices("bcdfgklmnpqrvwz", k=6)) for _ in range(3))
    rows = [f"ddp,{2**n},{90 - n},{first if n < 2 else second}" for n in range(4)]
    table = "\n".join([f"{HEAD},{title}", *draw.sample(rows, 4)])
    with pytest.raises(InputError) as refusal:
        cases(table)
    option = shlex.split(re.search(r"--column (\S+)", str(refusal.value))[1])[0]
    assert {name.split()[0] for name in cases(table, option)} == {first, second}


@pytest.mark.parametrize("seed", range(10))
def test_a_damaged_table_is_read_or_refused_with_a_message(seed):
    draw = random.Random(seed)
    pieces = [*',;|\n\t"#*()±x-:0 ', "<br>", "GPUs", "ms/step", "2x2", HEAD, "\n\n", "¹"]
    for _ in range(40):
        text = list(written(draw, {("ddp", 1): 60, ("ddp", 2): 36}))
        for _ in range(draw.randint(1, 4)):
            start = draw.randrange(len(text))
            text[start : start + draw.randint(0, 5)] = [draw.choice(pieces)]
        try:
            found = cases("".join(text))
        except InputError:
            continue
        assert all(isinstance(time, str) or time > 0 for time in found.values())
