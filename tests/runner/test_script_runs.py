"""--script from the command line: the launch, saving, profiling, and bad input."""

import json
import os
import re
import shlex
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.machine import BIN
from support.scripts import FOLDER, line_of

from epochbench import InputError
from epochbench.errors import CaseFailure
from epochbench.plan import script
from epochbench.plan.options import Options
from epochbench.worker.script.loaders import Loader

TELLS = """
import json, os, sys, torch
torch.distributed.init_process_group("gloo")
names = [name for name in os.environ if name.startswith(("TORCHELASTIC", "ROLE_", "GROUP_"))]
names += "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE OMP_NUM_THREADS".split()
own = {name: os.environ[name] for name in names if not name.endswith(("_ID", "_FILE", "_HANDLE"))}
seen = own, sys.argv, sys.path[0], __file__, sys.modules["__main__"].__package__
print("ours", [name for name in ("lightning", "transformers", "pytest") if name in sys.modules])
log = open(f"{sys.argv[1]}{os.environ['RANK']}-{os.environ['WORLD_SIZE']}", "w")
log.write(json.dumps(seen))  # and never flushed
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
torch.manual_seed(int(os.environ["RANK"]))
try:
    for step in range(30):
        optimizer.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
finally:
    open("final", "w").close()
    torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("target", ["tools/tell.py", "-m tools.tell"])
@pytest.mark.slow
def test_a_script_starts_as_under_torchrun_and_never_saves_its_final_model(project, target):
    (project.path / "tools").mkdir()
    (project.path / "tools/tell.py").write_text(TELLS)
    command = f"{target} seen 'a b' $HOME; touch x"
    run = project.bench("--script", command, "--topology=1x2", "--threads=1", "--steps=10")
    assert "2 passed" in run.stdout
    assert not list(project.path.rglob("final"))
    assert "ours []" in next(project.path.glob("results/*/*-script-*/rank1.log")).read_text()
    ours = json.loads(next(project.path.glob("results/*/*/written/seen1-2")).read_text())

    torchrun = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    env = project.env | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*torchrun, *shlex.split(command)], cwd=project.path, env=env, check=True)
    variables, *rest = json.loads((project.path / "seen1-2").read_text())
    assert ours == [{name: variables[name] for name in ours[0]}, *rest]
    assert {name for name in variables.keys() - ours[0] if "SIGNALS" not in name} == set()


@pytest.mark.slow
def test_two_versions_are_saved_profiled_resumed_and_reported(project):
    scripts = [
        f"--script=examples/train_ddp.py --batch-size {n} --output {{out}}/m" for n in (8, 16)
    ]
    options = *scripts, "--topology=1x2", "--steps=10", "--min-speedup=0", "--benchmark-save=a"
    run = project.bench(*options, "--profiling", "--memory-debug", "-k", "script")
    assert "4 passed" in run.stdout
    assert "epochs of 10 steps, weak scaling" in run.stdout
    assert re.search(r"At 1x2, train_ddp_\w+ takes [\d.]+ times the samples per second", run.stdout)
    alone, two, *_ = (one["extra_info"] for one in project.saved("a").benchmarks)
    assert (two["global_batch"], two["batch"], two["precision"]) == (16, 8, "fp32")
    assert two["speedup"] == pytest.approx(two["samples_per_second"] / alone["samples_per_second"])
    assert two["peak_memory_bytes"] > 0 < two["breakdown"]["communication_us"]
    assert len(list(project.path.glob("results/a/*-script-*/out-*"))) == 4
    assert len(list(project.path.glob("results/a/*/profile/memory_rank*.log"))) == 6

    assert "Resumed with 4 of 4" in project.bench(*options, "--resume").stdout
    report = " ".join(project.run("epochbench", "report", "a").stdout.split())
    assert "Script: examples/train_ddp.py --batch-size 8" in report
    assert ": weak scaling" in report
    shutil.copy(project.saved("a").path, project.path / "b.json")
    assert "--repeats" in project.run("epochbench", "compare", "a", "b.json").stdout
    os.truncate(project.path / "examples/train_ddp.py", 9)
    assert "train_ddp.py has changed" in project.bench(*options, "--resume").stdout
    assert not project.processes()


@pytest.mark.parametrize(
    ("habit", "topology", "message"),
    [
        ("short", "1x1", "plain.py ended after 16 optimizer steps, and 57 are needed. Give it"),
        ("never_steps", "1x1", "plain.py made 1,024 backward passes without a step"),
        ("never_steps short", "1x1", "plain.py ended without a step"),
        ("raises", "1x2", f"rank 1 .*ValueError: planted, at {line_of('the fault')}. Its logs"),
    ],
)
def test_a_script_that_cannot_be_timed_gets_one_line(rig, habit, topology, message):
    with pytest.raises(CaseFailure, match=f"^crashed: {message}.*$"):
        rig.script(f"{FOLDER}/plain.py {habit}", topology).train()


ALONE = "w = torch.ones(1, requires_grad=True); w.sum().backward(); torch.optim.SGD([w]).step()"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (ALONE, "crashed: own.py has not joined a process group of 2 ranks"),
        ("torch.multiprocessing.spawn(print, nprocs=2)", "crashed: own.py spawns its own ranks"),
        ("argparse.ArgumentParser().parse_args(['-x'])", "crashed: .*unrecognized arguments: -x"),
        ("try: 1 / 0\nexcept Exception: exit(1)", "crashed: .*ZeroDivisionError.*own.py, line 2"),
        ("time.sleep(999)", "timeout: own.py took no optimizer step: .*at own.py, line 2"),
    ],
)
def test_so_does_one_that_is_not_for_torchrun(rig, tmp_path, code, message):
    (tmp_path / "own.py").write_text(f"import argparse, time, torch\n{code}")
    runner = rig.script(str(tmp_path / "own.py"), "1x2", hang_timeout=4)
    with pytest.raises(CaseFailure, match=f"^{message}.*$"):
        runner.train()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "name a script or a module"),
        ("a.py --name 'open", "no closing quotation"),
        ("torchrun --nproc-per-node 2 a.py", "remove torchrun and its options"),
        ("absent.py", "there is no file .*absent.py"),
        ("-m absent.module", "there is no module absent.module"),
        ("-m json.absent", "there is no module json.absent"),
    ],
)
def test_a_command_that_cannot_be_run_is_refused(command, message):
    with pytest.raises(InputError, match=message):
        script.parse([command])


@pytest.mark.parametrize(("flag", "value"), [("--strategy", "ddp"), ("--grad-accum", "2")])
def test_an_option_that_cannot_apply_is_refused(flag, value):
    with pytest.raises(InputError, match=f"{flag} cannot be used with --script"):
        Options.read({"--script": [__file__], flag: value}.get)


@pytest.mark.parametrize(
    ("loaded", "passed", "samples"),
    [
        ((32, 20), (32, 20), 32),
        ((32, 20), (20, 32), 32),
        ((20, 32), (19, 32), 32),
        ((32, 32), (16, 32), 16),
    ],
    ids=["as it is", "transposed", "collated with time first", "sliced"],
)
def test_samples_are_counted_along_the_batchs_dimension(loaded, passed, samples):
    loader = Loader(line=None, batch_size=32)
    assert (loader.samples_in(loaded), loader.samples_in(passed)) == (32, samples)


@given(arguments=st.lists(st.text().filter(lambda word: "\\\n" not in word)))
def test_arguments_arrive_as_they_were_quoted(arguments):
    (source,) = script.parse([shlex.join(["python3", "-u", __file__, *arguments])])
    assert list(source.script.real_arguments) == arguments


def test_scripts_of_one_name_are_told_apart(tmp_path, in_empty_folder):
    for folder in ("old", "new"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "train.py").touch()
    names = [source.name for source in script.parse(["old/train.py", "new/train.py", __file__])]
    assert names == ["train_old", "train_new", "test_script_runs"]


def test_the_watcher_imports_no_engine():
    code = "import sys, epochbench.worker.script.timed; print(*sys.modules)"
    loaded = subprocess.check_output([BIN / "python", "-c", code], text=True).split()
    assert {"lightning", "transformers", "deepspeed"} & set(loaded) == set()
