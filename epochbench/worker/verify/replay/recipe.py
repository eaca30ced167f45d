"""Holds the engine to the workload's recipe: its parameters, its settings and its updates.

The reference's optimizer gets the engine's gradient, as Adam would magnify the rounding of any
other.
"""

import math
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from epochbench.engines.building import optimizer_trials
from epochbench.engines.building.optimizers import is_elementwise
from epochbench.results.findings import Cause, Finding, Findings
from epochbench.worker import fingerprint
from epochbench.worker.schedule import Schedule, rates_of
from epochbench.worker.verify import tolerance
from epochbench.worker.verify.counters import SETTINGS
from epochbench.worker.verify.replay.recording import Recording, Step, random_state
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.replay.snapshot import Snapshot
from epochbench.worker.verify.replay.update_noise import UpdateNoise
from epochbench.worker.verify.step_gradients import UNREADABLE

_ROUNDED_OTHERWISE = 4  # elements of a weight in bf16, beyond what the tolerance allows


class Recipe:
    def __init__(self, reference: Reference, recording: Recording, findings: Findings) -> None:
        self._reference, self._recording, self._findings = reference, recording, findings
        self._optimizer = reference.model.make_optimizer(reference.model.trainable())
        self._schedule = Schedule(self._optimizer, reference.workload, reference.case.epochs)
        self._has_same_groups = len(self._optimizer.param_groups) == len(recording.groups)

    def check_parameters(self) -> bool:
        """Returns whether the engine's weights fit the reference."""
        findings, parameters = self._findings, self._recording.parameters
        if parameters.keys() != self._reference.weights.keys():
            findings.add(self._other_names())
            return False
        for name, weight in self._reference.weights.items():
            shape, dtype, trains = parameters[name]
            if shape != tuple(weight.shape):
                findings.add(self._other_shape(name, shape, weight))
                return False
            if dtype != weight.dtype:
                template = "{name} is in {dtype}, and the workload's in {expected}."
                types = {"dtype": str(dtype), "expected": str(weight.dtype)}
                findings.add_unless_approximate(
                    Finding.wrong("parameter type", template, name=name, **types)
                )
            if trains and not weight.requires_grad:
                template = "{name} is trained, and the workload freezes it."
                findings.add(Finding.wrong("trained parameters", template, name=name))
            elif weight.requires_grad and not trains:
                template = "{name} is frozen, and the workload trains it."
                findings.add(Finding.wrong("trained parameters", template, name=name))
        return True

    def _other_names(self) -> Finding:
        parameters, weights = self._recording.parameters, self._reference.weights
        stray = min(parameters.keys() ^ weights.keys())
        elements = sum(math.prod(parameter.shape) for parameter in parameters.values())
        if elements == sum(map(Tensor.numel, weights.values())):
            template = "the strategy renames parameters, such as {name}"
            return Finding.not_verified("parameters renamed", template, name=stray)
        template = "the ranks and one process differ in having {name}."
        return Finding.wrong("other parameters", template, name=stray)

    def _other_shape(self, name: str, shape: tuple[int, ...], weight: Tensor) -> Finding:
        if self._reference.group.size * math.prod(shape) == weight.numel():
            template = "the strategy's `weights` gives a part of {name}"
            return Finding.not_verified("partial weights", template, name=name)
        return Finding.wrong(
            "parameter shape",
            "{name} has the shape {shape}, and in one process {expected}.",
            name=name,
            shape=str(shape),
            expected=str(tuple(weight.shape)),
        )

    def check_settings(self) -> None:
        if not self._has_same_groups:  # the updates show whether that matters
            return
        groups = zip(self._recording.groups, self._optimizer.param_groups, strict=True)
        for used, expected in groups:
            for name in SETTINGS[1:]:
                is_in_both = name in used and name in expected
                if is_in_both and _plain(used[name]) != _plain(expected[name]):
                    fault = Finding.wrong(
                        "optimizer setting",
                        "the optimizer's {name} is {used}, and in one process the workload's is "
                        "{expected}.",
                        name=name,
                        used=f"{used[name]}",
                        expected=f"{expected[name]}",
                    )
                    self._findings.add(fault)
        self._check_rates()

    def _check_rates(self) -> None:
        case, workload = self._reference.case, self._reference.workload
        engine_rates = [float(group.get("lr") or 0) for group in self._recording.groups]
        used = _table(engine_rates, self._recording.schedule)
        with self._reference.state.preserved():
            schedule = fingerprint.sampled_schedule(workload, case.epochs)
        expected = _table(rates_of(self._optimizer), schedule)
        differs = ~used.isclose(expected, rtol=1e-5, atol=0)
        if not differs.any():
            return
        ratios, devices = (used / expected)[differs], case.layout.replicas
        usual = (used / expected).nanmedian().item()  # a warm-up may rise to it from the baseline's
        follows_devices = any(math.isclose(usual, x, rel_tol=0.01) for x in (devices, devices**0.5))
        in_range = usual > 1 and ratios.min() >= 1 and ratios.max() <= 1.01 * usual
        if case.batch_mode == "per-device" and follows_devices and in_range:
            self._findings.remarks.append(f"its learning rate is {usual:.3g} times the baseline's")
            return
        kind = "learning rate" if len(ratios.round(decimals=4).unique()) == 1 else "schedule"
        template = (
            f"the {kind} differs from the workload's in one process: "
            "a rate of {used:.3g} where that has {expected:.3g}."
        )
        rates = {"used": float(used[differs][0]), "expected": float(expected[differs][0])}
        self._findings.add(Finding.wrong(kind, template, **rates))

    def check_update(self, step: Step, findings: Findings) -> None:
        """On rank 0, after the reference's own passes, as a model may change its weights in them.

        The optimizer is given the engine's gradient, because Adam would magnify rounding.
        """
        reference = self._reference
        weights = self._optimized_weights()
        unread = [n for n, w in weights.items() if n not in step.gradient and w.grad is not None]
        if any(step.after[name] is not step.before[name] for name in unread):
            findings.add(UNREADABLE)
            return
        for name, weight in weights.items():
            is_given = step.gradient.get(name) is not None
            if is_given and weight.grad is None and not step.has_gradient(name):
                self._check_unused(step, name, findings)
        self._schedule.follow(self._optimizer, step.epochs_done)
        self._prepare(self._optimizer, step)
        drawn = random_state(reference.accelerator)
        self._optimizer.step()
        if random_state(reference.accelerator) != drawn:
            template = "the optimizer draws random numbers, so no update can be repeated"
            findings.add(Finding.not_verified("random optimizer", template))
            return
        reference.after_step(step)
        findings.checks.append("updates")
        # A frozen weight that a model changes for itself may follow what it hears from its peers.
        compared = weights if self._recording.communicates else reference.weights
        for name, weight in compared.items():
            self._compare(step, name, weight, findings, is_unread=name in unread)

    def _optimized_weights(self) -> dict[str, Tensor]:
        held = {id(weight) for group in self._optimizer.param_groups for weight in group["params"]}
        return {name: w for name, w in self._reference.weights.items() if id(w) in held}

    def _prepare(self, optimizer: Optimizer, step: Step) -> None:
        """Gives it the engine's gradient and rates."""
        for name, weight in self._optimized_weights().items():
            if name in step.gradient:
                gradient = step.gradient[name]
                weight.grad = None if gradient is None else _gradient_for(weight, gradient)
        if self._has_same_groups:  # they have been checked, and may be scaled by the devices
            for group, rate in zip(optimizer.param_groups, step.rates, strict=True):
                if group.get("lr") is not None:
                    group["lr"] = rate

    @cached_property
    def _noise(self) -> UpdateNoise:
        model = self._reference.model
        steps = [step for step in self._recording.steps if step.gradient]
        new_optimizer = partial(model.make_optimizer, model.trainable())
        return UpdateNoise(self._optimized_weights(), steps, new_optimizer, self._prepare)

    def _is_rounding(self, step: Step, name: str, expected: Tensor) -> bool:
        if is_elementwise(self._optimizer) or name not in self._optimized_weights():
            return False
        if step.after[name].stride > 1:  # the engine's own optimizer is elementwise
            return False
        return self._noise.explains(step, name, expected, self._reference.tolerance.update)

    def _check_unused(self, step: Step, name: str, findings: Findings) -> None:
        """One that is never used has no part in the loss, however it decays."""
        is_ever_used = any(other.has_gradient(name) for other in self._recording.steps)
        if is_ever_used and step.after[name] is not step.before[name]:
            template = (
                "at step {step} no rank used {name}, and the optimizer still moved it, as the "
                "engine gives it a gradient of 0. The baseline's would not. Use ddp or fsdp"
            )
            findings.add(
                Finding.not_verified(
                    "unused parameter moved", template, step=step.number, name=name
                )
            )

    def _compare(
        self, step: Step, name: str, weight: Tensor, findings: Findings, *, is_unread: bool
    ) -> None:
        before, after = step.before[name].sample, step.after[name].sample
        expected = step.after[name].sample_of(weight)
        if after.equal(expected):
            return
        update, gap = _norm(expected - before), _norm(after - expected)
        rounding = self._rounding(after, expected)
        if after is before and is_unread:
            template = "at step {step}, the optimizer did not update {name}."
            findings.add(Finding.wrong("no update", template, step=step.number, name=name))
        elif gap > self._reference.tolerance.update * update + rounding:
            if self._is_rounding(step, name, expected.clone()):
                return
            how_much = "by {difference:.2g} of its norm " if update else ""
            fault = Finding.wrong(
                "update differs",
                f"at step {{step}}, the update of {{name}} differs {how_much}from what the "
                "workload's {optimizer} makes of the same gradient.",
                step=step.number,
                name=name,
                difference=gap / update if update else math.inf,
                optimizer=type(self._optimizer).__name__,
            )
            findings.add_unless_approximate(fault.because(self._cause(after is before)))

    def _rounding(self, after: Tensor, expected: Tensor) -> float:
        """The part of the gap that may come from storing the weight in its type."""
        if self._reference.case.numerics.casts_weights and expected.dtype == torch.bfloat16:
            # Both sides round alike. An allowance for every element would exceed most updates.
            differing = expected[after != expected]
            return tolerance.epsilon(expected.dtype) * _norm(differing[:_ROUNDED_OTHERWISE])
        # A master copy in fp32 keeps what bf16 rounds away, so each weight may be one step off.
        edits_bf16 = self._recording.in_bf16 and self._reference.workload.after_step
        dtype = torch.bfloat16 if edits_bf16 else expected.dtype
        return tolerance.epsilon(dtype) * _norm(expected)

    def _cause(self, is_unchanged: bool) -> Cause | None:
        if is_unchanged:
            return Cause.of("no step", "the optimizer does not step")
        if self._recording.flattens and self._needs_whole_weights:
            template = "the engine flattens the matrices that this optimizer needs whole. Use ddp"
            return Cause.of("flattened", template)
        return None

    @cached_property
    def _needs_whole_weights(self) -> bool:
        reference = self._reference
        return optimizer_trials.needs_whole_weights(reference.workload, reference.model.network)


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
