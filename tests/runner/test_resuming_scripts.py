"""A script's own checkpoint: a whole resume is verified, and each planted loss is named."""

from pathlib import Path

import pytest
from support.scripts import FOLDER

from epochbench.errors import CaseFailure

slow = pytest.mark.slow
pytestmark = pytest.mark.usefixtures("in_empty_folder")
PLAIN = f"{FOLDER}/resuming.py"


def loses_draws(found):
    return any("loses its random state" in remark for remark in found.remarks)


@pytest.mark.parametrize(
    "how",
    [
        "often",
        *(
            pytest.param(how, marks=slow)
            for how in ["cosine scaled", "by-epoch shuffled", "best", "async", "pickled"]
        ),
    ],
)
def test_a_whole_resume_is_verified(rig, how):
    found = rig.resumed_script(f"{PLAIN} {how}")
    assert (found.verification, found.update_difference) == ("verified", 0), found
    assert not found.remarks
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    "how",
    ["augmented", *(pytest.param(how, marks=slow) for how in ["", "by-epoch shuffled", "sampled"])],
)
def test_lost_random_state_alone_is_a_remark(rig, how):
    found = rig.resumed_script(f"{PLAIN} no-random {how}")
    assert (found.verification, found.update_difference) == ("verified", 0), found
    assert loses_draws(found)


@pytest.mark.parametrize(
    ("how", "lost"),
    [
        ("no-schedule", "the schedule"),  # the rate stays right for 490 more steps
        pytest.param("no-schedule cosine", "the schedule", marks=slow),
        pytest.param("no-optimizer no-random", "the optimizer's state", marks=slow),
        pytest.param("no-weights", "weights", marks=slow),
        pytest.param("no-buffers", "buffers", marks=slow),
        pytest.param("no-scaler scaled", "the loss scaler", marks=slow),
        pytest.param("no-place", "the place in the data", marks=slow),
        pytest.param("no-place no-random augmented", "the place in the data", marks=slow),
        pytest.param("no-epoch no-random by-epoch", "the place in the data", marks=slow),
        pytest.param("shuffled", "the place in the data", marks=slow),  # mid-epoch, in a new order
    ],
)
def test_a_planted_loss_is_named_and_nothing_else(rig, how, lost):
    found = rig.resumed_script(f"{PLAIN} {how}")
    assert (found.verification, found.lost) == ("wrong", (lost,)), found


@slow
@pytest.mark.parametrize("how", ["hidden", "hidden no-random"])
def test_lost_state_of_another_kind_is_wrong(rig, how):
    found = rig.resumed_script(f"{PLAIN} {how}")
    assert (found.verification, found.verification_kind) == ("wrong", "lost other state"), found


@slow
def test_a_script_that_starts_afresh_is_wrong_and_its_resume_command_is_not(rig):
    found = rig.resumed_script(f"{PLAIN} afresh")
    assert (found.verification, found.verification_kind) == ("wrong", "starts afresh")
    assert rig.resumed_script(f"{PLAIN} afresh", PLAIN).verification == "verified"


@slow
@pytest.mark.parametrize(
    ("how", "line"),
    [
        ("never", "it never saved a checkpoint in 60 steps"),
        ("short", "it never saved a checkpoint, and ended after 8 steps"),
        ("short by-epoch", "it ended after 8 steps, too soon after its first save"),
    ],
)
def test_a_script_without_a_save_to_go_on_from_gets_one_line(rig, how, line):
    found = rig.resumed_script(f"{PLAIN} {how}")
    assert found.verification == "not verified"
    assert found.verification_reason.startswith(line)


@slow
def test_a_resume_that_raises_is_named_with_its_line(rig):
    Path("broken.py").write_text("import torch\ntorch.load('missing.pt')\n")
    with pytest.raises(CaseFailure, match=r"the resume failed: .*missing.pt.*broken.py, line 2"):
        rig.resumed_script(PLAIN, "broken.py")


LIBRARIES = {
    "Trainer": ("with_trainer.py {out}", "resume", ()),
    "Trainer, no place": ("with_trainer.py {out}", "resume no-place", ("the place in the data",)),
    "Lightning": ("with_lightning.py logs", "resume", ()),
    "Accelerate": ("resuming_accelerate.py", "", ()),
    "Accelerate, no place": ("resuming_accelerate.py", "no-place", ("the place in the data",)),
}


@slow
@pytest.mark.parametrize("name", LIBRARIES)
def test_a_librarys_resume_is_judged(rig, name):
    command, more, lost = LIBRARIES[name]
    command = f"{FOLDER}/{command}"
    topology = "1x1" if "Trainer" in name and lost else "1x2"
    found = rig.resumed_script(command, f"{command} {more}", topology, is_forked=False)
    assert (found.verification, found.lost) == ("wrong" if lost else "verified", lost), found


@slow
def test_the_command_leaves_the_users_checkpoint_as_it_was(project):
    (project.path / "last.pt").write_text("the user's own")
    options = (
        f"--script={PLAIN} afresh --token=s3cr3tvalue",
        f"--script-resume={PLAIN} --token=0th3rs3cr3t",
    )
    run = project.run("pytest", "bench/test_checkpoints.py", *options, "--benchmark-save=ckpt")
    assert run.returncode == 0
    assert (project.path / "last.pt").read_text() == "the user's own"
    saved = project.saved("ckpt")
    assert saved["resuming-script-cpu-1x2"]["verification"] == "verified"
    assert "s3cr3t" not in run.stdout + saved.path.read_text()
    assert not list(project.path.glob("results/*/epochbench-*"))
