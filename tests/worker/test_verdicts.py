"""Every planted mistake is called wrong, with its cause, and no correct run is."""

import pytest
from verdicts import runs, state_runs
from verdicts.judging import assert_verdict


@pytest.mark.verdicts([*runs.WRONG, *state_runs.WRONG])
def test_a_mistake_is_caught(run, rig, tmp_path, record_property):
    assert_verdict(run, rig, tmp_path, record_property)


@pytest.mark.verdicts([*runs.RIGHT, *state_runs.RIGHT])
def test_a_correct_run_is_not_accused(run, rig, tmp_path, record_property):
    assert_verdict(run, rig, tmp_path, record_property)
