"""Runs a program in a real terminal, using tmux."""

import shlex
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.support.polling import wait_until


class TmuxTerminal:
    """A tmux server with one pane."""

    def __init__(self, socket_path: Path, environment: dict[str, str]) -> None:
        self._socket_path = socket_path
        self._environment = environment

    def run_tmux(self, *arguments) -> str:
        return subprocess.check_output(
            ["tmux", "-S", self._socket_path, *arguments], env=self._environment, text=True
        )

    def get_text(self) -> str:
        return self.run_tmux("capture-pane", "-p")

    def wait_for_text(self, text: str) -> None:
        wait_until(lambda: text in self.get_text())

    def press_until_gone(self, key: str, text: str) -> None:
        """Press `key` until `text` disappears. The agents ignore a key right after a prompt opens."""
        self.wait_for_text(text)
        wait_until(lambda: text not in self.get_text() or self.run_tmux("send-keys", key))


@contextmanager
def open_terminal(command: list[str], directory: Path, environment: dict[str, str]) -> Iterator[TmuxTerminal]:
    terminal = TmuxTerminal(directory.with_suffix(".tmux"), environment)
    terminal.run_tmux("new-session", "-d", "-x", "120", "-y", "50", "-c", directory, shlex.join(command))
    try:
        yield terminal
    finally:
        print(terminal.get_text())
        terminal.run_tmux("kill-server")
