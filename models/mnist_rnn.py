"""An LSTM that reads an MNIST image row by row. Its steps are short, so overheads show."""

from functools import partial

from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Adadelta
from torch.utils.data import TensorDataset

from epochbench import Context, Workload
from epochbench.datasets import mnist

SAMPLES = {"quick": 6_400, "standard": 60_000, "full": None}
EPOCHS = {"quick": 3, "standard": 3, "full": 14}


class RowReader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(mnist.SIDE, 64, batch_first=True)
        self.head = nn.Sequential(
            nn.BatchNorm1d(64),
            nn.Dropout(0.25),
            nn.Linear(64, 32),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(32, mnist.CLASSES),
        )

    def forward(self, images: Tensor) -> Tensor:
        rows, _ = self.lstm(images)
        logits: Tensor = self.head(rows[:, -1])
        return logits


def evaluate(model: RowReader, batch: list[Tensor]) -> dict[str, Tensor]:
    images, labels = batch
    return {"accuracy": (model(mnist.normalised(images)).argmax(dim=1) == labels).double().mean()}


def workload(context: Context) -> Workload:
    tested = 1_000 if context.preset == "quick" else None
    return Workload(
        model=RowReader,
        dataset=lambda: TensorDataset(*mnist.load(context.data, SAMPLES[context.preset])),
        loss=lambda model, batch: cross_entropy(model(mnist.normalised(batch[0])), batch[1]),
        batch_size=64,
        min_batch_size=2,  # for batch norm
        epochs=EPOCHS[context.preset],
        optimizer=partial(Adadelta, lr=0.1),
        schedule=lambda epochs_done, _: 0.7 ** int(epochs_done),
        eval_dataset=lambda: TensorDataset(*mnist.load_test(context.data, tested)),
        evaluate=evaluate,
        # The LSTM stays in FSDP's root, which keeps its weights whole from forward to backward.
        blocks=lambda model: [model.head],
        data_id=None if context.data else mnist.GENERATED_ID,
        fetch=mnist.fetch,
        loss_rel_tolerance=0.15,  # from the spread over seeds, in docs/measurements.md
        loss_abs_tolerance=0.1,
    )
