"""--strategy auto, with real engines."""

import json
import re
import signal

import pytest
from support.project import finish, wait_until
from support.user_files import write_model

from epochbench import InputError
from epochbench.results.search import Search, SearchFailure

# Of a batch of 32 on two ranks, a pass of 16 samples is slow, so accumulation wins.
SLOW_WHEN_WHOLE = """
def loss(model, batch):
    if WORLD > 1 and len(batch[0]) == 16:
        time.sleep(0.3)
    return plain_loss(model, batch)

def plain_loss(model, batch):
    return cross_entropy(model(batch[0]), batch[1])
"""
# Only the first trial, which is plain ddp's, is slow.
SLOW_AT_FIRST = """
def hook(step):
    if WORLD > 1 and not list(Path().glob("results/*/*/trials.json")):
        time.sleep(0.5)
"""
SHORT = {"steps": 2, "epochs": 1}


def outcomes(search):
    return [(trial.settings.name, trial.length, trial.status) for trial in search.trials]


def among_micro_batches(rig, model, **settings):
    tuner = rig.tuner(model, **settings)
    names = "ddp with micro-batch 16", "ddp with micro-batch 8, 2 passes a step"
    tuner.choices = {name: tuner.choices[name] for name in names}
    return tuner.train(1, is_too_large=False)


@pytest.fixture(scope="module")
def tuned(shared_project):
    """A search that is interrupted after its second trial, and resumed."""
    project = shared_project
    model = project.model("net", SLOW_AT_FIRST)
    options = f"--model={model}", "--strategy=auto", "--topology=1x2", "--steps=2", "--epochs=1"
    options += "--trials=3", "--benchmark-save=tuned"
    process = project.start("pytest", "bench", *options)
    wait_until(lambda: list(project.path.glob("results/tuned/*/trial3")))
    process.send_signal(signal.SIGTERM)
    finish(process)
    (log,) = project.path.glob("results/tuned/*/trials.json")
    project.first_trials = json.loads(log.read_text())["trials"]
    project.output = project.bench(*options, "--resume").stdout
    project.options = options
    return project


def test_it_is_one_verified_case_with_its_winner_and_trials(tuned):
    case = tuned.saved("tuned")["net-auto"]
    search = Search(**case["search"])
    winner, trials = search.winner, search.trials
    assert (case["strategy"], case["verification"], case["global_batch"]) == (
        "auto", "verified", 32,
    )  # fmt: skip
    assert winner != trials[0].settings == search.plain
    assert winner.micro_batch * winner.grad_accum * 2 == 32
    assert len(trials) <= 3 < search.candidates
    assert case["final_loss"] == pytest.approx(tuned.saved("tuned")["net-single"]["final_loss"])


def test_an_interrupted_search_keeps_its_trials(tuned):
    trials = tuned.saved("tuned")["net-auto"]["search"]["trials"]
    kept = [trial["seconds"] for trial in tuned.first_trials]
    assert len(kept) >= 2
    assert [trial["seconds"] for trial in trials[: len(kept)]] == kept
    assert f"resuming after {len(kept)} trials" in tuned.output


def test_the_summary_and_the_report_give_the_gain_and_why_others_lost(tuned):
    for output in tuned.output, tuned.run("epochbench", "report", "tuned").stdout:
        output = " ".join(output.split())
        assert re.search(r"auto at 1x2 chose .* times the speed of plain ddp", output)
        assert re.search(r"ddp with micro-batch 16 [\d.]+ \d+ MiB \d+% slower", output)


def test_export_takes_the_winners_settings(tuned):
    winner = tuned.saved("tuned")["net-auto"]["search"]["winner"]
    tuned.run("epochbench", "export", "tuned", "--to=trainer", "--output=trainer.json")
    arguments = json.loads((tuned.path / "trainer.json").read_text())
    assert arguments["per_device_train_batch_size"] == winner["micro_batch"]
    assert arguments["gradient_accumulation_steps"] == winner["grad_accum"]


@pytest.mark.slow
def test_it_is_pinned_resumed_profiled_and_compared(tuned):
    pin = tuned.run("epochbench", "pin", "tuned", "--margin=1000", "--allow-disturbed")
    assert "Pinned 2 entries" in pin.stdout
    resumed = tuned.bench(*tuned.options, "--resume", "--profiling", "--require-expectations")
    assert "Resumed with 2 of 2 cases" in resumed.stdout
    assert tuned.saved("tuned")["net-auto"]["breakdown"]
    tuned.bench(*tuned.options, "--trials=1", "--benchmark-save=hasty", "--strategy=auto,ddp")
    compared = " ".join(tuned.run("epochbench", "compare", "tuned", "hasty").stdout.split())
    assert "auto chose ddp with micro-batch 16. In the old run it chose" in compared


