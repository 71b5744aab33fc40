"""Starts and stops the supervisor, for clients. supervisor_process.py is the supervisor itself."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
lazy import subprocess

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import locks, paths
from lidloop.host.startup_error import clear_startup_error, load_startup_error, save_startup_error

POLL_INTERVAL_SECONDS = 0.01


def start_broker() -> None:
    """Start a detached supervisor unless one is running. Does not wait for the broker to be ready."""
    # The supervisor inherits the lock from its starter, so exactly one of several racing clients starts it.
    if (lock := _acquire_supervisor_lock()) is None:
        return
    try:
        if cause := _spawn_supervisor(lock):
            error = build_supervisor_error(cause)
            save_startup_error(error)
            raise error
    finally:
        os.close(lock)


def run_supervisor() -> int:
    """Replace this process with a foreground supervisor. Returns 1 if a supervisor is already running."""
    if (lock := _acquire_supervisor_lock()) is None:
        print("A broker is already running. Run `lidloop broker stop` to stop it.", file=sys.stderr)
        return 1
    os.set_inheritable(lock, True)
    sys.stdout.flush()
    command = _build_supervisor_command(lock, "foreground")
    return os.execv(command[0], command)  # exec releases the memory of the CLI's imports


def stop_broker() -> bool:
    """Stop the broker and wait for all of its descendants to exit. Returns False if none was running."""
    pid = get_supervisor_pid()
    if pid:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    # Waiting on the lock could block indefinitely: a client may start the next supervisor first.
    while pid and get_supervisor_pid() == pid:
        time.sleep(POLL_INTERVAL_SECONDS)
    if not is_broker_running():
        locks.wait_until_free("broker")
    return pid is not None


def restart_broker() -> None:
    """Replace the running supervisor and broker, of any build, with those of this installation."""
    stop_broker()
    start_broker()


def is_broker_running() -> bool:
    """Whether a supervisor is running. True as soon as `start_broker` returns, and between restarts."""
    return locks.is_held("supervisor")


def get_supervisor_pid() -> int | None:
    while is_broker_running():
        with suppress(FileNotFoundError):
            return int(get_pid_link_path().readlink().name)
        time.sleep(POLL_INTERVAL_SECONDS)  # the supervisor is starting and has not written its pid yet
    return None


def get_startup_error() -> LidloopError | None:
    """Why the last start failed. It is also set while the supervisor waits to retry a failing start."""
    # A final error is hidden until its supervisor has exited, so that the next start is a new attempt.
    return load_startup_error(only_if_retrying=is_broker_running())


def get_pid_link_path() -> Path:
    """The symlink whose target is the supervisor's pid. A symlink is atomic and needs no free disk block."""
    return paths.get_runtime_directory() / "supervisor.pid"


def build_supervisor_error(cause: str) -> LidloopError:
    return LidloopError(
        f"The broker's supervisor failed: {cause}",
        code=ErrorCode.BROKER_START_FAILED,
        remedy="Run `lidloop broker run` to see the full error. Reinstall Lidloop if a file is missing.",
    )


def _spawn_supervisor(lock: int) -> str:
    """Returns the cause of the failure, or an empty string once the supervisor has detached."""
    try:
        result = subprocess.run(
            _build_supervisor_command(lock, "detach"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            errors="replace",
            pass_fds=[lock],
            start_new_session=True,
        )
    except OSError as error:
        return str(error)
    if get_pid_link_path().is_symlink():
        return ""
    return result.stderr.strip().rpartition("\n")[2] or f"exit code {result.returncode}"


def _acquire_supervisor_lock() -> int | None:
    if (lock := locks.try_acquire("supervisor")) is not None:
        get_pid_link_path().unlink(missing_ok=True)
        clear_startup_error()
    return lock


def _build_supervisor_command(lock: int, mode: str) -> list[str]:
    return [*paths.get_module_command("lidloop.host.supervisor_process"), str(lock), mode]
