"""Durable file replacement."""

import os
import stat
from contextlib import suppress
from pathlib import Path


def write_file_atomically(path: Path, data: bytes, *, default_mode: int = 0o600) -> None:
    """Replace the file at `path` with `data`, so that a crash leaves either the old or the new content.

    An existing file keeps its mode, and a new one gets `default_mode`. A symbolic link at `path` is
    replaced: pass `path.resolve()` to write through it.
    """
    mode = default_mode
    with suppress(FileNotFoundError):
        mode = stat.S_IMODE(path.stat().st_mode)
    temporary_path = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
            file.flush()
            os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise
    sync_directory(path.parent)


def get_change_time(path: Path) -> int:
    """Return the ctime of `path` in nanoseconds, or 0 if it does not exist."""
    try:
        return path.lstat().st_ctime_ns
    except OSError, ValueError:
        return 0


def sync_directory(directory: Path) -> None:
    """Make the renames and deletions in `directory` durable."""
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
