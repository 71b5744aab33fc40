"""The real ntfy server on loopback, and a phone that subscribes to it."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from tests.support.polling import TIMEOUT_SECONDS, wait_until

SEARCH_PATH = f"{Path(__file__).parents[2]}/build/ntfy/bin:{os.environ['PATH']}"  # ./test installs it there


class NtfyServer:
    """A server whose message cache survives a restart. A private one denies everything by default."""

    def __init__(self, directory: Path) -> None:
        self._program = shutil.which("ntfy", path=SEARCH_PATH) or pytest.skip("needs the ntfy server")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        self._directory = directory
        (directory / "server.yml").touch()
        self._environment = {
            "NTFY_CONFIG_FILE": str(directory / "server.yml"),
            "NTFY_LISTEN_HTTP": f"127.0.0.1:{self._port}",
            "NTFY_CACHE_FILE": str(directory / "cache.db"),
            "NTFY_VISITOR_REQUEST_LIMIT_EXEMPT_HOSTS": "127.0.0.1",
        }
        self._process = None

    def start(self, *, private: bool = False) -> NtfyServer:
        if private:
            self._environment["NTFY_AUTH_FILE"] = str(self._directory / "auth.db")
            self._environment["NTFY_AUTH_DEFAULT_ACCESS"] = "deny-all"
        self._process = subprocess.Popen([self._program, "serve"], env=self._environment)
        wait_until(self._is_listening)
        return self

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.wait()

    def run_command(self, *arguments: str) -> str:
        environment = self._environment | {"NTFY_PASSWORD": "made-up-password"}
        return subprocess.check_output(
            [self._program, *arguments], env=environment, text=True, stderr=subprocess.STDOUT
        )

    def _is_listening(self) -> bool:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)):
            return True
        return False


class Phone:
    """Reads a topic as the ntfy app does, and presses buttons."""

    def __init__(self, subscribe_url: str, access_token: str = "") -> None:
        self.subscribe_url = subscribe_url
        self._headers = {"Authorization": f"Bearer {access_token}"} if access_token else {}

    def list_events(self) -> list[dict]:
        request = Request(f"{self.subscribe_url}/json?poll=1&since=all", headers=self._headers)
        with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
            return [json.loads(line) for line in response]

    def wait_for_message(self, text: str, count: int = 1) -> dict:
        """Return the `count`th notification whose title or body contains `text`."""

        def list_matches():
            return [
                event
                for event in self.list_events()
                if text in event.get("title", "") + event.get("message", "")
            ]

        return wait_until(lambda: list_matches()[count - 1 :])[0]

    def press_button(self, message: dict, label: str, token: str | None = None) -> None:
        [action] = [action for action in message["actions"] if action["label"] == label]
        urlopen(action["url"], (token or action["body"]).encode(), timeout=TIMEOUT_SECONDS).close()
