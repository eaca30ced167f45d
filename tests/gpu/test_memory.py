"""What a case reports of a GPU's memory, and what happens when that runs out."""

import pytest
from support.user_files import write_model
from support.written import record_of

from epochbench.errors import CaseFailure
from epochbench.results.result import Run

pytestmark = pytest.mark.gpu

GIB = 2**30
WIDE = """
    def network():
        middle = [nn.Linear(1024, 1024) for _ in range(12)]
        return nn.Sequential(nn.Linear(16, 1024), *middle, nn.Linear(1024, 4))
"""
TAKE_A_GIB = "torch.empty(2**28, device='cuda')"


def test_running_out_of_gpu_memory(cuda, tmp_path):
    greedy = "def hook(step): torch.empty(2**40, device='cuda')"
    with pytest.raises(CaseFailure, match=r"oom: rank 0 .*CUDA out of memory"):
        cuda.train(write_model(tmp_path, "net", greedy), "single")


@pytest.mark.parametrize(
    "when",
    [
        f"def network(build=network): {TAKE_A_GIB}; return build()",
        f"def hook(step): step == 1 and {TAKE_A_GIB}",
        f"def hook(step): step == 9 and {TAKE_A_GIB}",
    ],
    ids=["set-up", "first step", "timed epoch"],
)
def test_the_peak_counts_every_phase(cuda, tmp_path, when):
    result = cuda.train(write_model(tmp_path, "net", when), "single", epochs=1)
    assert GIB <= result.peak_memory_bytes < 1.2 * GIB


def test_the_peak_leaves_out_the_tuning_of_convolutions_and_nothing_before_it(cuda, tmp_path):
    extra = f"""
        def network():
            torch.empty(2**26, device="cuda")
            return nn.Sequential(nn.Unflatten(1, (1, 16)), nn.Conv1d(1, 4, 16), nn.Flatten())
        def hook(step): torch.backends.cudnn.benchmark and {TAKE_A_GIB}
    """
    result = cuda.train(write_model(tmp_path, "net", extra), "single", epochs=1)
    assert GIB / 4 <= result.peak_memory_bytes < GIB / 2


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3_offload"])
def test_a_case_fits_in_what_it_reports(cuda, topology, tmp_path, strategy):
    model = write_model(tmp_path, "net", WIDE, "optimizer=lambda w: torch.optim.SGD(w, lr=0.01)")

    def run(limit):  # without the check, which is held to no limit
        runner = cuda.runner(model, strategy, topology, epochs=1, steps=1, memory_limit=limit)
        return Run.of_ranks(runner._timed_run(1, 1, audits=False))

    peak = max(run(None).rank_peak_memory_bytes)
    assert max(run(peak).rank_peak_memory_bytes) <= peak
    with pytest.raises(CaseFailure, match="oom"):
        run(peak // 3)


def test_headroom_counts_reserved_memory_and_the_context(cuda, card, tmp_path):
    """The first tensor's block is kept, and is too small for the second."""
    grows = "def hook(step): step in (6, 8) and torch.empty(step * 2**25, device='cuda')"
    model = write_model(tmp_path, "net", grows)
    whole = cuda.train(model, "single", epochs=1)
    assert GIB <= record_of(whole).peak_allocated_bytes < 1.75 * GIB <= whole.peak_memory_bytes
    assert 0 < whole.memory_headroom_bytes < card.memory_bytes - 1.75 * GIB - 2**27

    limited = cuda.train(model, "single", epochs=1, memory_limit=2 * GIB)
    assert limited.memory_headroom_bytes == 2 * GIB - limited.peak_memory_bytes


def test_the_largest_batch_under_a_limit(cuda, tmp_path):
    """Each sample takes 16 MiB, so 2 GiB hold 128 of them, less cuBLAS's workspace."""
    greedy = """
        def loss(model, batch):
            held = [torch.empty(2**22, device="cuda") for _ in batch[0]]
            return cross_entropy(model(batch[0]), batch[1])
    """
    model = write_model(tmp_path, "net", greedy)
    result = cuda.train(model, "single", batch="max", memory_limit=2 * GIB)
    assert 100 <= result.case.batch <= 128
