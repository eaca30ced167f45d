"""What the survey of a model's passes finds must reach every job of its case."""

import pytest
from support.rig import losses
from verdicts.engine_runs import DROPS
from verdicts.run import right

from epochbench.plan.profiler import Profiler

DEEP = "mlp(model=lambda: layers(*(nn.Linear(48, 48) for _ in range(4))), loss=gradient_penalty)"


def test_blocks_that_a_large_models_survey_leaves_out_are_allowed_for(rig, tmp_path):
    model, _ = right(DEEP, "fsdp").write(tmp_path)
    result = rig.train(model, "fsdp", is_too_large=True, steps=3)
    assert result.verification.verdict == "verified"
    assert losses(result) == pytest.approx(losses(rig.train(model, "single", steps=3)), rel=1e-4)


def test_a_resumed_case_is_surveyed_for_its_profile(rig, tmp_path):
    runner = rig.runner(*right(DROPS, "fsdp").write(tmp_path))
    profile = runner.profile(Profiler(trace=True))
    assert profile.error is None
    assert list(profile.folder.iterdir())
