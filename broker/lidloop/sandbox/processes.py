"""Finds a sandbox's processes from the host, measures their resource use, and kills them."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from lidloop.sandbox.command import StopCause

MARKER_VARIABLE = "LIDLOOP_COMMAND"  # inherited by every descendant of a command, even after setsid
MAX_PROCESSES = 1024
MAX_MEMORY_BYTES = psutil.virtual_memory().total // 2
MIN_FREE_DISK_BYTES = 256 << 20


def find_descendants(pid: int) -> list[psutil.Process]:
    """Return the descendants of `pid` on Linux. The search stops once their count exceeds `MAX_PROCESSES`."""
    pending_pids, descendants = [pid], list[psutil.Process]()
    while pending_pids and len(descendants) <= MAX_PROCESSES:
        task_directory = Path(f"/proc/{pending_pids.pop()}/task")
        with suppress(OSError):
            for task in task_directory.iterdir():
                for child_pid in map(int, (task / "children").read_bytes().split()):
                    pending_pids.append(child_pid)
                    with suppress(psutil.Error):
                        descendants.append(psutil.Process(child_pid))
    return descendants


def find_marked_processes(prefix: str) -> list[psutil.Process]:
    """Return the user's processes whose marker starts with `prefix`, for a sandbox with no PID namespace."""
    return [
        process
        for process in psutil.process_iter(["uids"])
        if getattr(process.info["uids"], "real", -1) == os.getuid() and get_marker(process).startswith(prefix)
    ]


def get_marker(process: psutil.Process) -> str:
    try:
        return process.environ().get(MARKER_VARIABLE, "")
    except psutil.Error, OSError:
        return ""


def kill_processes(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()


class ResourceMonitor:
    """Checks a sandbox's process count and memory, and the free space on the disk that holds `directory`."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._free_bytes = 0

    def find_exceeded_limit(
        self, processes: list[psutil.Process]
    ) -> tuple[StopCause, psutil.Process | None] | None:
        """Return the exceeded limit, if any, with the process to kill, or None to close the whole sandbox."""
        if len(processes) > MAX_PROCESSES:
            return "processes", None
        memory_by_process = {process: _get_private_memory(process) for process in processes}
        if sum(memory_by_process.values()) > MAX_MEMORY_BYTES:
            return "memory", max(memory_by_process, key=memory_by_process.__getitem__)
        # A disk that is nearly full counts only while its free space is still decreasing.
        previous_free_bytes, self._free_bytes = self._free_bytes, shutil.disk_usage(self._directory).free
        if self._free_bytes < min(MIN_FREE_DISK_BYTES, previous_free_bytes - (1 << 20)):
            return "disk", None
        return None


def _get_private_memory(process: psutil.Process) -> int:
    try:
        memory = process.memory_info()
    except psutil.Error:
        return 0
    return int(memory.rss - getattr(memory, "shared", 0))
