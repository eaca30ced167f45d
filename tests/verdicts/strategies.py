"""Changes to a strategy, right and wrong. A run mixes them into an engine's class."""

import contextlib
import random

import torch
import torch.distributed as dist
from torch import nn


class Counting:
    taken = 0

    def step(self):
        self.update()
        self.taken += 1

    def update(self):
        super().step()


class NoZeroGrad:
    def step(self):
        self.optimizer.step()


class SometimesNoZeroGrad(Counting):
    def update(self):
        self.optimizer.step() if self.taken % 11 == 10 else super().update()


class StopsTraining(Counting):
    def forward(self, batch):
        with torch.set_grad_enabled(self.taken < 12):
            return super().forward(batch)

    def backward(self, loss):
        if loss.requires_grad:
            super().backward(loss)


class SkipsAStep(Counting):
    def update(self):
        self.objective.zero_grad() if self.taken == 13 else super().update()


class NeverSteps:
    def step(self):
        self.objective.zero_grad()


class NeverSynchronises:
    def micro_step(self, *, last):
        return self.fabric.no_backward_sync(self.model)


class SkipsASync(Counting):
    def micro_step(self, *, last):
        return super().micro_step(last=last and self.taken != 11)


class AveragesWeights(NeverSynchronises):
    def step(self):
        super().step()
        for weight in self.objective.trainable():
            dist.all_reduce(weight.data)
            weight.data /= self.world_size


class Sums:
    def backward(self, loss):
        super().backward(loss * self.world_size)


class SumsLater(Counting):
    def backward(self, loss):
        super().backward(loss * (self.world_size if self.taken > 12 else 1))


class DividesTwice:
    def backward(self, loss):
        super().backward(loss / self.world_size)


class ForgetsToDivideParts:
    def backward(self, loss):
        super().backward(loss * self.case.grad_accum)


class Clips:
    def setup(self, objective, make_optimizer, clip_norm):
        super().setup(objective, make_optimizer, 50.0)


class NeverClips:
    def setup(self, objective, make_optimizer, clip_norm):
        super().setup(objective, make_optimizer, None)


class Optimizing:
    def wrap(self, objective, make_optimizer):
        return super().wrap(objective, lambda weights: self.make(make_optimizer, weights))


class LosesSettings(Optimizing):
    def make(self, usual, weights):
        return type(made := usual(weights))(weights, lr=made.defaults["lr"])


class UsesAdamax(Optimizing):
    def make(self, usual, weights):
        return torch.optim.Adamax(weights, lr=usual(weights).defaults["lr"])


class ScalesTheRate(Optimizing):
    def make(self, usual, weights):
        for group in (made := usual(weights)).param_groups:
            group["lr"] *= self.world_size
        return made


class LeavesOutABias(Optimizing):
    def make(self, usual, weights):
        return usual(weights[:-1])


class MissesARow(Counting):
    """Of the middle weight, and only in the last step that is replayed."""

    def update(self):
        row = self.objective.network[2].weight.data[100]
        before = row.clone()
        super().update()
        if self.taken == 4:
            row.copy_(before)


class DecaysTheRateLater(Counting):
    def update(self):
        for group in self.optimizer.param_groups:
            group["lr"] *= 0.98 if self.taken > 10 else 1
        super().update()


class ForgetsItsState(Counting):
    def update(self):
        if self.taken == 12:
            self.optimizer.state.clear()
        super().update()


class Preparing:
    def wrap(self, objective, make_optimizer):
        self.prepare(objective.network)
        return super().wrap(objective, make_optimizer)


class FreezesTheBranch(Preparing):
    def prepare(self, network):
        network.branch.requires_grad_(False)


class Unfreezes(Preparing):
    def prepare(self, network):
        network.requires_grad_(True)


class EvalMode(Preparing):
    def prepare(self, network):
        network.eval()


class NoDropout(Preparing):
    def prepare(self, network):
        next(module for module in network.modules() if isinstance(module, nn.Dropout)).p = 0.0


class EvalModeLater(Counting):
    def update(self):
        super().update()
        if self.taken == 12:
            self.objective.eval()


class FreezesLater(Counting):
    def update(self):
        super().update()
        if self.taken == 12:
            self.objective.trainable()[-1].requires_grad_(False)


