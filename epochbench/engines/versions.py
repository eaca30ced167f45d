"""Names a library's release that is too old. A cluster's own modules ignore our lower bounds."""

from importlib.metadata import version

from packaging.version import Version


def is_older(package: str, release: str) -> bool:
    return Version(version(package)).release < Version(release).release


def fault_of(package: str, fixed_in: str, fault: str) -> str | None:
    """The message, if the installed release is older than the one that fixed this."""
    if not is_older(package, fixed_in):
        return None
    return f"{package} {version(package)} {fault}. Upgrade it to {fixed_in} or newer"
