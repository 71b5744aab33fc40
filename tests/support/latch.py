"""A FIFO that blocks a sandboxed command until the test releases it."""

import os
import select
from pathlib import Path

from tests.support.polling import TIMEOUT_SECONDS


class Latch:
    """A blocking shell `command`, and the `permissions` that a goal needs to run it."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        self._fifo = directory / "latch"
        os.mkfifo(self._fifo)
        self.permissions = {"read": [str(directory)]}
        self.command = f"cat {self._fifo}"

    def wait_for_start(self):
        """Wait for the command to start. It prints what is written to the returned file, until EOF."""
        return self._fifo.open("w")

    def wait_for_exit(self, pipe) -> None:
        """Wait for the command to be killed, which leaves the pipe without a reader."""
        poll = select.poll()
        poll.register(pipe, 0)
        assert poll.poll(TIMEOUT_SECONDS * 1000), "The command is still running"
