"""The parts under a checkpoint's verdict and figures."""

import math
import os
import random

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from epochbench.accelerator.torch_private import signing_objects
from epochbench.report.analysis import intervals
from epochbench.results.checkpoints.comparison import differing
from epochbench.worker.checkpoints import disk, sketches

DAY = 86_400


@given(size=st.integers(1, 3000), data=st.data())
def test_a_sketch_shows_a_change_of_any_one_element(size, data):
    tensor = torch.randn(size, generator=torch.Generator().manual_seed(size))
    changed = tensor.clone()
    changed[data.draw(st.integers(0, size - 1))] += 0.01
    original = {"x": sketches.of(tensor)}
    assert differing(original, {"x": sketches.of(changed)}) == ["x"]
    assert differing(original, {"x": sketches.of(tensor.clone())}) == []


def test_evicted_files_leave_the_page_cache(tmp_path):
    if disk.file_system(tmp_path) != "ext4":
        pytest.skip("needs a local disk")
    path = tmp_path / "file"
    path.write_bytes(os.urandom(100_000))
    with path.open("rb") as file:
        assert disk.is_cached(file.fileno())
        assert disk.evict(tmp_path, [path]) is None
        assert not disk.is_cached(file.fileno())


def test_an_object_without_the_cases_signature_is_never_unpickled():
    c10d = dist.distributed_c10d
    unsigned = c10d._object_to_tensor("x" * 100, "cpu", None)
    with signing_objects(b"another key"):
        foreign = c10d._object_to_tensor("plan", "cpu", None)
    with signing_objects(b"key"):
        assert c10d._tensor_to_object(*c10d._object_to_tensor("plan", "cpu", None), None) == "plan"
        for message in (unsigned, foreign):
            with pytest.raises(RuntimeError, match="no rank of this case has signed"):
                c10d._tensor_to_object(*message, None)


@given(save=st.floats(0.01, 5000), load=st.floats(0.01, 5000))
def test_no_nearby_interval_loses_less_than_the_best(save, load):
    best = intervals.best_interval(save, DAY)
    lost = [intervals.share_lost(best * factor, save, load, DAY) for factor in (1, 0.9, 1.1)]
    assert 0 < lost[0] == min(lost) < 1


def test_the_share_lost_is_that_of_a_simulated_job():
    save, load, between_failures = 300, 600, 4 * 3600
    interval = intervals.best_interval(save, between_failures)
    assert interval == pytest.approx(math.sqrt(2 * save * between_failures), rel=0.1)
    draw, useful, elapsed = random.Random(0), 0, 0
    for _ in range(50_000):
        lifetime = draw.expovariate(1 / between_failures)
        useful += max(0, lifetime - load) // (interval + save) * interval
        elapsed += lifetime
    expected = intervals.share_lost(interval, save, load, between_failures)
    assert 1 - useful / elapsed == pytest.approx(expected, rel=0.02)
