"""A digest of the files that a command sees in a new workspace, by which baselines are cached."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

# The entries of a dependency directory that change when a package is installed or removed.
PACKAGE_PATTERNS = ("*", "lib/*/site-packages/*")


def hash_untracked_files(
    ignored_directory: Path, dependency_directories: Iterable[Path], host_paths: Iterable[Path]
) -> str:
    """Hash the names, sizes and modification times of the inputs that are in no commit.

    All of `ignored_directory` counts, the packages of `dependency_directories`, and `host_paths` themselves.
    """
    rows = [
        f"{path.relative_to(ignored_directory)} {_describe_file(path)}" for path in _walk(ignored_directory)
    ]
    packages = (
        path
        for directory in dependency_directories
        for pattern in PACKAGE_PATTERNS
        for path in directory.glob(pattern)
    )
    rows += [f"{path} {_describe_file(path)}" for path in (*packages, *host_paths)]
    return hashlib.sha256(os.fsencode("\0".join(sorted(rows)))).hexdigest()


def _walk(directory: Path) -> Iterator[Path]:
    return (parent / name for parent, _, names in directory.walk() for name in names)


def _describe_file(path: Path) -> str:
    with suppress(OSError, ValueError):
        status = path.lstat()
        return f"{status.st_size} {status.st_mtime_ns}"
    return "absent"
