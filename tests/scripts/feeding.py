"""A DDP script at a global batch of 16. Each argument turns on a way to feed it, good or bad."""

import itertools
import random
import sys
from dataclasses import dataclass

import numpy as np
import torch
from common import DEVICE, RANK, WORLD, dataset, join, network
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data as td


def on(*habits):
    return any(habit in sys.argv for habit in habits)


class Augmented(td.Dataset):
    def __len__(self):
        return len(table)

    def __getitem__(self, index):
        features, label = table[index]
        if on("own_generator"):
            return features + 0.1 * torch.randn(16, generator=generator), label
        return features * random.uniform(0.9, 1.1) + torch.randn(16) * np.random.rand() / 9, label


class Stream(td.IterableDataset):
    def __iter__(self):
        order = list(range(len(table)))
        if on("shuffled_by_rank"):
            random.Random(RANK).shuffle(order)
        order = order if on("unsplit") else order[RANK::WORLD]
        worker = td.get_worker_info()
        if worker and not on("workers_repeat"):
            order = order[worker.id :: worker.num_workers]
        return (table[index] for index in (itertools.cycle(order) if on("endless") else order))


@dataclass
class Batch:
    features: torch.Tensor
    labels: torch.Tensor


def collate(samples):
    features, labels = td.default_collate(samples)
    if on("pairs"):
        return torch.cat([features, features.flip(1)]), labels.repeat(2)
    if on("list"):
        return list(features), labels
    if on("packed"):
        return features.view(1, -1), labels
    if on("masked"):
        return features * (torch.rand_like(features) > 0.1), labels
    return Batch(features, labels)


def make_loader():
    options = {"batch_size": size, "num_workers": 2 * on("workers")}
    if on("pairs", "list", "packed", "masked", "dataclass"):
        options["collate_fn"] = collate
    if on("stream"):
        return td.DataLoader(Stream(), **options)
    source = Augmented() if on("augmented") else table
    if on("own_labels"):
        source = td.TensorDataset(table.tensors[0], (table.tensors[1] + RANK) % 4)
    if on("split_by_rank"):
        source, _ = td.random_split(source, [192, 64], torch.Generator().manual_seed(RANK))
    if on("split_twice", "split_by_hand"):
        source = td.Subset(source, range(RANK, len(source), WORLD))
    if on("overlap"):
        source = td.Subset(source, range(RANK * 64, RANK * 64 + len(source) // WORLD))
    if on("no_sampler"):
        return td.DataLoader(source, **options)
    if on("split_by_hand", "overlap"):
        return td.DataLoader(source, shuffle=True, **options)
    if on("weighted"):
        sampler = td.WeightedRandomSampler(table.tensors[1] + 1.0, len(source) // WORLD)
    else:
        sampler = td.DistributedSampler(source, seed=RANK * on("sampler_seed"))
    return td.DataLoader(source, sampler=sampler, **options)


def batches(epoch):
    if on("drawn"):
        return (table[torch.randint(len(table), (size,))] for _ in range(16))
    if on("indexed"):
        order = torch.randperm(len(table), generator=torch.Generator().manual_seed(epoch))
        order = order[RANK * 64 :][: len(table) // WORLD] if on("overlap") else order[RANK::WORLD]
        return (table[indices] for indices in order.split(size))
    if isinstance(loader.sampler, td.DistributedSampler):
        loader.sampler.set_epoch(epoch)
    if on("skipping"):
        return itertools.islice(loader, RANK, None, WORLD)
    if on("cut_short"):
        return itertools.islice(loader, len(loader) // WORLD)
    return itertools.repeat(next(iter(loader)), 99) if on("one_batch") else loader


join()
torch.manual_seed(0)
table, size = dataset(), 16 if on("weak") else 16 // WORLD
model = DistributedDataParallel(network().to(DEVICE))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
torch.manual_seed(0 if on("one_seed") else 1 + RANK)
generator = torch.Generator().manual_seed(RANK)
loader = make_loader()
for epoch in range(100):
    for batch in batches(epoch):
        features, labels = vars(batch).values() if isinstance(batch, Batch) else batch
        features = torch.stack(features) if on("list") else features.view(len(labels), 16)
        if on("own_statistics"):
            features = features - table.tensors[0][RANK::WORLD].mean(0)
        optimizer.zero_grad()
        if on("one_input"):  # as a graph is
            scores = features.to(DEVICE)[:, :4] * model(torch.ones(1, 16, device=DEVICE))
        else:
            scores = model(features.to(DEVICE))
        cross_entropy(scores, labels.to(DEVICE)).backward()
        optimizer.step()
