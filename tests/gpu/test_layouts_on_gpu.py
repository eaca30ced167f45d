"""Context, pipeline and expert parallelism on CUDA, over NCCL's all-to-all, send and receive."""

import pytest
from support.decoders import assert_trains_as_one_process, write_decoder

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("two_gpus")]

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "strategy", ["pp", *(pytest.param(name, marks=slow) for name in ("cp", "fsdp_cp", "fsdp_pp"))]
)
def test_a_decoder_trains_as_on_one_gpu(cuda, tmp_path, strategy):
    settings = {"grad_accum": 2, "batch_mode": "global", "steps": 2}
    assert_trains_as_one_process(cuda, write_decoder(tmp_path), strategy, **settings)


@slow
def test_experts_train_as_on_one_gpu(cuda, tmp_path):
    model = write_decoder(tmp_path, "mixtral", num_local_experts=4)
    assert_trains_as_one_process(cuda, model, "ep", batch_mode="global", steps=2)
