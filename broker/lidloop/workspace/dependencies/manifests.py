"""Groups a project's manifests and lock files by the directory in which a package manager installs them."""

import posixpath
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from lidloop.workspace.dependencies.ecosystems.base import Ecosystem, Files
from lidloop.workspace.dependencies.ecosystems.cargo import CargoEcosystem
from lidloop.workspace.dependencies.ecosystems.golang import GoEcosystem
from lidloop.workspace.dependencies.ecosystems.maven import MavenEcosystem
from lidloop.workspace.dependencies.ecosystems.node import NodeEcosystem
from lidloop.workspace.dependencies.ecosystems.python import PythonEcosystem

ECOSYSTEMS: tuple[Ecosystem, ...] = (
    PythonEcosystem(),
    CargoEcosystem(),
    GoEcosystem(),
    MavenEcosystem(),
    NodeEcosystem(),
)
FILE_PATTERNS = tuple(
    name for ecosystem in ECOSYSTEMS for name in (*ecosystem.manifest_names, *ecosystem.lock_names)
)
FILE_SUFFIXES = tuple({pattern.rpartition("*")[2] for pattern in FILE_PATTERNS})
MAX_FILE_BYTES = 64 << 20
PARSE_ERRORS = (ValueError, TypeError, RecursionError)


class InstallRoot(NamedTuple):
    """A directory in which `ecosystem` installs. `prefix` is empty, or is its path followed by a slash."""

    ecosystem: Ecosystem
    prefix: str

    def select_files(self, files: Files) -> Files:
        """Return the `files` that an installation here reads, by path relative to this directory."""
        candidates = {
            path.removeprefix(self.prefix): content
            for path, content in files.items()
            if path.startswith(self.prefix) and _is_file_of(self.ecosystem, path)
        }
        with suppress(*PARSE_ERRORS):
            return self.ecosystem.select_files(candidates)
        return {path: content for path, content in candidates.items() if "/" not in path}


def is_dependency_file(path: str) -> bool:
    return path.endswith(FILE_SUFFIXES) and any(_is_file_of(ecosystem, path) for ecosystem in ECOSYSTEMS)


def find_install_roots(
    files: Files, project_prefix: str, dependency_directories: Iterable[str]
) -> list[InstallRoot]:
    """Return the roots among the repository root, the project directory and the user's installations.

    A directory whose manifests an outer root installs is not a root. For a package manager that resolves at
    each build, the outermost manifests are roots wherever they are.
    """
    installed = {"", project_prefix, *map(_get_prefix, dependency_directories)}
    roots: list[InstallRoot] = []
    for ecosystem in ECOSYSTEMS:
        covered_paths: set[str] = set()
        paths = [path for path in files if _is_file_of(ecosystem, path)]
        for path in sorted(paths, key=lambda path: (path.count("/"), path)):
            prefix = _get_prefix(path).removesuffix("requirements/")
            root = InstallRoot(ecosystem, prefix)
            if (
                path not in covered_paths
                and root not in roots
                and (prefix in installed or not ecosystem.installs_ahead)
            ):
                roots.append(root)
                covered_paths.update(prefix + name for name in root.select_files(files))
    return roots


def read_files(paths: Iterable[str], read_file: Callable[[str], bytes]) -> Files:
    """Read those of `paths` that exist. Line endings are normalized, because a checkout may convert them."""
    files = {}
    for path in paths:
        with suppress(OSError):
            files[path] = read_file(path).replace(b"\r\n", b"\n")
    return files


def read_host_file(path: Path) -> bytes:
    """Read one of the user's files. Raise `OSError` for a symlink, a special file or an oversized file."""
    if not path.is_file(follow_symlinks=False) or path.stat().st_size > MAX_FILE_BYTES:
        raise FileNotFoundError(path)
    return path.read_bytes()


@cache
def _is_file_of(ecosystem: Ecosystem, path: str) -> bool:
    return ecosystem.is_dependency_file(path) and "node_modules/" not in path and ".venv/" not in path


def _get_prefix(path: str) -> str:
    return posixpath.join(posixpath.dirname(path), "")
