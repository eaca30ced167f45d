"""A first verified result for a tiny model, over the import that any training script pays for."""

import sys

from perf.common import bench, scratch, seconds_of, show

ROUNDS = 7
OPTIONS = "--model=examples/my_model.py", "--strategy=ddp", "--topology=1x2", "--epochs=1"


def main() -> None:
    ours, imports = [], []
    for _ in range(ROUNDS):
        imports.append(seconds_of(sys.executable, "-c", "import torch, torch._dynamo"))
        with scratch() as folder:
            seconds, run = bench(folder, *OPTIONS)
        assert run.records[-1].verification == "verified"
        ours.append(seconds)
    show("the run", ours, " s")
    show("import torch, torch._dynamo", imports, " s")
    show("ratio", [run / alone for run, alone in zip(ours, imports, strict=True)], "x")
