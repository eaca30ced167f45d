"""The clock, cuDNN's tuning, traces, sensors and FLOPs on a GPU."""

import pytest
from support.machine import needs_real
from support.user_files import write_model

from epochbench.plan.profiler import Profiler

pytestmark = pytest.mark.gpu

CONVOLUTIONAL = """
def network(): return nn.Sequential(nn.Unflatten(1, (1, 16)), nn.Conv1d(1, 4, 16), nn.Flatten())
"""


def test_the_clock_waits_for_the_gpu(cuda, tmp_path):
    """No GPU runs at 4 GHz, so spinning for 3 * 10**8 cycles takes at least 75 ms."""
    model = write_model(tmp_path, "net", "def hook(step): torch.cuda._sleep(3 * 10**8)")
    result = cuda.train(model, "single", epochs=1)
    assert result.step_seconds > 0.075
    assert result.epoch_seconds > 8 * 0.075


@pytest.mark.parametrize("dataset", ["TensorDataset(inputs, targets)", "[*zip(inputs, targets)]"])
def test_the_harness_never_waits_for_the_gpu_inside_an_epoch(cuda, tmp_path, dataset):
    """Steps 6 to 13 are the first epoch, and in this mode torch raises at any wait."""
    strict = f"""
        def dataset(): return {dataset}
        def hook(step): torch.cuda.set_sync_debug_mode(2 * (6 <= step < 13))
    """
    result = cuda.train(write_model(tmp_path, "net", strict), "single")
    assert result.final_loss < result.starting_loss


@pytest.mark.parametrize("own_setting", ["", "torch.backends.cudnn.benchmark = True\n"])
def test_cudnn_tunes_in_the_first_step_and_never_in_an_epoch_or_the_check(
    cuda, topology, tmp_path, own_setting
):
    watch = (
        "def loss(model, batch):\n"
        "    is_timed_run = '/rank' in os.readlink('/proc/self/fd/1')\n"
        "    assert torch.backends.cudnn.benchmark == (is_timed_run and steps == 1)\n"
        "    return cross_entropy(model(batch[0]), batch[1])"
    )
    model = write_model(tmp_path, "net", CONVOLUTIONAL + own_setting + watch)
    result = cuda.train(model, "ddp", topology, epochs=1)
    assert (result.verification.verdict, result.remarks) == ("verified", ())


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize(("extra", "remarks"), [(CONVOLUTIONAL, 1), ("", 0)], ids=["conv", "mlp"])
def test_dataparallel_says_that_its_convolutions_are_untuned(cuda, tmp_path, extra, remarks):
    result = cuda.train(write_model(tmp_path, "net", extra), "dataparallel", epochs=1)
    assert ["cuDNN is not tuned" in remark for remark in result.remarks] == [True] * remarks


@needs_real("CUPTI")
def test_the_trace_has_kernels(cuda, topology):
    profile = cuda.runner("siamese_resnet", "ddp", topology).profile(Profiler(trace=True))
    assert (profile.error, profile.unavailable) == (None, None)
    assert profile.breakdown.device == "cuda"
    assert 0 < profile.breakdown.computation_fraction <= 1


def test_a_profile_logs_the_gpus_memory(cuda, topology, tmp_path):
    runner = cuda.runner(write_model(tmp_path, "net"), "ddp", topology)
    profile = runner.profile(Profiler(trace=True, memory_debug=True))
    assert profile.error is None
    assert "allocated on the GPU" in (profile.folder / "memory_rank0.log").read_text()
    assert "self_device_time_us" in (profile.folder / "profiler_summary.csv").read_text()


def test_nvml_finds_the_card_that_trained(cuda, card, tmp_path):
    result = cuda.train(write_model(tmp_path, "net"), "single", epochs=1)
    (sensor,) = [sensor for sensor in result.runs[0].sensors if sensor.kind == "gpu"]
    assert sensor.id == card.uuid
    assert 5 < sensor.mean_power_watts < 1500


@needs_real("utilisation")
def test_nvml_sees_a_busy_card_and_no_other_process(cuda, tmp_path):
    busy = write_model(tmp_path, "net", "def hook(step): torch.cuda._sleep(5 * 10**8)")
    result = cuda.train(busy, "single")
    (sensor,) = [sensor for sensor in result.runs[0].sensors if sensor.kind == "gpu"]
    assert sensor.utilisation_percent > 50
    assert result.disturbances == []


def test_an_lstm_has_the_cpus_flops(cuda):
    lstm, head = 28 * 4 * 64 * (28 + 64), 64 * 32 + 32 * 10  # multiply-adds
    first_inputs = 28 * 4 * 64 * 28 + 4 * 64 * 64  # only cuDNN's count has their gradient
    flops = cuda.runner("mnist_rnn", "single").count_flops().value
    assert flops in (6 * (lstm + head), 6 * (lstm + head) - 2 * first_inputs)
