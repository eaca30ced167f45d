"""Runs a command as on a cluster's node that lacks something. It needs root.

    restricted_node.py [user] [no-namespaces] [no-landlock] -- COMMAND...

`user` is a real user with no privilege. For the others, a seccomp filter stands in for the kernel:
it refuses the system calls with the errors of a node that has those features switched off.
"""

import ctypes
import errno
import os
import platform
import struct
import subprocess
import sys
from pathlib import Path

from epochbench import locations
from epochbench.launch.sandbox import syscalls

USER, OTHER_GROUP = 65534, 100  # Debian's nobody, and its group `users`
_UNSHARE = {"x86_64": 272, "aarch64": 97}[platform.machine()]
_REFUSED = {"no-namespaces": (_UNSHARE, errno.EPERM), "no-landlock": (444, errno.ENOSYS)}


def refuse(number, error):
    load_number, skip_unless_equal, answer = 0x20, 0x15, 0x06
    program = [
        (load_number, 0, 0, 0),
        (skip_unless_equal, 0, 1, number),
        (answer, 0, 0, 0x00050000 | error),
        (answer, 0, 0, 0x7FFF0000),  # allow
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
    syscalls.call("prctl", 22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)


def open_the_way_to(folders):
    """Python may be installed below root's home. This hides the rest of that, in a namespace."""
    syscalls.call("unshare", syscalls.CLONE_NEWNS)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    handles = {folder: os.open(folder, os.O_PATH) for folder in folders}
    closed = {p for folder in folders for p in folder.parents if not p.stat().st_mode & 0o001}
    for parent in closed - {one for one in closed if closed.intersection(one.parents)}:
        syscalls.mount("tmpfs", parent, 0, "tmpfs", "mode=755")
        for folder in (folder for folder in folders if parent in folder.parents):
            folder.mkdir(parents=True, exist_ok=True)
            syscalls.mount(f"/proc/self/fd/{handles[folder]}", folder, 4096 | 16384)
    os.chdir(Path.cwd())


def main(*arguments):
    limits, command = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    if "user" in limits:
        needed = sys.base_prefix, sys.prefix, locations.ROOT, Path.cwd().parent
        open_the_way_to([Path(folder).resolve() for folder in needed])
        os.setgroups([OTHER_GROUP])
        os.setgid(USER)
        os.setuid(USER)
    for limit in _REFUSED.keys() & limits:
        refuse(*_REFUSED[limit])
    os.execvp(command[0], command)


if __name__ == "__main__":
    main(*sys.argv[1:])
