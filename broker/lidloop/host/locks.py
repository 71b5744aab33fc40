"""File locks that show which Lidloop processes are running. The kernel releases one when its holder exits."""

import fcntl
import os

from lidloop.host import paths


def try_acquire(name: str) -> int | None:
    """Return the descriptor that now holds the lock, or None if another process holds it."""
    descriptor = _open_lock_file(name)
    # `is_held` takes a shared lock for an instant, which must not be mistaken for a holder.
    while not _try_lock(descriptor, fcntl.LOCK_EX):
        if is_held(name):
            os.close(descriptor)
            return None
    return descriptor


def acquire(name: str) -> int:
    """Block until the lock is free, and return the descriptor that holds it."""
    descriptor = _open_lock_file(name)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def is_held(name: str) -> bool:
    with open(_open_lock_file(name), "rb") as file:
        return not _try_lock(file.fileno(), fcntl.LOCK_SH)


def wait_until_free(name: str) -> None:
    with open(_open_lock_file(name), "rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH)


def acquire_tray_lock() -> bool:
    """Make this process the only tray app until it exits. Returns False if another one is running."""
    return try_acquire("tray") is not None


def is_tray_running() -> bool:
    """Whether a tray app is running. If so, it shows the notifications and the broker does not."""
    return is_held("tray")


def _open_lock_file(name: str) -> int:
    return os.open(paths.get_runtime_directory() / f"{name}.lock", os.O_RDWR | os.O_CREAT, 0o600)


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
