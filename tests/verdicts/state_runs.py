"""Runs that differ in their start, in the state that they keep, or in their data set."""

from verdicts.run import WEAK, Z2, Z3, right, unsure, wrong

OTHER_START = "starts from other weights or buffers than one process: .*"
OWN_SAMPLES = "feeds the loss, .* one rank's samples only"
SEEN = "samples_seen feeds the loss, and after step 1 it is 16, where one process .* has 32"
EACH_BUILD = r"each call of dataset\(\) gives another data set"
ACT_NORM = "mlp(model=lambda: layers(ActNorm({})))"

# fmt: off
WRONG = [
    # The start
    wrong("pretrained([0])", "fsdp", f"{OTHER_START}0.weight .* gives rank 1 other", quick=True),
    wrong("pretrained([0], frozen=True)", "fsdp", OTHER_START, precision="bf16-native"),
    wrong("pretrained([0, 1])", "Reinitialises ddp", f"{OTHER_START}as it set up", quick=True),
    wrong("mlp()", "RoundsTheWeights ddp", f"{OTHER_START}the strategy changed it"),
    wrong("rotary()", "Reloads ddp", f"{OTHER_START}inv_freq is off", quick=True),
    wrong("rotary(100.0 + RANK)", "fsdp", f"{OTHER_START}inv_freq .* gives rank 1 other"),
    # State that feeds the loss
    wrong("quantised()", "ddp", f"1.(counts|sums) {OWN_SAMPLES}", quick=True),
    wrong("quantised(NORM, DROPOUT)", "ddp", OWN_SAMPLES, precision="bf16"),
    wrong("quantised(DROPOUT)", Z3, "differs between the ranks", **WEAK),
    wrong("quantised()", "fsdp", OWN_SAMPLES, precision="bf16-native"),
    wrong("quantised()", "ddp", OWN_SAMPLES, topology="1x4"),
    wrong("quantised(reduce=mean)", "ddp", "feeds the loss, .* differs from one process's on the"),
    wrong("quantised(every=12)", "ddp", "feeds the loss, and after step 12", quick=True),
    wrong("quantised(reduce=total)", "ForgetsItsBuffers ddp", "feeds the loss"),
    wrong("centring(lambda x: x)", "ddp", f"1.centre {OWN_SAMPLES}"),
    wrong("centring(total)", Z2, "differs from one process's on the whole batch"),
    wrong("queued(lambda x: x)", "ddp", "queue in loss feeds the loss", quick=True),
    wrong("memory_bank()", "ddp", "bank in loss feeds the loss"),
    wrong("masked_after_each_step(lambda: torch.rand(16))", "ddp", "mask feeds the loss"),
    wrong("weight_outside_the_model()", "ddp", "scale feeds the loss"),
    wrong("bounded_rows()", "ddp", "the forward pass edits 0.weight, .* one rank's", quick=True),
    wrong(ACT_NORM.format("lambda x: x"), "ddp", "the forward pass edits 1.shift"),
    wrong(ACT_NORM.format("gathered"), "fsdp", "the forward pass edits 1.shift"),
    wrong("with_a_frozen_offset(total)", "ddp", "the forward pass edits offset"),
    wrong("with_a_frozen_offset(total, after_the_step=True)", "ddp", "offset|centre"),
    # Counts
    wrong("with_a_target(len)", "ddp", "seen feeds the loss"),
    wrong("annealed(noise=True)", "ddp", SEEN, quick=True),
    wrong("annealed()", Z3, "samples_seen feeds the loss", precision="bf16", **WEAK),
    wrong("annealed(weight=lambda seen: seen > 400)", "fsdp", SEEN, quick=True),
    wrong("annealed(lambda x: all_samples(x) * WORLD)", "ddp", "it is 64, where one process"),
    wrong("counted_in_a_global(1, 'loss')", "ddp", "SEEN in state_workloads.py", grad_accum=2),
    wrong("counted_in_a_global(1, 'gradient')", "ddp", "SEEN in state_workloads.py feeds"),
    wrong("counted_after_each_step(32 // WORLD)", "ddp", "the update of 0.weight differs"),
    wrong("mlp(dataset=Curriculum, loader_workers=1)", "ddp", "dataset.served feeds the loss"),
    wrong("annealed(weight=lambda seen: seen > 900)", "ddp", "samples_seen feeds", topology="1x4"),
    # The data set
    wrong("split()", "ddp", f"{EACH_BUILD}: one had other samples", quick=True),
    wrong("split(by_mask=True)", "fsdp", EACH_BUILD),
    wrong("split(RANK)", "ddp", "depends on the rank"),
    wrong("with_labels(one_label_at_random)", Z2, EACH_BUILD),
    wrong("streamed(offset=0.1 * RANK)", "ddp", "never gets from the stream|samples repeat"),
    wrong("classes_by_process()", "ddp", "each process computes another loss"),
    wrong("dropout()", "SeedsEachStep ddp", "seeds torch with 7 at every step", quick=True),
    # Causes
    wrong("divided_by_all_samples()", "ddp", "cause: the loss .* ranks twice", quick=True),
]

