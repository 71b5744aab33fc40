"""The snapshot at a goal's start: a commit of the user's files, and links to their ignored files."""

import asyncio
import os
import re
import shutil
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from lidloop.contract.types import Contract
from lidloop.host.subprocesses import delete_tree
from lidloop.sandbox import bubblewrap, secrets, toolchains
from lidloop.sandbox.policy import is_within
from lidloop.sandbox.sandbox import supports_bind_mounts
from lidloop.workspace.git.fixtures import find_committed_fixtures
from lidloop.workspace.git.history import HistoryBuilder
from lidloop.workspace.git.origin import (
    CACHE_NAMES,
    FileInventory,
    Origin,
    find_origin,
    format_exact_rule,
    list_modified_submodules,
    list_project_files,
    list_uncommitted_paths,
    read_ignore_rules,
)
from lidloop.workspace.git.repository import Repository, initialize_git_directory, join_null_terminated
from lidloop.workspace.git.snapshot_source import SnapshotSource, export_files, resolve_ref
from lidloop.workspace.git.source_directories import select_source_directories
from lidloop.workspace.git.user_git import GitSettings, UserGit

MAX_MOUNTED_DIRECTORIES = 16
MAX_WITHHELD_PATHS = 100
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")


class Snapshot(Struct, frozen=True, omit_defaults=True):
    """The state of the user's project when a goal started."""

    origin: Origin = field(name="origin")
    start_commit: str = field(name="start")
    # Tracked paths that may differ from HEAD, each terminated by a null byte.
    uncommitted_paths: bytes = field(name="uncommitted")
    nested_repositories: list[str] = field(name="nested")
    # Directories that workspaces get directly from the user's working tree.
    dependency_directories: list[str] = field(name="dependencies")
    uses_overlay: bool = field(name="overlay")
    # Files that are not ignored, but are absent from every workspace.
    withheld_paths: list[str] = field(name="withheld")
    # None in a format 1 snapshot until its goal is resumed.
    git_settings: GitSettings | None = field(default=None, name="git_settings")
    # False in a format 1 snapshot, which was taken without the launching shell's git variables.
    has_all_ignore_rules: bool = field(default=False, name="all_ignore_rules")
    withheld_ignored_paths: list[str] = field(default_factory=list, name="withheld_ignored")
    # The result of `select_source_directories`.
    source_directories: list[str] = field(default_factory=list, name="source_directories")


class IgnoredFiles(NamedTuple):
    """What was found among the files that no commit has. See `Snapshot` for the paths."""

    dependency_directories: list[str]
    ignore_rules: bytes  # for the granted secrets and the large files
    withheld_paths: list[str]


class _PathFilter:
    """Rejects secret files and Lidloop's own, and records the secret files that it rejected."""

    def __init__(
        self, contract: Contract, origin: Origin, tracked_paths: set[str], private_directories: list[Path]
    ) -> None:
        root = Path(origin.repository_root)
        self.secrets = secrets.SecretFilter(contract, root, origin.prefix)
        self.granted_paths: list[str] = []
        self.withheld_paths: list[str] = []
        self._contract = contract
        self._origin = origin
        self._tracked_paths = tracked_paths
        self._private_prefixes = tuple(
            f"{directory.relative_to(root)}/"
            for directory in private_directories
            if is_within(directory, root)
        )

    def is_private(self, path: str) -> bool:
        return f"{path}/".startswith(self._private_prefixes)

    def accept_path(self, path: str) -> bool:
        if self.is_private(path):
            return False
        is_withheld = self.secrets.is_withheld(path) or (
            path not in self._tracked_paths and self.secrets.is_withheld_if_untracked(path)
        )
        if is_withheld:
            (self.granted_paths if self.secrets.is_granted(path) else self.withheld_paths).append(path)
        return not is_withheld

    def take_withheld_paths(self) -> list[str]:
        """Return the paths that were withheld since the last call, relative to the project directory."""
        paths, self.withheld_paths = set(self.withheld_paths), []
        shallowest_paths = sorted(paths, key=lambda path: (path.count("/"), path))[:MAX_WITHHELD_PATHS]
        return self._origin.format_paths(sorted(shallowest_paths))

    async def select_project_files(self, git: UserGit, inventory: FileInventory) -> list[str]:
        files = await asyncio.to_thread(lambda: list(filter(self.accept_path, inventory.files)))
        fixtures = await find_committed_fixtures(git, inventory, self.secrets, self.withheld_paths)
        self.withheld_paths = [path for path in self.withheld_paths if path not in fixtures]
        return [*files, *fixtures]

    def select_exported_paths(self, directory: Path, paths: list[str]) -> list[str]:
        """Filter the tracked `paths` of a commit, whose files are in `directory`."""
        self._tracked_paths = self._tracked_paths.union(paths)
        origin = replace(self._origin, repository_root=str(directory))
        content_filter = _PathFilter(self._contract, origin, self._tracked_paths, [])
        fixtures = {
            path
            for path in filter(content_filter.secrets.is_withheld, paths)
            if self.secrets.is_fixture(path, secrets.read_file_head(directory / path))
        }
        other_paths = (path for path in paths if path not in fixtures)
        accepted_paths = [
            *filter(content_filter.accept_path, filter(self.accept_path, other_paths)),
            *fixtures,
        ]
        self.withheld_paths += content_filter.withheld_paths
        return accepted_paths


