"""Every planted mistake is called wrong, with its cause, and no correct run is."""

import pytest
from verdicts.judging import assert_verdict
from verdicts.runs import RIGHT, WRONG


@pytest.mark.verdicts(WRONG)
def test_a_mistake_is_caught(run, rig, tmp_path, record_property):
    assert_verdict(run, rig, tmp_path, record_property)


@pytest.mark.verdicts(RIGHT)
def test_a_correct_run_is_not_accused(run, rig, tmp_path, record_property):
    assert_verdict(run, rig, tmp_path, record_property)
