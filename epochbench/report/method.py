"""The report's method: how its figures were measured, as the saved runs record it."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from epochbench import text
from epochbench.plan.case import WARM_UP_STEPS
from epochbench.report.analysis.scaling import Section
from epochbench.report.blocks import Block, Heading, Table, Terms
from epochbench.results.case_record import CaseRecord
from epochbench.results.storage.saved import SavedRun

_Titled = Sequence[tuple[str, Section]]

_MOST_VARIANTS = 6  # of one statement, so that the method stays short
_CHECKS = {
    "start": "the weights and buffers start as the baseline's do",
    "replay": "gradients match those of the same steps made again without the engine",
    "replay in eval mode": "they match with dropout off",
    "whole batch": "gradients match one process's on the whole batch",
    "updates": "the weights move as the workload's optimizer would move them",
    "schedule": "the optimizer's settings follow the baseline's",
    "state": "the variables that feed the loss move as in one process",
    "data": "the ranks read the right samples",
    "same batch": "ranks that split a model load the same batch",
    "loss reduction": "the loss is a mean over the batch",
    "gradient audit": "the optimizer gets the mean of the ranks' gradients",
    "counters": "every timed step made its backward pass and its update",
    "replicas": "the ranks end with the same weights",
}


def blocks(runs: Sequence[SavedRun], sections: _Titled) -> Iterator[Block]:
    timed = [(title, section) for title, section in sections if section.valid]
    timed_sections = [section for _, section in timed]
    terms = {
        "Source": _for_each(timed, _source),
        "Hardware": _hardware(runs, timed_sections),
        "Software": _software(runs),
        "Data": _for_each(timed, _data),
        "Batch and scaling": _for_each(timed, _batch),
        "Warm-up": _for_each(timed, _warm_up),
        "Repeats": _for_each(timed, _repeats),
        "What was timed": _for_each(timed, _timing),
        "Speedup": _speedup(timed_sections),
        "What was checked": _checks([section for _, section in sections]),
    }
    yield Heading("Method")
    yield Terms({term: sentences for term, sentences in terms.items() if sentences})
    yield from _origins(runs)


def _for_each(sections: _Titled, describe: Callable[[Section], str]) -> str:
    """A statement that holds for all sections is made once. Others say what they hold for."""
    statements = [describe(section) for _, section in sections]
    of_model: dict[str, set[str]] = {}
    for (_, section), statement in zip(sections, statements, strict=True):
        of_model.setdefault(section.record.model, set()).add(statement)
    subjects: dict[str, list[str]] = {}
    for (title, section), statement in zip(sections, statements, strict=True):
        model = section.record.model
        if statement:
            subject = model if len(of_model[model]) == 1 else f'"{title}"'
            subjects.setdefault(statement, []).append(subject)
    if len(set(statements)) == 1:
        return statements[0][:1].upper() + statements[0][1:]
    sentences = [f"For {_listed(own)}, {statement}" for statement, own in subjects.items()]
    if len(sentences) > _MOST_VARIANTS:
        sentences[_MOST_VARIANTS:] = ["For the rest, make a report of fewer runs."]
    return " ".join(sentences)


def _listed(names: Iterable[object], conjunction: str = "and") -> str:
    unique = list(dict.fromkeys(map(str, names)))
    if len(unique) > _MOST_VARIANTS:
        unique[_MOST_VARIANTS - 1 :] = [f"{len(unique) - _MOST_VARIANTS + 1} more"]
    *first, last = unique
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def _records(section: Section) -> list[CaseRecord]:
    return [cell.record for cell in section.valid]


def _source(section: Section) -> str:
    if not section.record.imported:
        return ""
    files = _listed(record.imported for record in _records(section))
    startup = ", and include start-up" if section.record.includes_startup else ""
    return (
        f"the times were imported from {files}{startup}. epochbench neither measured nor checked "
        "them, and does not know their data, software or warm-up."
    )


def _hardware(runs: Sequence[SavedRun], sections: Sequence[Section]) -> str:
    hosts_by_kind: dict[str, set[str]] = {}
    for node in (node for run in runs for node in run.nodes):
        gpus = Counter(str(gpu.get("name")) for gpu in node.gpus)
        parts = [f"{count} x {name}" for name, count in gpus.items()]
        parts.append(f"{text.count(node.cores, 'core')} of {node.cpu}")
        hosts_by_kind.setdefault(" and ".join(parts), set()).add(node.host)
    kinds = [
        f"{text.count(len(hosts), 'node')} with {kind}" for kind, hosts in hosts_by_kind.items()
    ]
    sentences = [f"{_listed(kinds)}."] if kinds else []
    named = [section.hardware for section in sections if section.record.imported or not kinds]
    known = [name for name in named if not name.startswith("the hardware of ")]
    if known:
        sentences.append(f"{'Also ' if kinds else ''}{_listed(known)}.")
    elif named:
        sentences.append("The imported table does not name it.")
    if sections:
        sentences.append("A topology NxD is N nodes with D devices each.")
    threads = sorted({s.record.threads or 1 for s in sections if s.record.device == "cpu"})
    if threads:
        unit = "thread" if threads == [1] else "threads"
        sentences.append(f"On a CPU, a device is one process with {_listed(threads, 'or')} {unit}.")
    return " ".join(sentences)


def _software(runs: Sequence[SavedRun]) -> str:
    versions: dict[str, list[str]] = {}
    for run in runs:
        of_nodes = [item for node in run.nodes for item in node.software.items()]
        # The run's other versions are of every library that was imported, which is too many.
        of_gpus = [(name, run.versions.get(name)) for name in ("driver", "nccl")]
        for name, version in (*of_nodes, *of_gpus):
            if version and version != "not installed":
                versions.setdefault(name, []).append(version)
    listed = [f"{name} {_listed(own, 'or')}" for name, own in versions.items()]
    return f"{', '.join(listed)}." if listed else ""


def _data(section: Section) -> str:
    record = section.record
    if record.imported:
        return ""
    if record.script:
        return f"the script loads its own data, and trains in {record.precision}."
    origin = (
        "generated data" if (record.data or "").startswith("generated") else "the workload's data"
    )
    samples = f"{record.samples_offered:,}" if record.samples_offered else "the"
    seeds = {seed.seed for cell in section.valid for seed in cell.seeds or [cell.record]}
    return (
        f"an epoch is {samples} samples of {origin} ({record.data}), in {record.precision}, with "
        f"{'seed' if len(seeds) == 1 else 'seeds'} {_listed(sorted(seeds))}."
    )


def _batch(section: Section) -> str:
    """A script's cases may differ in their batch, and so may largest batches."""
    records = [record for record in _records(section) if record.batch]
    if not records:
        return "the batch is not known."
    deciding = [record for record in records if record.topology.devices > 1] or records
    parts = []
    for mode in dict.fromkeys(record.batch_mode for record in deciding):
        sizes = _listed(sorted({r.batch or 0 for r in deciding if r.batch_mode == mode}), "or")
        if mode == "global":
            parts.append(f"a global batch of {sizes} is divided among the devices (strong scaling)")
        elif mode == "per-device":
            parts.append(
                f"each device takes a batch of {sizes}, so the global batch grows with the devices "
                "(weak scaling)"
            )
        elif all(record.topology.devices == 1 for record in deciding):
            parts.append(f"the batch is {sizes}")
        else:
            parts.append(f"the batch is {sizes}, either of each device or of all")
    passes = section.record.grad_accum
    accumulated = f", and a step accumulates gradients over {passes} passes" if passes > 1 else ""
    return f"{'; or '.join(parts)}{accumulated}."


