"""`verified` is true of a script: its replay, its data, its schedule and its start."""

import re

import pytest
from support.scripts import FOLDER, STEPS, alone, on_two

from epochbench.errors import CaseFailure
from epochbench.results.case_record import CaseRecord


@pytest.mark.parametrize(
    "command",
    [
        "feeding.py augmented workers",
        "feeding.py stream workers",
        "feeding.py masked",
        "feeding.py split_by_hand",
        "feeding.py weighted",
        "feeding.py drawn",
        "feeding.py indexed weak",
        "objectives.py batch_norm recomputed",
        "objectives.py batch_norm mixup",
        "objectives.py noise own_generator weak",
        "objectives.py teacher annealed decay",
        "objectives.py contrastive",
        "objectives.py tokens all_tokens",
        "objectives.py tokens weak scaled_rate fast_schedule",
        "objectives.py two_optimizers thawed",
        "objectives.py zero_1 centre",
        "objectives.py centre after_step",
        "objectives.py fp16 clip",
        "sharding.py bf16 clip",
    ],
)
def test_a_right_script_is_verified(rig, command):
    result = on_two(rig, command)
    found = result.verification
    assert (found.verdict, result.remarks) == ("verified", ()), found.reason
    assert {"replay", "updates", "schedule", "start"} <= set(found.checks)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("feeding.py split_by_rank", "read 192 samples, of which 1[56]. differ"),
        ("feeding.py split_twice", "only 128 of the 256 samples"),
        ("feeding.py skipping", "only 128 of the 256 samples"),
        ("feeding.py overlap", "read 256 samples, of which 192 differ"),
        ("feeding.py sampler_seed augmented own_generator", "shuffle with one seed"),
        ("feeding.py stream unsplit", "takes no sampler: split the stream by rank"),
        ("feeding.py stream shuffled_by_rank endless", "only 192 of the 256 samples"),
        ("feeding.py drawn one_seed", "its own seed"),
        ("feeding.py indexed overlap", "of the first 240 samples .* only 1.. differ"),
        ("feeding.py cut_short", "have each read all of its own"),
        ("objectives.py scaled_rate", "0.02, and 0.01 at 1x1.* multiplied by the ranks"),
        ("objectives.py fast_schedule", "the schedule runs 2 times as fast"),
        ("objectives.py lone_schedule weak", "Step the scheduler alike on every rank"),
        ("objectives.py loss_reduced mixup batch_norm", "0.5 times those at 1x1"),
        ("objectives.py sum", "its loss is a sum over the samples"),
        ("objectives.py contrastive cut_off weak", "no gradient flows back"),
        ("objectives.py teacher own_teacher", "differs by .* from that at 1x1"),
        ("objectives.py penalty_on_rank_0 weak", "gradient of 0.weight differs"),
        ("objectives.py own_centre", "buffers such as 4.mean feed its loss"),
        ("objectives.py own_centre after_step weak", "buffers such as 4.mean feed its loss"),
        ("objectives.py eval_on_rank_0", "rank 0 trains in eval mode, and rank 1 does not"),
        ("objectives.py never_zeroed", "not zeroed between steps"),
        ("objectives.py clip_by_ranks", "leaves a norm of 0.2, and at 1x1 a norm of 0.1"),
        ("plain.py by_hand clip_first strong", "Clip after the all-reduce"),
        ("plain.py accumulate zeroed_first", "the gradients of 50% of its batches are zeroed"),
        ("sharding.py clip_own_shard", "leaves a norm of 0.141"),
        ("sharding.py loaded_on_rank_0", "of 0.weight is not what the script loads"),
        ("sharding.py forward_first", "3.weight and 1 more will never train"),
        ("sharding.py optimizer_first", "no weight ever changes"),
    ],
)
def test_a_mistake_is_named(rig, command, message):
    with pytest.raises(CaseFailure, match=f"^wrong: .*{message}"):
        on_two(rig, command)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("objectives.py tokens", "depends on how the global batch is split"),
        ("objectives.py annealed_per_rank", "differs by .* from that at 1x1"),
        ("objectives.py decay_by_ranks", "outside its optimizer"),
        ("objectives.py zeroed_early", "no weight ever changes"),
        ("feeding.py own_labels", "the ranks' data sets differ"),
        ("feeding.py own_statistics", "makes other inputs for its model"),
        ("feeding.py one_batch", "the same batch in every step"),
    ],
)
def test_a_doubt_keeps_the_time(rig, command, message):
    result = on_two(rig, command)
    assert (result.verification.verdict, result.epoch_seconds > 0) == ("not verified", True)
    assert re.search(message, result.verification.reason)


def test_faults_that_1x1_has_too_are_remarks_there(rig):
    remarks = "\n".join(
        alone(rig, "objectives.py head_only eval_mode fp16 clip clip_scaled").remarks
    )
    for expected in ("no optimizer holds 0.weight", "trains in eval mode", "scaler.unscale_"):
        assert expected in remarks


