"""Workloads, right and wrong. A run's model file imports them all, and picks one."""

import os
import random
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset, TensorDataset

from epochbench import Workload

SIZE = 384
INPUTS = torch.randn(SIZE, 16)
LABELS = INPUTS[:, :4].argmax(1)
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

ADAM = partial(optim.Adam, lr=3e-3)
ADAMW = partial(optim.AdamW, lr=3e-3, weight_decay=0.05, betas=(0.9, 0.95))
SGD = partial(optim.SGD, lr=0.1)
MOMENTUM = partial(optim.SGD, lr=0.02, momentum=0.9, weight_decay=1e-3)
NESTEROV = partial(optim.SGD, lr=0.02, momentum=0.9, nesterov=True, foreach=True)
FUSED = partial(optim.AdamW, lr=3e-3, fused=True)
RMSPROP = partial(optim.RMSprop, lr=1e-3)
ADAGRAD = partial(optim.Adagrad, lr=0.05)
ADAFACTOR = partial(optim.Adafactor, lr=1e-2)


def two_groups(weights):
    matrices, others = ([w for w in weights if (w.ndim > 1) == kind] for kind in (True, False))
    return optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], lr=3e-3)


class Centralised(optim.Adam):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.grad -= weight.grad.mean()
        super().step()


def cosine(done, epochs):
    return min(done / 0.2, 0.5 + 0.5 * np.cos(np.pi * done / epochs))


def classify(model, batch, **options):
    return F.cross_entropy(model(batch[0]), batch[1], **options)


def summed(model, batch):
    return classify(model, batch, reduction="sum")


def layers(*between):
    return nn.Sequential(nn.Linear(16, 48), *between, nn.ReLU(), nn.Linear(48, 4))


def mlp(**changes):
    usual = {"model": layers, "dataset": lambda: TensorDataset(INPUTS, LABELS), "loss": classify}
    return Workload(**usual | {"batch_size": 32, "epochs": 2, "optimizer": ADAM} | changes)


def dropout(**changes):
    return mlp(model=lambda: layers(nn.BatchNorm1d(48), nn.Dropout(0.3)), **changes)


def wide(*between, **changes):
    """Its middle weight is large enough for the replay to keep samples of it."""

    def network():
        middle = nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 512), *between
        return nn.Sequential(*middle, nn.Tanh(), nn.Linear(512, 4))

    return mlp(model=network, **changes)


def unit_rows(model):
    model[2].weight /= model[2].weight.norm(dim=1, keepdim=True)


def resnet(**changes):
    from torchvision.models.resnet import BasicBlock

    def network():
        stem = nn.Unflatten(1, (1, 4, 4)), nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8)
        head = nn.Dropout(0.1), nn.Flatten(), nn.Linear(128, 4)
        return nn.Sequential(*stem, BasicBlock(8, 8), BasicBlock(8, 8), *head)

    return mlp(model=network, **{"optimizer": MOMENTUM} | changes)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 16, num_layers=2, dropout=0.2, batch_first=True)
        self.head = nn.Linear(64, 4)

    def forward(self, x):
        return self.head(self.rnn(x.view(-1, 4, 4))[0].flatten(1))


class LayerScale(nn.Module):
    """The branch's gradient is a hundred-thousandth of the head's."""

    def __init__(self):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(16, 256), nn.GELU(), nn.Linear(256, 16))
        self.scale = nn.Parameter(torch.full((16,), 1e-5))
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        return self.head(x + self.scale * self.branch(x))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.spare = nn.Linear(16, 3), nn.Linear(2, 2)
        self.experts = nn.ModuleList(nn.Linear(16, 4) for _ in range(3))

    def forward(self, x):
        share, chosen = self.gate(x).softmax(1).max(1, keepdim=True)
        return sum(e(x) * share * (chosen == n) for n, e in enumerate(self.experts))


def in_bf16(**changes):
    def loss(model, batch):
        return F.cross_entropy(model(batch[0].bfloat16()).float(), batch[1])

    return mlp(model=lambda: layers().bfloat16(), loss=loss, **changes)


def fine_tuning():
    def pretrained():
        trainer = ADAM((model := layers()).parameters(), lr=0.02)
        for _ in range(30):
            classify(model, (INPUTS, LABELS)).backward()
            trainer.step()
            trainer.zero_grad()
        return model

    recipe = {"optimizer": partial(optim.AdamW, lr=2e-5), "schedule": cosine}
    return mlp(model=pretrained, batch_size=8, epochs=1, **recipe)


