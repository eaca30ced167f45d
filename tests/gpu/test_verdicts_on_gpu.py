"""The verdicts of tests/worker/test_verdicts.py, with the ranks on GPUs."""

import pytest
from verdicts.judging import assert_verdict
from verdicts.runs import ON_GPUS, RIGHT, WRONG

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("two_gpus")]


@pytest.mark.verdicts([*WRONG, *(run for run in RIGHT if "topology" not in run.settings), *ON_GPUS])
def test_a_run_gets_its_verdict(run, cuda, tmp_path, record_property):
    assert_verdict(run, cuda, tmp_path, record_property)
