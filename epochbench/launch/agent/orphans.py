"""Ends the processes that jobs leave behind, also those in a session of their own."""

import os
from collections.abc import Collection
from contextlib import suppress

import psutil

from epochbench.launch.sandbox import syscalls


def adopt() -> None:
    """From now on, a descendant whose parent ends becomes this process's child, not init's."""
    syscalls.prctl(syscalls.PR_SET_CHILD_SUBREAPER, 1)


def reap(jobs: Collection[int]) -> None:
    """Collects the orphans that have ended. `jobs` are the ids of the children that are none."""
    with suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in jobs:
                return
            os.waitpid(ended.si_pid, 0)


def end_all() -> None:
    """For when no job is running. Each round adopts the children of the round before."""
    out_of_reach: set[psutil.Process] = set()  # such as a process that sudo started
    while orphans := set(psutil.Process().children()) - out_of_reach:
        for orphan in orphans:
            try:
                orphan.kill()
            except psutil.AccessDenied:
                out_of_reach.add(orphan)
            else:
                os.waitpid(orphan.pid, 0)
