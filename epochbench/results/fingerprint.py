"""Tells two workloads of one name apart. Source text and versions are no part of it."""

from typing import NamedTuple

from epochbench.record import Record


class Fingerprint(Record):
    """Each is a digest."""

    network: str  # its parameters' shapes
    trained_parameters: str
    optimizer: str  # its class and settings, and the clipping
    schedule: str

    def __str__(self) -> str:
        return "-".join(digest for _, digest in self)


class Planned(NamedTuple):
    """What a saved case or a pin must match, for a test that is about to run."""

    work: str
    hardware: str
    fingerprint: Fingerprint | None = None


def differences(first: Fingerprint | None, second: Fingerprint | None) -> str:
    """Empty if they agree. A run that has none agrees with any."""
    if first is None or second is None:
        return ""
    parts = [name.replace("_", " ") for name, digest in first if digest != getattr(second, name)]
    return f"the workloads differ in their {' and '.join(parts)}" if parts else ""
