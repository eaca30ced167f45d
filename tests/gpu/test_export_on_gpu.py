"""The exports that the libraries take only on GPUs."""

import pytest
from support.exported import train_from_export

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.usefixtures("two_gpus")]


@pytest.mark.parametrize(
    ("target", "strategy", "precision", "engine"),
    [
        ("trainer", "fsdp", "fp32", "FSDP2"),
        ("trainer", "deepspeed_zero2", "bf16-native", "DeepSpeed"),
        ("accelerate", "fsdp", "fp32", "FSDP2"),
        ("accelerate", "deepspeed_zero3", "fp32", "DeepSpeed"),
        ("lightning", "deepspeed_zero2", "fp32", "DeepSpeed"),
        ("deepspeed", "deepspeed_zero1", "bf16", "DeepSpeed"),
    ],
)
def test_it_is_verified_at_the_same_global_batch(
    cuda, tmp_path, target, strategy, precision, engine
):
    result = train_from_export(cuda, tmp_path, target, strategy, precision=precision)
    assert engine in result.script.engine
    assert result.script.precision.startswith(precision[:4])
