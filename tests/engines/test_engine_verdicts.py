"""A right model that strains an engine is verified, or gets one line with the cause and the fix."""

import pytest
from verdicts.engine_runs import REFUSED, RIGHT, WRONG
from verdicts.judging import assert_verdict


@pytest.mark.verdicts(RIGHT)
def test_an_engine_allows_for_a_right_model(run, rig, tmp_path, record_property):
    assert_verdict(run, rig, tmp_path, record_property)


@pytest.mark.verdicts(REFUSED)
def test_what_an_engine_cannot_run_gets_a_message(run, rig, tmp_path, record_property):
    assert_verdict(run, rig, tmp_path, record_property)


@pytest.mark.verdicts(WRONG)
def test_a_mistake_in_such_a_run_is_still_caught(run, rig, tmp_path, record_property):
    assert_verdict(run, rig, tmp_path, record_property)
