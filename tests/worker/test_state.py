"""Finding and restoring a workload's variables. test_verdicts.py has what is made of them."""

import random
from collections import Counter, deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.user_files import write_model, write_strategy
from support.user_workloads import TOO_LARGE, TOO_LARGE_FIELDS
from torch import nn
from verdicts.run import wrong

from epochbench.errors import CaseFailure
from epochbench.worker.verify import signatures
from epochbench.worker.verify.replay.moving.other_values import extrapolated
from epochbench.worker.verify.state import State, changed, values

NUMBERS = st.one_of(st.booleans(), st.integers(), st.floats(), st.text(max_size=3), st.none())
ARRAYS = st.lists(st.floats(width=32), max_size=3).flatmap(
    lambda numbers: st.sampled_from([torch.tensor, np.array]).map(lambda make: make(numbers))
)
PLAIN = st.recursive(
    NUMBERS | ARRAYS,
    lambda parts: st.one_of(
        st.lists(parts, max_size=3),
        st.tuples(parts),
        st.lists(parts, max_size=3).map(deque),
        st.dictionaries(st.integers(0, 3), parts),
    ),
    max_leaves=6,
)


@given(first=PLAIN, second=PLAIN)
def test_a_variable_is_restored_whatever_it_held_meanwhile(first, second):
    model = nn.Identity()
    model.kept = first
    state, digest = State(model, {}), values.digest(first)
    with state.preserved():
        model.kept, model.added = second, second
    assert values.digest(model.kept) == digest
    assert not hasattr(model, "added")


CALLS = 0


@dataclass(slots=True)
class Meter:
    total: float = 0


def test_every_place_that_a_loss_can_edit_is_found_and_restored():
    class Scale(nn.Module):
        uses = 0

    model = nn.Sequential(Scale())
    model[0].register_buffer("mean", torch.zeros(2), persistent=False)
    model.meter, model.counts = Meter(), Counter()
    steps, generator = 0, np.random.default_rng()

    def loss(given, log=[]):  # noqa: B006
        global CALLS
        nonlocal steps
        CALLS, steps = CALLS + 1, steps + 1
        Scale.uses += 1
        model[0].mean.data += 1
        model.meter.total += generator.random() + random.random()
        model.counts["cat"] += 1
        given += 1
        log.append(1)

    function = partial(loss, torch.zeros(()))
    state = State(model, {"loss": function})
    before = state.copy()
    function()
    assert set(changed(before, state.copy())) == {
        *("0.mean", "counts", "meter.total", "Scale.uses", "loss.0", "loss.func's default 0"),
        *("steps in loss.func", "generator in loss.func", "CALLS in test_state.py"),
    }
    state.reset(before)
    assert changed(before, state.copy()) == []
    assert (CALLS, steps, Scale.uses, function.args[0], model.counts) == (0, 0, 0, 0, {})


@given(start=st.integers(-99, 99), stride=st.integers(-9, 9), times=st.integers(1, 99))
def test_a_counter_goes_on_as_it_began(start, stride, times):
    before, now = (
        {"seen": {"all": values.copied(torch.tensor(n))}} for n in (start, start + stride)
    )
    (later,) = values.tensors(extrapolated(before, now, ["seen"], times)["seen"])
    assert (later.item(), later.dtype) == (start + times * stride, torch.int64)


@given(size=st.integers(1, 5000), position=st.integers(0, 4999), masked=st.booleans())
def test_a_signature_shows_one_changed_element(size, position, masked):
    tensor = torch.ones(size + 1)
    tensor[-1] = torch.nan if masked else 1
    other = tensor.clone()
    other[position % size] = 2
    assert signatures.difference(signatures.of(tensor), signatures.of(tensor.clone())) == 0
    assert signatures.difference(signatures.of(tensor), signatures.of(other)) > 1e-3


def test_no_counter_is_tried_beyond_the_end_of_the_run(rig, tmp_path):
    saves = f"def hook(step): step > 30 and open('{tmp_path}/saved', 'w').close()"
    assert rig.train(write_model(tmp_path, "net", saves)).verification.verdict == "verified"
    assert not (tmp_path / "saved").exists()


def test_the_baseline_says_that_each_build_has_another_size(rig, tmp_path):
    model, _ = wrong("split(by_mask=True)", "single").write(tmp_path)
    with pytest.raises(CaseFailure, match=r"another data set: one had \d+ samples, where the f"):
        rig.train(model, "single")


@pytest.mark.slow
def test_labels_in_the_order_of_a_set_are_found_in_new_interpreters(project):
    labels = """
        def dataset():
            order = list({str(number) for number in range(64)})
            return [(x, order.index(str(n % 64)) % 4) for n, x in enumerate(inputs)]
    """
    project.model("net", labels)
    done = project.bench("--model", "net.py", "--strategy", "ddp", "--topology=1x2", "--cold-start")
    assert done.returncode == 1
    assert done.stdout.count("each call of dataset() gives another data set") >= 2


def test_the_start_of_the_blocks_that_the_replay_leaves_out_is_checked(rig, tmp_path):
    model = write_model(tmp_path, "large", TOO_LARGE, TOO_LARGE_FIELDS)
    body = """
        def wrap(self, objective, make_optimizer):
            for block in objective.blocks[5:6]:
                block.up.reset_parameters()
            return super().wrap(objective, make_optimizer)
    """
    runner = rig.runner(model, write_strategy(tmp_path, "resets", body), is_too_large=True, steps=1)
    with pytest.raises(CaseFailure, match=r"starts from other weights .* 5.up.weight"):
        runner.train()
