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
    assert found.checks == ("data", "gradient audit", "counters", "replicas")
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
