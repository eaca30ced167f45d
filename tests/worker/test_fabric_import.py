"""An agent imports Fabric alone, and Lightning still works whole afterwards."""

import sys

import pytest

FIRST = """
import importlib, sys
from epochbench.runner.inspector import TRAINING_LIBRARIES
list(map(importlib.import_module, TRAINING_LIBRARIES))
heavy = {"lightning.pytorch", "torchmetrics", "transformers", "torchvision", "scipy"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
"""
THEN = """
import lightning, torchmetrics
assert lightning.Trainer is Trainer is lightning.pytorch.Trainer
assert lightning.Fabric is lightning.fabric.Fabric
assert isinstance(lightning.__version__, str) and torchmetrics.MeanMetric()
"""


@pytest.mark.parametrize("package", ["lightning", "lightning.pytorch"])
@pytest.mark.slow
def test_the_trainer_is_imported_only_when_it_is_asked_for(cold_project, package):
    code = f"{FIRST}from {package} import Trainer{THEN}"
    assert cold_project.run(sys.executable, "-c", code).returncode == 0


def test_what_building_a_model_imports_is_imported_once_for_all_ranks(project):
    late = """
def network(build=network):
    import sys
    with open("found", "a") as found: print("scipy.cluster" in sys.modules, file=found)
    import scipy.cluster
    return build()
"""
    assert project.bench("--model", project.model("net", late), "--strategy=single").returncode == 0
    first, *later = (project.path / "found").read_text().split()
    assert (first, set(later)) == ("False", {"True"})
