"""Runs with a known verdict. The tests take those marked `quick`, and the benchmark all."""

from dataclasses import dataclass, field
from pathlib import Path

from epochbench import locations

HERE = Path(__file__).parent
WEAK = {"batch_mode": "per-device"}
Z1, Z2, Z3 = (f"deepspeed_zero{stage}" for stage in "123")


@dataclass
class Run:
    verdict: str
    workload: str
    strategy: str  # an engine, after any classes of strategies.py
    says: str | None  # a pattern for its reason or a remark. None: a right run has no remark
    quick: bool
    settings: dict = field(default_factory=dict)

    def __str__(self):
        return " ".join([self.workload, self.strategy, *map(str, self.settings.values())])

    def write(self, folder):
        """Returns the model and the strategy, as the options name them."""
        model, strategy = folder / "net.py", folder / "changed.py"
        model.write_text(f"{(HERE / 'workloads.py').read_text()}\nworkload = {self.workload}\n")
        *changes, engine = self.strategy.split()
        if not changes:
            return str(model), engine
        texts = (
            path.read_text()
            for path in (HERE / "strategies.py", locations.STRATEGIES / f"{engine}.py")
        )
        strategy.write_text(
            "\n".join([*texts, f"class strategy({', '.join(changes)}, strategy): ..."])
        )
        return str(model), str(strategy)


def _of(verdict):
    return lambda workload, strategy, says=None, quick=False, **settings: Run(
        verdict, workload, strategy, says, quick, settings
    )


wrong, right, approximate, unsure = map(_of, ["wrong", "verified", "approximate", "not verified"])

LOSS_BY_RANKS = "mlp(loss=lambda m, b: classify(m, b) * WORLD)"
SHARDED = "rows(lambda i: (i * WORLD + RANK) % SIZE)"
BY_32 = "mlp(loss=lambda m, b: summed(m, b) / 32)"
RATE_BY_RANKS = "mlp(optimizer=lambda w: SGD(w, lr=0.05 * WORLD))"
SPLIT = r"depends on how the batch is split: [\d.]+ in passes of \d+, and [\d.]+ in the baseline's"

