"""Workloads whose start, state or data set can part from one process's, and their right twins."""

import os
import random
from collections import Counter, deque
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, IterableDataset, Subset, TensorDataset
from workloads import INPUTS, LABELS, RANK, SIZE, WORLD, classify, layers, mlp


def total(tensor, operation=dist.ReduceOp.SUM):
    dist.all_reduce(tensor, operation)
    return tensor


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts)


# The start


def pretrained(on_ranks, *, frozen=False):
    def network():
        model = layers()
        if RANK in on_ranks:
            stored = torch.randn(48, 16, generator=torch.Generator().manual_seed(5)) / 4
            model[0].weight.data.copy_(stored)
        model[0].requires_grad_(not frozen)
        return model

    return mlp(model=network)


class Rotary(nn.Module):
    def __init__(self, base=100.0):
        super().__init__()
        self.register_buffer("inv_freq", base ** -(torch.arange(48) / 48), persistent=False)

    def forward(self, x):
        return x * (3 * self.inv_freq).cos().to(x)


def rotary(base=100.0):
    return mlp(model=lambda: layers(Rotary(base)))


def with_buffer(value):
    def network():
        model = layers()
        model.register_buffer("note", torch.tensor(value()))
        return model

    return mlp(model=network)


def unseeded_weights():
    model = layers()
    model[2].bias.data += torch.from_numpy(np.random.default_rng().normal(size=4)).float()
    return model


# State that feeds the loss


class Quantiser(nn.Module):
    """Its codebook follows a moving average of the samples."""

    def __init__(self, reduce=lambda sums: sums, every=1):
        super().__init__()
        self.reduce, self.every, self.calls = reduce, every, 0
        self.register_buffer("counts", torch.ones(8))
        self.register_buffer("sums", torch.randn(8, 48) / 2)

    def forward(self, z):
        codebook = (self.sums / self.counts[:, None]).to(z.dtype)
        nearest = (z.detach()[:, None] - codebook).square().sum(2).argmin(1)
        self.calls += self.training
        if self.training and self.calls % self.every == 0:
            chosen = F.one_hot(nearest, 8).float()
            self.counts.lerp_(self.reduce(chosen.sum(0)).to(self.counts), 0.1)
            self.sums.lerp_(self.reduce(chosen.T @ z.detach().float()).to(self.sums), 0.1)
        return z + (codebook[nearest] - z).detach()


def quantised(*before, **options):
    return mlp(model=lambda: layers(*(layer() for layer in before), Quantiser(**options)))


NORM, DROPOUT = partial(nn.BatchNorm1d, 48), partial(nn.Dropout, 0.2)


class Centre(nn.Module):
    """It moves its centre before it uses it."""

    def __init__(self, reduce):
        super().__init__()
        self.reduce, self.centre = reduce, torch.zeros(48)

    def forward(self, x):
        if self.training:
            self.centre = self.centre.to(x).lerp(self.reduce(x.detach().mean(0)), 0.3)
        return x - self.centre


def centring(reduce, *before):
    return mlp(model=lambda: layers(*(layer() for layer in before), Centre(reduce)))


def queued(share):
    queue = deque(maxlen=3)

    def loss(model, batch):
        logits = model(batch[0])
        penalty = sum((logits @ older.T).logsumexp(1).mean() for older in queue)
        queue.append(share(logits.detach()))
        return F.cross_entropy(logits, batch[1]) + 0.1 * penalty

    return mlp(loss=loss)


def memory_bank():
    """Each sample is held to its own last prediction, and comes again only in the next epoch."""
    bank = {}

    def loss(model, batch):
        logits, numbers = model(batch[0]), batch[2].tolist()
        earlier = torch.stack(list(map(bank.get, numbers, logits.detach())))
        bank.update(zip(numbers, logits.detach() / 2, strict=True))
        return F.cross_entropy(logits, batch[1]) + F.mse_loss(logits, earlier)

    return mlp(loss=loss, dataset=lambda: TensorDataset(INPUTS, LABELS, torch.arange(SIZE)))


class ActNorm(nn.Module):
    """It takes its weight from the first batch."""

    def __init__(self, share):
        super().__init__()
        self.share, self.shift = share, nn.Parameter(torch.zeros(48))
        self.register_buffer("is_ready", torch.tensor(False))

    def forward(self, x):
        if not self.is_ready:
            self.shift.data.copy_(-self.share(x.detach()).mean(0))
            self.is_ready.fill_(True)
        return x + self.shift


def bounded_rows(*, frozen=False):
    def network():
        embedding = nn.Embedding(SIZE, 16, max_norm=1.0).requires_grad_(not frozen)
        return nn.Sequential(embedding, nn.Linear(16, 4))

    return mlp(model=network, dataset=lambda: TensorDataset(torch.arange(SIZE), LABELS))


