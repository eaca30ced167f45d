import torch
from common import DEVICE, KIND, WORLD, dataset, join, network
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

join()
torch.manual_seed(0)
model, mesh = network(), init_device_mesh(KIND, (WORLD,))
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
sampler = DistributedSampler(data := dataset())
for epoch in range(100):
    sampler.set_epoch(epoch)
    for number, (inputs, labels) in enumerate(DataLoader(data, 8, sampler=sampler), start=1):
        model.set_requires_gradient_sync(number % 2 == 0)
        (cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE)) / 2).backward()
        if number % 2 == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
