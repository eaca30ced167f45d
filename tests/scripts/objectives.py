"""A DDP script at a global batch of 16. Each argument changes its model, loss or optimizer."""

import copy
import sys

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from common import DEVICE, KIND, RANK, WORLD, dataset, join, network
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler


def on(*habits):
    return any(habit in sys.argv for habit in habits)


class Centre(nn.Module):
    """A running mean that feeds the loss."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, scores):
        centred = scores - self.mean
        if not on("after_step"):
            self.follow(scores.detach().mean(0))
        return centred

    def follow(self, mean):
        if not on("own_centre"):
            dist.all_reduce(mean)
            mean /= WORLD
        self.mean = self.mean.lerp(mean, 0.5)


class Recomputed(nn.Sequential):
    def forward(self, features):
        return checkpoint(super().forward, features, use_reentrant=False)


def gathered(scores):
    if not on("cut_off"):
        return torch.cat(differentiable.all_gather(scores))
    parts = [torch.empty_like(scores) for _ in range(WORLD)]
    dist.all_gather(parts, scores.detach())
    parts[RANK] = scores
    return torch.cat(parts)


def loss_of(features, labels):
    if on("mixup"):
        share, order = np.random.beta(1, 1), torch.randperm(len(labels))
        scores = model(features.lerp(features[order], share))
        return cross_entropy(scores, labels).lerp(cross_entropy(scores, labels[order]), share)
    if on("noise"):
        noise = torch.randn(features.shape, generator=generator).to(DEVICE)
        return mse_loss(model(features + noise), noise[:, :4])
    scores = model(features)
    if on("teacher"):
        with torch.no_grad():
            labels = teacher(features).mul(5).softmax(1)
    if on("contrastive"):
        scores = gathered(scores)
        return cross_entropy(scores @ scores.flip(1).T, torch.arange(len(scores), device=DEVICE))
    if on("tokens"):
        labels = labels.where(features[:, 8] > -0.5, -100)
    if on("all_tokens"):
        count = (labels != -100).sum()
        dist.all_reduce(count)
        return cross_entropy(scores, labels, reduction="sum") / count * WORLD
    loss = cross_entropy(scores, labels, reduction="sum" if on("sum") else "mean")
    if on("penalty", "penalty_on_rank_0") and not (RANK and on("penalty_on_rank_0")):
        loss = loss + 0.1 * inner[0].weight.square().sum()
    if on("annealed", "annealed_per_rank"):
        loss = (
            loss + 0.1 * steps * (WORLD if on("annealed_per_rank") else 1) * scores.square().mean()
        )
    return loss


def make_optimizers():
    rate = 0.01 * WORLD if on("scaled_rate") else 0.01
    if on("two_optimizers"):
        return [
            torch.optim.Adam(inner[0].parameters(), rate),
            torch.optim.SGD(inner[3].parameters()),
        ]
    if on("zero_1"):
        return [ZeroRedundancyOptimizer(inner.parameters(), torch.optim.Adam, lr=rate)]
    return [torch.optim.Adam((inner[3] if on("head_only") else inner).parameters(), rate)]


join()
torch.manual_seed(RANK * on("own_teacher"))
teacher = network().to(DEVICE).eval()
torch.manual_seed(0)
np.random.seed(RANK)
inner = Recomputed(*network()) if on("recomputed") else network()
if on("batch_norm"):
    inner[1] = nn.Sequential(nn.BatchNorm1d(32), nn.Tanh())
if on("detached"):
    inner[0].register_forward_hook(lambda _, __, output: output.detach())
if on("centre", "own_centre"):
    inner.append(Centre())
model = DistributedDataParallel(inner.to(DEVICE), find_unused_parameters=on("thawed", "detached"))
average = copy.deepcopy(inner)
optimizers = make_optimizers()
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.95)
scaler = torch.amp.GradScaler(KIND, 2.0**24, enabled=on("fp16"))
torch.manual_seed(0 if on("one_seed") else 1 + RANK)
generator = torch.Generator().manual_seed(RANK) if on("own_generator") else None
sampler = DistributedSampler(data := dataset(128))
loader = DataLoader(data, 16 if on("weak") else 16 // WORLD, sampler=sampler)
steps = 0

for epoch in range(100):
    sampler.set_epoch(epoch)
    with torch.no_grad():
        average(data.tensors[0].to(DEVICE))
    model.train(not on("eval_mode") and not (on("eval_on_rank_0") and epoch and not RANK))
    inner[0].requires_grad_(not on("thawed") or epoch > 0)
    for features, labels in loader:
        if not on("never_zeroed"):
            model.zero_grad()
        with torch.autocast(KIND, torch.float16, enabled=on("fp16")):
            loss = loss_of(features.to(DEVICE), labels.to(DEVICE))
        if on("loss_reduced"):
            dist.all_reduce(loss)
            loss /= WORLD
        scaler.scale(loss).backward()
        if on("zeroed_early"):
            model.zero_grad(set_to_none=False)
        if on("clip", "clip_by_ranks"):
            if not on("clip_scaled"):
                scaler.unscale_(optimizers[0])
            nn.utils.clip_grad_norm_(
                model.parameters(), 0.1 * (WORLD if on("clip_by_ranks") else 1)
            )
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        for _ in range(WORLD if on("fast_schedule") else 0 if on("lone_schedule") and RANK else 1):
            schedule.step()
        with torch.no_grad():
            for averaged, weight in zip(average.parameters(), inner.parameters(), strict=True):
                averaged.lerp_(weight, 0.1)
                if on("decay", "decay_by_ranks"):
                    weight *= 1 - 0.001 * (WORLD if on("decay_by_ranks") else 1)
        if on("after_step"):
            inner[-1].follow(features[:, :4].mean(0))
        steps += 1
        if on("logs_total"):
            dist.all_reduce(loss)
