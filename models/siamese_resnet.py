"""One ResNet-18 shared over two MNIST images, and a head that says whether their classes match."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.optim import Adadelta
from torch.utils.data import TensorDataset
from torchvision.models import resnet18

from epochbench import Context, InputError, Workload
from epochbench.datasets import mnist

PAIRS = {"quick": 32, "standard": 30_000, "full": 60_000}
EPOCHS = {"quick": 3, "standard": 3, "full": 15}


class Siamese(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.resnet = resnet18()
        self.resnet.conv1 = nn.Conv2d(1, 64, kernel_size=7, stride=2, padding=3, bias=False)
        self.resnet.fc = nn.Identity()
        self.head = nn.Sequential(nn.Linear(1024, 256), nn.ReLU(), nn.Linear(256, 1))

    def forward(self, pairs: Tensor) -> Tensor:
        """Both images of every pair go through the ResNet in one pass."""
        features = self.resnet(pairs.reshape(-1, 1, mnist.SIDE, mnist.SIDE))
        logits: Tensor = self.head(features.reshape(len(pairs), -1))
        return logits.squeeze(1)

    def stages(self) -> list[nn.Module]:
        resnet = self.resnet
        return [*resnet.layer1, *resnet.layer2, *resnet.layer3, *resnet.layer4]


def pairs(data: Path | None, count: int, *, test: bool = False) -> TensorDataset:
    """Every other pair shows one class twice."""
    load = mnist.load_test if test else mnist.load
    images, labels = load(data, None if data else max(count, 1_000))
    classes = [np.flatnonzero(labels.numpy() == label) for label in labels.unique().tolist()]
    if len(classes) < 2:
        raise InputError(f"the images in {data} are all of one class, and pairs need two.")
    random = np.random.RandomState(0)
    count = min(count, len(images))
    same = np.arange(count) % 2 == 0
    first = random.randint(0, len(classes), count)
    second = np.where(same, first, (first + random.randint(1, len(classes), count)) % len(classes))

    kinds = np.stack([first, second], axis=1)
    chosen = np.empty_like(kinds)
    for kind, members in enumerate(classes):
        chosen[kinds == kind] = random.choice(members, np.count_nonzero(kinds == kind))
    return TensorDataset(images[torch.from_numpy(chosen)], torch.from_numpy(same))


def loss(model: Siamese, batch: list[Tensor]) -> Tensor:
    images, same = batch
    return binary_cross_entropy_with_logits(model(mnist.normalised(images)), same.float())


def evaluate(model: Siamese, batch: list[Tensor]) -> dict[str, Tensor]:
    images, same = batch
    return {"accuracy": ((model(mnist.normalised(images)) > 0) == same).double().mean()}


def workload(context: Context) -> Workload:
    quick = context.preset == "quick"
    return Workload(
        model=Siamese,
        dataset=lambda: pairs(context.data, PAIRS[context.preset]),
        loss=loss,
        batch_size=16 if quick else 64,
        min_batch_size=2,  # batch norm over one pair leaves next to nothing to learn from
        epochs=EPOCHS[context.preset],
        # Over only a few steps, a rate of 1.0 makes the loss spike.
        optimizer=partial(Adadelta, lr=0.1 if quick else 1.0),
        schedule=lambda epochs_done, _: 0.7 ** int(epochs_done),
        eval_dataset=lambda: pairs(context.data, 32 if quick else 5_000, test=True),
        evaluate=evaluate,
        blocks=Siamese.stages,
        data_id=None if context.data else mnist.GENERATED_ID,
        fetch=mnist.fetch,
        loss_rel_tolerance=0.25,  # from the spread over seeds, in docs/measurements.md
        loss_abs_tolerance=0.12,
    )
