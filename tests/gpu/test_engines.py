"""Every strategy makes the baseline's updates on GPUs."""

import pytest
from support.machine import needs_real
from support.rig import losses
from support.user_files import write_model, write_strategy

from epochbench import locations
from epochbench.errors import CaseFailure
from epochbench.plan.source import names_in

pytestmark = pytest.mark.gpu

STRATEGIES = sorted(set(names_in(locations.STRATEGIES)) - {"single"})
# An engine owns the weights' memory, and cuDNN wants to move an LSTM's.
LSTM = """
    class network(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 16, batch_first=True)
            self.head = nn.Sequential(nn.Linear(64, 4))

        def forward(self, x):
            assert x.is_cuda
            return self.head(self.lstm(x.view(-1, 4, 4))[0].flatten(1))
"""


@pytest.fixture(scope="module")
def lstm(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "lstm", LSTM, "clip_norm=0.5")


@pytest.fixture(scope="module")
def baseline(cuda, lstm):
    return cuda.train(lstm, "single")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_follows_the_baselines_losses(cuda, topology, lstm, baseline, strategy):
    result = cuda.train(lstm, strategy, topology)
    assert result.verification.verdict == "verified"
    assert losses(result) == pytest.approx(losses(baseline), rel=1e-3)


@pytest.mark.parametrize("strategy", ["dataparallel", "ddp", "fsdp", "deepspeed_zero2"])
@pytest.mark.slow
def test_accumulation_and_checkpointing_change_no_update(cuda, topology, lstm, baseline, strategy):
    result = cuda.train(lstm, strategy, topology, grad_accum=2, activation_checkpointing=True)
    assert result.verification.verdict == "verified"
    assert losses(result) == pytest.approx(losses(baseline), rel=1e-3)


@pytest.mark.usefixtures("two_gpus")
def test_a_strategy_that_does_not_synchronise_is_wrong(cuda, tmp_path):
    body = "def micro_step(self, *, last): return self.fabric.no_backward_sync(self.model)"
    with pytest.raises(CaseFailure, match=r"wrong: .*gradients are not synchronised"):
        cuda.train(write_model(tmp_path, "net"), write_strategy(tmp_path, "silent", body))


@pytest.mark.usefixtures("two_gpus")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3"])
def test_a_rank_takes_no_memory_on_another_ranks_gpu(cuda, tmp_path, strategy):
    other = "1 - torch.cuda.current_device()"
    own = f"def hook(step): assert not torch._C._cuda_hasPrimaryContext({other})"
    result = cuda.train(write_model(tmp_path, "net", own), strategy, epochs=1)
    assert result.verification.verdict == "verified"


def test_dropout_follows_the_seed_and_differs_between_ranks(cuda, topology, tmp_path):
    extra = """
        def network(): return nn.Sequential(nn.Linear(16, 32), nn.Dropout(), nn.Linear(32, 4))
        def hook(step):
            drawn = [torch.empty(4, device="cuda") for _ in range(WORLD)]
            torch.distributed.all_gather(drawn, torch.rand(4, device="cuda"))
            assert len(torch.stack(drawn).unique(dim=0)) == WORLD
    """
    model = write_model(tmp_path, "net", extra)
    first, second = (cuda.train(model, "ddp", topology, epochs=1) for _ in range(2))
    assert first.verification.verdict == "verified"
    assert losses(first) == pytest.approx(losses(second), rel=1e-5)


@needs_real("cuDNN")
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3"])
def test_convolutions_round_alike_in_the_check(cuda, topology, strategy):
    assert cuda.train("siamese_resnet", strategy, topology).verification.verdict == "verified"
