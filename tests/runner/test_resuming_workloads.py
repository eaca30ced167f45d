"""A workload's checkpoint: each engine resumes, and each planted loss is named."""

import signal

import pytest
from support.decoders import write_decoder
from support.project import finish, prose, wait_until
from support.resuming import FORGETFUL, STATEFUL, forgetful
from support.user_files import write_model, write_strategy
from support.user_workloads import ENDLESS, EXPERTS, RECIPE, RECIPE_FIELDS

from epochbench.errors import CaseFailure

slow = pytest.mark.slow
FILE = "bench/test_checkpoints.py"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "stateful", STATEFUL)


@pytest.mark.parametrize(
    ("strategy", "reshards"),
    [
        ("fsdp", True),
        ("deepspeed_zero3", False),
        pytest.param("ddp", True, marks=slow),
        pytest.param("single", None, marks=slow),
        pytest.param("horovod", True, marks=slow),
        pytest.param("deepspeed_zero1", False, marks=slow),
        pytest.param("deepspeed_zero2", False, marks=slow),
        pytest.param("deepspeed_zero2_offload", False, marks=slow),
        pytest.param("deepspeed_zero3_offload", False, marks=slow),
    ],
)
def test_an_engine_resumes_exactly(rig, model, strategy, reshards):
    found = rig.checkpoint(model, strategy)
    assert (found.verification, found.update_difference) == ("verified", 0)
    assert found.other_devices.resumes is reshards
    assert found.checkpoint_bytes > 3 * 4 * 700  # 700 weights, with Adam's two moments
    assert (found.stall_seconds is None) == strategy.startswith("deepspeed")


@slow
@pytest.mark.parametrize(
    ("strategy", "topology"), [("hsdp", "1x4"), ("tp", "1x2"), ("fsdp_tp", "1x4"), ("ddp", "1x4")]
)
def test_a_layout_resumes(rig, tmp_path, strategy, topology):
    fields = 'tp_plan={"0": "colwise", "2": "rowwise"}'
    found = rig.checkpoint(write_model(tmp_path, "split", fields=fields), strategy, topology)
    assert (found.verification, found.other_devices.resumes) == ("verified", True)


@slow
@pytest.mark.parametrize(
    ("strategy", "topology", "config"),
    [
        ("cp", "1x2", {}),
        ("fsdp_cp", "1x2", {}),
        ("pp", "1x2", {"kind": "gpt2", "tie_word_embeddings": True}),
        ("fsdp_pp", "1x4", {}),
        ("ep", "1x2", {"kind": "mixtral", "num_local_experts": 4}),
    ],
)
def test_a_split_decoder_resumes(rig, tmp_path, strategy, topology, config):
    found = rig.checkpoint(write_decoder(tmp_path, **config), strategy, topology, grad_accum=[2])
    assert found.verification == "verified", found.verification_reason
    assert found.other_devices.resumes is not False, found.other_devices


OWN_GENERATORS = """
import random, numpy
class Noisy(Dataset):
    def __len__(self): return 64
    def __getitem__(self, i):
        return inputs[i] + random.random() + numpy.random.default_rng().random(), targets[i]
dataset = Noisy
def loss(model, batch): return cross_entropy(model(batch[0] * numpy.random.rand()), batch[1])
"""
UNUSED = """
class network(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = nn.Linear(16, 4), nn.Linear(4, 4)
    def forward(self, x): return self.used(x)
"""
CORRECT = {
    "stream": (ENDLESS, "samples=64", {}),
    "augmentations": (OWN_GENERATORS, "loader_workers=1", {}),
    "experts": (EXPERTS, "find_unused_parameters=True, batch_size=4", {}),
    "unused": (UNUSED, "find_unused_parameters=True", {}),
    "recipe": (RECIPE, RECIPE_FIELDS, {"grad_accum": [2]}),
    "sgd": ("", "optimizer=lambda weights: torch.optim.SGD(weights, 0.1)", {}),
    "nadam": ("", "optimizer=torch.optim.NAdam", {}),
    "fp16": (STATEFUL, "", {"precision": ["fp16"]}),
    "bf16": ("", "", {"precision": ["bf16-native"]}),
}


@slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed_zero3"])
@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_resume_is_not_accused(rig, tmp_path, name, strategy):
    extra, fields, settings = CORRECT[name]
    found = rig.checkpoint(write_model(tmp_path, name, extra, fields), strategy, **settings)
    assert found.verification == "verified", found.verification_reason


@pytest.mark.parametrize(
    "part", [pytest.param(part, marks=() if "optimizer" in part else slow) for part in FORGETFUL]
)
def test_a_planted_loss_is_named_and_nothing_else(rig, model, tmp_path, part):
    precision = "fp16" if part == "the loss scaler" else "fp32"
    found = rig.checkpoint(model, forgetful(tmp_path, part), precision=[precision])
    assert (found.verification, found.lost) == ("wrong", (part,))
    assert f"the resume lost {part} (" in found.verification_reason
    assert found.save_seconds is None


OWN_SAVE = """
def save_checkpoint(self, folder, loop_state):
    state = [self.objective.state_dict(), self.optimizer.state_dict(), loop_state]
    torch.save(state, folder / f"{self.rank}.pt")

def load_checkpoint(self, folder):
    weights, moments, loop_state = torch.load(folder / f"{self.rank}.pt")
    self.objective.load_state_dict(weights)
    if %s:
        self.optimizer.load_state_dict(moments)
    return loop_state
"""


@slow
def test_a_strategys_own_save_is_checked_alike(rig, model, tmp_path):
    found = rig.checkpoint(model, write_strategy(tmp_path, "own", OWN_SAVE % True))
    assert found.verification == "verified"
    assert found.null_reasons == {"stall_seconds": "the strategy has no asynchronous save"}


@slow
def test_a_loss_on_one_rank_names_the_rank(rig, model, tmp_path):
    found = rig.checkpoint(model, write_strategy(tmp_path, "own", OWN_SAVE % "self.rank == 0"))
    assert "the optimizer's state (on rank 1, it is empty)" in found.verification_reason


@slow
@pytest.mark.parametrize(
    ("factor", "verdict", "kind"),
    [
        ("steps", "wrong", "lost other state"),
        ("os.urandom(1)[0] ** 3", "not verified", "steps not repeatable"),
        ("float('nan')", "not verified", "not finite"),
        ("0", "not verified", "no update"),
    ],
)
def test_updates_that_differ_or_show_nothing_are_not_verified(rig, tmp_path, factor, verdict, kind):
    extra = f"def loss(model, batch): return cross_entropy(model(batch[0]), batch[1]) * {factor}"
    found = rig.checkpoint(write_model(tmp_path, "hidden", extra))
    assert found.verification != "verified"
    if "urandom" not in factor:  # by chance, the two resumes may be close
        assert (found.verification, found.verification_kind) == (verdict, kind)


@slow
def test_an_asynchronous_save_that_training_overwrites_is_wrong(rig, model, tmp_path):
    body = """
def start_saving_checkpoint(self, folder, loop_state, group):
    from types import SimpleNamespace
    return SimpleNamespace(result=lambda: self.save_checkpoint(folder, loop_state))
"""
    found = rig.checkpoint(model, write_strategy(tmp_path, "late", OWN_SAVE % True + body))
    assert found.verification_reason.startswith("from the asynchronous save, the resume lost weig")


DIES = """
def save_checkpoint(self, folder, loop_state):
    import os
    (folder / f"part{self.rank}").write_text("half")
    if self.rank == 1:
        %s
    super().save_checkpoint(folder, loop_state)
"""


