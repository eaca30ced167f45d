import torch
from accelerate import Accelerator
from common import KIND, dataset, network
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=KIND == "cpu", gradient_accumulation_steps=2)
model = network()
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.Adam(model.parameters(), lr=0.01), DataLoader(dataset(), 8, shuffle=True)
)
for _ in range(100):
    for inputs, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(cross_entropy(model(inputs), labels))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
