"""Gives each launch of a script a sandbox: the best that all of its nodes can make."""

import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

from epochbench import files
from epochbench.errors import CaseFailure, InputError
from epochbench.launch import messages
from epochbench.launch.sandbox import caches
from epochbench.launch.sandbox.records import OUTPUTS, SHARED_MEMORY, Abilities, Entrance, Plan
from epochbench.results.storage.journal import Journal
from epochbench.runner.nodes import Nodes
from epochbench.runner.sandbox import working_copy

_ANSWER_SECONDS = 600  # removing a script's temporary files may take a while
_UNPROTECTED = "To run it unprotected, on a copy of your files, add --allow-writes /."


@dataclass(frozen=True)
class Opened:
    plan: Plan
    entrances: dict[int, Entrance]  # by agent


class Sandboxes:
    def __init__(self, nodes: Nodes, journal: Journal, allowed: Sequence[Path]) -> None:
        self._nodes = nodes
        self._journal = journal
        self._allowed = tuple(allowed)
        self._working = Path.cwd()
        self._overlay_works = True
        self.is_off = Path("/") in allowed

    def require_protection(self) -> None:
        """Raises before any script has run, if a node cannot protect the user's files."""
        if self.is_off:
            return
        if self._working == Path("/"):
            raise InputError("a script cannot be run from /. Start pytest in another folder.")
        has_namespace = self._have_namespaces(list(self._abilities))
        for agent, abilities in self._abilities.items():
            if not has_namespace and abilities.no_landlock:
                raise InputError(
                    f"nothing on {self._host(agent)} can keep a script from changing your files. "
                    f"It has no mount namespace ({self._why_no_namespace()}) and no Landlock "
                    f"({abilities.no_landlock}). Ask its admin for either. {_UNPROTECTED}"
                )
        if not has_namespace and self._working.is_relative_to(SHARED_MEMORY):
            raise InputError(
                f"without a mount namespace ({self._why_no_namespace()}), files in "
                f"{SHARED_MEMORY} cannot be protected. Start pytest in another folder."
            )

    @contextmanager
    def open(
        self, agents: Sequence[int], outputs: Sequence[Path], *, copies: bool = False
    ) -> Iterator[Opened]:
        """For ranks under these agents. The script may write to the folders in `outputs`.

        With `copies` there is no overlay, so the leader may change the script's files meanwhile.
        """
        # One agent opens it for its node, so that the node's ranks see each other's writes.
        openers = {self._host(agent): agent for agent in reversed(agents)}
        for method in self._methods(len(openers), self._have_namespaces(agents) and not copies):
            with self._scratch(list(openers.values())) as scratch:
                plan = self._prepare(method, scratch, agents, outputs)
                entrances = self._ask_to_open(plan, list(openers.values()))
                if entrances:
                    yield Opened(plan, {a: entrances[openers[self._host(a)]] for a in agents})
                    return
                self._overlay_works = False

    def _methods(
        self, nodes: int, has_namespace: bool
    ) -> list[Literal["overlay", "copy", "direct"]]:
        if any(map(self._working.is_relative_to, self._allowed)):
            return ["direct"]
        # Each node's overlay would hide its writes from the others. A copy is on the shared disk.
        can_overlay = nodes == 1 and has_namespace and self._overlay_works
        if can_overlay and not any(map(SHARED_MEMORY.is_relative_to, self._allowed)):
            return ["overlay", "copy"]
        return ["copy"]

    @contextmanager
    def _scratch(self, openers: Sequence[int]) -> Iterator[Path]:
        with files.writing(self._journal.scratch):
            scratch = Path(tempfile.mkdtemp(prefix="sandbox-", dir=self._journal.scratch))
        try:
            yield scratch
        finally:
            files.remove_tree(scratch)  # first, as unmounting would write it all out to the disk
            cluster = self._nodes.launcher.cluster
            cluster.ask(openers, messages.CloseSandbox(), messages.Ready, _ANSWER_SECONDS)

    def _prepare(
        self,
        method: Literal["overlay", "copy", "direct"],
        scratch: Path,
        agents: Sequence[int],
        outputs: Sequence[Path],
    ) -> Plan:
        plan = Plan(
            working_folder=self._working,
            method=method,
            scratch=scratch,
            has_namespace=self._have_namespaces(agents),
            outputs=tuple(outputs),
            allowed=self._allowed,
        )
        with files.writing(scratch):
            for folder in (*outputs, scratch / "stage", scratch / "work", plan.written):
                folder.mkdir(parents=True, exist_ok=True)
            links = self._links_to_outputs(plan)
            if method == "copy":
                shared = [*self._allowed, *caches.existing(self._working)]
                uncopied = working_copy.make(plan, shared=shared, left_out=links.keys())
                plan = plan.model_copy(update={"uncopied": uncopied})
            plan.written.chmod(stat.S_IMODE(self._working.stat().st_mode) | stat.S_IRWXU)
            for path, target in links.items():
                link = plan.written / path.relative_to(self._working)
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(target)
        return plan

    def _links_to_outputs(self, plan: Plan) -> dict[Path, Path]:
        """The script sees a link for the run's folder, so it can remove a results/ of its own."""
        run_folder, links = self._journal.folder, {}
        for folder in plan.outputs:
            path = run_folder if folder.is_relative_to(run_folder) else folder
            if self._working in path.parents:
                links[path] = OUTPUTS / path.relative_to(self._working) if plan.in_place else path
        return links

    def _ask_to_open(self, plan: Plan, openers: Sequence[int]) -> dict[int, Entrance] | None:
        """None if it takes a copy in place of the overlay."""
        cluster, order = self._nodes.launcher.cluster, messages.OpenSandbox(plan=plan)
        answers = cluster.ask(openers, order, messages.SandboxOpened, _ANSWER_SECONDS)
        entrances = {}
        for agent in openers:
            answer = answers.get(agent)
            if answer is None:
                raise CaseFailure("crashed", cluster.describe_loss(agent))
            if answer.overlay_failed:
                return None
            if answer.entrance is None:
                raise CaseFailure(
                    "crashed",
                    f"the script was not started, as its sandbox on {self._host(agent)} could "
                    f"not be made ({answer.error}). {_UNPROTECTED}",
                )
            entrances[agent] = answer.entrance
        return entrances

    @cached_property
    def _abilities(self) -> dict[int, Abilities]:
        cluster, order = self._nodes.launcher.cluster, messages.ProbeSandbox()
        answers = cluster.ask(cluster.alive, order, messages.SandboxProbed, _ANSWER_SECONDS)
        return {agent: answer.abilities for agent, answer in answers.items()}

    def _have_namespaces(self, agents: Sequence[int]) -> bool:
        return self._why_no_namespace(agents) is None

    def _why_no_namespace(self, agents: Sequence[int] | None = None) -> str | None:
        own: dict[str, str] = {}
        for agent, abilities in self._abilities.items():
            if agents is not None and agent not in agents:
                continue
            host = self._host(agent)
            if abilities.no_namespace:
                return abilities.no_namespace
            if own.setdefault(host, abilities.mount_namespace) != abilities.mount_namespace:
                return f"the tasks on {host} run in separate containers"
        return None

    def _host(self, agent: int) -> str:
        return self._nodes.launcher.cluster.hosts[agent]
