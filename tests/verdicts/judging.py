"""Takes a run through the checks and the assertions that decide whether it is wrong."""

import re

from epochbench.errors import CaseFailure
from epochbench.expectations.expected import Expected
from epochbench.expectations.limits_file import LimitsFile
from epochbench.results.case_record import CaseRecord
from epochbench.results.result import NoBaseline


def assert_verdict(run, rig, folder, note):
    """`note` is pytest's record_property, through which the benchmark counts."""
    note("expected", run.verdict)
    verdict, said = _outcome(run, rig, folder)
    note("found", verdict)
    if run.verdict == "crashed":
        assert "\n" not in said, said  # a message, and no traceback
    assert verdict.replace("baseline", "verified") == run.verdict, said
    assert not said if run.says is None else re.search(run.says, said), said


def _outcome(run, rig, folder):
    model, strategy = run.write(folder)
    expected, baseline = Expected(limits=LimitsFile()), NoBaseline(reason="it is not needed")
    try:
        result = rig.train(model, strategy, **run.settings)
    except CaseFailure as failure:
        return failure.status, failure.reason
    if result.case.batch_mode == "global" and strategy != "single":
        baseline = rig.train(model, "single", **run.settings)
    for bound in (expected.progress(result), expected.agreement(result, baseline)):
        if result.final_loss not in bound:
            return "wrong", bound.explain(result.final_loss)
    record = CaseRecord.of(result, baseline)
    said = [result.verification.reason, result.verification.traceback, *result.remarks]
    return record.verification, "\n".join(filter(None, said))
