"""Tries a folder from a node."""

import tempfile

from epochbench import tasks
from epochbench.launch.heartbeat import Heartbeat


def try_folder(task: tasks.TryFolder, _: Heartbeat) -> tasks.FolderTried:
    try:
        with tempfile.NamedTemporaryFile(dir=task.folder, buffering=0) as file:
            file.write(b"epochbench")
    except FileNotFoundError:
        return tasks.FolderTried(exists=False)
    except OSError as error:
        return tasks.FolderTried(exists=True, error=error.strerror)
    return tasks.FolderTried(exists=True)
