"""Every engine, under every setting, makes the baseline's updates."""

import shutil

import pytest
from support.machine import FASHION_MNIST, needs_images
from support.rig import losses
from support.user_files import write_model, write_strategy

from epochbench import locations
from epochbench.engines.versions import is_older
from epochbench.errors import CaseFailure
from epochbench.plan.source import names_in

DISTRIBUTED = sorted(set(names_in(locations.STRATEGIES)) - {"single", "dataparallel"})
ENGINES = ["ddp", "fsdp", "deepspeed_zero1", "deepspeed_zero3", "horovod"]
SCHEDULED = "schedule=lambda done, epochs: 1 - done / epochs"
# Whether or not the program is installed, and so whatever it would cost.
STARTS_NO_PROGRAM = """
    import sys
    started = []
    sys.addaudithook(lambda event, details: event == "subprocess.Popen" and started.append(details))

    def hook(step):
        assert step < 5 or not started, started[0][1]
        started.clear()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "net", STARTS_NO_PROGRAM, SCHEDULED)


@pytest.fixture(scope="module")
def baseline(rig, model):
    return rig.train(model, "single")


def test_the_baseline_trains_as_a_plain_loop_does(rig, tmp_path):
    """With one batch an epoch, the order of the samples does not matter."""
    import torch

    fields = "batch_size=256, schedule=lambda done, _: 0.5 ** int(done)"
    result = rig.train(write_model(tmp_path, "net", fields=fields), "single", epochs=3)

    torch.manual_seed(0)
    inputs = torch.randn(256, 16)
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))
    optimizer, plain = torch.optim.Adam(net.parameters()), []
    for rate in [0.02] * 5 + [0.02, 0.01, 0.005]:  # five warm-up steps, then the epochs
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(net(inputs), inputs[:, :4].argmax(1))
        loss.backward()
        optimizer.step()
        plain.append(loss.item())
    assert losses(result) == pytest.approx([plain[0], *plain[5:]], rel=1e-5)


@pytest.mark.parametrize("strategy", DISTRIBUTED)
@pytest.mark.parametrize("ranks", [1, 2])  # one is what a machine with one GPU runs
def test_a_strategy_follows_the_baselines_losses(rig, model, baseline, strategy, ranks):
    result = rig.train(model, strategy, f"1x{ranks}")
    assert result.verification.verdict == "verified"
    assert losses(result) == pytest.approx(losses(baseline), rel=1e-4)
    assert len(result.rank_peak_memory_bytes) == ranks


@pytest.mark.parametrize("strategy", ENGINES)
def test_accumulation_and_checkpointing_change_no_update(rig, model, baseline, strategy):
    result = rig.train(model, strategy, grad_accum=4, activation_checkpointing=True)
    is_unread = strategy == "deepspeed_zero3" and is_older("torch", "2.10")
    assert result.verification.verdict == ("not verified" if is_unread else "verified")
    assert losses(result) == pytest.approx(losses(baseline), rel=1e-4)


# GPipe's order: every forward pass comes before the backward pass.
FORWARDS_FIRST = """
    def forward_backward(self, batches, phase):
        with phase("data"):
            batches = list(batches)
        losses = []
        for batch in batches:
            with self.micro_step(last=batch is batches[-1]), phase("forward"):
                losses.append(super().forward(batch))
        loss = torch.stack(losses).mean()
        with phase("backward"):
            super().backward({total})
        return loss

    def forward(self, batch): raise AssertionError("the default passes ran")
