"""--memory-limit, --batch max, and the report's recommendation."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.project import cli, prose
from support.user_files import write_model
from support.written import make_case, make_result, save, timed, with_losses

from epochbench import InputError
from epochbench.errors import CaseFailure
from epochbench.expectations.expected import Expected
from epochbench.expectations.limits_file import LimitsFile
from epochbench.plan import parsers as options
from epochbench.results.telemetry import Sensor
from epochbench.runner import largest_batch

pytestmark = pytest.mark.usefixtures("in_empty_folder")

# 64 MiB of weights, which Adam and the gradients make 256.
LARGE = """
def network():
    hidden = [nn.Linear(1024, 1024) for _ in range(16)]
    return nn.Sequential(nn.Linear(16, 1024), *hidden, nn.Linear(1024, 4))
"""

# Each sample takes 1 MiB for a moment.
GREEDY = """
def loss(model, batch):
    torch.ones(len(batch[0]), 2**18)
    return cross_entropy(model(batch[0]), batch[1])
"""


@pytest.fixture(scope="module")
def limited(shared_project):
    project = shared_project
    model = project.model("large", LARGE, "optimizer=lambda w: torch.optim.Adam(w, lr=1e-4)")
    chosen = f"--model={model}", "--strategy=ddp,fsdp,deepspeed_zero3", "--steps=1", "--epochs=1"
    project.bench(*chosen, "--memory-limit=270MiB", "--benchmark-save=run")
    return project


@pytest.mark.slow
def test_what_is_out_of_memory_under_ddp_trains_sharded_and_is_recommended(limited):
    saved = limited.saved("run")
    assert saved["large-ddp"]["status"] == "oom"
    assert "its limit is 270 MiB" in saved["large-ddp"]["reason"]
    assert saved["large-fsdp"]["status"] == saved["large-deepspeed_zero3"]["status"] == "passed"
    report = cli("report", saved.path).stdout
    assert re.search(
        r"least time +(fsdp|deepspeed_zero3) +1x2 +16 a device .* MiB \(\d+%\)", report
    )
    assert re.search(r"(?s)Out of memory: .*ddp at 1x2.*change\s+convergence.*To set up", report)


@pytest.mark.slow
def test_recorded_memory_shows_what_sharding_saves(limited):
    saved, weights = limited.saved("run"), 64 * 2**20
    ddp = int(re.search(r"it took (\d+) MiB", saved["large-ddp"]["reason"])[1]) * 2**20
    # DDP holds the weights, the gradients, its buckets and Adam's two moments.
    assert 5 * weights < ddp < 6 * weights
    assert 2 * weights < saved["large-fsdp"]["peak_memory_bytes"] < 0.7 * ddp
    assert 2 * weights < saved["large-deepspeed_zero3"]["peak_memory_bytes"] < 0.8 * ddp


@pytest.mark.slow
def test_the_largest_batch_is_found_saved_and_resumed(project):
    chosen = "--model", project.model("greedy", GREEDY), "--strategy=ddp", "--batch=MAX"
    chosen += "--memory-limit=170M", "--benchmark-save=max"
    assert project.bench(*chosen, "--peak-tflops=1").returncode == 0
    saved = project.saved("max")
    single, ddp = saved["greedy-single-cpu-1x1-e2-quick-bmax"], saved["greedy-ddp"]
    assert 120 < single["batch"] < 170
    assert 0.9 < single["peak_memory_bytes"] / single["memory_capacity_bytes"] <= 1
    assert (single["batch_bound"], ddp["batch_bound"], ddp["batch"]) == ("memory", "data", 128)
    assert len({benchmark["group"] for benchmark in saved.benchmarks}) == 1

    assert (
        "Resumed with 2 of 2"
        in project.bench(*chosen, "--resume", "--prof-schedule=wait=0,active=1").stdout
    )
    for then, now in zip(saved.benchmarks, project.saved("max").benchmarks, strict=True):
        assert (now["stats"], now["extra_info"]["batch"]) == (
            then["stats"],
            then["extra_info"]["batch"],
        )
        assert now["extra_info"]["computation_fraction"] > 0
        assert now["extra_info"]["mfu"] == then["extra_info"]["mfu"] > 0


def test_the_largest_batch_gives_way_if_only_a_longer_run_is_out_of_memory(rig, tmp_path):
    late = """
        def loss(model, batch):
            if steps > 3 and len(batch[0]) > 245:
                raise MemoryError
            return cross_entropy(model(batch[0]), batch[1])
    """
    result = rig.train(write_model(tmp_path, "net", late), "single", batch="max")
    assert result.case.batch == 241  # 256 and 248 fail


@pytest.mark.parametrize(
    ("most", "error", "ending"),
    [
        (100, "FIND was unable to find an engine to execute this computation", "batch 100"),
        (0, "GET was unable to find an engine to execute", "crashed: even at a batch of 1, "),
        (100, "input tensor must fit into 32-bit index math", "crashed: at a batch of 128, "),
    ],
)
def test_only_a_lack_of_workspace_counts_as_too_large(most, error, ending):
    """Written failures stand in for cuDNN's."""

    def attempt(case):
        if case.batch > most:
            raise CaseFailure("crashed", error)

    try:
        result = largest_batch.train(
            make_case(), 6400, near=None, attempt=attempt, timed=make_result
        )
        found = f"batch {result.case.batch}"
    except CaseFailure as failure:
        found = str(failure)
    assert found.startswith(ending)


