"""Plans and runs single cases as a user's run does, without pytest around it."""

from dataclasses import replace
from pathlib import Path

import pytest

from epochbench.plan import matrix, script
from epochbench.plan.options import Options
from epochbench.plan.source import find_model, find_strategy
from epochbench.plan.topology import Topology
from epochbench.runner.auto import Tuner
from epochbench.runner.case_runner import CaseRunner
from epochbench.runner.checkpoints.script import ScriptCheckpointRunner
from epochbench.runner.checkpoints.workload import CheckpointRunner
from epochbench.runner.context import RunContext
from epochbench.runner.progress import Display
from epochbench.runner.script_runner import ScriptRunner
from support.scripts import FORKED, PREAMBLE, TRAINING


def losses(result):
    return [result.starting_loss, *result.epoch_losses]


class ForkedScriptRunner(ScriptRunner):
    """Spares each rank its own import of torch, where a test is not about the script's start."""

    def _adjusted(self, job):
        return replace(super()._adjusted(job), cold=False)


class ForkedCheckpointRunner(ForkedScriptRunner, ScriptCheckpointRunner):
    pass


class Rig:
    """Its cases share one set of agents, and so one import of torch."""

    def __init__(self, folder, device):
        self._options = Options(settings={"device": [device]}, results_dir=folder, case_timeout=300)
        self._first = self._new_run()
        self.nodes = self._first.nodes
        self.close = self._first.close

    def train(self, *arguments, **settings):
        return self.runner(*arguments, **settings).train()

    def runner(self, *arguments, is_too_large=False, **settings):
        return CaseRunner(*self._plan(*arguments, **settings), is_too_large=is_too_large)

    def checkpoint(self, *arguments, checkpoint_dir=None, **settings):
        run, case = self._plan(*arguments, **settings)
        run.options = run.options.model_copy(update={"checkpoint_dir": checkpoint_dir})
        return CheckpointRunner(run, case).measure()

    def tuner(self, model, topology="1x2", *, trials=16, hang_timeout=60, **settings):
        run, case = self._plan(model, "auto", topology, **settings)
        options = {"trials": trials, "hang_timeout": hang_timeout, "settings": settings}
        run.options = run.options.model_copy(update=options)
        return Tuner(run, case)

    def tune(self, *arguments, **settings):
        return self.tuner(*arguments, **settings).train(1, is_too_large=False)

    def script(self, command, topology, baseline=None, hang_timeout=60, **settings):
        run = self._new_run(hang_timeout=hang_timeout)
        run.nodes = self.nodes
        given = {"threads": 1, "topology": [Topology.parse(topology)], **self._options.settings}
        *_, case = matrix.of_scripts(
            script.parse([command]), given | settings, self.nodes.allocation
        )
        is_forked = case.model.path.name in FORKED and case.device == "cpu"
        return (ForkedScriptRunner if is_forked else ScriptRunner)(run, case, baseline)

    def resumed_script(self, command, resume=None, topology="1x2", steps=60, *, is_forked=True):
        """In the current folder."""
        run = self._new_run()
        run.nodes = self.nodes
        given = {"threads": 1, "steps": steps, "topology": [Topology.parse(topology)]}
        scripts, allocation = script.parse([command]), self.nodes.allocation
        *_, case = matrix.of_scripts(scripts, given | self._options.settings, allocation)
        kind = ForkedCheckpointRunner if is_forked else ScriptCheckpointRunner
        return kind(run, case, resume and script.parse([resume])[0]).measure()

    def own_script(self, code, arguments="", *, copies=False, **options):
        """In the current folder, at 1x1. It runs `code`, and then trains."""
        Path("own.py").write_text(f"{PREAMBLE}\n{code}\n{TRAINING}")
        run = self._new_run(**options)
        run.nodes = self.nodes
        run.sandboxes._overlay_works = not copies
        given = {"threads": 1, "steps": 3, "topology": [Topology.parse("1x1")]}
        scripts = script.parse([f"own.py {arguments}"])
        (case,) = matrix.of_scripts(scripts, given | self._options.settings, self.nodes.allocation)
        return ForkedScriptRunner(run, case)

    def fingerprint(self, model):
        run, case = self._plan(model, "single")
        return run.fingerprint_of(case)

    def _plan(self, model, strategy="ddp", topology="1x2", **settings):
        run = self._new_run()  # with a folder and data of its own, as tests rewrite their files
        run.nodes, run.inspector = self.nodes, self._first.inspector
        given = {"preset": "quick", "threads": 1, **self._options.settings, **settings}
        given |= {"model": [find_model(model)], "strategy": [find_strategy(strategy)]}
        given |= {"topology": [Topology.parse("1x1" if strategy == "single" else topology)]}
        if not (cases := matrix.build(given, self.nodes.allocation, run.inspector)):
            raise run.inspector.refused[given["model"][0]]
        *_, (case, reason) = cases.items()
        # A CPU that only emulates a precision can still show that it is computed rightly.
        if reason and not (case.device == "cpu" and "no hardware support" in reason):
            pytest.skip(reason)
        run.inspector.preload([case.strategy])
        return run, case

    def _new_run(self, **changes):
        options = self._options.model_copy(update=changes)
        return RunContext(options, job=None, name=None, display=Display(None))
