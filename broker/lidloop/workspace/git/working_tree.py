"""File operations on the user's working tree. Symbolic links are never followed."""

import os
import stat
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from lidloop.workspace.git.fast_import import EXECUTABLE_MODE, SYMLINK_MODE, read_file
from lidloop.workspace.git.repository import MAX_FILE_BYTES, hash_blob

# Concurrent fsync calls share one commit of the file system's journal.
FSYNC_THREAD_COUNT = 16


class FileVersion(Struct, frozen=True, array_like=True):
    """The content and mode of a file. It is stored as an array, so the field order is the format."""

    mode: str  # git's mode
    blob: str  # in the goal's private repository
    permissions: int | None = None  # None for a symbolic link, and for a new file, which gets the umask's


def list_ancestors(path: str) -> list[str]:
    """Return the directories above the relative `path`, outermost first."""
    return [path[:index] for index, character in enumerate(path) if character == "/"]


class WorkingTree:
    """The files below `root`. All paths are relative to it."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def get_status(self, path: str) -> os.stat_result | None:
        """Return the `lstat` result, or None if `path` is absent or an ancestor is not a directory."""
        return None if self._find_non_directory(path) else self._lstat(path)

    def has_version(self, path: str, version: FileVersion | None) -> bool:
        """Return whether `path` has the content and git mode of `version`, or is no file if that is None."""
        status = self.get_status(path)
        if status is None or stat.S_ISDIR(status.st_mode):
            return version is None
        if version is None or not _is_storable(status):
            return False
        mode, content = read_file(f"{self.root}/{path}")
        return (mode, hash_blob(content)) == (version.mode, version.blob)

    def inspect_paths(self, paths: Collection[str]) -> tuple[dict[str, os.stat_result], list[str]]:
        """Return the status of each of `paths` that is a file, and the obstacles to replacing them."""
        files: dict[str, os.stat_result] = {}
        obstacles: list[str] = []
        spellings: dict[tuple[str, int], str] = {}
        for path in paths:
            if ancestor := self._find_non_directory(path):
                if self._lstat(ancestor) and ancestor not in paths:
                    obstacles.append(ancestor)
            elif (status := self._lstat(path)) is None:
                continue
            elif stat.S_ISDIR(status.st_mode):
                if any(file not in paths for file in self._list_contents(path)[1]):
                    obstacles.append(path)
            # On a case-insensitive file system, deleting one spelling would delete the other too.
            elif (
                _is_storable(status) and spellings.setdefault((path.casefold(), status.st_ino), path) == path
            ):
                files[path] = status
            else:
                obstacles.append(path)
        return files, list(dict.fromkeys(obstacles))

    def read_directory_permissions(self, paths: Collection[str]) -> dict[str, int]:
        """Return the permissions of the existing directories above, at and below `paths`."""
        directories = {ancestor for path in paths for ancestor in list_ancestors(path)}
        for path in filter(self._is_directory, paths):
            directories.update(self._list_contents(path)[0])
        return {
            directory: stat.S_IMODE((self.root / directory).lstat().st_mode)
            for directory in filter(self._is_directory, sorted(directories))
        }

    def find_nearest_directory(self, path: str) -> Path:
        """Return the innermost existing directory above `path`."""
        return (self.root / (self._find_non_directory(path) or path)).parent

    def write_temporary_file(self, name: str, path: str, version: FileVersion, content: bytes) -> Path:
        """Write the future content of `path` to the file `name`, on the same file system as `path`."""
        temporary_file = self.find_nearest_directory(path) / name
        if version.mode == SYMLINK_MODE:
            os.symlink(content, temporary_file)  # noqa: PTH211 (the target is bytes)
            return temporary_file
        default_permissions = 0o777 if version.mode == EXECUTABLE_MODE else 0o666
        initial_permissions = default_permissions if version.permissions is None else 0o600
        descriptor = os.open(temporary_file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, initial_permissions)
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            if (status := self.get_status(path)) and stat.S_ISREG(status.st_mode):
                with suppress(OSError):  # only root can assign another user's file to that user
                    os.fchown(descriptor, status.st_uid, status.st_gid)
            if version.permissions is not None:
                os.fchmod(descriptor, version.permissions)
        return temporary_file

    def install_file(self, temporary_file: Path, path: str, directory_permissions: dict[str, int]) -> bool:
        """Rename `temporary_file` to `path`. Return False if another file is an obstacle."""
        if not all(self._create_directory(name, directory_permissions) for name in list_ancestors(path)):
            return False
        if self._is_directory(path):
            directories, files = self._list_contents(path)
            if files:
                return False
            for directory in reversed(directories):
                (self.root / directory).rmdir()
        temporary_file.replace(self.root / path)
        return True

    def delete_temporary_files(self, name_prefix: str, paths: Iterable[str]) -> None:
        """Delete the files named `name_prefix`* in every directory above `paths`."""
        for directory in self.list_existing_ancestors(paths):
            for file in directory.glob(f"{name_prefix}*"):
                file.unlink()

    def delete_empty_ancestors(self, paths: Iterable[str], kept_directories: Collection[str]) -> None:
        """Delete the empty directories above `paths`, except `kept_directories`."""
        ancestors = {ancestor for path in paths for ancestor in list_ancestors(path)}
        for directory in sorted(ancestors.difference(kept_directories), reverse=True):
            if self._is_directory(directory) and not any((self.root / directory).iterdir()):
                with suppress(PermissionError):
                    (self.root / directory).rmdir()

    def restore_directories(self, directory_permissions: dict[str, int]) -> None:
        """Create those of the directories that are missing, unless a file is an obstacle."""
        for directory in sorted(directory_permissions):
            if not self._find_non_directory(directory):
                self._create_directory(directory, directory_permissions)

    def list_existing_ancestors(self, paths: Iterable[str]) -> list[Path]:
        ancestors = {ancestor for path in paths for ancestor in list_ancestors(path)}
        return [self.root, *(self.root / name for name in filter(self._is_directory, sorted(ancestors)))]

    def _create_directory(self, path: str, directory_permissions: dict[str, int]) -> bool:
        """Return whether `path` is a directory afterwards."""
        if status := self._lstat(path):
            return stat.S_ISDIR(status.st_mode)
        # The umask is applied to mkdir's mode, so the directory is never more open than it was.
        (self.root / path).mkdir(directory_permissions.get(path, 0o777))
        if path in directory_permissions:
            (self.root / path).chmod(directory_permissions[path])
        return True

    def _list_contents(self, path: str) -> tuple[list[str], list[str]]:
        """Return the directory `path` with all below it, outermost first, and all other entries."""
        directories, files = [], []
        for directory, _, names in (self.root / path).walk():
            directories.append(str(directory.relative_to(self.root)))
            files += [f"{directories[-1]}/{name}" for name in names]
        return directories, files

    def _find_non_directory(self, path: str) -> str | None:
        """Return the outermost ancestor of `path` that is absent or not a directory."""
        for ancestor in list_ancestors(path):
            if not ((status := self._lstat(ancestor)) and stat.S_ISDIR(status.st_mode)):
                return ancestor
        return None

    def _is_directory(self, path: str) -> bool:
        return bool((status := self.get_status(path)) and stat.S_ISDIR(status.st_mode))

    def _lstat(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(f"{self.root}/{path}")
        except FileNotFoundError:
            return None


def sync_paths(paths: Iterable[Path]) -> None:
    """Flush files and directories to disk. A symbolic link is flushed with its directory."""

    def sync_path(path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    with ThreadPoolExecutor(FSYNC_THREAD_COUNT) as executor:
        list(executor.map(sync_path, (path for path in paths if not path.is_symlink())))


def _is_storable(status: os.stat_result) -> bool:
    return stat.S_ISLNK(status.st_mode) or (stat.S_ISREG(status.st_mode) and status.st_size <= MAX_FILE_BYTES)