def test_the_search_keeps_to_the_workloads_smallest_batch():
    case = make_case(recipe=make_case().recipe.model_copy(update={"min_batch_size": 5}))

    def attempt(case):
        raise CaseFailure("oom" if case.batch >= 5 else "crashed", "why")

    with pytest.raises(CaseFailure, match="oom: even at a batch of 5, why"):
        largest_batch.train(case, 6400, near=None, attempt=attempt, timed=make_result)


def test_at_the_largest_batch_the_loss_need_only_be_finite():
    expected = Expected(limits=LimitsFile())
    usual, largest = (make_result(make_case(largest_batch=way)) for way in (False, True))
    usual, largest = (with_losses(result, final=99, closing=99) for result in (usual, largest))
    assert 99 not in expected.progress(usual)
    assert [loss in expected.progress(largest) for loss in (99, math.nan)] == [True, False]


def test_a_model_that_fits_at_no_batch(rig, tmp_path):
    model = write_model(tmp_path, "net", "def hook(step): torch.ones(2**29)")
    with pytest.raises(CaseFailure, match=r"oom: even at a batch of 1, .*can't allocate memory"):
        rig.train(model, "single", batch="max", memory_limit=2**26)


def searched(limit, **settings):
    tried = []
    return largest_batch.largest(lambda n: tried.append(n) or n <= limit, **settings), tried


@given(st.integers(0, 10**6), st.integers(1, 10**4), st.integers(1, 10**6), st.booleans())
def test_the_search_ends_just_below_the_limit_in_few_tries(limit, start, most, is_near):
    found, tried = searched(limit, start=start, most=most, is_near=is_near)
    best = min(limit, most)
    assert best * 63 / 64 <= (found or 0) <= best
    assert len(set(tried)) == len(tried) <= math.log2(10**6) + 8 + 3 * is_near
    assert 1 <= min(tried) <= max(tried) <= most


@given(st.integers(2, 10**5), st.floats(0.99, 1.01))
def test_a_search_from_a_like_cases_batch_takes_five_tries_at_most(start, factor):
    _, tried = searched(round(start * factor), start=start, most=10**6, is_near=True)
    assert len(tried) <= 5


@pytest.mark.parametrize(
    ("typed", "mib"), [("16G", 16384), (" 1.5 gib", 1536), ("500MiB", 500), ("16GB", 15258)]
)
def test_memory_as_people_type_it(typed, mib):
    assert options.memory(typed) == mib * 2**20


