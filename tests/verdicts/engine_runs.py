"""Runs of models and optimizers that an engine cannot take as they come."""

from verdicts.run import Z1, Z2, Z3, refused, right, wrong

DIFFER = "the ranks call different blocks"
SETTING = r"such as .*\. Set the workload's find_unused_parameters=True\.$"
DROPS, SELDOM = "routed(layer_drop(0.3))", "routed(layer_drop(0.02))"
PENALTY = "mlp(model=SPECTRAL, loss=gradient_penalty)"
SHIFTED = "mlp(model=SometimesShifted, find_unused_parameters=True, optimizer=SGD)"
WHOLE = "the whole model is gathered"
SHARDED = "fsdp", Z2, Z3
PARAMETRIZED = "WEIGHT_NORM", "ORTHOGONAL", "PRUNED"
scaled = "mlp(model=partial(Scaled, torch.{}))".format

# fmt: off
WRONG = [
    wrong("matrices(partial(Muon, lr=0.0102))", "fsdp", "the update of .* differs", quick=True),
    wrong("matrices(partial(Muon, weight_decay=0))", "fsdp", "the update of .* differs"),
    wrong("matrices(partial(Muon, ns_steps=4))", "fsdp", "the update of .* differs"),
    wrong("matrices(partial(Muon, nesterov=False))", "fsdp", "the update of .* differs"),
    wrong("matrices(partial(Muon, momentum=0.9))", "fsdp", "the update of .* differs"),
    wrong("matrices(NormalisedSGD)", Z1, "flattens the matrices that this optimizer needs"),
    wrong("mlp(model=with_a_gradient)", "NoZeroGrad ddp", "not zeroed"),
    wrong(DROPS, "Sums fsdp", "summed over the 2 ranks"),
    wrong(PENALTY, f"Sums {Z3}", "summed over the 2 ranks"),
]

RIGHT = [
    *(right("mlp(model=with_a_gradient)", e, quick=e == "single") for e in ("single", "ddp")),
    *(right("matrices(Muon)", e, quick=e == "fsdp") for e in ("ddp", "fsdp")),
    right("matrices(Muon, 256)", "fsdp", seed=1),
    right("matrices(Muon)", "fsdp", topology="1x4", seed=2),
    right("matrices(Whitened)", "fsdp"),
    # Ranks that call different blocks
    right(DROPS, "ddp"),
    right(DROPS, "fsdp", f"{DIFFER}.* 3 of its 3 blocks stay gathered", quick=True),
    right(DROPS, "hsdp", DIFFER, grad_accum=2, activation_checkpointing=True),
    right(SELDOM, "fsdp", "call different blocks"),
    right("routed(until_sure)", "fsdp", "call different blocks"),
    *(right("routed(by_data, optimizer=SGD)", e, DIFFER) for e in ("fsdp", Z1, Z2, Z3)),
    right("routed(shuffled, unused=False)", "ddp"),
    *(right("routed(shuffled, unused=False)", e, DIFFER, quick=e == Z2) for e in ("fsdp", Z2, Z3)),
    *(right("routed(repeated, unused=False)", e, DIFFER) for e in ("fsdp", Z3)),
    *(right("routed(agreed, optimizer=SGD)", e, "") for e in ("fsdp", Z3)),
    right("routed(layer_drop(0))", "fsdp"),
    right("routed(layer_drop(0.3), tp_plan={'layers.*.0': 'colwise_gather_output'})", "tp", ""),
    *(right(SHIFTED, e, "") for e in ("fsdp", Z2, Z3)),
    # Weights that are needed outside their module's pass
    right(PENALTY, "fsdp", "the loss takes a gradient through", quick=True),
    right(PENALTY, Z2),
    right(PENALTY, Z3),
    right("wide(loss=gradient_penalty)", Z3, ""),
    *(right("wide(loss=penalised)", e, "") for e in ("fsdp", Z2, Z3)),
    *(right("mlp(model=SPECTRAL, loss=two_views)", e, "") for e in ("fsdp", Z3)),
    *(right(f"mlp(model={model})", e) for model in PARAMETRIZED for e in ("fsdp", Z3)),
    right("mlp(loss=weight_penalty)", "fsdp", "used outside its forward pass"),
    right("wide(loss=weight_penalty)", Z3, WHOLE),
    right("wide(loss=weight_penalty)", Z3, WHOLE, grad_accum=2, activation_checkpointing=True),
    right("wide(loss=weight_penalty)", f"{Z3}_offload", WHOLE, precision="bf16-native"),
    right("tied_blocks()", "fsdp", "2 of its 3 blocks stay gathered"),
    right("jittering_experts()", Z3, "edited in place. So each block is gathered as one"),
    right("mlp(model=AddsInPlace)", Z3),
    right("mlp(model=AddsInPlace, find_unused_parameters=True)", Z3, WHOLE, quick=True),
    right("mlp(model=AddsInPlace)", "fsdp", "edited in place"),
    # Other types
    *(right(scaled("bfloat16"), e, "in bfloat16") for e in (Z2, Z3)),
    *(right("in_double()", e, "in float64") for e in ("fsdp", Z2)),
    right("mlp(model=Lookup, optimizer=SGD, clip_norm=1)", "ddp"),
    *(right(scaled("int64"), e) for e in ("ddp", "fsdp", Z2)),
    *(right(scaled(dtype), "ddp", "") for dtype in ("cfloat", "double")),
]

REFUSED = [
    refused("matrices(Muon)", Z2, "Muon needs each weight whole, and ZeRO flattens", quick=True),
    refused("matrices(Muon)", Z3, "Muon needs each weight whole, and ZeRO flattens"),
    *(refused(DROPS, e, f"{DIFFER}.* Use ddp or fsdp", quick=e == Z2) for e in (Z2, Z3)),
    *(refused("routed(layer_drop(0.3), unused=False)", e, SETTING) for e in ("ddp", "fsdp", Z2)),
    refused("routed(by_data, unused=False)", "fsdp", SETTING, quick=True),
    refused("routed(until_sure, unused=False)", "ddp", SETTING),
    refused("mlp(model=SometimesShifted)", "ddp", SETTING, quick=True),
    refused("mlp(model=with_a_spare)", "ddp", f"leaves weights unused, {SETTING}"),
    refused("mlp(optimizer=optim.LBFGS)", "single", "LBFGS needs a closure", quick=True),
    *(refused("mlp(optimizer=optim.LBFGS)", e, "LBFGS needs a closure") for e in ("fsdp", Z2)),
    refused("mlp(model=Lookup)", "single", "table has sparse gradients, which the optimizer Adam"),
    *(refused("mlp(model=Lookup, optimizer=SGD)", e, f"which {e} cannot") for e in SHARDED),
    refused("matrices(ADAFACTOR)", "fsdp", "Adafactor cannot take sharded weights"),
    refused("in_double()", Z3, "weights in float64"),
    refused("matrices(Whitened)", Z1, "Whitened needs each weight whole"),
    *(refused(scaled(t), e, "and float.* one type") for t in ("cfloat", "double") for e in SHARDED),
    refused(scaled("int64"), Z3, "float32 and int64"),
]
# fmt: on
