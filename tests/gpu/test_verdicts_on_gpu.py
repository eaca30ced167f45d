"""The verdicts of tests/worker/test_verdicts.py, with the ranks on GPUs."""

import pytest
from verdicts import engine_runs, runs, state_runs
from verdicts.judging import assert_verdict

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("two_gpus")]


ALL = [*runs.WRONG, *runs.RIGHT, *runs.ON_GPUS, *state_runs.WRONG, *state_runs.RIGHT]
ALL += [*engine_runs.WRONG, *engine_runs.RIGHT, *engine_runs.REFUSED]


@pytest.mark.verdicts([run for run in ALL if "topology" not in run.settings])
def test_a_run_gets_its_verdict(run, cuda, tmp_path, record_property):
    assert_verdict(run, cuda, tmp_path, record_property)
