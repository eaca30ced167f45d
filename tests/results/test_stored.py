"""What any release stored must open whole. Add a folder to stored/ for a new format; edit none."""

import json
import shutil

import pytest
from support.machine import ROOT
from support.stored import assert_report_loses_nothing, leaves

from epochbench.results.storage.journal import Journal

pytestmark = pytest.mark.parametrize(
    "stored", sorted(ROOT.glob("tests/stored/*")), ids=lambda folder: folder.name
)


def test_a_saved_run(stored):
    assert_report_loses_nothing(stored / "0001_run.json")


def test_a_run_to_resume(stored, tmp_path):
    shutil.copytree(stored / "run", tmp_path / "run")
    journal = Journal.resume(tmp_path, "run")
    (result,), (file,) = journal.results(), stored.glob("run/*/result.json")
    assert (result.case.id, journal.saved_as.name) == (file.parent.name, "0001_run.json")
    journal.store(result)
    again = tmp_path / file.relative_to(stored)
    assert leaves(json.loads(file.read_text())) <= leaves(json.loads(again.read_text()))
