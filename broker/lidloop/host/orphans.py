"""Kills the processes that a dead broker left running."""

import os
import signal
import sys
from contextlib import suppress
lazy import ctypes

lazy import psutil

_PR_SET_CHILD_SUBREAPER = 36


def become_subreaper() -> None:
    """On Linux, make this process the parent of every orphaned descendant, even one in a new session."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(process_group: int) -> None:
    """Kill `process_group` and every child of this process, and reap the children."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process_group, signal.SIGKILL)
    # The children of a killed process are reparented to this one, so repeat until none is left.
    while killed_pids := [child.pid for child in psutil.Process().children() if _try_kill(child.pid)]:
        for pid in killed_pids:
            os.waitpid(pid, 0)


def _try_kill(pid: int) -> bool:
    try:
        os.kill(pid, signal.SIGKILL)
    except PermissionError:  # it runs as another user, through sudo
        return False
    return True
