"""An FSDP2 script that starts from a checkpoint. Each argument turns on a habit, good or bad."""

import sys

import torch
from common import DEVICE, KIND, RANK, WORLD, dataset, join, network
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn import utils
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

join()
torch.manual_seed(0)
saved, model, mesh = network().state_dict(), network(), init_device_mesh(KIND, (WORLD,))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
policy = MixedPrecisionPolicy(torch.bfloat16 if "bf16" in sys.argv else None)
for module in (model[0], model):
    fully_shard(module, mesh=mesh, mp_policy=policy)
saved = {name: distribute_tensor(weight, mesh, [Shard(0)]) for name, weight in saved.items()}
if not (RANK and "loaded_on_rank_0" in sys.argv):
    model.load_state_dict(saved)
if "forward_first" in sys.argv:
    with torch.no_grad():
        model(torch.ones(1, 16, device=DEVICE))
if "optimizer_first" not in sys.argv:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
sampler = DistributedSampler(data := dataset())
for epoch in range(100):
    sampler.set_epoch(epoch)
    for inputs, labels in DataLoader(data, 16 // WORLD, sampler=sampler):
        model.zero_grad()
        cross_entropy(model(inputs.to(DEVICE)).float(), labels.to(DEVICE)).backward()
        if "clip_own_shard" in sys.argv:
            norm = utils.get_total_norm([weight.grad.to_local() for weight in model.parameters()])
            utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
        elif "clip" in sys.argv:
            utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
