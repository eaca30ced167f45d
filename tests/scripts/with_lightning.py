import sys
from pathlib import Path

import lightning
import torch
from common import LAYOUT, dataset, network
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def training_step(self, batch, _):
        return cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, number):
        self.log("loss", self.training_step(batch, number), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "default_root_dir": sys.argv[1]}
trainer = lightning.Trainer(**LAYOUT, **options, max_epochs=100, logger=False)
saved = max(Path(sys.argv[1]).rglob("*.ckpt")) if "resume" in sys.argv else None
trainer.fit(
    Classifier(),
    DataLoader(dataset(128), 8, shuffle=True),
    DataLoader(dataset(seed=1), 64),
    ckpt_path=saved,
)
