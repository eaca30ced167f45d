"""Each target's real library takes the export, and trains from it. The GPU tests have more."""

import pytest
from support.exported import train_from_export

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "strategy", "engine"),
    [
        ("trainer", "ddp", "transformers' Trainer with DDP"),
        ("accelerate", "ddp", "Accelerate with DDP"),
        ("deepspeed", "deepspeed_zero2", "DeepSpeed"),
        ("lightning", "fsdp", "Lightning's Trainer with FSDP2"),
        ("fabric", "ddp", "Fabric with DDP"),
    ],
)
def test_it_is_verified_at_the_same_global_batch(rig, tmp_path, target, strategy, engine):
    checkpoints = target == "trainer"
    result = train_from_export(
        rig, tmp_path, target, strategy, activation_checkpointing=checkpoints
    )
    assert result.script.engine == engine