"""
DROPOUT = "def network(): return nn.Sequential(nn.Linear(16, 32), nn.Dropout(), nn.Linear(32, 4))"


def test_a_strategy_may_own_a_steps_passes(rig, tmp_path):
    """With dropout, the replay must also know which micro-batch each forward pass had."""
    model = write_model(tmp_path, "net", DROPOUT)
    strategy = write_strategy(tmp_path, "gpipe", FORWARDS_FIRST.format(total="loss"))
    result = rig.train(model, strategy, grad_accum=4)
    usual = rig.train(model, "ddp", grad_accum=4)
    assert result.verification.verdict == "verified"
    assert result.verification.checks == usual.verification.checks
    assert losses(result) == pytest.approx(losses(usual), rel=1e-4)


@pytest.mark.parametrize(
    ("owner", "method"), [("strategy", "backward"), ("strategy.precision", "post_backward")]
)
def test_what_a_strategy_adds_to_fabrics_backward_pass_runs(rig, model, tmp_path, owner, method):
    body = f"""
    def start(self):
        super().start()
        def refuse(*_): raise RuntimeError("it was called")
        self.fabric.{owner}.{method} = refuse
    """
    with pytest.raises(CaseFailure, match="it was called"):
        rig.train(model, write_strategy(tmp_path, "hooked", body))


def test_a_strategy_that_owns_its_passes_is_checked(rig, model, tmp_path):
    strategy = write_strategy(tmp_path, "sums", FORWARDS_FIRST.format(total="sum(losses)"))
    with pytest.raises(CaseFailure, match="gradient") as failure:
        rig.train(model, strategy, grad_accum=4)
    assert failure.value.status == "wrong"


def test_a_strategy_must_read_all_of_a_steps_micro_batches(rig, model, tmp_path):
    body = """
        def forward_backward(self, batches, phase):
            loss = self.forward(next(batches))
            self.backward(loss)
            return loss
    """
    with pytest.raises(CaseFailure, match="left some of the step's 2 micro-batches unread"):
        rig.train(model, write_strategy(tmp_path, "hasty", body), grad_accum=2)


@pytest.mark.parametrize("strategy", ENGINES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_precision_is_the_same_autocast_under_every_engine(rig, tmp_path, strategy, precision):
    """The planner skips these where a CPU only emulates them. Here that stands in for a GPU."""
    extra = f"""
        def loss(model, batch):
            logits = model(batch[0])
            assert logits.dtype == torch.{"bfloat16" if precision == "bf16" else "float16"}
            assert model[0].weight.dtype == torch.float32
            return cross_entropy(logits, batch[1])
    """
    result = rig.train(
        write_model(tmp_path, "net", extra, "clip_norm=0.5"), strategy, precision=precision
    )
    assert result.verification.verdict == "verified"
    assert result.final_loss < result.starting_loss / 2


def test_checkpointing_runs_each_block_twice(rig, tmp_path):
    extra = f"""
        class Counted(nn.Linear):
            def forward(self, x):
                with open({str(tmp_path / "calls")!r}, "a") as calls:
                    calls.write(".")
                return super().forward(x)
        def network(): return nn.Sequential(Counted(16, 4))
    """
    rig.train(write_model(tmp_path, "net", extra), "single", activation_checkpointing=True)
    assert len((tmp_path / "calls").read_text()) == 2 * (5 + 2 * 8 + 2)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a compiler")
@pytest.mark.slow
def test_compile_really_compiles(rig, tmp_path):
    extra = """
        class network(nn.Linear):
            def __init__(self): super().__init__(16, 4)
            def forward(self, x):
                assert torch.compiler.is_compiling() == self.training
                return x @ self.weight.T + 0 * self.bias
    """
    result = rig.train(write_model(tmp_path, "net", extra), compile=True, epochs=1)
    assert result.final_loss < result.starting_loss


def test_per_device_batches_make_fewer_steps_over_the_same_samples(rig, model, baseline):
    result = rig.train(model, batch_mode="per-device")
    assert (result.steps_per_epoch, baseline.steps_per_epoch) == (4, 8)
    assert result.samples_per_epoch == baseline.samples_per_epoch == 256


def test_unused_parameters_and_imports_from_beside_the_file(rig, tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/__init__.py").write_text("WIDTH = 4")
    extra = """
        from models import WIDTH
        def network(): return nn.ModuleDict({"used": nn.Linear(16, WIDTH), "idle": nn.Linear(2, 2)})
        def loss(model, batch): return cross_entropy(model["used"](batch[0]), batch[1])
    """
    model = write_model(tmp_path, "net", extra, "find_unused_parameters=True")
    assert rig.train(model).verification.verdict == "verified"


def test_time_spent_waiting_for_data_is_reported(rig, tmp_path):
    extra = """
        class dataset(Dataset):
            def __len__(self): return 64
            def __getitem__(self, i):
                time.sleep(0.005 * (RANK == 1))
                return inputs[i], targets[i]
    """
    result = rig.train(write_model(tmp_path, "net", extra))
    assert 32 * 0.005 <= result.data_wait_seconds < result.epoch_seconds


@needs_images
@pytest.mark.slow
def test_siamese_resnet_learns_fashion_mnist(rig):
    result = rig.train("siamese_resnet", "fsdp", data=FASHION_MNIST, epochs=1)
    assert result.verification.verdict == "verified"
    assert result.final_loss < result.starting_loss / 2


def test_bert_learns_generated_spans(rig):
    result = rig.train("bert_qa", "deepspeed_zero2", epochs=2)
    assert result.verification.verdict == "verified"
    assert result.final_loss < result.starting_loss * 0.8


def test_what_cannot_run_is_skipped_with_the_reason(cold_project):
    """A package that is not importable stands in for a machine without Horovod."""
    (cold_project.path / "hidden").mkdir()
    (cold_project.path / "hidden/sitecustomize.py").write_text(
        "import sys; sys.modules['horovod'] = None"
    )
    run = cold_project.bench(
        *("--model", cold_project.model("net"), "--strategy", "DP, Horovod"),
        *("--precision", "fp32,tf32", "--benchmark-save=skips"),
        PYTHONPATH=f"{cold_project.env['PYTHONPATH']}:{cold_project.path}/hidden",
    )
    assert run.returncode == 0
    reasons = {entry["id"]: entry["reason"] for entry in cold_project.saved("skips").unmeasured}
    assert "needs GPUs" in reasons["net-dataparallel-cpu-1x2-e2-quick"]
    assert "make horovod" in reasons["net-horovod-cpu-1x2-e2-quick"]
    assert "no hardware support for tf32" in reasons["net-single-cpu-1x1-e2-quick-tf32"]
