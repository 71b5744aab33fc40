"""The hooks' end of the wake socket, which connects Claude Code's hooks to the session's `lidloop mcp`.

Both are children of the agent, so the socket is named after the parent's pid. The server first sends the
session's peer name. A hook that replies with `WAIT_REQUEST` receives `WAKE_SIGNAL` when a message arrives,
and exits when the server does.
"""

import os
import re
import socket
import time
from pathlib import Path

from lidloop.host import paths

WAIT_REQUEST = b"wait\n"
WAKE_SIGNAL = b"mail\n"
SERVER_START_TIMEOUT_SECONDS = 20  # at the start of a session, the hook starts before the server
NAME_TIMEOUT_SECONDS = 2
RETRY_INTERVAL_SECONDS = 0.2


def get_socket_path() -> Path:
    return paths.get_runtime_directory() / f"agent-{os.getppid()}"


def derive_peer_name(directory: Path) -> str:
    return re.sub(r"[^a-z0-9_]+", "-", directory.name.lower())[:36].strip("-_") or "agent"


def get_session_name() -> str | None:
    """The session's peer name. None without `lidloop mcp`, and in Codex, whose sessions share one process."""
    if "CLAUDE_PROJECT_DIR" not in os.environ:
        return None
    try:
        with _connect_to_server(timeout_seconds=0) as connection, connection.makefile("rb") as reader:
            connection.settimeout(NAME_TIMEOUT_SECONDS)
            return reader.readline().decode().strip() or None
    except OSError:
        return None


def wait_for_message() -> bool:
    """Block until a message arrives. Returns False if the server is absent, exits, or gets a newer hook."""
    try:
        with (
            _connect_to_server(SERVER_START_TIMEOUT_SECONDS) as connection,
            connection.makefile("rb") as reader,
        ):
            reader.readline()
            connection.sendall(WAIT_REQUEST)
            return reader.readline() == WAKE_SIGNAL
    except OSError:
        return False


def _connect_to_server(timeout_seconds: float) -> socket.socket:
    path = str(get_socket_path())
    deadline = time.monotonic() + timeout_seconds
    while error_number := (connection := socket.socket(socket.AF_UNIX)).connect_ex(path):
        connection.close()
        if time.monotonic() >= deadline:
            raise OSError(error_number, os.strerror(error_number))
        time.sleep(RETRY_INTERVAL_SECONDS)
    return connection
