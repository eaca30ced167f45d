"""--script names each planted mistake, and accuses no correct habit."""

import re

import pytest
from support.scripts import STEPS, alone, line_of, on_two

from epochbench.errors import CaseFailure
from epochbench.results.case_record import CaseRecord


@pytest.fixture(scope="module")
def baseline(rig):
    """Most habits change nothing at 1x1."""
    return alone(rig, "plain.py")


@pytest.mark.parametrize(
    ("habits", "message"),
    [
        ("no_sampler", f"{line_of('the loop')}: ranks 0 and 1 train on the same batches"),
        ("own_order", "each rank reads the whole data set, in an order of its own"),
        ("bypassed", "at step 3, .* gradients are not synchronised"),
        ("lapses", "after 17 steps, the ranks' weights differ"),
        ("by_hand summed clip scaler", "2 times those at 1x1.* summed over the 2 ranks"),
        ("divided", "0.5 times those at 1x1.* divided by the 2 ranks twice"),
        ("by_hand unseeded", "before the first step, .* start from different weights"),
        ("wider", "it trains weights of other shapes than at 1x1"),
    ],
)
def test_a_mistake_is_wrong(rig, baseline, habits, message):
    with pytest.raises(CaseFailure, match=f"^wrong: .*{message}"):
        on_two(rig, f"plain.py {habits}", baseline)


@pytest.mark.parametrize(
    ("habits", "mode", "batch"),
    [
        ("by_hand summed divided clip scaler strong", "global", 16),
        ("by_hand clip_first own_data workers", "per-device", 32),
        ("sliced unseeded", "global", 16),
        ("accumulate no_sync strong compile", "per-device", 32),
    ],
)
def test_a_correct_habit_is_verified(rig, baseline, habits, mode, batch):
    result = on_two(rig, f"plain.py {habits}", baseline)
    assert (result.verification.verdict, result.remarks) == ("verified", ())
    assert (result.script.batch_mode, result.samples_per_epoch) == (mode, batch * STEPS)


def test_summed_gradients_of_a_summed_loss_are_verified(rig):
    assert on_two(rig, "plain.py by_hand summed sum_loss strong").verification.verdict == "verified"


def test_gradients_that_it_edits_at_1x1_too_are_verified_by_the_whole_batch(rig):
    found = on_two(rig, "plain.py edits").verification
    assert (found.verdict, "whole batch" in found.checks) == ("verified", True)


def test_each_bad_habit_gets_a_remark_with_its_line(rig, baseline):
    result = on_two(rig, "plain.py no_set_epoch accumulate logs anomaly bf16", baseline)
    assert result.verification.verdict == "verified"
    remarks = "\n".join(CaseRecord.of(result, baseline).remarks)
    for expected in (
        f"{line_of('the loop')}: the DistributedSampler's set_epoch is not called",
        f"{line_of('the backward pass')}: gradients are all-reduced after every part",
        f"{line_of('the log')}: this line would wait for a GPU in every step",
        "anomaly detection is on",
        r"plain.py, line \d+: it computes in bf16, and at 1x1 in fp32",
        "its global batch is 64, and 16 at 1x1, which is neither strong nor weak scaling",
    ):
        assert re.search(expected, remarks), expected


def test_rank_zeros_evaluation_and_checkpoint_are_in_no_ranks_time(rig, baseline):
    result = on_two(rig, "plain.py pauses", baseline)
    assert result.script.evaluation_seconds > 1
    assert result.script.checkpoint_seconds > 0.5
    assert result.epoch_seconds < result.script.evaluation_seconds
    assert result.samples_per_epoch == 32 * STEPS
    assert result.runs[0].step_split[1].seconds < result.script.evaluation_seconds / STEPS
