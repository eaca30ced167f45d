"""The commands that set up, check and look into this machine's work."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from epochbench.errors import InputError

_RESULTS, _DATA = Path("results"), Path("data")


def init(folder: Annotated[Path, typer.Argument(metavar="DIR")]) -> None:
    """Write the suite, the Slurm scripts and examples into DIR, overwriting nothing."""
    from epochbench import locations
    from epochbench.cli import scaffold

    kept = set()
    for path, written in scaffold.init(folder):
        print("wrote" if written else "kept ", path)
        if not written:
            kept.add(path)
    conftest = folder / "conftest.py"
    if conftest in kept and b"epochbench.plugin" not in conftest.read_bytes():
        print(f'Add this line to {conftest}: pytest_plugins = ["epochbench.plugin"]')
    print(f"Next, in {folder}: pytest bench -k ddp")
    print(f"The manual begins at {locations.MANUAL}")


def fetch(
    model: Annotated[str, typer.Argument(help="Anything that --model takes.")],
    data: Annotated[
        Path, typer.Option(metavar="PATH", help="What you will pass to pytest.")
    ] = _DATA,
    no_weights: Annotated[
        bool, typer.Option("--no-weights", help="For hf:NAME, get only its config and tokenizer.")
    ] = False,
) -> None:
    """Download what is missing of a model's data, tokenizer and weights."""
    from epochbench.plan.source import find_model

    source, data = find_model(model), data.expanduser().resolve()
    if no_weights and not source.hf_model:
        raise InputError("--no-weights is for a model named hf:NAME. Remove it.")

    from epochbench import Context, models
    from epochbench.datasets import pretrained
    from epochbench.worker import loading

    with loading.blaming(source.path, "downloading"):
        if source.hf_model:
            pretrained.fetch(source.hf_model, weights=not no_weights)
        elif download := models.load(model, Context(preset="full", data=data)).fetch:
            download(data)
        else:
            raise InputError(
                f"{source.name} has nothing to download: its workload sets no `fetch`."
            )
    uses_data = data.exists() and not source.hf_model
    for_data = f" for --data {data}" if uses_data else ""
    print(f"{source.name} has all that it needs{for_data}")


def doctor(
    device: Annotated[str | None, typer.Option(help="cpu or cuda. Default: as in pytest.")] = None,
    results_dir: Annotated[Path, typer.Option(help="A folder that all nodes see.")] = _RESULTS,
) -> None:
    """Check this machine, or each node of the job that this runs in."""
    from epochbench.health.doctor import examine
    from epochbench.plan.case import Device
    from epochbench.plan.parsers import one_of

    asked: Any = device and one_of(get_args(Device))(device)
    healthy = True
    for finding in examine(results_dir.resolve(), asked):
        verdict = "ok" if finding.ok else "FAIL"
        print(f"{verdict:<4}  {finding.check:<10}  {finding.detail}", flush=True)
        healthy &= finding.ok
    raise typer.Exit(0 if healthy else 1)


def trace(
    paths: Annotated[list[Path], typer.Argument(metavar="FILE...")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
) -> None:
    """Divide the time in PyTorch traces into compute, communication and idleness."""
    from epochbench.report import traces

    rows, errors = traces.read(paths)
    if rows:
        print(json.dumps(rows, indent=2) if as_json else "\n".join(traces.table(rows)))
    if errors:
        raise InputError("\n".join(errors))


def board(
    results_dir: Annotated[Path, typer.Option(help="Where the runs are.")] = _RESULTS,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 6006,
) -> None:
    """Serve TensorBoard for every run at once, on loopback."""
    if not any(results_dir.glob("*/*/tensorboard*")):
        raise InputError(
            f"{results_dir} holds no runs yet. Run `pytest bench`, or set --results-dir."
        )
    options = [f"--logdir={results_dir.resolve()}", "--host=127.0.0.1", f"--port={port}"]
    os.execv(
        sys.executable,
        [sys.executable, "-P", "-m", "tensorboard.main", *options, "--load_fast=false"],
    )
