"""Every planted mistake is called wrong, with its cause, and no correct run is."""

import pytest
from verdicts import engine_runs, runs, state_runs
from verdicts.judging import assert_verdict


@pytest.mark.verdicts([*runs.WRONG, *state_runs.WRONG, *engine_runs.WRONG])
def test_a_mistake_is_caught(run, rig, tmp_path, record_property):
    assert_verdict(run, rig, tmp_path, record_property)


@pytest.mark.verdicts([*runs.RIGHT, *state_runs.RIGHT, *engine_runs.RIGHT])
def test_a_correct_run_is_not_accused(run, rig, tmp_path, record_property):
    assert_verdict(run, rig, tmp_path, record_property)


@pytest.mark.verdicts(engine_runs.REFUSED)
def test_what_an_engine_cannot_run_gets_a_message(run, rig, tmp_path, record_property):
    assert_verdict(run, rig, tmp_path, record_property)
