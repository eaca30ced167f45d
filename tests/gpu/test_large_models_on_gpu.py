"""Meta models, tensor parallelism and bf16-native on CUDA."""

import pytest
from support.rig import losses

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("two_gpus")]

SHORT = {"epochs": 1, "steps": 3}


@pytest.fixture(scope="module")
def alone(cuda):
    return cuda.train("causal_lm", "single", **SHORT)


@pytest.mark.parametrize("strategy", ["tp", "fsdp_tp", "deepspeed_zero3"])
def test_a_decoder_from_the_meta_device_trains_as_on_one_gpu(cuda, alone, strategy):
    result = cuda.train("causal_lm", strategy, **SHORT)
    assert result.verification.verdict == "verified"
    assert losses(result) == pytest.approx(losses(alone), rel=1e-3)


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed_zero2"])
@pytest.mark.slow
def test_an_engines_own_bf16(cuda, alone, strategy):
    result = cuda.train("causal_lm", strategy, precision="bf16-native", **SHORT)
    assert result.verification.verdict == "verified"
    assert losses(result) == pytest.approx(losses(alone), rel=0.02)


@pytest.mark.parametrize(("strategy", "lora"), [("fsdp", 4), ("deepspeed_zero3", None)])
@pytest.mark.slow
def test_weights_in_bf16_with_and_without_adapters(cuda, strategy, lora):
    settings = {"precision": "bf16-true", "lora": lora, "seq_len": 16, "padded": True, **SHORT}
    assert cuda.train("causal_lm", strategy, **settings).verification.verdict == "verified"