def masked_after_each_step(draw):
    def network():
        model = layers()
        model.mask = torch.ones(16)
        return model

    def after_step(model):
        model.mask = (draw() > 0.2).float()

    def loss(model, batch):
        return classify(model, (batch[0] * model.mask.to(batch[0]), batch[1]))

    return mlp(model=network, loss=loss, after_step=after_step)


def weight_outside_the_model():
    scale = nn.Parameter(torch.ones(()))

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]) * scale.to(batch[0].device), batch[1])

    return mlp(loss=loss, optimizer=lambda weights: torch.optim.SGD([*weights, scale], 0.1))


class Tally(nn.Module):
    """All that it keeps is for a log."""

    def __init__(self):
        super().__init__()
        self.register_buffer("largest", torch.zeros(48))
        self.samples, self.history, self.report = 0, [], None

    def forward(self, x):
        self.largest.copy_(self.largest.maximum(x.detach().amax(0)))
        self.samples += len(x)
        self.history.append(x.mean().item())
        self.last = x
        if len(self.history) % 12 == 0:
            self.report = sum(self.history) / self.samples
        return x


class Positions(nn.Module):
    """It keeps a table for the size of the last batch."""

    def __init__(self):
        super().__init__()
        self.rows, self.table = 0, None

    def forward(self, x):
        if self.rows != len(x):
            self.rows, self.table = len(x), torch.linspace(0, 1, 48).repeat(len(x), 1).to(x)
        return x + self.table


# Counts of steps and samples


class Annealed(nn.Module):
    def __init__(self, count, weight, noise):
        super().__init__()
        self.body, self.count, self.weight, self.noise = layers(), count, weight, noise
        self.register_buffer("samples_seen", torch.zeros((), dtype=torch.long))

    def forward(self, x, labels):
        weight = self.weight(self.samples_seen.clone())
        if self.training:
            self.samples_seen += self.count(x)
        logits = self.body(x + 0.1 * torch.randn_like(x) if self.noise else x)
        return F.cross_entropy(logits, labels) + weight * logits.square().mean()


def ramp(seen):
    return (seen / 2000).clamp(max=1)


def annealed(count=len, weight=ramp, *, noise=False):
    return mlp(model=partial(Annealed, count, weight, noise), loss=lambda model, b: model(*b))


def all_samples(x):
    return total(torch.tensor(len(x), device=x.device))


SEEN = 0


def counted_in_a_global(devices, use):
    def loss(model, batch):
        global SEEN
        SEEN += len(batch[0]) * devices
        logits = model(batch[0])
        if use == "gradient":  # as a gradient reversal layer does
            logits = logits.detach() + (logits - logits.detach()) * (1 + SEEN / 500)
        smoothing = min(SEEN / 2000, 0.5) if use == "loss" else 0.0
        return F.cross_entropy(logits, batch[1], label_smoothing=smoothing)

    return mlp(loss=loss)


def counted_after_each_step(samples):
    progress = {"seen": 0}

    def after_step(model):
        progress["seen"] += samples
        model[0].weight *= 1 - progress["seen"] / 50_000

    return mlp(after_step=after_step)


def with_a_target(count):
    """A frozen copy of the head is renewed after every 96 samples."""

    def network():
        model = nn.ModuleDict({"online": layers(), "target": layers().requires_grad_(False)})
        model.seen = 0
        return model

    def loss(model, batch):
        model.seen += count(batch[0])
        gap = model.online(batch[0]) - model.target(batch[0])
        return classify(model.online, batch) + gap.square().mean() / 10

    def after_step(model):
        if model.seen >= 96:
            model.seen = 0
            model.target.load_state_dict(model.online.state_dict())

    return mlp(model=network, loss=loss, after_step=after_step)


def with_a_frozen_offset(reduce, *, after_the_step=False):
    """It follows the inputs' mean, in the forward pass or after the step."""

    def network():
        model = layers()
        model.offset = nn.Parameter(torch.zeros(16), requires_grad=False)
        return model

    def follow(model):
        model.offset.data.lerp_(reduce(model.centre.clone()), 0.3)

    def loss(model, batch):
        centred = batch[0] - model.offset
        model.centre = batch[0].mean(0)
        if not after_the_step:
            follow(model)
        return classify(model, (centred, batch[1]))

    return mlp(model=network, loss=loss, after_step=follow if after_the_step else None)


