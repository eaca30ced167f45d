"""--script, with the ranks on GPUs."""

import re

import pytest
from support.marks import slow
from support.scripts import ENGINES, alone, line_of, on_two

from epochbench.errors import CaseFailure

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("two_gpus")]


@pytest.mark.parametrize(
    "command", ["with_fsdp2.py", slow("with_deepspeed.py 3"), slow("with_trainer.py {out}")]
)
def test_a_script_is_timed_and_verified(cuda, command):
    result = on_two(cuda, command)
    assert (result.verification.verdict, result.script.engine) == ("verified", ENGINES[command])


def test_the_plain_one_gets_its_memory_its_remark_and_its_verdicts(cuda):
    baseline = alone(cuda, "plain.py")
    result = on_two(cuda, "plain.py logs scaler clip pauses", baseline)
    assert (result.verification.verdict, result.peak_memory_bytes > 0) == ("verified", True)
    assert result.remarks[0].startswith(f"{line_of('the log')}: this line waits for the GPU")
    assert result.epoch_seconds < 1 < result.script.evaluation_seconds
    with pytest.raises(CaseFailure, match="not synchronised"):
        on_two(cuda, "plain.py bypassed", baseline)


@pytest.mark.slow
def test_a_script_keeps_the_users_files(project, belongings):
    own = belongings(project)
    before = own.state()
    run = project.bench(*own.options, "--device=cuda", "--topology=1x2")
    assert re.search(r"script +1x2 .* verified", run.stdout)
    own.require_intact(before)


def test_a_script_that_stays_on_the_cpu_is_refused(cuda, tmp_path):
    code = "w = torch.ones(1, requires_grad=True); w.sum().backward(); torch.optim.SGD([w]).step()"
    (tmp_path / "own.py").write_text(f"import torch; {code}")
    with pytest.raises(CaseFailure, match="trains on cpu, and this rank's device is cuda:0"):
        cuda.script(str(tmp_path / "own.py"), "1x1").train()


@pytest.mark.parametrize(
    "command", ["objectives.py fp16 clip batch_norm", slow("with_deepspeed.py 2 fp16")]
)
def test_fp16_is_replayed(cuda, command):
    found = on_two(cuda, command).verification
    assert (found.verdict, "replay" in found.checks) == ("verified", True), found


@pytest.mark.slow
def test_a_script_that_takes_every_gpu_is_shown_only_its_own(cuda):
    result = on_two(cuda, "with_fabric.py all_gpus")
    assert result.verification.verdict == "verified"
    assert "CUDA_VISIBLE_DEVICES" in result.remarks[-1]


WAITS = """
import time, torch
model = torch.nn.Linear(4, 1, device="cuda")
optimizer = torch.optim.SGD(model.parameters(), 0.1)
rows = torch.randn(8, 4, device="cuda")
while True:
    loss = model(rows).square().mean()
    torch.cuda._sleep(100_000_000)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    {wait}
    time.sleep(0.02)
"""


@pytest.mark.parametrize(("wait", "first"), [("loss.item()", [12]), ("", [])])
def test_the_hosts_work_costs_nothing_unless_it_follows_a_wait(cuda, tmp_path, wait, first):
    (tmp_path / "own.py").write_text(WAITS.format(wait=wait))
    found = cuda.script(str(tmp_path / "own.py"), "1x1", steps=20).train().runs[0].slowdowns
    assert [(s.cause, s.line.number) for s in found[:1]] == [
        ("wait for the device", line) for line in first
    ]