def teacher():
    """It changes weights in its own forward pass."""

    def loss(model, batch):
        with torch.no_grad():
            for slow, fast in zip(model[1].parameters(), model[0].parameters(), strict=True):
                slow.lerp_(fast, 0.1)
        return classify(model[0], batch) + F.mse_loss(model[0](batch[0]), model[1](batch[0]))

    return mlp(model=lambda: nn.ModuleList([layers(), layers().requires_grad_(False)]), loss=loss)


def penalised(model, batch):
    loss = classify(model, batch)
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + 0.1 * sum(gradient.square().sum() for gradient in gradients)


def spectral():
    return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16)), layers())


def frozen_statistics(model, batch):
    model[1].eval()
    return classify(model, batch)


def trains_only(model, batch):
    assert model.training
    return classify(model, batch)


def noisy(draw):
    return mlp(
        loss=lambda model, batch: classify(model, (batch[0] + 0.3 * draw(batch[0]), batch[1]))
    )


def own_generator(seed=None):
    generator = np.random.default_rng(seed)
    return noisy(lambda x: torch.from_numpy(generator.normal(size=x.shape)).to(x))


def vae(reduce):
    def loss(model, batch):
        mean, log_variance = model[0](batch[0]).chunk(2, dim=1)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        error = (model[1](code) - batch[0]).square().sum(1)
        return reduce(error + (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2)

    return mlp(model=lambda: nn.ModuleList([nn.Linear(16, 8), nn.Linear(4, 16)]), loss=loss)


def contrastive(gather=None, pairwise=False):
    def loss(model, batch):
        left, right = (F.normalize(model[side](batch[side]), dim=1) for side in (0, 1))
        targets = torch.arange(len(left), device=left.device)
        if gather and dist.get_world_size() > 1:
            right, targets = gather(right), targets + len(left) * dist.get_rank()
        logits = 7 * left @ right.T
        if pairwise:  # SigLIP's, which sums over each sample's negatives
            signs = 2 * F.one_hot(targets, len(right)) - 1
            return -F.logsigmoid(signs * (logits - 3)).sum(1).mean()
        return F.cross_entropy(logits, targets)

    def pairs():
        return TensorDataset(INPUTS, INPUTS + torch.randn_like(INPUTS))

    return mlp(model=lambda: nn.ModuleList([layers(), layers()]), dataset=pairs, loss=loss)


def with_gradients(tensor):
    import torch.distributed.nn

    return torch.cat(torch.distributed.nn.all_gather(tensor))


def without_gradients(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.detach())
    parts[dist.get_rank()] = tensor
    return torch.cat(parts)


def centred(divisor):
    def loss(model, batch):
        dist.all_reduce(total := batch[0].mean(0) + 1)
        return classify(model, (batch[0] - total / divisor, batch[1]))

    return mlp(loss=loss)


def logs_its_loss(model, batch):
    dist.all_reduce((loss := classify(model, batch)).detach().clone())
    return loss


class Rows(Dataset):
    """`pick` gives the row for an index."""

    def __init__(self, pick=lambda index: index, noise=lambda: 0, size=SIZE):
        self.pick, self.noise, self.size = pick, noise, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        row = self.pick(index)
        return INPUTS[row] + self.noise(), LABELS[row]


def rows(*arguments, workers=0, **options):
    return mlp(dataset=partial(Rows, *arguments, **options), loader_workers=workers)


def drawn_by(seed):
    generator = random.Random(seed)
    return lambda *_: generator.randrange(SIZE)


@dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


def in_a_dataclass():
    def collate(samples):
        return Pair(*map(torch.stack, zip(*samples, strict=True)))

    return mlp(dataset=Rows, collate=collate, loss=lambda model, b: classify(model, (b.x, b.y)))


def transformer(kind, **changes):
    import transformers

    def network():
        small = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "use_cache": False}
        small |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 24}
        config = transformers.AutoConfig.for_model(kind, **small, pad_token_id=0)
        auto = "MaskedLM" if kind == "bert" else "CausalLM"
        return getattr(transformers, f"AutoModelFor{auto}").from_config(config)

    def collate(samples):
        tokens = pad_sequence(samples, batch_first=True)
        labels = tokens.masked_fill(tokens == 0, -100)
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}

    def texts():
        return [torch.arange(n % 9 + 1, n % 9 + 5 + n % 17) for n in range(64)]

    usual = {"model": network, "dataset": texts, "collate": collate, "optimizer": ADAMW}
    return mlp(**usual | {"loss": lambda model, b: model(**b), "batch_size": 8} | changes)


def lora():
    """A base in bf16 with its own checkpointing, and adapters in fp32."""
    import peft

    def network():
        base = llama.model().bfloat16()
        base.gradient_checkpointing_enable()
        base.enable_input_require_grads()
        return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))

    llama = transformer("llama")
    return replace(llama, model=network)