def _warm_up(section: Section) -> str:
    if section.record.imported:
        return ""
    return f"each run takes {WARM_UP_STEPS} training steps before the clock starts."


def _repeats(section: Section) -> str:
    runs = [seed for cell in section.valid for seed in cell.seeds or [cell.record]]
    counts = sorted({record.repeats for record in runs})
    how_often = "once" if counts == [1] else f"{_listed(counts, 'or')} times"
    record = section.record
    if record.imported:
        return f"the table gives each case {how_often}."
    length = text.count(record.epochs or 1, "epoch")
    if record.script:
        length = text.count(record.steps_per_epoch or 1, "step")
    if any(cell.seeds for cell in section.valid):
        return f"each case ran {how_often} with each seed, for {length}. Figures are means."
    if counts == [1]:
        return f"each case ran once, for {length}, so the noise between runs is not known."
    return f"each case ran {how_often} in fresh processes, for {length}. Times are means."


def _timing(section: Section) -> str:
    if section.record.imported:
        return ""
    if section.record.script:
        return (
            "an epoch is the script's timed steps, with their wait for data, on the slowest rank. "
            "Start-up, evaluation and checkpoints are not in it."
        )
    return (
        "an epoch is wall-clock time on the slowest rank, from a barrier until its device has "
        "finished. It covers loading batches, the forward and backward passes, communication and "
        "the optimizer. Start-up and evaluation are not in it."
    )


