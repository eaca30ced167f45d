"""Exports a case that really ran, and trains from that through --script."""

from pathlib import Path

from epochbench import exporting
from epochbench.results.case_record import CaseRecord
from support.scripts import on_two
from support.written import record_of

GLOBAL_BATCH = 8  # causal_lm's


def train_from_export(rig, folder, target, strategy, **settings):
    """Returns the script's result, which is verified at the case's global batch."""
    result = rig.train("causal_lm", strategy, grad_accum=2, steps=2, epochs=1, **settings)
    stored = record_of(result).stored()
    record = CaseRecord(**stored, id=result.case.id)
    config, notes = exporting.export(record, target)
    path = Path(folder, "config.yaml" if target == "accelerate" else "config.json")
    path.write_text(config)
    Path(folder, "notes").write_text("\n".join(notes))
    script = on_two(rig, f"from_export.py {target} {path} {folder}/notes {{out}}")
    assert script.verification.verdict == "verified", script.verification
    assert script.script.global_batch == record.global_batch == GLOBAL_BATCH
    return script
