"""Masks what was stored as it is read, since format 1 allows a command with its secrets in it.

The digest of a script's arguments is made again from the masked ones, so that the run is still the
same work as today's. The stored file is not changed.
"""

import shlex
from collections.abc import Sequence

from epochbench import masking
from epochbench.plan import script
from epochbench.plan.script_case import ScriptCase
from epochbench.results.case_record import CaseRecord
from epochbench.results.result import Result


def mask_records(records: Sequence[CaseRecord], command: str | None) -> list[CaseRecord]:
    """`command` is pytest's. Only it has the arguments of a script that crashed."""
    commands = filter(None, [command, *(record.script for record in records)])
    secrets = [secret for text in commands for secret in masking.secrets_in_command(text)]
    if not secrets:
        return list(records)
    masker = masking.Masker(secrets)
    return [_mask_script(_mask_messages(record, masker)) for record in records]


def mask_result(result: Result) -> Result:
    if not isinstance(result.case, ScriptCase):
        return result
    model = result.case.model
    masked = masking.mask_arguments(model.script.arguments)
    if not masked.secrets:
        return result
    command = model.script.model_copy(update={"arguments": tuple(masked.arguments)})
    case = result.case.model_copy(update={"model": model.model_copy(update={"script": command})})
    return result.model_copy(update={"case": case, "data_id": script.data_id(masked.work)})


def _mask_messages(record: CaseRecord, masker: masking.Masker) -> CaseRecord:
    reasons = {"reason": record.reason, "verification_reason": record.verification_reason}
    return record.model_copy(
        update={
            **{name: masker.text(reason) for name, reason in reasons.items() if reason},
            "remarks": tuple(map(masker.text, record.remarks)),
            "null_reasons": {name: masker.text(why) for name, why in record.null_reasons.items()},
        }
    )


def _mask_script(record: CaseRecord) -> CaseRecord:
    if not (record.script and record.work and record.data):
        return record
    words = shlex.split(record.script)
    start = 2 if words[:1] == ["-m"] else 1
    masked = masking.mask_arguments(words[start:])
    if not masked.secrets:
        return record
    command = shlex.join([*words[:start], *masked.arguments])
    data = script.data_id(masked.work)
    work = record.work.replace(record.data, data)
    return record.model_copy(update={"script": command, "data": data, "work": work})
