"""The parts of a step, and the findings. `make perf ARGS=slowdowns` measures their figures."""

import math
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.machine import ROOT
from support.user_files import write_model

from epochbench.results.case_record import CaseRecord
from epochbench.results.result import NoBaseline
from epochbench.worker.split import stacks
from epochbench.worker.split.sampler import Sampler

SLOW = ROOT / "perf/slow_script.py"
STEPS = 20
LOOP = """
import gc, time, torch, weakref
from torch import nn
from torch.nn.functional import cross_entropy
model, frozen = nn.Linear(256, 256), torch.randn(256, 256)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
class Teacher(nn.Module):
    def forward(self, rows):
        for _ in range(40):
            rows = (rows @ frozen).tanh()
        return rows
rows, step = torch.randn(256, 256), 0
while step := step + 1:
    outputs = model(rows)
    {before_backward}
    outputs.square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    {after_step}
"""
LATE_IN_TURN = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed(dist.get_rank())
while True:
    time.sleep(0.1 * (dist.get_rank() == 0))
    dist.barrier()
    time.sleep(0.1 * (dist.get_rank() == 1))
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def record_of(result):
    return CaseRecord.of(result, NoBaseline(reason="none"))


def places(record, path):
    """Each finding that has a line: its cause, that line's text, and its ranks."""
    lines = Path(path).read_text().splitlines()
    named = [found for found in record.slowdowns if found.line]
    assert all(found.line.file == Path(path).name for found in named)
    return [(found.cause, lines[found.line.number - 1].strip(), found.ranks) for found in named]


def run_slow(rig, habits, steps=STEPS):
    return record_of(rig.script(f"{SLOW} {habits}", "1x2", steps=steps).train())


def run_loop(rig, folder, before_backward="", after_step=""):
    path = folder / "slow_script.py"
    path.write_text(LOOP.format(before_backward=before_backward, after_step=after_step))
    record = record_of(rig.script(str(path), "1x1", steps=STEPS).train())
    return record, places(record, path)


def test_the_late_rank_is_blamed_and_the_other_one_waits(rig):
    record = run_slow(rig, "upload loader short")
    assert sorted(places(record, SLOW)) == [
        ("data", "time.sleep(0.001)  # loader", ()),
        ("own code", "time.sleep(0.2)  # upload", (1,)),
    ]
    waiting, late = record.step_split
    assert late.own_code > 0.2 / STEPS > waiting.own_code
    assert waiting.waiting > late.own_code / 4
    assert min(waiting.data, late.data) > 0.01
    assert waiting.communication == late.communication > 0
    longest = max(waiting.seconds, late.seconds)
    assert longest == pytest.approx(record.epoch_seconds / STEPS, rel=0.1)
    assert not any("waited for data" in remark for remark in record.remarks)


def test_a_line_is_named_in_a_folder_whose_name_is_not_utf8():
    code = compile("import inspect; frame = inspect.currentframe()", "/caf\udce9/train.py", "exec")
    exec(code, names := {})
    assert stacks.line_of(names["frame"]) == ("/caf\\udce9/train.py", 1)


def test_a_clean_script_has_no_line_blamed(rig):
    assert places(run_slow(rig, ""), SLOW) == []


def test_ranks_that_take_turns_to_be_late_make_a_barrier_costly(rig, tmp_path):
    path = tmp_path / "slow_script.py"
    path.write_text(LATE_IN_TURN)
    record = record_of(rig.script(str(path), "1x2", steps=8).train())
    assert ("barrier", "dist.barrier()", ()) in places(record, path)
    assert all(split.waiting > split.communication for split in record.step_split)


def test_an_all_reduce_on_every_micro_batch_is_found(rig):
    record = run_slow(rig, "all-reduce accumulate short", steps=5)
    assert "early all-reduce" in [found.cause for found in record.slowdowns]


@pytest.mark.parametrize(
    ("where", "code", "cause"),
    [
        ("before_backward", "time.sleep(0.03)", "own code"),
        ("before_backward", "[outputs.sort() for _ in range(8)]", "own code"),
        ("after_step", "[model.weight.sort() for _ in range(8)]", "own code"),
        ("after_step", "sum(range(2_000_000))", "own code"),  # it holds the GIL
        (
            "after_step",
            "for _ in range(150): sum(range(10_000)), open('/dev/null').close()",
            "own code",
        ),
        ("after_step", "step == 12 and time.sleep(0.3)", "own code"),
        ("after_step", "step % 10 or gc.unfreeze() or gc.collect()", "garbage collection"),
    ],
)
def test_a_slow_line_is_named(rig, tmp_path, where, code, cause):
    record, found = run_loop(rig, tmp_path, **{where: code})
    assert found[0] == (cause, code, ())
    assert record.step_split[0].own_code >= record.slowdowns[0].share * record.step_split[0].seconds


@pytest.mark.parametrize(
    ("where", "code"),
    [
        ("before_backward", "for _ in range(20): outputs = (outputs @ frozen).tanh()"),
        ("before_backward", "outputs = outputs - Teacher()(rows)"),
        ("after_step", "rows = Teacher()(rows)"),
    ],
)
def test_a_costly_loss_or_teacher_is_a_forward_pass(rig, tmp_path, where, code):
    record, found = run_loop(rig, tmp_path, **{where: code})
    assert found == []
    assert record.step_split[0].forward > record.step_split[0].own_code


def test_a_script_may_print_a_tensor_in_every_step(rig, tmp_path):
    """Printing holds a guard of torch's in a frame, which the watching must not keep alive."""
    code = "gc.disable(); x = rows[0, :2]; print(x); ref = weakref.ref(x); del x; assert not ref()"
    record, _ = run_loop(rig, tmp_path, after_step=code)
    assert record.flops_per_second > 0


def test_a_process_that_is_stopped_for_a_while_has_no_line_charged_for_that(rig, tmp_path):
    stop = "f'kill -STOP {os.getpid()}; sleep 0.5; kill -CONT {os.getpid()}'"
    code = f"import os; step == 12 and os.system({stop})"
    record, _ = run_loop(rig, tmp_path, "outputs = outputs - Teacher()(rows)", code)
    assert record.epoch_seconds > 0.5
    assert all(found.share * record.epoch_seconds < 0.25 for found in record.slowdowns)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3"])
def test_a_workload_gets_the_same(rig, tmp_path, strategy):
    path = write_model(tmp_path, "net", "def hook(step):\n    time.sleep(0.04 * RANK)")
    record = record_of(rig.train(path, strategy, epochs=1))
    assert places(record, path) == [("own code", "time.sleep(0.04 * RANK)", (1,))]
    waiting, late = record.step_split
    assert min(waiting.waiting, late.own_code) > late.waiting


def test_a_long_run_is_sampled_ever_less_often_and_not_at_all_once_the_marks_are_full():
    timeline, waits = SimpleNamespace(is_full=False, is_open=False), []

    def wait(timeout):
        waits.append(timeout)
        timeline.is_full = sum(waits) > 600
        return False

    Sampler(timeline)._run(threading.get_ident(), SimpleNamespace(acquire=wait))
    assert sum(waits[:200]) == pytest.approx(2, rel=0.1)
    assert len(waits) == pytest.approx(200 * (1 + math.log(600 / 2)), rel=0.05)