@pytest.mark.parametrize("typed", ["16", "0G", "-1G", "1,5G", "lots", ""])
def test_what_is_no_amount_of_memory(typed):
    with pytest.raises(InputError):
        options.memory(typed)


def test_each_goal_has_its_own_winner_over_all_batches_and_ties_are_stated():
    def case(strategy, topology, seconds, wh, **settings):
        meter = [Sensor(kind="cpu", id="0", host="a", energy_wh=wh)]
        more = {"sensors": meter, "memory_capacity_bytes": 2**32}
        return timed(strategy, topology, seconds, case=settings, **more)

    save(
        "all",
        case("single", "1x1", 8, wh=3),
        case("ddp", "1x2", 5, wh=2),
        case("ddp", "2x2", 3, wh=4, batch=128),
        case("fsdp", "2x2", 3.02, wh=4, batch=128),
        # Its epochs are cut to a tenth, so it only looks cheap.
        case("ddp", "1x2", 0.9, wh=0.5, steps=10),
    )
    report = prose("report")
    assert "least time ddp 2x2 32 a device (128 in all) 9.00 s 3072 MiB (75%)" in report
    assert "fewest device-hours single 1x1 64 0.00667 device-hours" in report
    assert "least energy ddp 1x2 32 a device (64 in all) 2 Wh" in report
    assert re.findall("Tied for the (.*?), within the noise: (.*?) with", report) == [
        ("least time", "fsdp at 2x2")
    ]


def test_a_wide_gap_within_the_noise_is_neither_a_tie_nor_a_clear_lead():
    save("run", timed("single", "1x1", 2, [[0.5], [1.5]]), timed("ddp", "1x2", 1))
    report = prose("report")
    assert "The fastest is ddp at 1x2, though not beyond the noise" in report
    assert report.count("too noisy to rule out: single at 1x1 (by") == 1
    assert "Tied with the fastest" not in report


def test_a_tie_goes_to_the_case_with_room_and_a_winners_drawbacks_are_named():
    tight, roomy = ({"memory_capacity_bytes": size} for size in (2**30, 2**32))
    save("small", timed("single", "1x1", 8, **roomy), timed("ddp", "1x2", 5, **roomy))
    large = {"case": {"batch": 3200}, **tight}
    results = timed("single", "1x1", 7.9, **large), timed("ddp", "1x2", 4.5, **large)
    save("large", *results, final_loss=0.9, disturbed=True)
    advice = prose("report").partition("Recommendation")[2]
    assert "fewest device-hours single 1x1 64 0.00667 device-hours" in advice
    assert "Caution: 2 of these 4 cases were slowed by other load" in advice
    assert (
        "ddp at 1x2 with batch 1600 a device (3200 in all): it is near the limit of memory, so "
        "longer samples may not fit; it was timed on only 2 steps an epoch; it ended at a loss of "
        "0.9, where single at 1x1 with batch 64 reached 0.5."
    ) in advice


@pytest.mark.parametrize("form", ["terminal", "md", "html"])
def test_saved_code_stays_text(form):
    code = "```\n</pre><script>\x1b[31m"
    save("run", timed("single", "1x1", 2), timed("ddp", "1x2", 1), setup_code=code)
    shown = cli("report", "--format", form).stdout
    if form == "html":
        assert "&lt;/pre&gt;&lt;script&gt;" in shown
    else:
        assert "\n    ```\n    </pre><script>?[31m\n" in shown


def test_headroom_is_what_the_card_had_left():
    """The peak is 1 GiB of 4, and the context and others took 2.75."""
    card = {"memory_capacity_bytes": 2**32}
    results = timed("single", "1x1", 8, **card), timed("ddp", "1x2", 5, **card)
    save("crowded", *results, memory_headroom_bytes=2**28)
    advice = prose("report").partition("Recommendation")[2]
    assert "256 MiB (6%)" in advice
    assert "it is near the limit of memory" in advice