def test_what_the_user_gave_stays_fixed(rig, tmp_path):
    model = write_model(tmp_path, "net")
    free = rig.tuner(model).choices.values()
    assert {choice.grad_accum for choice in free} == {1, 2, 4, 8, 16}
    fixed = rig.tuner(model, grad_accum=2, activation_checkpointing=True).choices.values()
    assert {(choice.grad_accum, choice.activation_checkpointing) for choice in fixed} == {(2, True)}
    assert {choice.strategy for choice in fixed} == {choice.strategy for choice in free}


@pytest.mark.slow
def test_a_deepspeed_config_fixes_what_it_sets(rig, tmp_path):
    model = write_model(tmp_path, "net")
    zero = {"stage": 2, "reduce_bucket_size": 1000}
    config = json.dumps({"zero_optimization": zero, "gradient_accumulation_steps": 4})
    choices = rig.tuner(model, deepspeed_config=config).choices.values()
    found = {(c.strategy, c.grad_accum, c.bucket_scale) for c in choices if "zero" in c.strategy}
    assert found == {("deepspeed_zero2", 4, 1)}
    with pytest.raises(InputError, match='it sets "optimizer"'):
        rig.tuner(model, deepspeed_config='{"optimizer": {}}')


@pytest.mark.slow
def test_batch_norm_keeps_its_micro_batch(rig, tmp_path):
    network = "def network(): return nn.Sequential(nn.BatchNorm1d(16), nn.Linear(16, 4))"
    model = write_model(tmp_path, "net", SLOW_WHEN_WHOLE + network)
    search = among_micro_batches(rig, model, **SHORT).search
    assert {trial.settings.micro_batch for trial in search.trials} == {16}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "status"),
    [
        ("cross_entropy(model(batch[0]), batch[1], reduction='sum')", "wrong"),
        ("cross_entropy((y := model(batch[0])) @ y.T, torch.arange(len(y)))", "changes training"),
    ],
    ids=["summed", "contrastive"],
)
def test_a_faster_setting_that_changes_the_loss_does_not_win(rig, tmp_path, loss, status):
    extra = f"{SLOW_WHEN_WHOLE}\ndef plain_loss(model, batch): return {loss}"
    model = write_model(tmp_path, "net", extra, "batch_size=16")
    result = among_micro_batches(rig, model, batch_mode="per-device", steps=4, epochs=1)
    assert (result.verification.verdict, result.search.winner.micro_batch) == ("verified", 16)
    assert ("full", status) in [outcome[1:] for outcome in outcomes(result.search)]


@pytest.mark.slow
def test_a_crash_and_a_hang_each_cost_one_trial(rig, tmp_path):
    extra = """
    def hook(step):
        launches = Path(__file__).with_name("launches")
        if RANK == 1 and step == 3:
            launches.write_text(launches.read_text() + "x")
            if launches.read_text() == "x":
                os.kill(os.getpid(), signal.SIGSEGV)
            if launches.read_text() == "xxx":
                time.sleep(1000)
    """
    (tmp_path / "launches").write_text("")
    result = rig.tune(write_model(tmp_path, "net", extra), trials=4, hang_timeout=3, **SHORT)
    statuses = sorted(trial.status for trial in result.search.trials)
    assert statuses == ["crashed", "ok", "ok", "timeout"]
    assert result.verification.verdict == "verified"


# 64 MiB of weights, which Adam and the gradients make 256.
LARGE = """
def network():
    hidden = [nn.Linear(1024, 1024) for _ in range(16)]
    return nn.Sequential(nn.Linear(16, 1024), *hidden, nn.Linear(1024, 4))
"""


@pytest.mark.slow
def test_under_a_limit_that_ddp_fails_a_sharded_setting_wins(rig, tmp_path):
    model = write_model(tmp_path, "large", LARGE, "optimizer=lambda w: torch.optim.Adam(w, 1e-4)")
    result = rig.tune(model, trials=8, memory_limit=270 * 2**20, **SHORT)
    assert (result.verification.verdict, result.peak_memory_bytes < 270 * 2**20) == (
        "verified", True,
    )  # fmt: skip
    assert result.search.winner.strategy != "ddp"
    with pytest.raises(SearchFailure, match=r"^oom: it tried") as failure:
        rig.tune(model, trials=2, memory_limit=20 * 2**20, **SHORT)
    assert {trial.status for trial in failure.value.search.trials} == {"oom"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "knob"),
    [
        ("ddp", {"bucket_scale": 0.25}),
        ("fsdp", {"reshards": False}),
        ("deepspeed_zero3", {"bucket_scale": 4}),
    ],
)
def test_each_knob_is_verified_and_in_the_printed_loop(rig, strategy, knob):
    result = rig.train("causal_lm", strategy, grad_accum=2, **knob, **SHORT)
    assert (result.verification.verdict, bool(result.evaluation)) == ("verified", True)
    code = result.runs[0].setup_code
    assert re.search("bucket_cap_mb=6,|reshard_after_forward=False|bucket_size': 2000000", code)
