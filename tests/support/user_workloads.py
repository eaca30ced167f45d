"""Parts of model files, for `write_model`, that the CPU and the GPU tests share."""

ENDLESS = """
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            sample = torch.randn(16)
            yield sample, sample[:4].argmax()
dataset = Stream
"""

EXPERTS = """
class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(16, 12)
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(12))
    def forward(self, x):
        weight, chosen = self.gate(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            rows = chosen == number
            out[rows] = self.experts[number](x[rows]) * weight[rows, None]
        return x + out
def network(): return nn.Sequential(Experts(), Experts(), nn.Linear(16, 4))
"""

# An EMA, a scalar that is clamped as CLIP's is, and no weight decay for biases.
RECIPE = """
import copy
class Net(nn.Module):
    def __init__(self, made=network):
        super().__init__()
        self.net, self.scale = made(), nn.Parameter(torch.tensor(1.0))
        self.ema = copy.deepcopy(self.net).requires_grad_(False)
    def forward(self, x): return (self.net if self.training else self.ema)(x) * self.scale
network = Net
def after_step(model):
    model.scale.clamp_(max=1.05)
    for average, weight in zip(model.ema.parameters(), model.net.parameters()):
        average.lerp_(weight, 0.2)
def evaluate(model, batch): return {"loss": loss(model, batch)}
"""
RECIPE_FIELDS = """
    after_step=after_step, evaluate=evaluate, eval_dataset=dataset,
    optimizer=lambda groups: torch.optim.AdamW(groups, lr=0.02, weight_decay=0.5),
    parameter_group=lambda name: {"weight_decay": 0} if name.endswith("bias") else None,
"""

# 64 MiB of weights, which with their gradients and Adam's state take 256 MiB.
TOO_LARGE = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(1024, 1024), nn.Linear(1024, 1024)
    def forward(self, x): return x + self.down(self.up(x).tanh()) / 8
def network():
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(16, 1024), *(Block() for _ in range(8)), nn.Linear(1024, 4))
inputs, targets = inputs[:16], targets[:16]
"""
TOO_LARGE_FIELDS = """
    batch_size=8, epochs=1, clip_norm=1.0, tp_plan={"*.up": "colwise", "*.down": "rowwise"},
    optimizer=lambda weights: torch.optim.AdamW(weights, lr=1e-4),
"""
