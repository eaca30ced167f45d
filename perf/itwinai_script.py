"""mnist_rnn's quick preset under itwinai's TorchTrainer: `torchrun itwinai_script.py FOLDER`."""

import os
import sys
from importlib import import_module

from torch.utils.data import TensorDataset

from epochbench.datasets import mnist
from models.mnist_rnn import EPOCHS, SAMPLES, RowReader

BATCH, HELD_OUT = 64, 1_000


def main(folder: str) -> None:
    trainers = import_module("itwinai.torch.trainer")  # it is no dependency of ours
    config = {
        "batch_size": BATCH // int(os.environ["WORLD_SIZE"]),
        "shuffle_train": True,
        "num_workers_dataloader": 0,
        "optimizer": "adadelta",
        "optim_lr": 0.1,
        "dist_backend": "gloo",
    }
    trainer = trainers.TorchTrainer(
        config, EPOCHS["quick"], RowReader(), checkpoints_location=folder, disable_tqdm=True
    )
    parts = mnist.load(None, SAMPLES["quick"]), mnist.load_test(None, HELD_OUT)
    trainer.execute(*(TensorDataset(mnist.normalised(images), labels) for images, labels in parts))


if __name__ == "__main__":
    main(sys.argv[1])
