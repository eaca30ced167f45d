"""The versions of the libraries that a case ran with."""

import platform
from collections.abc import Iterable
from functools import cache
from importlib import metadata


def versions(modules: Iterable[str]) -> dict[str, str]:
    """The versions of Python, and of the packages that these top-level modules come from."""
    packages = sorted({name for module in modules for name in packages_by_module().get(module, ())})
    return {name: version(name) for name in ("python", *packages)}


@cache
def version(package: str) -> str:
    try:
        return platform.python_version() if package == "python" else metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


packages_by_module = cache(metadata.packages_distributions)
