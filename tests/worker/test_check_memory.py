"""The check keeps within the host's memory, and its verdict says what that cost."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.memory_cgroup import memory_cgroup
from support.user_files import write_model, write_strategy
from support.user_workloads import TOO_LARGE, TOO_LARGE_FIELDS
from torch import optim

from epochbench.engines.building.optimizers import is_elementwise
from epochbench.errors import CaseFailure
from epochbench.worker.verify.replay.snapshot import Snapshot

NO_BLOCKS = "blocks=lambda network: [], "

# In the check alone, and in a way that no estimate could foresee.
HOARDS = """
def hook(step, hoard=[]):
    while WORLD == 1:
        hoard.append(torch.ones(2**20))
"""


@pytest.fixture
def cgroup():
    with memory_cgroup() as made:
        yield made
        assert made.kills == 0


@pytest.fixture
def limited(cgroup, tmp_path):
    """Gives a model with 64 MiB of weights, whose ranks share a limit."""

    def write(mib, fields=""):
        cgroup.limit(mib)
        code = cgroup.joining_code + TOO_LARGE
        return write_model(tmp_path, "large", code, fields + TOO_LARGE_FIELDS)

    return write


@pytest.mark.slow
def test_a_model_whose_copies_just_fit_is_replayed_in_full(rig, limited):
    found = rig.runner(limited(1200), "fsdp").verify()
    assert (found.verdict, found.remarks) == ("verified", ())


@pytest.mark.slow
def test_fewer_steps_are_replayed_and_still_catch_a_fault(rig, limited, tmp_path):
    model = limited(1020)
    found = rig.runner(model, "fsdp").verify()
    assert (found.verdict, found.checks[:3]) == ("verified", ("start", "replay", "updates"))
    assert re.match(r"the replay took [34] steps. For 5, it needs \d+ MiB", *found.remarks)

    body = "def step(self): super().step(); self.optimizer.param_groups[0]['params'][2].data *= 2"
    with pytest.raises(CaseFailure, match=r"wrong: .*the update of 1.up.weight differs"):
        rig.runner(model, write_strategy(tmp_path, "doubles", body, "FSDP")).verify()


def test_fewer_blocks_are_replayed(rig, limited):
    found = rig.runner(limited(700), "fsdp").verify()
    assert found.verdict == "verified"
    assert "the replay ran on 4 of its 10 blocks" in found.remarks[0]


def test_a_case_whose_replay_cannot_fit_is_timed_and_not_verified(rig, limited):
    found = rig.train(limited(1150, NO_BLOCKS), "ddp").verification
    assert found.verdict == "not verified"
    assert found.checks == ("gradient audit", "counters", "replicas")
    assert re.search(r"needs \d+ MiB of host memory on .*Give the job more", found.reason)


def test_a_need_that_was_not_foreseen_ends_the_check_before_the_kernel_does(rig, cgroup, tmp_path):
    cgroup.limit(500)
    found = rig.runner(write_model(tmp_path, "net", cgroup.joining_code + HOARDS)).verify()
    assert (found.verdict, found.checks) == ("not verified", ())
    assert "nearly used up the host's memory" in found.reason


@given(
    shape=st.sampled_from([(), (7,), (256, 256), (300_001,), (30, 300, 101)]),
    sampled=st.booleans(),
    rest=st.sampled_from([None, torch.float32, torch.bfloat16]),
)
def test_a_snapshot_has_the_planned_size_and_the_values_that_a_pass_reads(shape, sampled, rest):
    values = torch.randn(shape[::-1], generator=torch.Generator().manual_seed(0))
    tensor = values.permute(tuple(reversed(range(len(shape)))))  # not contiguous
    snapshot = Snapshot.of(tensor, sampled=sampled, rest=rest)
    parts = [part for part in (snapshot.sample, snapshot.rounded) if part is not None]
    held = sum(part.untyped_storage().nbytes() for part in parts)
    assert held == Snapshot.size_bytes(tensor, sampled=sampled, rest=rest)

    restored = snapshot.restored(tensor.shape)
    assert snapshot.sample_of(restored).equal(snapshot.sample_of(tensor))
    assert not snapshot.holds(tensor + 1)
    if rest:
        assert snapshot.holds(tensor)
        assert restored.to(rest).equal(tensor.to(rest))


@given(rows=st.integers(1, 3000), size=st.integers(3000, 2**22))
def test_a_sample_meets_every_row_and_column(rows, size):
    for shape in (rows, size // rows), (size // rows, rows):
        snapshot = Snapshot.of(torch.ones(shape, dtype=torch.bool), sampled=True)
        is_kept = snapshot.restored(torch.Size(shape))
        assert is_kept.any(0).all()
        assert is_kept.any(1).all()
        assert is_kept.sum() >= min(2**16, is_kept.numel())


def test_only_an_optimizer_that_is_surely_elementwise_is_checked_on_a_sample():
    class Changed(optim.Adam): ...

    weights = [torch.zeros(2, 2, requires_grad=True)]
    hooked, patched = optim.Adam(weights), optim.Adam(weights)
    hooked.register_step_pre_hook(print)
    patched.step = print
    assert is_elementwise(optim.AdamW(weights))
    assert not any(
        map(is_elementwise, [hooked, patched, Changed(weights), optim.Adafactor(weights)])
    )
