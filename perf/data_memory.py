"""The memory that a data set takes on a node, as the node's ranks grow."""

from perf.common import bench, scratch

DATA_MIB = 512

# At its last step, each rank notes its proportional share of all memory but the libraries' files.
MODEL = """
import os, psutil, torch
from epochbench import Workload

def loss(model, batch):
    if model.training and (steps.append(0) or len(steps) == 5 + 8):
        torch.distributed.barrier()
        maps = psutil.Process().memory_maps()
        share = sum(part.pss for part in maps if ".so" not in part.path)
        with open("{folder}/{{WORLD_SIZE}}-{{RANK}}.{mib}".format(**os.environ), "w") as out:
            print(share, file=out)
        torch.distributed.barrier()
    return model(batch[0]).square().mean()

steps = []
workload = Workload(
    model=lambda: torch.nn.Linear(256, 1),
    dataset=lambda: torch.utils.data.TensorDataset(torch.ones({mib} * 1024, 256)),
    loss=loss,
    optimizer=lambda weights: torch.optim.SGD(weights, lr=1e-4),
    batch_size=64,
    epochs=1,
)
"""


def main() -> None:
    """The same runs with 1 MiB of data give what is not the data's."""
    with scratch() as folder:
        for mib in (1, DATA_MIB):
            (model := folder / f"data{mib}.py").write_text(MODEL.format(folder=folder, mib=mib))
            bench(
                folder, f"--model={model}", "--strategy=ddp", "--topology=1x2,1x4,1x8", "--steps=8"
            )
        for ranks in (1, 2, 4, 8):
            small, large = (
                sum(int(file.read_text()) for file in folder.glob(f"{ranks}-*.{mib}")) / 2**20
                for mib in (1, DATA_MIB)
            )
            print(f"  {ranks} ranks: {(large - small) / (DATA_MIB - 1):.2f} copies of the data")
