import sys

import torch
from common import LAYOUT, dataset, network
from lightning.fabric import Fabric
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

fabric = Fabric() if "all_gpus" in sys.argv else Fabric(**LAYOUT)
fabric.launch()
model = network()
model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.01))
loader = fabric.setup_dataloaders(DataLoader(dataset(), 16, shuffle=True))
for _ in range(100):
    for inputs, labels in loader:
        optimizer.zero_grad()
        fabric.backward(cross_entropy(model(inputs), labels))
        optimizer.step()