# fmt: off
WRONG = [
    # After the first step, or on some steps
    wrong("mlp()", "NoZeroGrad ddp", r"at step 2, .* in 2.weight .* not zeroed", quick=True),
    wrong("transformer('gpt2')", "NoZeroGrad fsdp", "not zeroed", **WEAK),
    wrong("mlp()", "SometimesNoZeroGrad ddp", "2 of 31 steps began with the gradient", quick=True),
    wrong("resnet()", "SometimesNoZeroGrad fsdp", "not zeroed", **WEAK),
    wrong("mlp()", "StopsTraining ddp", "at step 13, no loss was back-propagated", quick=True),
    wrong("dropout()", "StopsTraining fsdp", "at step 13", **WEAK),
    wrong("mlp()", "SkipsAStep ddp", "skipped 1 of 31 steps, first at step 14", quick=True),
    wrong("resnet()", "SkipsAStep fsdp", "first at step 14", **WEAK),
    wrong("mlp()", f"SkipsAStep {Z1}", "first at step 14"),
    wrong("mlp()", "NeverSteps ddp", "did not update 0.weight", quick=True),
    wrong("mlp()", "NeverSynchronises ddp", "at step 1, .* not synchronised", quick=True),
    wrong("in_bf16()", "NeverSynchronises ddp", "not synchronised"),
    wrong("contrastive(with_gradients)", "NeverSynchronises ddp", "not synchronised"),
    wrong("mlp()", "SkipsASync ddp", "at the end of training, the ranks' weights", quick=True),
    wrong("fine_tuning()", "SkipsASync ddp", "the ranks' weights differ", **WEAK),
    wrong("mlp()", "AveragesWeights ddp", "not synchronised"),
    wrong("resnet()", "AveragesWeights ddp", "not synchronised", **WEAK),
    wrong("mlp()", "SumsLater ddp", "at step 30, .* summed over the 2 ranks", quick=True),
    wrong("dropout()", f"SumsLater {Z2}", "summed over the 2 ranks", **WEAK),
    wrong("mlp()", "EagerScaler ddp", "scaler skipped 8. of 8", quick=True, precision="fp16"),
    wrong("mlp(optimizer=FUSED)", "EagerScaler ddp", "scaler skipped", precision="fp16", **WEAK),
    wrong("mlp()", "PowerSGD ddp", "at step 3, the gradient that the optimizer got", quick=True),
    wrong("transformer('llama')", "LatePowerSGD ddp", "the gradient that the optimizer got"),
    wrong("mlp()", "Compresses ddp", "the gradient that the optimizer got", **WEAK),
    wrong("mlp()", "DecaysTheRateLater ddp", "at step 12, the optimizer's lr was", quick=True),
    wrong("mlp(schedule=cosine)", f"DecaysTheRateLater {Z3}", "the optimizer's lr was"),
    wrong("mlp()", "ForgetsItsState fsdp", "at step 13, the optimizer had lost its", quick=True),
    wrong("dropout()", "EvalModeLater ddp", "at step 14, the model was in eval mode", quick=True),
    wrong("transformer('bert')", f"EvalModeLater {Z2}", "in eval mode"),
    wrong("mlp()", "FreezesLater fsdp", "2.bias was frozen", quick=True),
    wrong("mlp()", "HalfOfLaterBatches ddp", "at step 12, only 8 of 16 samples", quick=True),
    wrong("mlp()", f"KeepsABatch {Z2}", "the batch before it again", quick=True, **WEAK),
    # The gradient's size
    wrong("mlp()", "Sums ddp", "summed over the 2 ranks", quick=True),
    wrong("mlp(clip_norm=0.01)", "Sums ddp", "summed over the 2 ranks", quick=True),
    wrong("transformer('bert', clip_norm=0.1)", f"Sums {Z3}", "summed over the 2 ranks"),
    wrong("lora()", "Sums fsdp", "summed over the 2 ranks", **WEAK),
    wrong("mlp()", "Sums horovod", "summed over the 2 ranks"),
    wrong("mlp()", f"Sums {Z2}_offload", "summed over the 2 ranks", precision="fp16"),
    wrong("own_generator(RANK)", "Sums ddp", "summed over the 2 ranks"),
    wrong("resnet()", "DividesTwice hsdp", "divided by the 2 ranks twice", precision="bf16"),
    wrong("mlp()", "ForgetsToDivideParts ddp", "scaled by 4", grad_accum=4),
    wrong("mlp()", "Clips ddp", "hidden gradient clipping, to a norm of 50", quick=True),
    wrong("mlp()", f"Clips {Z3}", "hidden gradient clipping", **WEAK),
    wrong("mlp(clip_norm=0.05)", "NeverClips fsdp", "not clipped", quick=True),
    wrong("mlp(clip_norm=100)", f"NeverClips {Z2}", "not clipped"),
    # The recipe
    wrong("mlp(optimizer=MOMENTUM)", "LosesSettings ddp", "weight_decay is 0,", quick=True),
    wrong("transformer('llama')", f"LosesSettings {Z2}", "weight_decay is 0.01", **WEAK),
    wrong("mlp(optimizer=two_groups)", "LosesSettings fsdp", "the update of .* differs"),
    wrong("mlp()", "UsesAdamax ddp", "at step 2, the update of 0.weight differs", quick=True),
    wrong("mlp()", f"UsesAdamax {Z3}", "the update of", precision="bf16"),
    wrong("wide()", "MissesARow ddp", "at step 5, the update of 2.weight differs", quick=True),
    wrong("wide(optimizer=ADAFACTOR)", "MissesARow ddp", "at step 5, the update of 2.weight"),
    wrong("mlp()", "ScalesTheRate ddp", "the learning rate differs"),
    wrong("mlp(optimizer=ADAFACTOR)", Z2, "flattens the matrices that this", quick=True),
    wrong("mlp(optimizer=ADAFACTOR)", Z3, "flattens the matrices that this", **WEAK),
    wrong("mlp()", "LeavesOutABias ddp", "did not update 2.bias", quick=True),
    wrong("transformer('gpt2')", "LeavesOutABias fsdp", "did not update", **WEAK),
    wrong("mlp(model=LayerScale)", "FreezesTheBranch ddp", "is frozen", quick=True, **WEAK),
    wrong("mlp(model=LayerScale)", f"FreezesTheBranch {Z3}", "branch.0.weight is frozen"),
    wrong("teacher()", "Unfreezes ddp", "is trained, and the workload freezes it"),
    wrong("dropout()", "EvalMode ddp", "at step 1, the model was in eval mode"),
    wrong("transformer('bert')", "NoDropout fsdp", "changes the settings of", quick=True),
    wrong("dropout()", f"NoDropout {Z1}", "changes the settings of 2", **WEAK),
    wrong("mlp()", "HalfOfEachBatch ddp", "is given 50% of each batch", quick=True),
    wrong("mlp()", "HiddenAutocast ddp", "precision|differs from one process's"),
    wrong("mlp()", "SameSamples ddp", "16 distinct samples where 32", quick=True),
    wrong("mlp()", "Approximate SkipsAStep ddp", "skipped 1 of", quick=True),
    # The number of ranks
    wrong(LOSS_BY_RANKS, "ddp", "the loss depends on the ranks", quick=True),
    wrong(LOSS_BY_RANKS, Z3, "the loss depends on the ranks", precision="bf16", **WEAK),
    wrong(LOSS_BY_RANKS, "Approximate PowerSGD ddp", "the loss depends on the ranks"),
    wrong("dropout(loss=lambda m, b: classify(m, b) / dist.get_world_size())", "fsdp", "depends"),
    wrong("mlp(loss=lambda m, b: classify(m, b) + 10 * (WORLD > 1))", "ddp", "the loss is 11"),
    wrong("mlp(loss=partial(classify, label_smoothing=0.02 * RANK))", Z2, "differs from one"),
    wrong("mlp(model=lambda: layers(nn.Dropout(0.1 * WORLD)))", "ddp", "differs", **WEAK),
    wrong("mlp(model=lambda: layers(*[nn.Linear(48, 48)] * (WORLD > 1)))", "ddp", "one process"),
    wrong(RATE_BY_RANKS, "ddp", "learning rate differs .* 0.1 where that has 0.05", quick=True),
    wrong("mlp(schedule=lambda done, _: min(1, done * WORLD * 20))", "ddp", "rate", quick=True),
    wrong("mlp(schedule=lambda done, _: 0.5 ** (done / WORLD))", Z2, "schedule differs", **WEAK),
    wrong("mlp(optimizer=lambda w: ADAMW(w, weight_decay=0.01 * WORLD))", "fsdp", "weight_decay"),
    wrong("mlp(clip_norm=0.1 * WORLD)", "ddp", "clip"),
    wrong(SHARDED, "ddp", "samples repeat: .* Remove its own sharding", quick=True),
    wrong(SHARDED, Z3, "samples repeat", **WEAK),
    wrong("rows(size=SIZE // WORLD)", "ddp", "192 samples on rank 0, and 384", quick=True),
    wrong("rows(lambda i: (i + 7 * RANK) % SIZE)", "fsdp", "depends on the rank"),
    wrong("rows(drawn_by(0))", "ddp", "samples repeat: .* ignores its index", quick=True),
    wrong("contrastive(without_gradients)", "ddp", "passes no gradient back", quick=True),
    wrong("centred(1)", "ddp", "differs from one process's on the whole batch"),
    # Sums
    wrong("mlp(loss=summed, optimizer=ADAM)", "ddp", 'holds 16 here and 32 .*"sum"', quick=True),
    wrong(BY_32, "fsdp", '"sum"', quick=True),
    wrong("mlp(loss=lambda m, b: classify(m, b) + 1e-3 * m(b[0]).abs().sum())", Z2, '"sum"'),
    wrong("dropout(loss=lambda m, b: 5 + summed(m, b))", "ddp", '"sum"', grad_accum=2),
    wrong("vae(torch.sum)", "ddp", '"sum"', quick=True),
    # The loss
    wrong("mlp(optimizer=partial(optim.Adam, lr=30))", "single", "has diverged", quick=True),
    wrong("mlp(loss=lambda m, b: classify(m, b) * torch.nan)", "ddp", "must be finite"),
]