def test_a_layer_that_no_gradient_reaches_is_named(rig):
    (remark,) = alone(rig, "objectives.py detached").remarks
    assert remark.startswith("0.weight and 1 more got no gradient")


def test_samples_that_workers_repeat_are_no_throughput(rig):
    result = on_two(rig, "feeding.py stream workers workers_repeat")
    assert "workers yield the same samples" in result.verification.reason
    assert result.samples_per_epoch == 16 * STEPS // 2


@pytest.mark.parametrize(
    "layout", ["pairs", "list", "packed", "dataclass", "one_input", "skipping no_sampler"]
)
def test_the_global_batch_is_in_samples_of_the_data_set(rig, layout):
    result = on_two(rig, f"feeding.py {layout}")
    assert (result.script.global_batch, result.samples_per_epoch) == (16, 16 * STEPS)
    assert (result.verification.verdict, result.script.batch_mode) == ("verified", "global")


def test_the_loss_is_the_back_propagated_one_and_flops_are_counted(rig):
    baseline = alone(rig, "objectives.py")
    result = on_two(rig, "objectives.py logs_total", baseline)
    assert result.final_loss == pytest.approx(baseline.final_loss, rel=0.1)
    # The counted step begins an epoch, with an evaluation that must not count.
    # Both layers have a forward pass and a weight's gradient. Only the second has an input's.
    assert result.flops_per_sample.value == 2 * (2 * 16 * 32 + 3 * 32 * 4)


def test_a_language_model_without_named_inputs_has_its_tokens_counted(rig, in_empty_folder):
    code = """
model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for ids in torch.randint(9, (99, 8, 5)):
    optimizer.zero_grad()
    model(ids).square().mean().backward()
    optimizer.step()
"""
    assert rig.own_script(code).train().epochs[0].tokens == 3 * 8 * 5


def test_samples_without_a_loader_are_counted_where_time_comes_first(rig, in_empty_folder):
    code = """
model = torch.nn.GRU(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for sequences in torch.randn(99, 5, 8, 4):
    optimizer.zero_grad()
    model(sequences)[0].square().mean().backward()
    optimizer.step()
"""
    assert rig.own_script(code).train().script.global_batch == 8


def test_a_worker_collects_none_of_its_parents_garbage(rig, in_empty_folder):
    """To free pinned memory there would call CUDA, which aborts a forked process."""
    code = """
import gc
PARENT = os.getpid()
class Pinned:
    def __del__(self): os.getpid() == PARENT or os._exit(1)
gc.disable()
garbage = Pinned(); garbage.cycle = garbage; del garbage
list(torch.utils.data.DataLoader([0], num_workers=1, worker_init_fn=lambda _: gc.collect()))
"""
    assert rig.own_script(code).train().verification.verdict == "baseline"


def test_the_recording_is_removed(rig):
    baseline = alone(rig, "feeding.py")
    runner = rig.script(f"{FOLDER}/feeding.py", "1x2", baseline, steps=STEPS)
    assert "replay" in runner.train().verification.checks
    assert not [*runner._scratch.rglob("*.tape"), *runner._folder.parent.rglob("*.tape")]


def own_copy(tmp_path, old, new):
    """Of plain.py, with a line changed."""
    (tmp_path / "common.py").write_text((FOLDER / "common.py").read_text())
    code = (FOLDER / "plain.py").read_text()
    assert old in code
    (tmp_path / "plain.py").write_text(code.replace(old, new, 1))
    return str(tmp_path / "plain.py")


def test_a_check_that_fails_keeps_the_time(rig, tmp_path):
    planted = "sys.modules['epochbench.worker.checks.replicas'].Replicas.judge = None"
    path = own_copy(tmp_path, "join()\n", f"join()\n{planted}\n")
    result = rig.script(path, "1x2", alone(rig, "plain.py"), steps=STEPS).train()
    assert (result.verification.verdict, result.samples_per_epoch) == ("not verified", 32 * STEPS)
    assert "a check of epochbench failed" in result.verification.reason


def test_a_script_that_needs_two_devices_is_told_what_to_change(rig, tmp_path):
    path = own_copy(tmp_path, "join()\n", "join()\nassert WORLD == 2, 'this needs two devices'\n")
    runner = rig.script(path, "1x1", steps=STEPS)
    with pytest.raises(CaseFailure, match="number of devices from LOCAL_WORLD_SIZE") as raised:
        runner.train()
    record = CaseRecord.without_time(runner._case, "crashed", raised.value.reason)
    found = rig.script(path, "1x2", record, steps=STEPS).train().verification
    assert found.verdict == "not verified"
    assert "number of devices from LOCAL_WORLD_SIZE" in found.reason
