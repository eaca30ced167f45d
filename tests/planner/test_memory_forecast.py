"""`epochbench memory`. tests/engines/test_large_models.py sets it against real runs."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.project import cli
from support.user_files import write_strategy

from epochbench import InputError
from epochbench.plan import cards, traffic
from epochbench.worker.estimate.cases import largest_micro_batch

GIB = 2**30
# 4 GiB of weights.
HUGE = """
def network():
    return nn.Sequential(*(nn.Linear(2**14, 2**14, bias=False) for _ in range(4)))
def loss(model, batch): return model(batch[0].repeat(1, 2**10)).mean()
"""


def test_a_model_that_is_never_allocated_gets_its_parts_and_its_traffic(project):
    options = "--strategy=ddp,fsdp,deepspeed_zero3,dataparallel", "--topology=4x8", "--batch=2"
    model = project.model("huge", HUGE)
    run = project.run(
        "epochbench", "memory", "--model", model, *options, "--hardware=T4", "--format=json"
    )
    ddp, fsdp, zero, dataparallel = json.loads(run.stdout)
    assert (ddp["fits"], ddp["largest_batch"], fsdp["fits"]) == (False, None, True)
    assert fsdp["largest_batch"] > 1000
    for row, ranks in ((ddp, 1), (fsdp, 32)):
        assert row["weights_bytes"] == 4 * GIB / ranks
        assert row["optimizer_state_bytes"] == pytest.approx(8 * GIB / ranks)
    sent = [row["sent_bytes"] / (4 * GIB * 31 / 32) for row in (ddp, fsdp, zero)]
    assert sent == pytest.approx([2, 3, 3])
    # A forecast from saved runs assumes the same.
    assumed = [traffic.between_nodes(row["strategy"]) for row in (ddp, fsdp, zero)]
    trips = [each.step_bytes(gradient_bytes=1, weight_bytes=1, passes=1) for each in assumed]
    assert sent == pytest.approx(trips)
    assert (dataparallel["peak_memory_bytes"], dataparallel["fits"]) == (None, None)
    assert "cannot span nodes" in dataparallel["reason"]


def test_a_strategy_that_owns_its_passes_does_not_get_its_engines_forecast(project):
    strategy = write_strategy(
        project.path, "own", "def forward_backward(self, batches, phase): ..."
    )
    run = project.run(
        "epochbench", "memory", "--model", project.model("net"), "--strategy", strategy
    )
    assert run.returncode == 1
    assert "forward_backward() cannot be traced" in run.stdout


def test_a_terminal_shows_which_case_is_being_forecast(project):
    options = "--model", project.model("net"), "--strategy=ddp"
    assert "forecasting net-ddp-cpu" in project.run_in_terminal("epochbench", "memory", *options)


def test_shapes_that_depend_on_the_data_are_refused(project):
    picks = "def loss(model, batch): return model(batch[0][batch[1] > 0]).mean()"
    run = project.run(
        "epochbench", "memory", "--model", project.model("net", picks), "--strategy=ddp"
    )
    assert run.returncode == 1
    assert "the shapes or the branches of net depend on its data" in run.stdout


@given(
    st.lists(st.tuples(st.integers(0, 900), st.integers(1, 50)), min_size=1),
    st.integers(1000, 9000),
)
def test_the_largest_batch_is_the_last_at_which_every_moment_fits(lines, capacity):
    def needed(batch):
        return np.array([fixed + each * batch for fixed, each in lines])

    found = math.floor(largest_micro_batch({2: needed(2), 4: needed(4)}, capacity))
    assert max(needed(found)) <= capacity < max(needed(found + 1))


@pytest.mark.parametrize(
    ("text", "mib"),
    [("NVIDIA A100 80GB", 81_920), (" Tesla T4", 15_360), ("h100", 81_559), ("48GiB", 49_152)],
)
def test_a_card_is_named_as_people_write_it(text, mib):
    assert cards.find(text).memory_bytes == mib * 2**20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--hardware=a100"], "Choose from a100-40gb, a100-80gb,"),
        (["--hardware=t4", "--device=cpu"], "Remove --device cpu"),
        (["--batch=max"], "every case has its largest batch"),
        (["--topology=8"], "--topology"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    with pytest.raises(InputError, match=message):
        cli("memory", *options)
