"""The README and the docs: their commands run, and their links lead somewhere."""

import pkgutil
import re
import runpy
import shlex
import shutil

import pytest
from support import mpi
from support.machine import ROOT
from support.project import cli

from epochbench.cli import app

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# In place of hours of training. An option in the command itself comes later, and wins.
SMALL = "--model=mnist_net.py --strategy=ddp --device-seconds=0.2 --device-tolerance=1000"
SMALL += " --storage-size=8MiB"
# A command that needs a cluster, a network or a new environment has tests of its own.
ELSEWHERE = re.compile(
    r"\b(make|pip|sbatch|srun|fetch|board|slurm-lab|offline)\b|activate|--resume"
)


def commands(page):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", page.read_text())
    return [line for block in blocks for line in block.replace("\\\n", "").splitlines()]


@pytest.mark.parametrize("page", [p for p in PAGES if commands(p)], ids=lambda page: page.stem)
@pytest.mark.slow
def test_a_pages_commands_run_in_order(project, page):
    project.model("mnist_net", "def hook(step): time.sleep(0.002)")
    shutil.copytree(ROOT / ".benchmarks", project.path / ".benchmarks")
    for command in commands(page):
        command = re.sub(r'^make bench ARGS="(.*?)"', r"pytest bench \1", command)
        # Slurm's part is left out, and the rest runs on this machine.
        command = re.sub(
            r"^(sbatch .*\.sbatch|.*srun .*?pytest bench)(?= |$)", "pytest bench", command
        )
        command = re.sub(r"^srun .*?(?=pytest)", "", command)
        command = command.replace(" --data data ", " ")  # which `fetch` would have made
        if not ELSEWHERE.search(command):
            words = shlex.split(command, comments=True)
            words += ["--steps=2", "--min-speedup=0"] * (words[0] == "pytest")
            words += ["--repeats=2"] * ("--repeats" in words)
            words += ["--margin=1000", "--allow-disturbed"] * ("pin" in words)
            # Two real runs on a busy machine differ, in time and in resident memory.
            is_ours = words[:2] == ["epochbench", "compare"]
            words += ["--threshold=1000", "--memory-threshold=1000"] * is_ours
            small = "" if "--script" in words else SMALL
            assert project.run(*words, PYTEST_ADDOPTS=small).returncode == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_reference_tables_are_what_the_code_declares(page):
    rewritten = runpy.run_path(str(ROOT / "tools/reference.py"))["rewritten"]
    assert page.read_text() == rewritten(page.read_text()), "run `make docs`"


@pytest.mark.parametrize("launcher", mpi.LAUNCHERS)
def test_the_launch_commands_are_the_ones_that_are_tested(launcher):
    family, command = launcher.rstrip(" 45"), mpi.DOCUMENTED[launcher]
    row = rf"\|[^|]*{family}[^|]*\| `{command} pytest bench` \|"
    assert re.search(row, (ROOT / "docs/slurm.md").read_text())


def test_every_name_on_the_api_page_exists():
    rows = re.findall(
        r"(?m)^\| `(epochbench[\w.]*)` \| ([^|]*)", (ROOT / "docs/api.md").read_text()
    )
    names = [f"{module}.{name}" for module, row in rows for name in re.findall(r"`(\w+)`", row)]
    assert len(names) > 30
    assert all(pkgutil.resolve_name(name) is not None for name in names)


def test_the_help_groups_options_and_commands_by_question(project):
    text = project.run("pytest", "--help").stdout
    suite = dict(re.findall(r"(?ms)^epochbench: ([^\n]*)\n(.*?)\n\n", text))
    tools = dict(re.findall(r"(?ms)^(\w[^\n]*)\n(.*?)\n\n", cli("--help").stdout))
    for question, flag, command in [
        ("will it fit", "--memory-limit", "plan"),
        ("which settings are fastest", "--trials", "export"),
        ("is my script right", "--script", "trace"),
        ("is the cluster healthy", "--device-seconds", "doctor"),
        ("did we get slower", "--min-speedup", "compare"),
    ]:
        for groups, name in (suite, flag), (tools, command):
            (listed,) = (rows for title, rows in groups.items() if question in title.lower())
            assert re.search(rf"(?m)^  {name}\b", listed)


def test_every_option_in_the_docs_exists_and_every_option_is_in_the_docs(project):
    text = " ".join(page.read_text() for page in PAGES)
    suite = project.run("pytest", "--help").stdout
    names = re.findall(r"^  (\w+)  ", cli("--help").stdout, re.MULTILINE)
    assert len(names) == len(app.registered_commands)
    tools = " ".join(cli(name, "--help").stdout for name in names)
    own = " ".join(re.findall(r"(?ms)^epochbench: .*?\n\n", suite)) + tools

    def flags(where):
        return set(re.findall(r"(?<![\w#-])--[a-z][\w-]*\w\b(?!-)", where))

    others = {"--gres", "--gpus-per-task", "--between", "--group-by", "--junitxml", "--prof"}
    others |= {"--gpus", "--gpus-per-node", "--exclusive", "--gpu-bind", "--all-verdicts", "--lr"}
    others |= {"--nv", "--map-by", "--ppn", "--nnodes", "--config_file", "--node-rank"}
    others |= {"--master-addr", "--no-python", "--hostfile", "--body-file", "--amp"}
    others |= {"--log-every", "--hf-token", "--max-tokens"}
    assert flags(text) - flags(suite + tools) <= others
    assert flags(own) - flags(text) <= {"--help", "--trace"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles]
