"""A DDP script. Each argument turns on a habit, good or bad."""

import contextlib
import io
import sys
import time

import torch
import torch.distributed as dist
from common import DEVICE, KIND, RANK, WORLD, dataset, join, network
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_
from torch.utils.data import DataLoader, DistributedSampler


def on(*habits):
    return any(habit in sys.argv for habit in habits)


join()
torch.autograd.set_detect_anomaly(on("anomaly"))
torch.manual_seed(RANK if on("unseeded") else 0)
model = inner = network().to(DEVICE)
if on("wider") and WORLD > 1:
    model = inner = inner.append(torch.nn.Linear(4, 4, device=DEVICE))
if not on("by_hand"):
    model = DistributedDataParallel(inner)
if on("compile"):
    model = torch.compile(model, backend="aot_eager")
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler(KIND, enabled=on("scaler"))

data = dataset(seed=RANK * on("own_data"))
takes_all = on("no_sampler", "own_order", "sliced", "own_data")
sampler = None if takes_all else DistributedSampler(data, WORLD, RANK)
batch_size = 16 // WORLD if on("strong") else 16
order = torch.Generator().manual_seed(RANK * on("own_order"))
options = {"generator": order, "num_workers": int(on("workers"))}
loader = DataLoader(data, batch_size, shuffle=takes_all, sampler=sampler, **options)
parts, passes, steps = 2 if on("accumulate") else 1, 0, 0

for epoch in range(1 if on("short") else 100):
    if sampler and not on("no_set_epoch"):
        sampler.set_epoch(epoch)
    for batch in loader:  # the loop
        inputs, labels = (x[RANK::WORLD] if on("sliced") else x for x in batch)
        if on("zeroed_first"):
            optimizer.zero_grad()
        is_last = (passes := passes + 1) % parts == 0
        skips_sync = (on("no_sync") and not is_last) or (on("lapses") and steps == 7)
        with model.no_sync() if skips_sync else contextlib.nullcontext():
            with torch.autocast(KIND, torch.bfloat16, enabled=on("bf16") and WORLD > 1):
                outputs = (inner if on("bypassed") else model)(inputs.to(DEVICE))
            reduction = "sum" if on("sum_loss") else "mean"
            loss = cross_entropy(outputs.float(), labels.to(DEVICE), reduction=reduction) / parts
            scaler.scale(loss / WORLD if on("divided") else loss).backward()  # the backward pass
        if not is_last:
            continue
        if on("clip_first"):
            clip_grad_norm_(model.parameters(), 0.1)
        for weight in model.parameters() if on("by_hand") else ():
            dist.all_reduce(weight.grad)
            weight.grad /= 1 if on("summed") else WORLD
        if on("clip"):
            scaler.unscale_(optimizer)
            clip_grad_norm_(model.parameters(), 0.1)
        if on("edits"):
            inner[0].weight.grad.sign_()
        if not on("never_steps"):
            scaler.step(optimizer)
            scaler.update()
        optimizer.zero_grad()
        steps += 1
        if on("logs") or steps % 4 == 0:
            print(loss.item())  # the log
        if on("raises") and RANK == WORLD - 1:
            raise ValueError("planted")  # the fault
        if on("pauses") and steps == 8 and RANK == 0:
            for batch in DataLoader(data, 128):
                with torch.no_grad():
                    inner(batch[0].to(DEVICE))
                time.sleep(0.5)
            torch.save(inner.state_dict(), io.BytesIO())
            time.sleep(0.5)
