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
def test_the_trainer_is_imported_only_when_it_is_asked_for(cold_project, package):
    code = f"{FIRST}from {package} import Trainer{THEN}"
    assert cold_project.run(sys.executable, "-c", code).returncode == 0
