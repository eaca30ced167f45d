"""Gives a resumed script the random draws of the run that never stopped.

Its updates can then be compared, although it has lost its random state.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from epochbench.accelerator import Accelerator
from epochbench.worker.checkpoints.script.batches import Fetched
from epochbench.worker.script.draws import Draws
from epochbench.worker.script.events import Fetch
from epochbench.worker.script.tape import Player, Tape


def write(
    folder: Path,
    rank: int,
    batches: Iterable[Fetched],
    passes: Iterable[Draws],
    sites: Mapping[str, Draws],
) -> None:
    """`sites` has the state at each line that drew numbers for the first pass after the save."""
    tape = Tape(folder / f"batches{rank}")
    cues = {
        "batches": [[tape.put(fetched.batch), fetched.draws.as_text()] for fetched in batches],
        "passes": [draws.as_text() for draws in passes],
        "sites": {site: draws.as_text() for site, draws in sites.items()},
    }
    if tape.problem:
        raise OSError(f"cannot write in {folder}: {tape.problem}")
    (folder / f"cues{rank}.json").write_text(json.dumps(cues))


class Cues:
    """The numbers say which of its batches and passes trained, when it last resumed."""

    def __init__(
        self,
        folder: Path,
        accelerator: Accelerator,
        batch_numbers: Sequence[int],
        pass_numbers: Sequence[int],
    ) -> None:
        cues = json.loads((folder / f"cues{accelerator.rank_info.rank}.json").read_text())
        self._accelerator = accelerator
        self._player = Player(folder, accelerator.device)
        self._batches = _from_the_end(batch_numbers, cues["batches"])
        self._passes = _from_the_end(pass_numbers, cues["passes"])
        self._sites: dict[str, str] = cues["sites"]

    def at_batch(self, number: int, fetch: Fetch) -> None:
        if number in self._batches:
            tree, draws = self._batches[number]
            fetch.batch = self._player.get(tree)
            self._restore(draws)

    def at_pass(self, number: int) -> None:
        if number in self._passes:
            self._sites = {}
            self._restore(self._passes[number])

    def at_site(self, site: str) -> None:
        if site in self._sites:
            self._restore(self._sites.pop(site))

    def _restore(self, text: str) -> None:
        Draws.from_text(text).restore(self._accelerator)


def _from_the_end(numbers: Sequence[int], cues: Sequence[Any]) -> dict[int, Any]:
    return dict(zip(reversed(numbers), reversed(cues), strict=False))
