"""An agent does once what its ranks would each repeat, and the ranks then behave as before."""

import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from epochbench.worker import loading
from epochbench.worker.data.batches import every_tensor, first_tensor

COUNTS_SEARCHES = """
import importlib.metadata, os, sys
search = importlib.metadata.distributions
def counted(**options):
    with open("searches", "a") as log: print(os.environ.get("RANK"), file=log)
    return search(**options)
importlib.metadata.distributions = counted
with open("loaded", "a") as log: print(os.environ.get("RANK"), file=log)
"""
MUON = """
import sys, torch
from unittest.mock import patch
real, compiled = torch.compile, []
def eager(function):
    compiled.append(function.__name__)
    return real(function, backend="eager")
import deepspeed
with patch("torch.compile", eager):
    import epochbench.engines.deepspeed_import
    assert torch.compile is eager
assert not compiled and "torch._inductor.compile_fx" not in sys.modules
from deepspeed.runtime.zero.muon.original_muon import muon_update
gradient = torch.randn(8, 4)
for _ in range(2):
    update = muon_update(gradient.clone(), torch.zeros(8, 4))
assert compiled == ["muon_update"], compiled
with torch.compiler.set_stance("force_eager"):
    torch.testing.assert_close(update, muon_update(gradient.clone(), torch.zeros(8, 4)))
"""


def test_no_rank_searches_the_installed_packages_to_set_fabric_up(project):
    model = project.model("net", COUNTS_SEARCHES)
    assert project.bench("--model", model, "--strategy=ddp").returncode == 0
    assert "1" in (project.path / "loaded").read_text().split()
    assert not (project.path / "searches").exists()


@pytest.mark.slow
def test_deepspeeds_muon_is_compiled_when_it_is_first_called(cold_project):
    assert cold_project.run(sys.executable, "-c", MUON, DS_ACCELERATOR="cpu").returncode == 0


def test_seeding_is_that_of_torch():
    torch.manual_seed(7)
    expected = torch.rand(4)
    loading.seed_everything(7)
    assert torch.initial_seed() == 7
    assert torch.equal(torch.rand(4), expected)


@given(
    st.recursive(
        st.builds(torch.zeros, st.just(1)) | st.sampled_from(["text", 1, None]),
        lambda parts: st.lists(parts) | st.tuples(parts) | st.dictionaries(st.text("ab"), parts),
        max_leaves=8,
    )
)
def test_the_short_cut_to_a_batchs_first_tensor_finds_the_same(batch):
    assert first_tensor(batch) is next(every_tensor(batch), None)
