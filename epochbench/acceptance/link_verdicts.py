"""Lays a slow or failed pairing at one node's door, from the attempts of all nodes."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from epochbench import text
from epochbench.errors import CaseFailure
from epochbench.results.standing import Part, Standing, Transfer, best_at_largest, slowdowns

Hosts = tuple[str, ...]
Ending = tuple[Transfer, ...] | CaseFailure
Attempt = tuple[Hosts, Ending]
Verdicts = dict[Part, Standing | CaseFailure]


def work_name(part: Part, nodes: int) -> str:
    where = {"within": "within a node", "between": "between two nodes"}
    backend = "NCCL" if part.device == "cuda" else "gloo"
    return f"{backend} collectives {where.get(part.part, f'over {nodes} nodes')}"


def judge(
    parts: Mapping[str, Part], attempts: Sequence[Attempt], absent: Collection[str]
) -> Verdicts:
    """A node is as good as its best attempt, in which its partner held it back least."""
    own: dict[str, list[Attempt]] = {}
    for hosts, ending in attempts:
        if isinstance(ending, tuple) or not any(host in absent for host in hosts):
            for host in hosts:
                own.setdefault(host, []).append((hosts, ending))
    failures = _failures(own)
    timed = {parts[h]: standing(parts[h], own[h]) for h in own if h not in failures}
    return {**_among_peers(timed), **{parts[host]: failures[host] for host in failures}}


def suspects(verdicts: Verdicts, tolerance_percent: float) -> list[str]:
    return [
        part.host
        for part, found in verdicts.items()
        if part.host
        and (isinstance(found, CaseFailure) or (found.slowdown_percent or 0) > tolerance_percent)
    ]


def standing(part: Part, attempts: Sequence[Attempt]) -> Standing:
    timed = [(hosts, ending) for hosts, ending in attempts if isinstance(ending, tuple)]
    peaks = [best_at_largest(transfers) for _, transfers in timed]
    best = max(range(len(timed)), key=lambda index: peaks[index].bus_gb_per_second)
    rates: dict[str, list[str]] = {}
    for (hosts, _), peak in zip(timed, peaks, strict=True):
        others = [host for host in hosts if host != part.host]
        where = f"with {others[0]}" if part.part == "between" else f"{peak.ranks} ranks"
        rates.setdefault(where, []).append(text.rate(peak.bus_gb_per_second))
    return Standing(
        **part.model_dump(),
        work=work_name(part, len(timed[best][0])),
        rounds=tuple(peak.seconds for peak in peaks),
        transfers=timed[best][1],
        evidence={where: " and ".join(found) for where, found in rates.items()},
    )


def _failures(own: Mapping[str, Sequence[Attempt]]) -> dict[str, CaseFailure]:
    broken = {h for h in own if all(isinstance(ending, CaseFailure) for _, ending in own[h])}
    failures: dict[str, CaseFailure] = {}
    for host, attempts in own.items():
        for hosts, ending in attempts:
            # A failure that no broken node explains is between these two, and fails them both.
            if isinstance(ending, CaseFailure) and (host in broken or broken.isdisjoint(hosts)):
                reason = f"on {' and '.join(hosts)}, {ending.reason}"
                failures.setdefault(host, CaseFailure(ending.status, reason))
    return failures


def _among_peers(timed: Mapping[Part, Standing]) -> dict[Part, Standing]:
    slower = slowdowns({part: 1 / (s.bus_gb_per_second or 1) for part, s in timed.items()})
    alike = Counter(part.hardware for part in timed)
    return dict(timed) | {
        part: timed[part].model_copy(
            update={"slowdown_percent": percent, "peers": alike[part.hardware] - 1}
        )
        for part, percent in slower.items()
        # Two nodes share their one link, and neither is the other's peer.
        if part.part == "within" or len(timed) > 2
    }