async def take_snapshot(
    goal_directory: Path,
    contract: Contract,
    environment: Mapping[str, str],
    source: SnapshotSource | None = None,
) -> Snapshot:
    """Create the private repository, the history and the store of ignored files in `goal_directory`.

    With `source`, only ignored files and granted secrets come from the working tree.
    """
    for name in ("repository", "carried", "export"):  # from an interruption
        await delete_tree(goal_directory / name)
    initialize_git_directory(goal_directory / "repository", b"")
    origin = await find_origin(Path(contract.project_directory).resolve(), environment)
    if source:
        git = UserGit(origin.repository_root, environment)
        origin = replace(origin, head=await resolve_ref(origin, git, source.ref) if source.ref else None)
    history_builder = HistoryBuilder(goal_directory, contract, origin, environment)
    history_task = asyncio.create_task(history_builder.copy_root_history())
    try:
        snapshot = await _copy_files(goal_directory, contract, origin, environment, source)
        await history_builder.save_history(await history_task, snapshot.nested_repositories)
    finally:
        history_task.cancel()
        await asyncio.gather(history_task, return_exceptions=True)
    return snapshot


async def _copy_files(
    goal_directory: Path,
    contract: Contract,
    origin: Origin,
    environment: Mapping[str, str],
    source: SnapshotSource | None,
) -> Snapshot:
    repository, root = Repository(goal_directory / "repository"), Path(origin.repository_root)
    ignored_directory, export_directory = goal_directory / "carried", goal_directory / "export"
    git = UserGit(root, environment)
    inventory, uncommitted_paths, ignore_rules, git_settings = await asyncio.gather(
        list_project_files(origin, git, repository),
        list_uncommitted_paths(origin, git),
        read_ignore_rules(origin, git),
        git.read_settings(),
    )

    path_filter = _create_path_filter(goal_directory, contract, environment, origin, inventory)
    files = await path_filter.select_project_files(git, inventory)
    if source:
        exported_paths = await export_files(source, origin, git, inventory, export_directory)
        files = await asyncio.to_thread(path_filter.select_exported_paths, export_directory, exported_paths)
        uncommitted_paths = source.goal_files.uncommitted_paths if source.goal_files else []
    withheld_paths = path_filter.take_withheld_paths()
    # A file that exists but is left out of the snapshot must not count as an uncommitted deletion.
    included_paths = set(files)
    uncommitted_paths = [
        path
        for path in uncommitted_paths
        if path in included_paths or not ((root / path).is_file() or path_filter.secrets.is_withheld(path))
    ]
    uncommitted_paths += await list_modified_submodules(origin, git, inventory.nested_repositories)

    start_commit, ignored = await asyncio.gather(
        repository.create_initial_commit(export_directory if source else root, files),
        asyncio.to_thread(_carry_files, root, ignored_directory, contract, inventory, path_filter, files),
    )
    await delete_tree(export_directory)
    ignore_rules += ignored.ignore_rules
    initialize_git_directory(repository.directory, ignore_rules)
    has_mounts = supports_bind_mounts(contract.permissions.sandbox)
    return Snapshot(
        origin=origin,
        start_commit=start_commit,
        uncommitted_paths=join_null_terminated(uncommitted_paths),
        nested_repositories=inventory.nested_repositories,
        dependency_directories=ignored.dependency_directories,
        uses_overlay=has_mounts and await bubblewrap.can_overlay(goal_directory),
        withheld_paths=withheld_paths,
        git_settings=git_settings,
        has_all_ignore_rules=True,
        withheld_ignored_paths=ignored.withheld_paths,
        source_directories=select_source_directories(files),
    )


async def link_ignored_files(
    goal_directory: Path,
    contract: Contract,
    environment: Mapping[str, str],
    origin: Origin,
    destination: Path,
) -> IgnoredFiles:
    """Replace `destination` with links to the files that the user's working tree ignores now."""
    git, repository = UserGit(origin.repository_root, environment), Repository(goal_directory / "repository")
    inventory, _ = await asyncio.gather(list_project_files(origin, git, repository), delete_tree(destination))
    path_filter = _create_path_filter(goal_directory, contract, environment, origin, inventory)
    if contract.permissions.secrets:  # a granted file need not be ignored
        await path_filter.select_project_files(git, inventory)
        path_filter.take_withheld_paths()
    return await asyncio.to_thread(
        _carry_files, git.directory, destination, contract, inventory, path_filter, []
    )


