"""What training and the checks share in one run: the agents, the run's folder and the data."""

import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from epochbench import tasks
from epochbench.errors import CaseFailure, InputError
from epochbench.launch.job import Job
from epochbench.launch.launcher import Launcher
from epochbench.plan import script
from epochbench.plan.case import ENDLESS, Case
from epochbench.plan.options import Options
from epochbench.plan.script_case import AnyCase, ScriptCase
from epochbench.results.fingerprint import Fingerprint
from epochbench.results.storage.journal import Journal
from epochbench.runner import libraries
from epochbench.runner.checkpoints.folder import Folder
from epochbench.runner.inspector import Inspector
from epochbench.runner.nodes import Nodes
from epochbench.runner.progress import Display
from epochbench.runner.sandbox import Sandboxes
from epochbench.workload import Context


class RunContext:
    """Each part is made when it is first used, so that `--help` starts no process."""

    def __init__(
        self, options: Options, *, job: Job | None, name: str | None, display: Display
    ) -> None:
        self.options = options
        self.job = job
        self.name = name
        self.display = display
        self.has_started_agents = False
        self._data: dict[tuple[Path, Context], tasks.Data] = {}
        self._fingerprints: dict[tuple[Path, Context], Fingerprint | None] = {}
        self._closers: list[Callable[[], None]] = []
        # Slow look-ups, which the leader makes while it waits for the agents to import torch.
        self.early_work: list[Callable[[], object]] = [libraries.packages_by_module]

    @cached_property
    def nodes(self) -> Nodes:
        options, self.has_started_agents = self.options, True
        launcher = Launcher(self.job, options.results_dir, options.hang_timeout, options.cold_start)
        self._closers.append(launcher.close)
        with (
            self.display.activity("importing torch and inspecting the hardware"),
            ThreadPoolExecutor(max_workers=1) as meanwhile,
        ):
            for work in self.early_work:
                meanwhile.submit(work)
            nodes = Nodes(launcher, options.settings.get("device"))
        gc.freeze()  # or each full collection, five of them at pytest's exit, walks all imports
        for warning in nodes.warnings:  # while there is still time to cancel the job
            self.display.say(f"WARNING: {warning}")
        return nodes

    @cached_property
    def inspector(self) -> Inspector:
        return Inspector(self.nodes)

    @cached_property
    def journal(self) -> Journal:
        if self.options.resume and self.name:
            journal = Journal.resume(self.options.results_dir, self.name)
        else:
            journal = Journal.begin(self.options.results_dir, self.name)
        self._closers.append(journal.discard_scratch)
        return journal

    @cached_property
    def sandboxes(self) -> Sandboxes:
        return Sandboxes(self.nodes, self.journal, self.options.allow_writes or ())

    @cached_property
    def checkpoint_folder(self) -> Folder:
        """Ask only once the agents run. It is then removed after they have ended their ranks."""
        folder = Folder(self.options.checkpoint_dir or self.journal.folder)
        self._closers.append(folder.remove)
        return folder

    def data_for(self, case: AnyCase) -> tasks.Data:
        if isinstance(case, ScriptCase):
            data_id = script.data_id(case.model.script.work)
            return tasks.Data(id=data_id, samples=ENDLESS, file=None)
        key, name = (case.model.path, case.context), case.model.name
        if key not in self._data:
            file = self.journal.scratch / f"data{len(self._data)}.pt"
            task, doing = tasks.PrepareData(case=case, file=file), f"prepare {name}'s data"
            with self.display.activity(f"preparing the data of {name}"):
                self._data[key] = self.nodes.run_or_stop(task, tasks.Data, case.device, doing=doing)
            self.nodes.warnings += self._data[key].warnings
        data = self._data[key]
        if data.samples < case.batch:
            raise InputError(
                f"{name} has {data.samples:,} samples, which do not fill one batch of "
                f"{case.batch:,}. Use a smaller --batch or more data."
            )
        return data

    def fingerprint_of(self, case: Case) -> Fingerprint | None:
        """None if the model cannot be built here. Its cases will say why."""
        key = case.model.path, case.context
        if key not in self._fingerprints:
            self._fingerprints[key] = None
            task = tasks.TakeFingerprint(model=case.model, context=case.context)
            with (
                self.display.activity(f"building {case.model.name}"),
                suppress(CaseFailure, InputError),
            ):
                built = self.nodes.run_anywhere(task, tasks.BuiltModel, case.device)
                self._fingerprints[key] = built.fingerprint
                self.inspector.import_late(built.libraries)
        return self._fingerprints[key]

    def close(self) -> None:
        for close in self._closers:
            close()
