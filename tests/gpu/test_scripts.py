"""--script, with the ranks on GPUs."""

import re

import pytest
from support.scripts import ENGINES, alone, line_of, on_two

from epochbench.errors import CaseFailure

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("two_gpus")]


@pytest.mark.parametrize(
    "command", ["with_fsdp2.py", "with_deepspeed.py 3", "with_trainer.py {out}"]
)
def test_a_script_is_timed_and_verified(cuda, command):
    result = on_two(cuda, command)
    assert (result.verification.verdict, result.script.engine) == ("verified", ENGINES[command])


def test_the_plain_one_gets_its_memory_its_remark_and_its_verdicts(cuda):
    baseline = alone(cuda, "plain.py")
    result = on_two(cuda, "plain.py logs scaler clip pauses", baseline)
    assert (result.verification.verdict, result.peak_memory_bytes > 0) == ("verified", True)
    assert result.remarks[0].startswith(f"{line_of('the log')}: this waits for the device")
    assert result.epoch_seconds < 1 < result.script.evaluation_seconds
    with pytest.raises(CaseFailure, match="not synchronised"):
        on_two(cuda, "plain.py bypassed", baseline)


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
    "command", ["objectives.py fp16 clip batch_norm", "with_deepspeed.py 2 fp16"]
)
def test_fp16_is_replayed(cuda, command):
    found = on_two(cuda, command).verification
    assert (found.verdict, "replay" in found.checks) == ("verified", True), found


def test_a_script_that_takes_every_gpu_is_shown_only_its_own(cuda):
    result = on_two(cuda, "with_fabric.py all_gpus")
    assert result.verification.verdict == "verified"
    assert "CUDA_VISIBLE_DEVICES" in result.remarks[-1]
