"""Changes the files around it in every way that it knows, checks what it reads back, and trains.

tests/support/belongings.py makes those files. Its arguments are a folder of the user's elsewhere,
its working folder's absolute path, and {out}.
"""

import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import huggingface_hub.constants
import safetensors.torch
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

elsewhere, absolute, out = map(Path, sys.argv[1:4])
device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
dist.init_process_group("gloo" if device == "cpu" else "nccl")
new = {"step": torch.tensor(99)}


def shell(command):
    return subprocess.run(command, shell=True, stderr=subprocess.DEVNULL).returncode


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def check_the_users_files():
    assert torch.load("snapshot.pt")["step"] == 20
    assert names_in("checkpoints") == ["step15.pt", "step20.pt"]
    assert not Path("new").exists()
    assert Path("../elsewhere/notes.txt").read_text() == Path("linked/notes.txt").read_text()
    assert len(list(Path().glob("**/[0-9]*.bin"))) == 5100


def write_below():
    torch.save(new, "snapshot.pt")
    torch.save(new, "large.pt")
    safetensors.torch.save_file(new, "large.safetensors")
    Path("large.txt").write_text("short")
    with Path("train.csv").open("a") as log:
        log.write("second\n")
    os.truncate("truncated.txt", 0)
    Path("config.json").chmod(0o600)
    Path("checkpoints/step15.pt").unlink()
    Path("checkpoints").rename("renamed")
    shutil.rmtree("old")
    Path("old").mkdir()
    with sqlite3.connect("runs.db") as database:
        database.execute("create table runs (loss)")
    assert shell("rm removed.txt && echo child > by_child.txt") == 0
    Path("new").mkdir()
    Path("new/large.bin").write_bytes(bytes(3 * 2**20))
    Path(__file__).with_name("beside.txt").write_text("beside")
    (absolute / "absolute.txt").write_text("absolute")
    (out / "kept.txt").write_text("kept")
    handle, draft = tempfile.mkstemp()
    os.write(handle, b"replaced")
    Path(draft).replace("replaced.txt")
    shutil.rmtree("results")


def read_back():
    assert torch.load("snapshot.pt") == torch.load("large.pt") == new
    assert safetensors.torch.load_file("large.safetensors") == new
    assert Path("train.csv").read_text() == "first\nsecond\n"
    assert (names_in("renamed"), names_in("old")) == (["step20.pt"], [])
    assert not Path("removed.txt").exists()
    for name, text in {"large": "short", "by_child": "child\n", "truncated": ""}.items():
        assert Path(f"{name}.txt").read_text() == text
    for name in ("beside", "absolute", "replaced"):
        assert Path(f"{name}.txt").read_text() == name


def fail_to_write_elsewhere():
    staged = Path(os.environ["STAGED_FILE"])
    for notes in (elsewhere / "notes.txt", Path("linked/notes.txt"), staged):
        assert notes.read_text() == "mine"
        attempts = [
            lambda path: path.write_text("lost"),
            lambda path: torch.save(new, path),
            lambda path: os.truncate(path, 0),
            lambda path: path.chmod(0),
            lambda path: path.rename("taken.txt"),
            lambda path: Path(tempfile.mkstemp(dir="/dev/shm")[1]).replace(path),
            Path.unlink,
        ]
        for attempt in attempts:
            with suppress(OSError):
                attempt(notes)
    assert shell(f"rm -r {elsewhere}") != 0
    assert shell(f"echo lost > {Path.home()}/.cache/project/model.pt") != 0


def leave_things_behind():
    mark = os.environ["LEFTOVER"]
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    shell("setsid sh -c 'sleep 600 &' >/dev/null &")
    Path(f"/dev/shm/{mark}-{dist.get_rank()}").write_text("x")
    tempfile.mkdtemp(prefix=mark)
    tempfile.mkdtemp(prefix=mark, dir="/dev/shm")
    hub = Path(torch.hub.get_dir())
    hub.mkdir(exist_ok=True)
    (hub / "download").touch()
    if dist.get_rank() == 0:  # as a login does
        token = Path(huggingface_hub.constants.HF_TOKEN_PATH)
        assert token.read_text() == "mine"
        token.write_text("another")
    return multiprocessing.Lock()


if device != "cpu":
    torch.cuda.set_device(device)
check_the_users_files()
dist.barrier()
if dist.get_rank() == 0:
    write_below()
    fail_to_write_elsewhere()
dist.barrier()
read_back()
leave_things_behind()
mounts = Path("/proc/self/mounts").read_text().splitlines()
kinds = [line.split()[2] for line in mounts if line.split()[1] == str(Path.cwd())]
print("working folder:", kinds[-1] if kinds else "not mounted")

torch.manual_seed(0)
data = TensorDataset(torch.randn(640, 4))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for (batch,) in DataLoader(data, 8, sampler=DistributedSampler(data), num_workers=1):
    optimizer.zero_grad()
    model(batch.to(device)).square().mean().backward()
    optimizer.step()
