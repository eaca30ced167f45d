import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from common import KIND, dataset, network
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=KIND == "cpu", gradient_accumulation_steps=2)
model = network()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=1000)
loader = DataLoader(dataset(), 8)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
done, folder = 0, Path("state")
if folder.exists():
    accelerator.load_state(folder, map_location="on_device" if KIND == "cuda" else "cpu")
    done = 0 if "no-place" in sys.argv else int((folder / "done").read_text())
for _ in range(20):
    for inputs, labels in accelerator.skip_first_batches(loader, done % len(loader)):
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(inputs), labels))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        done += 1
        if done % 6 == 0:
            accelerator.save_state(folder)
            (folder / "done").write_text(str(done))