def collected(reduce, every=8):
    """Each rank adds up its own inputs. Now and then their mean becomes an offset."""

    def network():
        model = layers()
        model.register_buffer("offset", torch.zeros(16))
        model.sums, model.steps = torch.zeros(16), 0
        return model

    def loss(model, batch):
        model.sums += batch[0].sum(0).cpu()
        return classify(model, (batch[0] - model.offset, batch[1]))

    def after_step(model):
        model.steps += 1
        if model.steps % every == 0:
            model.offset.copy_(reduce(model.sums.to(model.offset)) / (32 * every))
            model.sums.zero_()

    return mlp(model=network, loss=loss, after_step=after_step)


class NotesOnItsWeight(nn.Linear):
    def __init__(self, reduce):
        super().__init__(16, 48)
        self.reduce = reduce

    def forward(self, x):
        centred = x - getattr(self.weight, "centre", 0)
        self.weight.centre = self.reduce(x.mean(0))
        return super().forward(centred)


def noted_on_a_weight(reduce):
    return mlp(model=lambda: nn.Sequential(NotesOnItsWeight(reduce), *layers()[1:]))


def balanced(share):
    """A term's weight follows its share of the loss."""

    def network():
        model = layers()
        model.register_buffer("balance", torch.tensor(1.0))
        return model

    def loss(model, batch):
        fit, size = classify(model, batch), model(batch[0]).pow(4).mean() * 50
        value = fit + model.balance.clone() * size
        model.balance.lerp_(share(size.detach().clone(), (fit + size).detach()), 0.2)
        return value

    return mlp(model=network, loss=loss)


def with_a_history(share, *, is_read=True):
    """Once 300 losses are known, their mean scales the loss."""
    history = deque(maxlen=300)

    def loss(model, batch):
        each = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
        scale = np.mean(history) if is_read and len(history) == 300 else 1
        history.extend(share(each.detach()).tolist())
        return each.mean() / scale

    return mlp(loss=loss)


def counted_labels():
    """Only the sum of the ranks' counts is used."""
    counts, progress = Counter(), {"steps": 0, "smoothing": 0.0}

    def loss(model, batch):
        counts.update(batch[1].tolist())
        return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=progress["smoothing"])

    def after_step(model):
        progress["steps"] += 1
        if progress["steps"] == 9:
            zeros = total(torch.tensor(counts[0], device=model[0].weight.device))
            progress["smoothing"] = zeros.item() / 1000

    return mlp(loss=loss, after_step=after_step)


def with_a_late_teacher(on_ranks):
    steps = [0]

    def network():
        model = layers()
        model.hidden = [nn.Linear(16, 4).requires_grad_(False)]
        if RANK in on_ranks:
            model.hidden[0].weight.fill_(0.1)
        return model

    def loss(model, batch):
        steps[0] += 1
        value = classify(model, batch)
        if steps[0] < 14:
            return value
        taught = F.linear(batch[0], model.hidden[0].weight.to(batch[0]))
        return value + F.mse_loss(model(batch[0]), taught) / 10

    return mlp(model=network, loss=loss)


def told_by_the_schedule():
    progress = {"done": 0.0}

    def schedule(done, epochs):
        progress["done"] = done / epochs
        return 1 - progress["done"] / 2

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]) * (1 + progress["done"]), batch[1])

    return mlp(loss=loss, schedule=schedule)


class Curriculum(Dataset):
    def __init__(self, devices=1):
        self.devices, self.served = devices, 0

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.served += self.devices
        return INPUTS[index] * (1 if self.served < 600 else 0.5), LABELS[index]


# The data set


def split(seed=None, *, by_mask=False, **changes):
    def train_split():
        generator = np.random.default_rng(seed)
        kept = generator.permutation(SIZE)[: generator.integers(100, 300) if by_mask else 256]
        return Subset(TensorDataset(INPUTS, LABELS), kept.tolist())

    return mlp(dataset=train_split, **changes)


def with_labels(labels):
    return mlp(dataset=lambda: list(zip(INPUTS, labels(), strict=True)))


def one_label_at_random():
    labels = LABELS.clone()
    labels[random.SystemRandom().randrange(SIZE)] += 1
    labels[os.getpid() % SIZE] += 2
    return labels % 4


def classes_by_process():
    """Stands for the order of a set, which a rank and its reference share."""
    smoothing = os.getpid() % 97 / 200
    return mlp(loss=partial(classify, label_smoothing=smoothing))


class Readings(IterableDataset):
    def __init__(self, offset=0.0, seed=0):
        self.offset, self.kept = offset, np.random.default_rng(seed).permutation(SIZE)[:320]

    def __iter__(self):
        return ((INPUTS[row] + self.offset, LABELS[row]) for row in self.kept)


def streamed(**options):
    return mlp(dataset=partial(Readings, **options), samples=256)


def divided_by_all_samples():
    def loss(model, batch):
        return classify(model, batch, reduction="sum") / all_samples(batch[0])

    return mlp(loss=loss)


def mean(tensor):
    return total(tensor) / WORLD
