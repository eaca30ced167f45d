"""`epochbench export`: a saved case's settings, in the form that another trainer takes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from epochbench import text
from epochbench.errors import InputError
from epochbench.exporting import accelerate, deepspeed, lightning, trainer
from epochbench.exporting.setup import Export, Inexpressible, Setup
from epochbench.results.case_record import CaseRecord

_GIVEN = "make_model(), make_optimizer(weights), dataset, epochs and loss(model, batch)"


def _fabric(setup: Setup) -> Export:
    code = setup.record.setup_code
    if not code:
        raise Inexpressible(f"a loop for {setup.choice.strategy} on this workload")
    return Export(f"{code}\n", [f"define {_GIVEN} ahead of it."])


TARGETS: dict[str, Callable[[Setup], Export]] = {
    "trainer": trainer.export,
    "accelerate": accelerate.export,
    "deepspeed": deepspeed.export,
    "lightning": lightning.export,
    "fabric": _fabric,
}


def select(records: Sequence[CaseRecord], name: str | None) -> CaseRecord:
    """The case of that id or strategy, or else the auto case, or else the fastest verified one."""
    if name:
        matches = [record for record in records if name in (record.id, record.strategy)]
        if not matches:
            raise InputError(f"the run has no case {name!r}. It has {_ids(records)}.")
    else:
        ran = [record for record in records if record.status != "skipped"]
        matches = [record for record in ran if record.strategy == "auto"]
        matches = matches or [record for record in ran if record.verification == "verified"]
        if not matches:
            raise InputError(f"none of the run's cases is verified. It has {_ids(records)}.")
    # A baseline is what the others are verified against.
    sound = [r for r in matches if r.rounds and r.verification in ("verified", "baseline")]
    if not sound:
        record = matches[0]
        why = record.caveat or ": ".join(filter(None, [record.status, record.reason]))
        if record.imported:
            why = "imported"
        raise InputError(f"only a verified case is exported, and {record.id} is {text.plain(why)}")
    if len({(record.work, record.hardware) for record in sound}) > 1:
        raise InputError(f"these cases differ in their work: {_ids(sound)}. Name one with --case.")
    return max(sound, key=lambda record: record.samples_per_second or 0)


def export(record: CaseRecord, target: str) -> Export:
    """Its notes begin with what was exported."""
    setup = Setup.of(record)
    try:
        config, notes = TARGETS[target](setup)
    except Inexpressible as setting:
        problem = f"{target} cannot express {setting}, which {record.id} needs."
        others = ", ".join(_able_targets(setup))
        advice = f"These targets can: {others}." if others else "No target can."
        raise InputError(text.plain(f"{problem} {advice} Or name another --case.")) from None
    title = (
        f"{record.id}: {setup.choice.name}. The global batch is {record.global_batch} at "
        f"{record.topology}. The model, data, optimizer and schedule are yours to add."
    )
    return Export(config, [title, *notes, *setup.other_settings()])


def _able_targets(setup: Setup) -> Iterator[str]:
    for target, write in TARGETS.items():
        with suppress(Inexpressible, InputError):
            write(setup)
            yield target


def _ids(records: Sequence[CaseRecord]) -> str:
    return text.plain(", ".join(record.id for record in records)) or "no training case"
