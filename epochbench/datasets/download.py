"""Downloads one file, so that it is either whole or absent."""

import http.client
import os
import urllib.request
from collections.abc import Callable
from pathlib import Path

from epochbench import files
from epochbench.errors import InputError

MIRROR_VARIABLE = "EPOCHBENCH_MIRROR"
_TIMEOUT_SECONDS = 30


def download(base_url: str, target: Path, validate: Callable[[Path], object]) -> None:
    """Fetch the file of `target`'s name. It gets that name only if `validate` accepts it."""
    url = f"{os.environ.get(MIRROR_VARIABLE, base_url).rstrip('/')}/{target.name}"
    print(f"Downloading {url}", flush=True)
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(
            f"cannot download {url}: {error}. Run this on a machine with internet access, or put "
            f"the file at {target} yourself."
        ) from error
    with files.writing(target), files.draft_in(target.parent, content) as draft:
        try:
            validate(draft)
        except InputError as error:
            raise InputError(f"{url} did not give the expected file. Try again.") from error
        draft.replace(target)
