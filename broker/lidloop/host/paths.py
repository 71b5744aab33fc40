"""Lidloop's directories, socket endpoints and own command line. Every command imports it: keep it light."""

import os
import stat
import sys
from pathlib import Path
lazy from hashlib import sha256

lazy import platformdirs

from lidloop.errors import ErrorCode, LidloopError

# On macOS a Unix socket path has at most 103 bytes. The rest is for the socket's file name.
MAX_RUNTIME_DIRECTORY_BYTES = 80


def get_home_override() -> Path | None:
    """The directory in LIDLOOP_HOME, which replaces all default directories, or None if it is unset."""
    value = os.environ.get("LIDLOOP_HOME")
    return Path(value).expanduser().resolve() if value else None


def get_config_directory() -> Path:
    return get_home_override() or platformdirs.user_config_path("lidloop")


def get_config_path() -> Path:
    return get_config_directory() / "config.toml"


def get_data_directory() -> Path:
    """The directory of the store, the goals and the log. It is created with mode 0700 on first use."""
    return _ensure_private_directory((get_home_override() or platformdirs.user_data_path("lidloop")) / "data")


def get_store_path() -> Path:
    return get_data_directory() / "store.db"


def get_log_path() -> Path:
    return get_data_directory() / "broker.log"


def get_runtime_directory() -> Path:
    """The directory of the sockets and locks. It is created with mode 0700 on first use.

    It ignores XDG_RUNTIME_DIR and TMPDIR: an MCP server starts without them and must find the same broker.
    """
    directory = (get_home_override() or Path.home() / ".local/state/lidloop") / "run"
    if len(bytes(directory)) > MAX_RUNTIME_DIRECTORY_BYTES:
        directory = Path(f"/tmp/lidloop-{os.getuid()}-{sha256(bytes(directory)).hexdigest()[:16]}")
        if directory.is_symlink():
            raise LidloopError(
                f"The runtime directory {directory} is a symbolic link, but must be a private directory.",
                code=ErrorCode.IO_ERROR,
                remedy="Remove the link.",
            )
    return _ensure_private_directory(directory)


def get_control_endpoint() -> str:
    return f"ipc://{get_runtime_directory()}/control"


def peers_endpoint() -> str:
    """The ZeroMQ endpoint for external peers. This name is public: see docs/messaging.md."""
    return f"ipc://{get_runtime_directory()}/peers"


def get_lidloop_command() -> list[str]:
    """The command that runs `lidloop` from this installation, without relying on PATH."""
    return [sys.executable] if is_bundled() else get_module_command("lidloop")


def get_module_command(module: str) -> list[str]:
    """The command that runs a Lidloop `module` as a script. A bundle's entry point also accepts -m."""
    # -E and -P keep a project's modules, in PYTHONPATH or the current directory, from being imported.
    return [sys.executable, *([] if is_bundled() else ["-E", "-P"]), "-m", module]


def is_bundled() -> bool:
    return hasattr(sys, "frozen")


def _ensure_private_directory(directory: Path) -> Path:
    try:
        directory.mkdir(0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError as error:
        raise LidloopError(
            f"Cannot create the directory {directory}: {error.strerror}.",
            code=ErrorCode.IO_ERROR,
            remedy="Fix that, or set LIDLOOP_HOME to another directory.",
        ) from error
    if status.st_uid != os.getuid():
        raise LidloopError(
            f"The directory {directory} belongs to another user (uid {status.st_uid}).",
            code=ErrorCode.IO_ERROR,
            remedy="Remove it, or set LIDLOOP_HOME to a directory that you own.",
        )
    if stat.S_IMODE(status.st_mode) != 0o700:
        directory.chmod(0o700)
    return directory