ENGINES = "ddp", "fsdp", Z1, Z2, Z3, f"{Z2}_offload", f"{Z3}_offload", "hsdp", "horovod"
RIGHT = [
    *(right("dropout(schedule=cosine, clip_norm=0.3)", e, quick=e != "hsdp") for e in ENGINES),
    *(right("mlp(optimizer=two_groups)", e, grad_accum=2, **WEAK) for e in ENGINES[:5]),
    *(right("resnet()", e, seed=seed) for seed, e in enumerate(ENGINES[:5])),
    *(right("mlp(model=Recurrent, optimizer=RMSPROP)", e, **WEAK) for e in ("ddp", "fsdp", Z3)),
    *(right("transformer('bert')", e, seed=seed, **WEAK) for seed, e in enumerate(ENGINES[:5])),
    *(right("transformer('gpt2')", e, SPLIT, quick=e == Z3, seed=7) for e in ("ddp", "fsdp", Z3)),
    *(right("transformer('llama')", e, precision="bf16", **WEAK) for e in ("ddp", "fsdp", Z2)),
    *(right("in_bf16()", e, "in bfloat16", quick=e == Z2) for e in ("ddp", "fsdp", Z2, Z3)),
    *(right("dropout(clip_norm=1)", e, "", precision="fp16") for e in ("ddp", "fsdp", Z2, Z3)),
    *(right("fine_tuning()", "single", "", quick=s < 2, seed=s, steps=20) for s in range(6)),
    right("fine_tuning()", Z2, "", steps=20),
    right("resnet()", Z3, precision="bf16"),
    right("resnet(optimizer=ADAM)", "fsdp", activation_checkpointing=True, grad_accum=2),
    right("lora()", Z3, "", quick=True, grad_accum=2, activation_checkpointing=True),
    right("lora()", "ddp", **WEAK),
    right("mlp(optimizer=FUSED)", "ddp", "", precision="fp16"),
    right("mlp(optimizer=NESTEROV)", "horovod"),
    right("mlp(optimizer=ADAGRAD)", "fsdp"),
    right("mlp(optimizer=ADAFACTOR)", "ddp", quick=True),
    right("mlp(optimizer=lambda w: ADAM(w) and Centralised(w, 3e-3))", "ddp"),
    right("mlp(optimizer=lambda w: ADAM(w[-2:]), clip_norm=0.3)", "ddp"),
    right("mlp(model=LayerScale)", Z3, **WEAK),
    right("mlp(model=Experts, find_unused_parameters=True)", "ddp", quick=True),
    right("mlp(model=spectral)", "ddp", grad_accum=2),
    right("mlp(model=lambda: nn.Sequential(nn.LazyLinear(4)))", "single"),
    right("mlp(loss=penalised)", "ddp", SPLIT),
    right("dropout(loss=frozen_statistics)", "ddp", quick=True),
    right("dropout(loss=trains_only)", "ddp", "", quick=True),
    right("teacher()", "ddp", quick=True),
    # Weights of which the replay keeps samples, unless an update mixes their elements
    right("wide(nn.Dropout())", "InHalves ddp", quick=True),
    right("wide(optimizer=MOMENTUM, clip_norm=0.3)", Z2),
    right("wide(optimizer=FUSED)", "ddp", "", precision="fp16"),
    *(right("wide()", e, quick=e == Z3, precision="bf16-native") for e in ("fsdp", Z3)),
    right("wide(optimizer=ADAFACTOR)", "ddp"),
    right("wide(optimizer=partial(Centralised, lr=3e-3))", "ddp"),
    right("wide(after_step=unit_rows)", "ddp", quick=True),
    # Random numbers
    right("noisy(torch.randn_like)", "fsdp", quick=True),
    right("noisy(lambda x: random.random() + np.random.rand())", Z2),
    right("own_generator(3)", "ddp"),
    right("own_generator()", "ddp", quick=True, **WEAK),
    right("vae(torch.mean)", Z3),
    right("rows(noise=lambda: 0.1 * torch.randn(16), workers=1)", "ddp", quick=True),
    right("rows(noise=partial(random.Random(RANK).gauss, 0, 0.1))", "ddp", quick=True),
    right("rows(lambda _: random.randrange(SIZE))", "ddp"),
    right("in_a_dataclass()", "fsdp"),
    # Communication, and the split of a batch
    right("contrastive(with_gradients)", "ddp", quick=True),
    right("contrastive(with_gradients)", Z2, grad_accum=2, **WEAK),
    right("centred(WORLD)", "fsdp"),
    right("dropout(loss=logs_its_loss)", "ddp"),
    right("contrastive()", "ddp", SPLIT, quick=True),
    right("contrastive()", "ddp", SPLIT, topology="1x4"),
    right("contrastive(pairwise=True)", "ddp", SPLIT, quick=True),
    right("contrastive()", "fsdp", **WEAK),
    right(BY_32, "ddp", "its loss is a sum", quick=True, **WEAK),
    right(RATE_BY_RANKS, "ddp", "learning rate is 2 times the baseline's", quick=True, **WEAK),
    right("mlp(schedule=cosine)", f"ScalesTheRate {Z2}", "rate is 2 times", **WEAK),
    # Strategies of a user's
    right("mlp()", "ZeroesInPlace ddp", quick=True),
    right("mlp()", "ZeroesFirst fsdp"),
    right("resnet()", "ReducesByHand ddp", quick=True),
    right("mlp(optimizer=MOMENTUM, schedule=cosine)", "ShardsTheOptimizer ddp"),
    right("mlp(optimizer=ADAMW)", "Fuses ddp"),
    right("resnet()", "ChannelsLast ddp", quick=True),
    right("mlp(model=lambda: layers(nn.Dropout()))", "InHalves ddp", quick=True),
    right("dropout()", "DrawsNumbers ddp"),
    approximate("mlp()", "Approximate PowerSGD ddp", quick=True),
    approximate("mlp()", "Approximate AveragesWeights ddp", **WEAK),
    unsure("mlp(optimizer=SGD)", "UpdatesByHand ddp", "cannot be read|no torch", quick=True),
    unsure("own_generator(RANK)", "ddp", "seed it alike on every rank", quick=True),
]

ON_GPUS = [
    right("dropout(schedule=cosine, clip_norm=0.3)", "dataparallel", quick=True),
    right("mlp(model=spectral)", "dataparallel", grad_accum=2),
    unsure("noisy(lambda x: random.random())", "dataparallel", "cannot repeat"),
    right("transformer('llama')", Z3, precision="tf32", **WEAK),
    wrong("mlp()", "NoZeroGrad dataparallel", "not zeroed", quick=True),
    wrong("mlp()", "StopsTraining dataparallel", "no loss was back-propagated"),
    wrong("mlp(loss=summed)", "dataparallel", '"sum"'),
]
# fmt: on
