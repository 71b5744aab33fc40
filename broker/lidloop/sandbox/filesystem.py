"""Direct access from the broker to a sandbox's files, without the cost of a command.

Each path is opened one component at a time from the sandbox's root, and no symlink is followed, so neither a
symlink nor a race can redirect an access.
"""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

type PathKind = Literal["file", "directory", "missing", "special", "dangling"]

TEMPORARY_FILE_NAME = ".lidloop-draft"
_DIRECTORY_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


class SandboxFilesystem:
    """Reads and writes regular files under `root`. Paths are absolute in the sandbox, and normalized."""

    def __init__(self, root: str) -> None:
        self._root_descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)

    def get_kind(self, path: str) -> PathKind | None:
        """Return "file", "directory" or "missing", or None for a special file or a path with a symlink."""
        try:
            with self._open_parent(path) as (parent, name):
                mode = os.lstat(name, dir_fd=parent).st_mode
        except OSError as error:
            return "missing" if error.errno == errno.ENOENT else None
        return "file" if stat.S_ISREG(mode) else "directory" if stat.S_ISDIR(mode) else None

    def read_file(self, path: str, max_bytes: int) -> bytes:
        """Return a file's content. Raise `OSError` on failure, with EFBIG if it exceeds `max_bytes`."""
        with (
            self._open_parent(path) as (parent, name),
            open(name, "rb", opener=_create_opener(parent)) as file,
        ):
            status = os.fstat(file.fileno())
            _require_permission(status, stat.S_IRUSR)
            if status.st_size > max_bytes:
                raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
            return file.read(status.st_size)

    def write_file(self, path: str, data: bytes) -> None:
        """Replace a file atomically and keep its mode, or create it and its parent directories."""
        with self._open_parent(path, create=True) as (parent, name):
            old_status = None
            with suppress(FileNotFoundError):
                old_status = os.lstat(name, dir_fd=parent)
                _require_permission(old_status, stat.S_IWUSR)
            _remove_temporary_file(parent)
            try:
                with open(TEMPORARY_FILE_NAME, "xb", opener=_create_opener(parent)) as file:
                    if old_status:
                        os.fchmod(file.fileno(), old_status.st_mode & 0o777)
                    file.write(data)
                os.replace(TEMPORARY_FILE_NAME, name, src_dir_fd=parent, dst_dir_fd=parent)
            except OSError:
                _remove_temporary_file(parent)
                raise

    def close(self) -> None:
        os.close(self._root_descriptor)
        self._root_descriptor = -1  # the kernel will reuse the number for another file

    @contextmanager
    def _open_parent(self, path: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        """Yield a descriptor of the parent directory of `path`, and the last component of `path`."""
        *components, name = path.lstrip("/").split("/")
        assert ".." not in (*components, name)
        descriptor = os.dup(self._root_descriptor)
        try:
            for component in components:
                if create and not os.access(component, os.F_OK, dir_fd=descriptor, follow_symlinks=False):
                    os.mkdir(component, dir_fd=descriptor)
                descriptor, previous = os.open(component, _DIRECTORY_FLAGS, dir_fd=descriptor), descriptor
                os.close(previous)
            yield descriptor, name
        finally:
            os.close(descriptor)


def _require_permission(status: os.stat_result, permission_bit: int) -> None:
    """Check the owner's permission, which the kernel does not enforce for a broker that runs as root."""
    if not (
        stat.S_ISREG(status.st_mode) and status.st_uid == os.getuid() and status.st_mode & permission_bit
    ):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _create_opener(parent: int) -> Callable[[str, int], int]:
    """Create an opener for `open`. Without O_NONBLOCK, opening a FIFO would block the broker."""
    return lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=parent)


def _remove_temporary_file(parent: int) -> None:
    with suppress(FileNotFoundError):
        os.unlink(TEMPORARY_FILE_NAME, dir_fd=parent)
