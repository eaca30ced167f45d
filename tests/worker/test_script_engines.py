"""--script on a real script of each kind."""

import pytest
from support.scripts import ENGINES, STEPS, alone, on_two

from epochbench.errors import CaseFailure


@pytest.mark.parametrize(("command", "engine"), ENGINES.items())
@pytest.mark.slow
def test_it_is_timed_and_verified(rig, command, engine):
    baseline = alone(rig, command)
    result = on_two(rig, command, baseline)
    found, seen = result.verification, result.script
    assert (found.verdict, seen.engine, result.remarks) == ("verified", engine, ()), found
    assert {"replay", "data", "gradient audit", "schedule"} <= set(found.checks)
    assert ("replicas" in found.checks) == (command != "with_deepspeed.py 3")
    assert ("updates" in found.checks) == (engine != "DeepSpeed")
    assert result.flops_per_sample.value > 0
    assert (baseline.script.global_batch, seen.global_batch) == (16, 32)
    assert (result.samples_per_epoch, seen.batch_mode) == (32 * STEPS, "per-device")
    assert result.starting_loss == pytest.approx(baseline.starting_loss, rel=0.5)
    assert result.epochs[0].tokens == (32 * 12 * STEPS if "trainer" in command else None)
    pauses = bool(seen.evaluation_seconds), bool(seen.checkpoint_seconds)
    assert pauses == ("Trainer" in engine,) * 2


@pytest.mark.slow
def test_the_second_optimizer_is_audited_too(rig):
    with pytest.raises(CaseFailure, match=r"wrong: at step 4, .*gradients are not synchronised"):
        on_two(rig, "gan.py forgets_the_generator")


@pytest.mark.parametrize("command", ["with_trainer.py {out} stream", "with_deepspeed.py 3 strong"])
@pytest.mark.slow
def test_an_engines_own_way_to_split_a_step_is_replayed(rig, command):
    found = on_two(rig, command).verification
    assert (found.verdict, "replay" in found.checks) == ("verified", True), found


@pytest.mark.slow
def test_a_mistake_under_deepspeed_is_wrong(rig):
    with pytest.raises(CaseFailure, match=r"wrong: its gradients are 0.5 times those at 1x1"):
        on_two(rig, "with_deepspeed.py 2 divided")