def _speedup(sections: Sequence[Section]) -> str:
    records = [record for section in sections for record in _records(section)]
    if not any(record.speedup and record.baseline != record.id for record in records):
        return ""
    interval = ""
    if any(record.speedup_interval for record in records):
        interval = " A range in brackets is its 95% confidence interval (Welch's)."
    return (
        f"A case's throughput over its baseline's, which each table names.{interval} Efficiency is "
        "the speedup over the ratio of their devices."
    )


def _checks(sections: Sequence[Section]) -> str:
    records = [cell.record for section in sections for cell in section.cells]
    records = [record for record in records if not record.imported]
    judged = [r for r in records if r.verification not in (None, "baseline") and r.rounds]
    wrong = sum(record.status == "wrong" for record in records)
    if not (judged or wrong):
        return "No case was checked against a baseline." if records else ""
    verdicts = Counter(record.verification for record in judged)
    outcomes = [f"{count} {verdict}" for verdict, count in verdicts.items()]
    if wrong:
        outcomes.append(f"{wrong} wrong")
    sentences = [f"Whether each case does its baseline's work: {_listed(outcomes)}."]
    if wrong or set(verdicts) != {"verified"}:
        sentences.append("Only baselines and verified cases are ranked.")
    ran = Counter(check for record in judged for check in record.verification_checks)
    described = []
    for check, count in ran.items():
        share = "" if count == len(judged) else f", in {count} of {len(judged)} cases"
        described.append(f"{_CHECKS.get(check, 'a further check passes')} ({check}{share})")
    if described:
        sentences.append(f"The checks were that {'; '.join(described)}.")
    elif judged:
        sentences.append("The saved run does not list the checks.")
    return " ".join(sentences)


def _origins(runs: Sequence[SavedRun]) -> Iterator[Block]:
    commands = [
        [
            run.name,
            f"{run.time:%Y-%m-%d %H:%M %Z}" if run.time else "-",
            run.versions.get("commit", "-"),
            run.command or "the command was not recorded",
        ]
        for run in runs
    ]
    caption = "How the runs were made: when each was saved, at which commit, by which command."
    yield Table(["run", "saved", "commit", "command"], commands, 4, caption)

    machines = []
    for run in runs:
        hosts_by_kind: dict[tuple[str, str, str], list[str]] = {}
        for node in run.nodes:
            gpus = ", ".join(str(gpu.get("name")) for gpu in node.gpus) or "none"
            software = ", ".join(
                f"{name} {version}" for name, version in node.software.items() if version
            )
            kind = f"{text.count(node.cores, 'core')} of {node.cpu}", gpus, software
            hosts_by_kind.setdefault(kind, []).append(node.host)
        machines += [[run.name, ", ".join(hosts), *kind] for kind, hosts in hosts_by_kind.items()]
    if len(machines) > 1:  # otherwise the method has said it all
        caption = "The nodes of each run, and their software."
        yield Table(["run", "hosts", "CPU", "GPUs", "software"], machines, 5, caption)