async def restore_snapshot(
    goal_directory: Path, contract: Contract, environment: Mapping[str, str], snapshot: Snapshot
) -> Snapshot:
    """Recreate the history and the ignored files, which end with the goal. Return the updated `snapshot`."""
    destination = goal_directory / "carried"
    history_builder = HistoryBuilder(goal_directory, contract, snapshot.origin, environment)
    ignored, root_history = await asyncio.gather(
        link_ignored_files(goal_directory, contract, environment, snapshot.origin, destination),
        history_builder.copy_root_history(),
    )
    await history_builder.save_history(root_history, snapshot.nested_repositories)
    with (goal_directory / "repository/info/exclude").open("ab") as stream:
        stream.write(ignored.ignore_rules)
    return replace(
        snapshot,
        dependency_directories=ignored.dependency_directories,
        withheld_ignored_paths=ignored.withheld_paths,
    )


def _create_path_filter(
    goal_directory: Path,
    contract: Contract,
    environment: Mapping[str, str],
    origin: Origin,
    inventory: FileInventory,
) -> _PathFilter:
    private_directories = [
        goal_directory,
        *secrets.get_lidloop_directories(),
        *toolchains.get_home_directories(environment),
    ]
    return _PathFilter(contract, origin, inventory.tracked, private_directories)


def _carry_files(
    root: Path,
    destination: Path,
    contract: Contract,
    inventory: FileInventory,
    path_filter: _PathFilter,
    committed_paths: list[str],
) -> IgnoredFiles:
    """Link the ignored and the large files into `destination`, and copy the granted secrets."""
    ignored_paths = [path for path in inventory.ignored if not path_filter.is_private(path)]
    dependencies = _select_dependency_directories(
        root, ignored_paths, [*contract.setup, *contract.done.checks]
    )
    linked_paths, skipped_paths = [*ignored_paths, *inventory.large], {*dependencies, *committed_paths}
    _link_ignored_files(root, destination, linked_paths, skipped_paths, path_filter.accept_path)
    for path in path_filter.granted_paths:
        (destination / path).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError, IsADirectoryError):
            shutil.copy2(root / path, destination / path)
    ignore_rules = b"".join(map(format_exact_rule, [*path_filter.granted_paths, *inventory.large]))
    return IgnoredFiles(dependencies, ignore_rules, path_filter.take_withheld_paths())


def _select_dependency_directories(root: Path, ignored_paths: list[str], commands: list[str]) -> list[str]:
    """Return the ignored directories to mount, which are large and are updated in place by their tools.

    A mount point cannot be deleted, so this excludes directories such as `build` and any that `commands`
    delete.
    """
    deletion_commands = " ".join(re.findall(r"\b(?:rm|rimraf) [^;&|]*", ";".join(commands)))

    def contains_dependencies(path: Path) -> bool:
        if path.name in deletion_commands or not str(path).isprintable():
            return False
        if path.is_symlink() or not path.is_dir():
            return False
        return path.name == "node_modules" or any(
            os.path.lexists(path / name) for name in ENVIRONMENT_MARKERS
        )

    directories = [path for path in ignored_paths if contains_dependencies(root / path)]
    return sorted(directories, key=len)[:MAX_MOUNTED_DIRECTORIES]


def _link_ignored_files(
    root: Path,
    destination: Path,
    paths: list[str],
    skipped_paths: set[str],
    accept_path: Callable[[str], bool],
) -> None:
    """Hard-link `paths` recursively into `destination`.

    Nothing writes to the links: a workspace either has them in a lower overlay layer or copies them.
    """
    created_directories: set[str] = set()
    pending = [(path, (root / path).is_dir(follow_symlinks=False)) for path in paths]
    while pending:
        path, is_directory = pending.pop()
        parent, _, name = path.rpartition("/")
        if name in CACHE_NAMES or name == ".git" or path in skipped_paths:
            continue
        if not (is_directory or accept_path(path)):
            continue
        source, target = f"{root}/{path}", f"{destination}/{path}"
        with suppress(FileNotFoundError, PermissionError, FileExistsError, shutil.SpecialFileError):
            if is_directory:
                with os.scandir(source) as entries:
                    children = [
                        (f"{path}/{entry.name}", entry.is_dir(follow_symlinks=False)) for entry in entries
                    ]
                pending += children
                if not children:
                    Path(target).mkdir(parents=True)
                continue
            if parent not in created_directories:
                (destination / parent).mkdir(parents=True, exist_ok=True)
                created_directories.add(parent)
            _link_file(source, target)


def _link_file(source: str, target: str) -> None:
    file_type = stat.S_IFMT(os.lstat(source).st_mode)
    if file_type == stat.S_IFLNK:
        shutil.copy2(source, target, follow_symlinks=False)
    elif file_type == stat.S_IFREG:
        try:
            os.link(source, target)
        except FileExistsError:
            raise
        except OSError:  # the file is on another file system, or belongs to another user
            shutil.copy2(source, target)
