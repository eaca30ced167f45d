"""A script leaves the user's files as they were, and nothing of it outlives its case."""

import os
import re
import signal
import subprocess
from contextlib import ExitStack

import pytest
from support.belongings import needs_root, restricted
from support.marks import slow
from support.project import finish, wait_until
from support.scripts import PREAMBLE, TRAINING

from epochbench.errors import CaseFailure, InputError
from epochbench.plan.options import Options

ELSEWHERE = "import torch; torch.save(1, '../elsewhere/notes.txt')"


@needs_root
@pytest.mark.parametrize(
    ("limits", "obstacle", "seen"),
    [
        slow((), None, "overlay"),
        (("user",), None, "overlay"),
        slow(("user", "no-landlock"), "results on ramfs", "ramfs"),
        (("user", "no-namespaces"), None, "not mounted"),
    ],
    ids=["root", "overlay", "copy without Landlock", "Landlock alone"],
)
def test_each_level_keeps_the_users_files(cold_project, belongings, limits, obstacle, seen):
    project, own = cold_project, belongings(cold_project)
    (project.path / "elsewhere.py").write_text(ELSEWHERE)
    with ExitStack() as mounts:
        if obstacle:
            (project.path / "results").mkdir()
            subprocess.run(["mount", "-t", "ramfs", "none", project.path / "results"], check=True)
            mounts.callback(subprocess.run, ["umount", project.path / "results"], check=True)
        own.give_to_user()
        before = own.state()
        options = *own.options, "--script=elsewhere.py", "--topology=1x2"
        selected = "-k", "careless or single"
        run = project.run(*restricted(*limits), "pytest", "bench", *options, *selected)
        assert "1 failed, 2 passed" in run.stdout
        assert re.search(r"script +1x2 .* verified", run.stdout)
        assert f"elsewhere.py tried to change {project.path.parent}/elsewhere/notes" in run.stdout
        (failed,) = project.path.glob("results/*/elsewhere-*/rank0.log")
        failed.unlink()
        own.require_intact(before)
        for log in project.path.glob("results/*/*/rank*.log"):
            assert f"working folder: {seen}" in log.read_text()


@needs_root
def test_a_node_that_cannot_protect_files_is_refused_before_the_launch(cold_project):
    (cold_project.path / "own.py").write_text("open('ran', 'w')")
    command = *restricted("no-namespaces", "no-landlock"), "pytest", "bench", "--script=own.py"
    run = cold_project.run(*command)
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert re.search(r"no mount namespace \(.*not permitted\) and no Landlock \(", run.stdout)
    assert not list(cold_project.path.glob("results/*/*/rank0.log"))

    cold_project.run(*command, "--topology=1x1", "--allow-writes", "/")
    assert (cold_project.path / "ran").exists()


@needs_root
def test_a_script_runs_in_a_new_home_folder_with_a_mount_below_it(project):
    code = "assert Path('data/samples').exists(); Path('.cache/torch/download').touch()"
    (project.path / "own.py").write_text(f"{PREAMBLE}\n{code}\n{TRAINING}")
    project.env = {k: v for k, v in project.env.items() if not k.startswith(("XDG_", "TORCH_HO"))}
    (data := project.path / "data").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "none", data], check=True)
    try:
        (data / "samples").touch()
        run = project.bench("--script=own.py", "--topology=1x1", HOME=str(project.path))
    finally:
        subprocess.run(["umount", data], check=True)
    assert run.returncode == 0
    assert (project.path / ".cache/torch/download").exists()


@pytest.fixture
def working(tmp_path, monkeypatch):
    for folder in ("project", "elsewhere"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "notes").write_text("")
    (tmp_path / "project/linked").symlink_to(tmp_path / "elsewhere")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.mark.parametrize(
    "write",
    [
        "open(path, 'w')",
        "open('linked/notes', 'a')",
        "os.remove(path)",
        "safetensors.torch.save_file({}, path)",
        "sqlite3.connect(path).execute('create table runs (loss)')",
        "subprocess.run(['rm', path], check=True)",
        "os.system(f'echo lost > {path}')",
    ],
)
def test_a_write_elsewhere_stops_the_case_and_is_named(rig, working, write):
    path = working.parent / "elsewhere/notes"
    runner = rig.own_script(f"import safetensors.torch, sqlite3\npath = '{path}'\n{write}")
    with pytest.raises(CaseFailure, match=f"tried to change {path}, .* --allow-writes {path}$"):
        runner.train()
    assert path.read_text() == ""


def test_every_repeat_starts_from_the_users_files(rig, working):
    code = "assert Path('notes').read_text() == ''; Path('notes').write_text('written')"
    assert len(rig.own_script(code).train(repeats=2).runs) == 2


@pytest.mark.parametrize("method", ["overlay", "copy"])
def test_only_an_allowed_path_is_written_for_real(rig, working, method):
    (working / "cache").mkdir()
    (working / "log.txt").touch()
    allowed = [working / "cache", working / "log.txt", working.parent / "elsewhere"]
    names = ["cache/new", "log.txt", "linked/notes", "notes"]
    code = f"for name in {names}: Path(name).write_text('written')"
    rig.own_script(code, allow_writes=allowed, copies=method == "copy").train()
    assert [(working / name).read_text() for name in names] == ["written"] * 3 + [""]


def test_allowing_writes_needs_a_script_and_a_path_that_exists():
    with pytest.raises(InputError, match="applies only to --script"):
        Options.read({"--allow-writes": ["."]}.get)
    with pytest.raises(InputError, match=r"--allow-writes: .*absent does not exist"):
        Options.read({"--script": [__file__], "--allow-writes": ["absent"]}.get)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_when_pytest_is_stopped(project, tmp_path, number):
    (temporary := tmp_path / "temporary").mkdir()
    (project.path / "own.py").write_text(
        "import subprocess, tempfile, time\n"
        "subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        "open('large', 'w').write(tempfile.mkdtemp())\n"
        "print('started'); time.sleep(600)"
    )
    process = project.start("pytest", "bench", "--script=own.py", TMPDIR=str(temporary))
    wait_until(lambda: any(log.read_text() for log in project.path.glob("results/*/*/rank0.log")))
    os.kill(process.pid, number)
    finish(process)
    wait_until(lambda: not project.processes(), seconds=30)
    assert not list(temporary.iterdir())
    assert not list(project.path.glob("results/*/.scratch/*"))
    assert not (project.path / "large").exists()
