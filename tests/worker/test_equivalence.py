"""The checks' own workings. test_verdicts.py has the usual mistakes and correct runs."""

import pytest
from support.marks import slow
from support.user_files import write_model, write_strategy
from verdicts.run import right

from epochbench.errors import CaseFailure

ENGINES = ["ddp", "fsdp", "deepspeed_zero2", "deepspeed_zero3"]

IS_CHECKING = "any('equivalence.py' in f.filename for f in __import__('inspect').stack(0))"


def assert_wrong(message, rig, *arguments, **settings):
    with pytest.raises(CaseFailure, match=message) as failure:
        rig.train(*arguments, **settings)
    assert failure.value.status == "wrong"


FAULTY_STRATEGIES = {
    "other_weights": (
        """
        def wrap(self, objective, make_optimizer):
            wrapped = super().wrap(objective, make_optimizer)
            objective.trainable()[0].data += 0.01 * self.rank
            return wrapped
        """,
        "before the first step, the ranks' weights differ .* in 0.weight",
    ),
    "separate_trainings": (
        """
        def fabric_strategy(self):
            from lightning.fabric.strategies import SingleDeviceStrategy
            return SingleDeviceStrategy(self.device)
        """,
        "2 ranks were planned, but the engine runs 1",
    ),
    # These two behave during the check, and only the timed run's own processes can see them.
    "unsynchronised_when_timed": (
        f"def micro_step(self, *, last): return super().micro_step(last={IS_CHECKING})",
        "at step 3, .* gradients are not synchronised",
    ),
    "repeats_samples_when_timed": (
        f"rank = property(lambda self: self.rank_info.rank * {IS_CHECKING})",
        "128 distinct samples where 256 were planned",
    ),
}


@pytest.mark.parametrize("fault", FAULTY_STRATEGIES)
def test_a_faulty_strategy_is_wrong(rig, tmp_path, fault):
    body, message = FAULTY_STRATEGIES[fault]
    assert_wrong(message, rig, write_model(tmp_path, "net"), write_strategy(tmp_path, fault, body))


def test_equal_batches_are_found_inside_any_object(rig, tmp_path):
    extra = """
        import itertools, types
        calls = itertools.count()
        def collate(_):
            rows = slice(first := next(calls) % 200, first + 16)
            return types.SimpleNamespace(x=inputs[rows], y=targets[rows])
        def loss(model, batch): return cross_entropy(model(batch.x), batch.y)
    """
    model = write_model(tmp_path, "net", extra, "collate=collate")
    assert_wrong("samples repeat", rig, model)


def test_deepspeeds_default_clipping_would_be_caught(rig, tmp_path):
    (clips := tmp_path / "clips.py").write_text(
        "from epochbench.engines.zero import Zero\n"
        "class strategy(Zero):\n"
        "    stage = 2\n"
        "    def config(self, case, _, size): return super().config(case, 1.0, size)"
    )
    assert_wrong("clipping, to a norm of 1", rig, write_model(tmp_path, "net"), str(clips))


def test_a_module_beside_the_model_file_is_read_anew_for_the_reference(rig, tmp_path):
    (tmp_path / "job.py").write_text("import os\nRANKS = int(os.environ.get('WORLD_SIZE', 1))")
    loss = "def loss(model, batch): return cross_entropy(model(batch[0]), batch[1]) / job.RANKS"
    assert_wrong("by the 2 ranks twice", rig, write_model(tmp_path, "net", f"import job\n{loss}"))


@pytest.mark.parametrize("seed", [1, 2, *map(slow, range(3, 9))])
def test_a_language_model_with_padded_labels_is_verified_on_every_seed(rig, tmp_path, seed):
    model, _ = right("transformer('gpt2')", "ddp").write(tmp_path)
    found = rig.runner(model, ENGINES[seed % 4], seed=seed).verify()
    assert (found.verdict, found.difference < 1e-5) == ("verified", True)


@pytest.mark.parametrize("strategy", ENGINES)
def test_the_checks_leave_the_losses_and_weights_of_a_plain_loop(rig, tmp_path, strategy):
    """The steps after the last epoch are taken at a rate of 0."""
    note = f"""
        def loss(model, batch):
            value = cross_entropy(model(batch[0]), batch[1])
            with open("{tmp_path}/losses" + str(RANK), "a") as log:
                print(value.item(), file=log)
            return value
    """
    result = rig.train(write_model(tmp_path, "net", note), strategy, steps=1)
    *_, last_timed, closing, again = map(float, (tmp_path / "losses0").read_text().split())
    assert closing == again < last_timed
    # Under fsdp each rank holds other elements. ZeRO-3 keeps weights as small as these whole.
    replicas = () if strategy == "fsdp" else ("replicas",)
    assert result.verification.checks == (
        *("start", "replay", "updates", "state", "loss reduction", "gradient audit", "counters"),
        *replicas,
    )


def test_a_model_too_large_for_the_replay_is_still_audited(rig, tmp_path):
    model = write_model(tmp_path, "net", "def hook(step): WORLD > 1 or torch.empty(2**50)")
    found = rig.train(model).verification
    assert (found.verdict, found.checks) == (
        "not verified",
        ("gradient audit", "counters", "replicas"),
    )
    assert "does not fit" in found.reason
    sums = write_strategy(tmp_path, "sums", "def backward(self, loss): super().backward(2 * loss)")
    assert_wrong("summed over the 2 ranks", rig, model, sums)


def test_a_workload_that_edits_its_gradients_is_not_accused_by_the_audit(rig, tmp_path):
    extra = """
        def network():
            model = nn.Sequential(nn.Linear(16, 4))
            model[0].bias.register_post_accumulate_grad_hook(triple)
            return model
        def triple(weight): weight.grad *= 3
    """
    found = rig.train(write_model(tmp_path, "net", extra)).verification
    assert (found.verdict, found.can_audit) == ("not verified", False)
    assert "changes its gradients itself" in found.reason


def test_a_model_that_is_built_otherwise_each_time_is_replayed_and_not_verified(rig, tmp_path):
    unseeded = "def network(): torch.seed(); return nn.Sequential(nn.Linear(16, 4))"
    found = rig.train(write_model(tmp_path, "net", unseeded), activation_checkpointing=True)
    assert (found.verification.verdict, found.verification.kind) == (
        "not verified",
        "each start differs",
    )
    assert found.verification.difference < 1e-5
