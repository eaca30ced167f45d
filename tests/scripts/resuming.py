"""Plain torch that saves and resumes. Each argument changes one thing, for better or worse."""

import os
import pickle
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import DEVICE, KIND, RANK, dataset, join
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

HOW = set(sys.argv[1:])
FILE = Path("last.pt")
EVERY = 1 if "often" in HOW else 8 if "by-epoch" in HOW else 11  # an epoch has 8 steps
GENERATORS = torch.cuda if KIND == "cuda" else torch


class Augmented(Dataset):
    def __len__(self):
        return len(plain)

    def __getitem__(self, index):
        return plain[index][0] + 0.1 * torch.randn(16), plain[index][1]


join()
torch.manual_seed(0)
layers = nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Dropout(0.2), nn.Tanh(), nn.Linear(32, 4)
network = nn.Sequential(*layers).to(DEVICE)
model = DistributedDataParallel(network)
torch.manual_seed(1 + RANK)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 500)
if "cosine" in HOW:
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
scaler = torch.amp.GradScaler(KIND, enabled="scaled" in HOW)
plain = dataset(64 * dist.get_world_size())
data = Augmented() if "augmented" in HOW else plain
sampler = DistributedSampler(data)
loader = DataLoader(data, 8, sampler=sampler, num_workers=int("augmented" in HOW))
if "shuffled" in HOW:
    loader = DataLoader(dataset(64, seed=RANK), 8, shuffle=True)
parts = {"model": network, "optimizer": optimizer, "schedule": scheduler, "scaler": scaler}


def save(step):
    own = GENERATORS.get_rng_state().to(DEVICE)
    draws = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(draws, own)
    state = {name: part.state_dict() for name, part in parts.items()}
    state |= {"step": step, "random": [one.cpu() for one in draws]}
    if "async" in HOW and RANK == 0:
        dcp.async_save({"all": pickle.dumps(state)}, checkpoint_id="async", no_dist=True)
    elif RANK == 0:
        with Path("draft.pkl").open("wb") as file:
            (pickle.dump if "pickled" in HOW else torch.save)(state, file)
        os.rename("draft.pkl", FILE)  # noqa: PTH104


def load():
    if Path("async").exists():
        state = {"all": b""}
        dcp.load(state, checkpoint_id="async", no_dist=True)
        return pickle.loads(state["all"])
    if "pickled" in HOW and FILE.exists():
        return pickle.loads(FILE.read_bytes())
    return torch.load(FILE, map_location="cpu") if FILE.exists() else None


def batches(first_step):
    if "sampled" in HOW:
        while True:
            yield plain[torch.randint(len(plain), (8,))]
    for epoch in range(first_step // 8, 1 if "short" in HOW else 1000):
        sampler.set_epoch(0 if state and "no-epoch" in HOW else epoch)
        for number, batch in enumerate(loader):
            if epoch * 8 + number >= first_step:
                yield batch


step, draws = 0, None
state = None if "afresh" in HOW else load()
if state:
    if "no-buffers" in HOW:
        state["model"] |= dict(network.named_buffers())
    if "no-weights" in HOW:
        state["model"]["4.bias"] = network[4].bias
    for name, part in parts.items():
        if f"no-{name}" not in HOW:
            part.load_state_dict(state[name])
    step = state["step"]
    draws = None if "no-random" in HOW else state["random"][RANK]
    if draws is not None and step % 8 == 0:
        GENERATORS.set_rng_state(draws)
        draws = None

for count, (inputs, labels) in enumerate(batches(0 if "no-place" in HOW else step)):
    if draws is not None:  # the batches that it skipped have drawn too
        GENERATORS.set_rng_state(draws)
        draws = None
    loss = cross_entropy(model(inputs.to(DEVICE)), labels.to(DEVICE))
    if "hidden" in HOW:
        loss = loss + 0.1 * count * network[0].weight.square().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    scheduler.step()
    step += 1
    with Path(f"log{RANK}.txt").open("a") as log:
        log.write(f"{loss.item()}\n")
    if "best" in HOW and step % 3 == 0:
        cross_entropy(network.eval()(inputs.to(DEVICE)), labels.to(DEVICE))
        torch.save(network.train().state_dict(), f"best{RANK}.pt")
    if step % EVERY == 0 and "never" not in HOW:
        save(step)
