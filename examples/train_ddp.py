"""An ordinary DDP script, which knows nothing of epochbench. torchrun starts it too."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--batch-size", type=int, default=512, help="for each device")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--log-every", type=int, help="steps between logs of the weights")
    parser.add_argument("--output", type=Path, default=Path("model.pt"))
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group(dist.get_default_backend_for_device(device))

    torch.manual_seed(0)
    inputs = torch.randn(32_768, 256)
    dataset = TensorDataset(inputs, inputs[:, :10].argmax(dim=1))
    sampler: DistributedSampler[int] = DistributedSampler(dataset)
    loader = DataLoader(dataset, options.batch_size, sampler=sampler)
    layers = nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10)
    model = DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), options.lr)

    for epoch in range(options.epochs):
        sampler.set_epoch(epoch)
        for step, (batch, labels) in enumerate(loader, epoch * len(loader) + 1):
            loss = cross_entropy(model(batch.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if options.log_every and step % options.log_every == 0 and dist.get_rank() == 0:
                print([weight.detach().quantile(0.99) for weight in model.parameters()])
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")

    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), options.output)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
