"""A real broker under its real supervisor, in a scratch home."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import psutil

from lidloop.host import paths, supervisor
from lidloop.protocol import control
from lidloop.protocol.client import Client
from tests.support.polling import TIMEOUT_SECONDS


class BrokerHarness:
    """A broker process and a client for it. `environment` comes from `create_isolated_environment`."""

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.home = Path(environment["LIDLOOP_HOME"])
        with self._patch_environment():
            self.endpoint = paths.get_control_endpoint()
            self.log_file = paths.get_log_path()
            self._runtime_directory = paths.get_runtime_directory()
        self._client = Client(self.endpoint, start=False)
        self._log_offset = 0

    def start(self) -> BrokerHarness:
        with self._patch_environment():
            supervisor.start_broker()
            self.call(control.GetStatus())
        return self

    def stop(self) -> None:
        self._client.close()
        with self._patch_environment():
            supervisor.stop_broker()

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self._runtime_directory)

    def call(self, request):
        return self._client.call(request, timeout=TIMEOUT_SECONDS)

    def run_cli(self, *arguments, environment=None, **options) -> subprocess.CompletedProcess[str]:
        """Run the real `lidloop`. `options` are subprocess.run's, such as `cwd` and `input`."""
        return subprocess.run(
            [sys.executable, "-m", "lidloop", *map(str, arguments)],
            env=self.environment | (environment or {}),
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            **{"input": ""} | options,
        )

    @property
    def process(self) -> psutil.Process:
        return psutil.Process(self.call(control.GetStatus()).pid)

    def kill(self) -> None:
        """Send SIGKILL to the broker, and wait for the supervisor to restart it."""
        process = self.process
        self._client.close()
        process.send_signal(signal.SIGKILL)
        process.wait(TIMEOUT_SECONDS)
        with self._patch_environment():
            self.call(control.GetStatus())

    def write_config(self, text: str) -> None:
        (self.home / "config.toml").write_text(text)

    def read_new_log(self) -> str:
        """Return the log text written since the previous call."""
        text = self.log_file.read_text(errors="replace") if self.log_file.exists() else ""
        text, self._log_offset = text[self._log_offset :], len(text)
        return text

    def clear(self) -> None:
        """Remove every goal, notification and setting, for the next test."""
        for goal in self.call(control.ListGoals()).goals:
            self.call(control.Remove(goal.id, force=True))
        self.call(control.ClaimNotifications())
        (self.home / "config.toml").unlink(missing_ok=True)

    def _patch_environment(self):
        return patch.dict(os.environ, self.environment, clear=True)
