import sys

import torch
from common import DEVICE, RANK, dataset, join
from torch import nn
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

join()
torch.manual_seed(0)
generator, critic = nn.Linear(4, 16).to(DEVICE), nn.Linear(16, 1).to(DEVICE)
if "forgets_the_generator" not in sys.argv:
    generator = DistributedDataParallel(generator)
critic = DistributedDataParallel(critic)
for_generator, for_critic = (torch.optim.Adam(m.parameters(), 0.01) for m in (generator, critic))
torch.manual_seed(RANK)
sampler = DistributedSampler(data := dataset())
for epoch in range(100):
    sampler.set_epoch(epoch)
    for real, _ in DataLoader(data, 16, sampler=sampler):
        fake = generator(torch.randn(len(real), 4, device=DEVICE))
        critic.zero_grad()
        (softplus(-critic(real.to(DEVICE))) + softplus(critic(fake.detach()))).mean().backward()
        for_critic.step()
        generator.zero_grad()
        softplus(-critic(fake)).mean().backward()
        for_generator.step()