@slow
def test_a_rank_that_dies_while_saving_is_named_and_leaves_nothing(rig, model, tmp_path):
    strategy = write_strategy(tmp_path, "dies", DIES % "os.kill(os.getpid(), 9)")
    (tmp_path / "disk").mkdir()
    with pytest.raises(CaseFailure, match=r"rank 1 on .*, while saving: killed by signal 9"):
        rig.checkpoint(model, strategy, checkpoint_dir=tmp_path / "disk")
    assert not [path for path in (tmp_path / "disk").rglob("*") if path.is_file()]


@slow
def test_too_little_room_is_refused_before_saving(rig, tmp_path, small_disk):
    wide = "def network(): return nn.Sequential(nn.Linear(16, 9000), nn.Linear(9000, 4))"
    with pytest.raises(CaseFailure, match=r"takes at least 2,215 KiB, and the disk has 1,024 KiB"):
        rig.checkpoint(write_model(tmp_path, "wide", wide), checkpoint_dir=small_disk)


@slow
@pytest.mark.parametrize("base", ["DDP", "Zero"])
def test_a_disk_that_fills_up_while_saving_is_named(rig, model, tmp_path, small_disk, base):
    fills = "os.system(f'cat /dev/zero > {folder}/filler')\n    torch.distributed.barrier()"
    strategy = write_strategy(tmp_path, "fills", "stage = 2" + DIES % fills, base)
    with pytest.raises(CaseFailure, match=f"the disk of {small_disk} is full"):
        rig.checkpoint(model, strategy, checkpoint_dir=small_disk)
    assert not [path for path in small_disk.rglob("*") if path.is_file()]


@slow
def test_a_load_from_memory_says_so(rig, model, small_disk):
    found = rig.checkpoint(model, checkpoint_dir=small_disk)
    assert found.load_may_be_cached
    assert "the load may have read from a cache: the folder is in memory (tmpfs)" in found.remarks


def test_the_command_stores_and_reports_each_case_and_removes_only_its_own_files(project):
    model, disk = project.model("net", STATEFUL), project.path / "disk"
    disk.mkdir()
    (disk / "mine.pt").write_text("kept")
    strategies = f"ddp,{forgetful(project.path, 'the schedule')}"
    options = f"--model={model}", f"--strategy={strategies}", f"--checkpoint-dir={disk}"
    run = project.run("pytest", FILE, *options, "--benchmark-save=ckpt")
    assert "1 failed, 1 passed" in run.stdout
    assert [path.name for path in disk.iterdir()] == ["mine.pt"]

    saved = project.saved("ckpt")
    good, bad = saved["net-ddp"], saved["net-forgetful"]
    assert (good["strategy"], good["topology"], good["verification"]) == ("ddp", "1x2", "verified")
    assert min(good["save_seconds"], good["load_seconds"], good["checkpoint_bytes"]) > 0
    assert (bad["status"], bad["lost"], bad["save_seconds"]) == ("wrong", ["the schedule"], None)
    report = prose("report", saved.path, "--failure-hours", "6")
    assert "for a failure every 6 hours" in report
    assert "wrong: the resume lost the schedule (update 1 has a learning rate of" in report


@slow
def test_ctrl_c_while_saving_leaves_nothing(project):
    keeps_writing = "while True: folder.mkdir(exist_ok=True); (folder / 'more').touch()"
    strategy = write_strategy(project.path, "endless", DIES % keeps_writing)
    (disk := project.path / "disk").mkdir()
    options = f"--model={project.model('net')}", f"--strategy={strategy}", "--checkpoint-dir=disk"
    process = project.start("pytest", FILE, *options)
    wait_until(lambda: list(disk.rglob("more")))
    process.send_signal(signal.SIGINT)
    assert finish(process).returncode == pytest.ExitCode.INTERRUPTED
    assert not list(disk.iterdir())


@slow
def test_a_folder_that_cannot_be_written_is_refused_before_any_case(project):
    run = project.run("pytest", FILE, f"--model={project.model('net')}", "--checkpoint-dir=/sys")
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "cannot write in /sys" in run.stdout
