"""What the installer needs to know about a family of package managers."""

import re
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, ClassVar, NamedTuple

type Files = dict[str, bytes]
"""File contents by relative path."""

PROBE_PACKAGE = "lidloop-probe"


class MirrorSettings(NamedTuple):
    """How a sandbox's programs reach the mirror and trust it."""

    proxy_port: int
    bundle_path: str
    java_trust_store_path: str
    environment: Mapping[str, str]  # the variables that commands have without the mirror


class Ecosystem(ABC):
    """`Files` parameters are relative to the directory in which the package manager runs."""

    name: ClassVar[str]
    manifest_names: ClassVar[tuple[str, ...]]  # patterns, matched from the right
    lock_names: ClassVar[tuple[str, ...]] = ()
    settings_patterns: ClassVar[tuple[str, ...]] = ()  # downloads use the user's copies, never a session's
    installs_ahead: ClassVar[bool] = (
        False  # whether a build can run with versions that differ from the manifest
    )
    package_pattern: ClassVar[re.Pattern[str]]  # a package from a registry, with an optional version

    def is_dependency_file(self, path: str) -> bool:
        return any(map(PurePosixPath(path).match, (*self.manifest_names, *self.lock_names)))

    def select_files(self, files: Files) -> Files:
        """Return those of the dependency `files` that the install command reads."""
        return files

    def parse_command(self, words: list[str]) -> list[str]:
        """Return the packages that the command `words` installs by name."""
        return []

    def list_registry_urls(self, files: Files) -> list[str]:
        """Return the registries that the user's `files` name, in addition to those of the probe."""
        return []

    def is_index_url(self, registry_url: str, url: str) -> bool:
        """Return whether the registry itself, and no publisher, writes the links on the page `url`."""
        return False

    def refuses_source_archives(self, files: Files) -> bool:
        """Return whether the download script would build a source archive if it could get one."""
        return False

    def list_removed_packages(self, old: Files, new: Files) -> list[str]:
        """Return the packages that `new` no longer declares, but that the install command leaves in place."""
        return []

    def filter_packages(self, words: Iterable[str]) -> list[str]:
        return [word for word in dict.fromkeys(words) if self.package_pattern.fullmatch(word)]

    @abstractmethod
    def build_variables(self, files: Files, settings: MirrorSettings) -> dict[str, str]: ...

    @abstractmethod
    def build_probe_script(self, files: Files) -> str:
        """Return a script that requests a package from each configured registry, or prints its URL."""

    @abstractmethod
    def sanitize_files(self, files: Files) -> Files:
        """Return `files` with only the data that selects packages: nothing that a package manager runs."""

    @abstractmethod
    def build_download_script(self, old: Files, new: Files, packages: list[str]) -> str:
        """Return a script that, in the sanitized `new`, downloads them and `packages` and runs no package."""

    @abstractmethod
    def build_install_command(self, old: Files, new: Files) -> str | None:
        """Return the command that updates an installation of `old`, or None if no dependency differs.

        It is empty for a package manager that installs at each build, and so needs only the download.
        """

    @abstractmethod
    def get_user_command(self, files: Files) -> str:
        """Return the command with which the user installs `files`."""

    @abstractmethod
    def parse_url_path(self, path: str) -> str | None:
        """Return the package that the unescaped `path` belongs to, "" if it is an index, or else None."""


def parse_toml(content: bytes | None) -> dict[str, Any]:
    """Raise `ValueError` if `content` is invalid."""
    return tomllib.loads((content or b"").decode("utf-8-sig"))


def get_table(document: object, *keys: str) -> dict[str, Any]:
    """Return the nested mapping at `keys`, or an empty one."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def get_list(table: dict[str, Any], key: str) -> list[Any]:
    return value if isinstance(value := table.get(key), list) else []


def select_keys(table: dict[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: table[key] for key in keys if key in table}


def select_members(files: Files, patterns: list[Any], manifest_name: str) -> Files:
    """Return the files at the top level, and the manifests of the workspace members that match `patterns`."""
    globs = [pattern.removeprefix("./").rstrip("/") for pattern in patterns if isinstance(pattern, str)]
    return {
        path: content
        for path, content in files.items()
        if "/" not in path or any(fnmatchcase(path, f"{glob}/{manifest_name}") for glob in globs)
    }


def list_operands(words: list[str], programs: str, subcommands: str) -> list[str]:
    """Return what follows a subcommand in `words`, if their program matches. Both are regular expressions."""
    if words and re.fullmatch(programs, PurePosixPath(words[0]).name):
        for index, word in enumerate(words[1:], 2):
            if re.fullmatch(subcommands, word):
                takes_value = (
                    "-r",
                    "-c",
                    "-e",
                    "-G",
                    "--group",
                    "--optional",
                    "--extra",
                    "--filter",
                    "--features",
                    "--python",
                    "--target",
                    "--workspace",
                )
                pairs = zip(words[index - 1 :], words[index:], strict=False)
                return [operand for previous, operand in pairs if previous not in takes_value]
    return []