class HalfOfEachBatch:
    def forward(self, batch):
        return super().forward([part[::2] for part in batch])


class HalfOfLaterBatches(Counting):
    def forward(self, batch):
        return super().forward([part[::2] for part in batch] if self.taken > 10 else batch)


class KeepsABatch(Counting):
    def forward(self, batch):
        if self.taken < 12:
            self.batch = batch
        return super().forward(self.batch)


class SameSamples:
    rank = 0


class HiddenAutocast:
    def forward(self, batch):
        with torch.autocast(self.device.type, torch.bfloat16):
            return super().forward(batch)


class EagerScaler:
    def start(self):
        self.scaler = torch.amp.GradScaler(self.device.type, 2.0**100, growth_interval=1)
        super().start()


class Hooked:
    def wrap(self, objective, make_optimizer):
        model, optimizer = super().wrap(objective, make_optimizer)
        model._forward_module.register_comm_hook(*self.hook())
        return model, optimizer


class PowerSGD(Hooked):
    start_at = 2

    def hook(self):
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

        return power.PowerSGDState(None, start_powerSGD_iter=self.start_at), power.powerSGD_hook


class LatePowerSGD(PowerSGD):
    start_at = 15


class Compresses(Hooked):
    def hook(self):
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        return None, default_hooks.fp16_compress_hook


class Approximate:
    approximate = True


# What follows is right.


class ZeroesInPlace:
    def step(self):
        self.optimizer.step()
        for weight in self.objective.trainable():
            weight.grad.data.zero_()


class ZeroesFirst:
    def forward(self, batch):
        self.optimizer.zero_grad()
        return super().forward(batch)

    def step(self):
        self.optimizer.step()


class ReducesByHand(NeverSynchronises):
    def backward(self, loss):
        super().backward(loss / self.world_size)

    def step(self):
        for weight in self.objective.trainable():
            dist.all_reduce(weight.grad)
        super().step()


class ShardsTheOptimizer(Optimizing):
    def make(self, usual, weights):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(weights, type(made := usual(weights)), **made.defaults)


class Fuses(Optimizing):
    def make(self, usual, weights):
        (made := usual(weights)).param_groups[0]["fused"] = True
        return made


class ChannelsLast(Preparing):
    def prepare(self, network):
        network.to(memory_format=torch.channels_last)


class InHalves:
    def forward(self, batch):
        first, second = zip(*(part.chunk(2) for part in batch), strict=True)
        with self.fabric.no_backward_sync(self.model):
            (loss := super().forward(first) / 2).backward()
        return loss.detach() + super().forward(second) / 2


class DrawsNumbers:
    def micro_step(self, *, last):
        torch.rand(1 + random.randrange(3), device=self.device)
        return contextlib.nullcontext()


# This is right too, but nothing shows what it applies.


class UpdatesByHand:
    def step(self):
        for weight in self.objective.trainable():
            weight.data -= self.optimizer.param_groups[0]["lr"] * weight.grad
            weight.grad = None


class Reinitialises:
    def wrap(self, objective, make_optimizer):
        for module in objective.modules():
            getattr(module, "reset_parameters", lambda: None)()
        return super().wrap(objective, make_optimizer)


class RoundsTheWeights:
    def wrap(self, objective, make_optimizer):
        return super().wrap(objective.half().float(), make_optimizer)


class Reloads:
    """A state dict holds no non-persistent buffer."""

    def wrap(self, objective, make_optimizer):
        stored = {name: tensor.clone() for name, tensor in objective.state_dict().items()}
        for buffer in objective.buffers():
            buffer.zero_()
        objective.load_state_dict(stored)
        return super().wrap(objective, make_optimizer)


class ForgetsItsBuffers:
    def forward_backward(self, batches, phase):
        before = [buffer.clone() for buffer in self.objective.buffers()]
        loss = super().forward_backward(batches, phase)
        for buffer, kept in zip(self.objective.buffers(), before, strict=True):
            buffer.copy_(kept)
        return loss


class SeedsEachStep:
    def step(self):
        super().step()
        torch.manual_seed(7)


class SeedsAsItSetsUp:
    def wrap(self, objective, make_optimizer):
        torch.manual_seed(7)
        return super().wrap(objective, make_optimizer)
