"""Holds the start of the ranks to the weights and buffers that the reference was built with."""

from epochbench.results.findings import Findings
from epochbench.worker.verify.replay.moving.trials import Trials
from epochbench.worker.verify.replay.recording import Recording
from epochbench.worker.verify.replay.reference import Reference
from epochbench.worker.verify.signatures import Signatures
from epochbench.worker.verify.start import each_build_differs
from epochbench.worker.verify.state import only


def check(
    reference: Reference, recording: Recording, expected: Signatures, findings: Findings
) -> bool:
    """Returns whether the start is the same. All ranks call this together."""
    start, group, step = recording.start, reference.group, recording.steps[1]
    findings.checks.append("start")
    differing = start.differing(expected)
    unrepeatable = start.unrepeatable(expected, group)
    # A model may note its rank or the time in a buffer, for its log.
    notes = [
        name
        for name in reference.state.buffers.intersection(differing)
        if name in unrepeatable or start.is_built_otherwise(name, expected)
    ]
    if notes:
        trials = Trials(reference, step, step.passes, recording.first_pass.edited_weights)
        if not trials.may_differ(reference.start, reference.start | only(step.state, notes)):
            differing = [name for name in differing if name not in notes]
        reference.reset(reference.start)
    fault = start.fault([name for name in differing if name not in unrepeatable], expected, group)
    doubt = group.first_finding(each_build_differs(differing[0]) if differing else None)
    findings.add(fault or doubt)
    return not doubt
