import collections
import sys

import deepspeed
import torch
from common import DEVICE, WORLD, dataset, join, network
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, DistributedSampler

deepspeed.ops.__compatible_ops__ = collections.defaultdict(bool)  # so that it compiles nothing
join()
model = network()
config = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.1,
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 10**4},
}
if "strong" in sys.argv:
    config["gradient_accumulation_steps"] = 2 // WORLD
if "clips_by_ranks" in sys.argv:
    config["gradient_clipping"] *= WORLD
for precision in {"fp16", "bf16"}.intersection(sys.argv):
    config[precision] = {"enabled": True}
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
sampler = DistributedSampler(data := dataset())
for epoch in range(100):
    sampler.set_epoch(epoch)
    for inputs, labels in DataLoader(data, 8, sampler=sampler):
        loss = cross_entropy(engine(inputs.to(DEVICE, model[0].weight.dtype)), labels.to(DEVICE))
        engine.backward(loss / WORLD if "divided" in sys.argv else loss)
        engine.step()