RIGHT = [
    right("pretrained([0])", "ddp", quick=True),
    *(right("pretrained([0, 1])", engine) for engine in ("ddp", "fsdp")),
    right("rotary()", "ddp"),
    right("rotary()", Z3, precision="bf16-native"),
    right("with_buffer(lambda: RANK)", "fsdp", quick=True),
    right("with_buffer(lambda: random.SystemRandom().random())", "ddp"),
    unsure("mlp(model=unseeded_weights)", "ddp", r"each call of model\(\) gives other", quick=True),
    right("quantised(reduce=total)", "ddp", quick=True),
    right("quantised(NORM, DROPOUT, reduce=total)", "fsdp"),
    right("quantised(reduce=total)", Z3, precision="bf16-native", **WEAK),
    right("quantised(reduce=total)", "ddp", "", precision="fp16", grad_accum=2),
    right("quantised(reduce=total, every=12)", Z2),
    right("centring(mean)", "ddp"),
    right("centring(mean, NORM, DROPOUT)", Z2, quick=True),
    right("queued(gathered)", "ddp"),
    right("masked_after_each_step(lambda: mean(torch.rand(16)))", "ddp"),
    right("bounded_rows(frozen=True)", "ddp"),
    right(ACT_NORM.format("gathered"), "ddp"),
    right("mlp(model=lambda: layers(Tally()))", "ddp", quick=True),
    right("mlp(model=lambda: layers(Tally(), NORM(), Centre(mean)))", "fsdp"),
    right("mlp(model=lambda: layers(Positions()))", "ddp"),
    right("annealed(all_samples, noise=True)", "ddp", quick=True),
    right("annealed(lambda x: 32)", Z2, **WEAK),
    right("annealed(lambda x: 32)", "ddp", topology="1x4"),
    right("annealed(lambda x: len(x) * WORLD, noise=True)", "ddp"),
    right("annealed(weight=lambda seen: ramp(seen * WORLD), noise=True)", "ddp", quick=True),
    right("annealed(weight=lambda seen: ramp(total(seen)))", "fsdp"),
    unsure("annealed(weight=lambda seen: seen * WORLD > 400)", "ddp", "may make up for that"),
    right("counted_in_a_global(WORLD, 'loss')", "ddp", grad_accum=2),
    right("counted_after_each_step(32)", Z2),
    right("with_a_target(lambda x: len(x) * WORLD)", "ddp", quick=True),
    right("with_a_frozen_offset(mean)", "ddp"),
    right("with_a_frozen_offset(mean, after_the_step=True)", "ddp"),
    right("mlp(dataset=partial(Curriculum, WORLD))", "ddp"),
    right("dropout()", "SeedsAsItSetsUp ddp", "seeds the ranks alike"),
    right("mlp()", "SeedsEachStep ddp"),
    right("split(0)", "ddp"),
    right("split(0, loader_workers=1)", "single"),
    unsure("split(loader_workers=1)", "single", EACH_BUILD, quick=True),
    right("streamed()", "ddp"),
    unsure("streamed(seed=None)", "ddp", EACH_BUILD),
    unsure("streamed(seed=None)", "single", EACH_BUILD),
]
# fmt: on
