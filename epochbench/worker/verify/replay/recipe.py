"""Holds the engine to the workload's recipe: its parameters, its settings and its updates."""

import math

import torch
from torch import Tensor

from epochbench.worker import fingerprint
from epochbench.worker.schedule import Schedule, rates_of
from epochbench.worker.verify import tolerance
from epochbench.worker.verify.audit import UNREADABLE
from epochbench.worker.verify.counters import SETTINGS
from epochbench.worker.verify.findings import Findings
from epochbench.worker.verify.replay.recording import Recording, Step, random_state
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.replay.snapshot import Snapshot


class Recipe:
    def __init__(self, reference: Reference, recording: Recording, findings: Findings) -> None:
        self._reference, self._recording, self._findings = reference, recording, findings
        self._optimizer = reference.model.make_optimizer(reference.model.trainable())
        self._schedule = Schedule(self._optimizer, reference.workload, reference.case.epochs)
        self._has_same_groups = len(self._optimizer.param_groups) == len(recording.groups)

    def check_parameters(self) -> bool:
        """Returns whether the engine's weights fit the reference."""
        theirs, ours = self._recording.parameters, self._reference.weights
        if theirs.keys() != ours.keys():
            stray = min(theirs.keys() ^ ours.keys())
            if sum(math.prod(p.shape) for p in theirs.values()) == sum(
                map(Tensor.numel, ours.values())
            ):
                self._findings.not_verified(f"the strategy renames parameters, such as {stray}")
            else:
                self._findings.wrong(f"the ranks and one process differ in having {stray}.")
            return False
        for name, weight in ours.items():
            shape, dtype, trains = theirs[name]
            if shape != tuple(weight.shape):
                if self._reference.group.size * math.prod(shape) == weight.numel():
                    self._findings.not_verified(f"the strategy's `weights` gives a part of {name}")
                else:
                    self._findings.wrong(
                        f"{name} has the shape {shape}, and in one process {tuple(weight.shape)}."
                    )
                return False
            if dtype != weight.dtype:
                self._findings.inexact(
                    f"{name} is in {dtype}, and the workload's in {weight.dtype}."
                )
            if trains != weight.requires_grad:
                states = ("frozen", "trains") if weight.requires_grad else ("trained", "freezes")
                self._findings.wrong("{} is {}, and the workload {} it.".format(name, *states))
        return True

    def check_settings(self) -> None:
        if not self._has_same_groups:  # the updates show whether that matters
            return
        groups = zip(self._recording.groups, self._optimizer.param_groups, strict=True)
        for theirs, ours in groups:
            for name in (name for name in SETTINGS[1:] if name in theirs and name in ours):
                if _plain(theirs[name]) != _plain(ours[name]):
                    self._findings.wrong(
                        f"the optimizer's {name} is {theirs[name]}, and in one process the "
                        f"workload's is {ours[name]}."
                    )
        self._check_rates()

    def _check_rates(self) -> None:
        case, workload = self._reference.case, self._reference.workload
        theirs = _table(
            [float(g.get("lr") or 0) for g in self._recording.groups], self._recording.schedule
        )
        ours = _table(
            rates_of(self._optimizer), fingerprint.sampled_schedule(workload, case.epochs)
        )
        if (same := theirs.isclose(ours, rtol=1e-5, atol=0)).all():
            return
        ratios, devices = (theirs / ours)[~same], case.layout.replicas
        usual = (theirs / ours).nanmedian().item()  # a warm-up may rise to it from the baseline's
        follows_devices = any(math.isclose(usual, x, rel_tol=0.01) for x in (devices, devices**0.5))
        in_range = usual > 1 and ratios.min() >= 1 and ratios.max() <= 1.01 * usual
        if case.batch_mode == "per-device" and follows_devices and in_range:
            self._findings.remarks.append(f"its learning rate is {usual:.3g} times the baseline's")
            return
        what = "learning rate" if len(ratios.round(decimals=4).unique()) == 1 else "schedule"
        self._findings.wrong(
            f"the {what} differs from the workload's in one process: a rate of "
            f"{theirs[~same][0]:.3g} where that has {ours[~same][0]:.3g}."
        )

    def check_update(self, step: Step, findings: Findings) -> None:
        """On rank 0, after the reference's own passes, as a model may change its weights in them.

        The optimizer is given the engine's gradient, because Adam would magnify rounding.
        """
        reference = self._reference
        held = {id(weight) for group in self._optimizer.param_groups for weight in group["params"]}
        weights = {name: w for name, w in reference.weights.items() if id(w) in held}
        unread = [n for n, w in weights.items() if n not in step.gradient and w.grad is not None]
        if any(step.after[name] is not step.before[name] for name in unread):
            findings.not_verified(UNREADABLE)
            return
        for name, weight in weights.items():
            if name in step.gradient:
                gradient = step.gradient[name]
                if gradient is not None and weight.grad is None and not step.has_gradient(name):
                    self._check_unused(step, name, findings)
                weight.grad = None if gradient is None else _gradient_for(weight, gradient)
        self._schedule.follow(self._optimizer, step.epochs_done)
        if self._has_same_groups:  # they have been checked, and may be scaled by the devices
            for group, rate in zip(self._optimizer.param_groups, step.rates, strict=True):
                if group.get("lr") is not None:
                    group["lr"] = rate
        drawn = random_state(reference.accelerator)
        self._optimizer.step()
        if random_state(reference.accelerator) != drawn:
            findings.not_verified(
                "the optimizer draws random numbers, so no update can be repeated"
            )
            return
        reference.after_step(step)
        findings.checks.append("updates")
        # A frozen weight that a model changes for itself may follow what it hears from its peers.
        for name, weight in (
            weights if self._recording.communicates else reference.weights
        ).items():
            self._compare(step, name, weight, findings, is_unread=name in unread)

    def _check_unused(self, step: Step, name: str, findings: Findings) -> None:
        """One that is never used has no part in the loss, however it decays."""
        is_ever_used = any(other.has_gradient(name) for other in self._recording.steps)
        if is_ever_used and step.after[name] is not step.before[name]:
            findings.not_verified(
                f"at step {step.number} no rank used {name}, and the optimizer still moved it, as "
                "the engine gives it a gradient of 0. The baseline's would not. Use ddp or fsdp"
            )

    def _compare(
        self, step: Step, name: str, weight: Tensor, findings: Findings, *, is_unread: bool
    ) -> None:
        before, after = step.before[name].sample, step.after[name].sample
        expected = step.after[name].sample_of(weight)
        if after.equal(expected):
            return
        update, gap = _norm(expected - before), _norm(after - expected)
        # A master copy in fp32 keeps what bf16 rounds away, so each weight may be one step off.
        edits_bf16 = self._recording.in_bf16 and self._reference.workload.after_step
        dtype = torch.bfloat16 if edits_bf16 else expected.dtype
        rounding = tolerance.epsilon(dtype) * _norm(expected)
        if after is before and is_unread:
            findings.wrong(f"at step {step.number}, the optimizer did not update {name}.")
        elif gap > self._reference.tolerance.update * update + rounding:
            how_much = f"by {gap / update:.2g} of its norm " if update else ""
            findings.inexact(
                f"at step {step.number}, the update of {name} differs {how_much}from what the "
                f"workload's {type(self._optimizer).__name__} makes of the same gradient."
                + self._cause(after is before)
            )

    def _cause(self, is_unchanged: bool) -> str:
        if is_unchanged:
            return " Likely cause: the optimizer does not step."
        if self._recording.flattens and any(
            isinstance(value, Tensor) and value.ndim and value.shape != weight.shape
            for weight, state in self._optimizer.state.items()
            for value in state.values()
        ):
            return " Likely cause: the engine flattens the matrices that this optimizer factors."
        return ""


def _gradient_for(weight: Tensor, snapshot: Snapshot) -> Tensor:
    gradient = snapshot.restored(weight.shape)
    if gradient.is_sparse:
        return gradient.to(weight)
    return torch.empty_like(weight).copy_(gradient)  # a fused optimizer needs the weight's strides


def _table(rates: list[float], factors: list[float]) -> Tensor:
    return torch.tensor([[float(rate * f) for rate in rates] for f in factors], dtype=torch.float64)


def _plain(setting: object) -> object:
    return list(setting) if isinstance(setting, list | tuple) else setting


def _norm(tensor: Tensor) -> float:
    return float(tensor.abs().float().norm())
