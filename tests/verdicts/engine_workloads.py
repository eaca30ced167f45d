"""Right models that ask more of an engine than a plain forward and backward pass."""

import random
from functools import partial

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from workloads import INPUTS, LABELS, classify, layers, mlp, transformer


def with_a_gradient():
    model = layers()
    classify(model, (INPUTS, LABELS)).backward()
    return model


class Stack(nn.Module):
    """`route` yields the layers' numbers, and may look at the activations."""

    def __init__(self, route):
        super().__init__()
        self.route, self.stem, self.head = route, nn.Linear(16, 24), nn.Linear(24, 4)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(24, 24), nn.Tanh()) for _ in range(3))

    def forward(self, x):
        self.hidden = self.stem(x)
        for number in self.route(self) if self.training else range(3):
            self.hidden = self.hidden + self.layers[number](self.hidden)
        return self.head(vars(self).pop("hidden"))


def routed(route, unused=True, **changes):
    return mlp(model=partial(Stack, route), find_unused_parameters=unused, **changes)


def layer_drop(chance):
    return lambda _: (number for number in range(3) if torch.rand(()) >= chance)


def shuffled(_):
    return random.sample(range(3), 3)


def repeated(_):
    return [0, *[1] * random.randint(1, 3), 2]


def by_data(model):
    return [0, 1 + int(model.hidden[0, 0] > 0)]


def until_sure(model):
    """It exits early only once it has learnt."""
    for number in range(3):
        yield number
        if model.head(model.hidden).softmax(1).amax(1).mean() > 0.6:
            return


def agreed(model):
    """All ranks skip the layer that rank 0 draws."""
    skipped = torch.randint(3, (1,)).to(model.hidden.device)
    dist.broadcast(skipped, 0)
    return [number for number in range(3) if number != skipped]


class SometimesShifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.layers = nn.Parameter(torch.zeros(16)), layers()

    def forward(self, x):
        return self.layers(x + self.shift if x[0, 0] > 0 else x)


def with_a_spare():
    model = layers()
    model[0].spare = nn.Linear(2, 2)
    return model


def two_layers(change):
    return lambda: nn.Sequential(change(nn.Linear(16, 24)), nn.Tanh(), change(nn.Linear(24, 4)))


SPECTRAL = two_layers(parametrizations.spectral_norm)
WEIGHT_NORM = two_layers(parametrizations.weight_norm)
ORTHOGONAL = two_layers(parametrizations.orthogonal)
PRUNED = two_layers(lambda layer: prune.l1_unstructured(layer, "weight", 0.3))


def gradient_penalty(model, batch):
    inputs = batch[0].clone().requires_grad_()
    (slopes,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
    return classify(model, batch) + 0.1 * slopes.square().sum(1).mean()


def two_views(model, batch):
    return classify(model, batch) + classify(model, (batch[0] * 1.1, batch[1]))


def weight_penalty(model, batch):
    return classify(model, batch) + 0.01 * sum(w.square().sum() for w in model.parameters())


def tied_blocks():
    def network():
        model = layers(nn.Linear(48, 48), nn.Tanh(), nn.Linear(48, 48))
        model[3].weight = model[1].weight
        return model

    return mlp(model=network, blocks=lambda model: [model[0], model[1], model[3]])


class AddsInPlace(nn.Module):
    """On a sequence, a linear layer returns a view."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 8), nn.Linear(32, 4)
        self.layers = nn.ModuleList([nn.Sequential(nn.Tanh(), nn.Linear(8, 8))])

    def forward(self, x):
        x = self.stem(x.view(-1, 4, 4))
        y = self.layers[0](x)
        y += x
        return self.head(y.flatten(1))


def jittering_experts():
    """Mixtral's router scales its input in place."""

    import transformers

    def network():
        sizes = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 16}
        sizes |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
        config = transformers.MixtralConfig(**sizes, num_local_experts=2, router_jitter_noise=0.05)
        return transformers.MixtralForCausalLM(config)

    return transformer("mixtral", model=network)


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(4, 8, sparse=True), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.table(x[:, :4].argmax(1)))


class Scaled(nn.Module):
    """Its first weight has another type than the rest."""

    def __init__(self, dtype):
        super().__init__()
        trains = dtype.is_floating_point or dtype.is_complex
        self.scale = nn.Parameter(torch.ones(16, dtype=dtype), requires_grad=trains)
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        scaled = x * self.scale
        return self.head((scaled.real + scaled.imag if scaled.is_complex() else scaled).float())


def in_double():
    return mlp(
        model=lambda: layers().double(), loss=lambda m, b: classify(m, (b[0].double(), b[1]))
    )


def matrices(optimizer, width=32):
    def network():
        sizes = (16, width), (width, width), (width, 4)
        first, second, third = (nn.Linear(*size, bias=False) for size in sizes)
        return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)

    return mlp(model=network, optimizer=optimizer)


class Muon(optim.Muon):
    """`on_shards` changes settings for the length of a step, as a faulty sharded version might."""

    def __init__(self, weights, **on_shards):
        super().__init__(weights, lr=0.01)
        self.on_shards = on_shards if dist.get_world_size() > 1 else {}

    def step(self):
        (group,) = self.param_groups
        self.param_groups = [group | self.on_shards]
        optim.Muon.step(self)
        self.param_groups = [group]


class Whitened(optim.SGD):
    """As Shampoo does, on one side."""

    def __init__(self, weights):
        super().__init__(weights, lr=0.02)

    def step(self):
        for weight in self.param_groups[0]["params"]:
            values, vectors = torch.linalg.eigh(weight.grad @ weight.grad.T)
            weight.grad = vectors * (values.abs() + 1e-4) ** -0.25 @ vectors.T @ weight.grad
        super().step()


class NormalisedSGD(optim.Optimizer):
    """It takes a flat vector without complaint."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.05})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * F.normalize(weight.grad, dim=-1)
