"""Resuming on GPUs, with their own random state and the fp16 loss scaler."""

import pytest
from support.resuming import STATEFUL, forgetful
from support.scripts import FOLDER
from support.user_files import write_model

from epochbench import locations
from epochbench.plan.source import names_in

pytestmark = pytest.mark.gpu
slow = pytest.mark.slow

ENGINES = [
    name for name in names_in(locations.STRATEGIES) if name.startswith(("d", "hsdp", "single"))
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "stateful", STATEFUL)


@pytest.mark.parametrize("strategy", ["fsdp", *(pytest.param(x, marks=slow) for x in ENGINES)])
def test_an_engine_resumes_in_fp16(cuda, topology, model, strategy):
    found = cuda.checkpoint(model, strategy, topology, precision=["fp16"])
    assert found.verification == "verified", found.verification_reason


@slow
def test_a_split_model_resumes(cuda, two_gpus, tmp_path):
    model = write_model(tmp_path, "split", fields='tp_plan={"0": "colwise", "2": "rowwise"}')
    assert cuda.checkpoint(model, "tp").verification == "verified"


@slow
@pytest.mark.parametrize("part", ["the random state", "the loss scaler"])
def test_a_planted_loss_is_named(cuda, topology, model, tmp_path, part):
    found = cuda.checkpoint(model, forgetful(tmp_path, part), topology, precision=["fp16"])
    assert found.lost == (part,)


@slow
@pytest.mark.usefixtures("in_empty_folder")
def test_a_script_that_loses_only_the_gpus_random_state_is_verified(cuda, topology):
    command = f"{FOLDER}/resuming.py scaled no-random"
    found = cuda.resumed_script(command, topology=topology, is_forked=False)
    assert found.verification == "verified", found.verification_reason
    assert "loses its random state" in found.remarks[0]
