"""A goal's dependencies: what the user had installed at the start, and how a result differs from that."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from lidloop.utils.text import format_list
from lidloop.workspace.dependencies import manifests
from lidloop.workspace.dependencies.downloader import Downloader
from lidloop.workspace.dependencies.ecosystems.base import Files
from lidloop.workspace.dependencies.manifests import ECOSYSTEMS, PARSE_ERRORS, InstallRoot
from lidloop.workspace.git.repository import Repository, split_null_terminated
from lidloop.workspace.git.snapshot import Snapshot
from lidloop.workspace.layout import Layout
from lidloop.workspace.mirror.mirror import PackageMirror
from lidloop.workspace.state_files import load_state, save_state


class ProjectDependencies:
    """`environment` has the launching shell's proxy and certificate variables."""

    def __init__(
        self,
        goal_directory: Path,
        get_snapshot: Callable[[], Snapshot],
        create_layout: Callable[[str], Layout],
        environment: Mapping[str, str],
    ) -> None:
        self._directory = goal_directory
        self._repository = Repository(goal_directory / "repository")
        self._get_snapshot = get_snapshot
        self._create_layout = create_layout
        self._environment = environment
        self._untrusted_marker = goal_directory / "untrusted-start"
        self._downloader: Downloader | None = None
        self._lock = asyncio.Lock()

    def mark_start_untrusted(self) -> None:
        """Record that the start commit is not the user's working tree, so a session may have written it."""
        self._untrusted_marker.touch()

    async def get_downloader(self) -> Downloader:
        async with self._lock:
            if self._downloader is None:
                snapshot, user_files = self._get_snapshot(), await self._load_user_files()
                self._downloader = Downloader(
                    self._create_layout,
                    self._find_roots(user_files),
                    user_files,
                    PackageMirror(snapshot.origin.repository_root, self._environment),
                    self._directory / "registries",
                    is_start_trusted=not self._untrusted_marker.exists(),
                )
            return self._downloader

    async def list_reinstall_commands(self, commit: str) -> list[str]:
        """Return the commands that install the dependency changes of `commit` in the user's working tree."""
        old, new = await self._read_commit(self._get_snapshot().start_commit), await self._read_commit(commit)
        commands = []
        for root in self._find_roots(new):
            with suppress(*PARSE_ERRORS):
                files = root.select_files(new)
                if root.ecosystem.build_install_command(root.select_files(old), files) is not None:
                    location = f" (in {root.prefix})" if root.prefix else ""
                    commands.append(root.ecosystem.get_user_command(files) + location)
        return commands

    async def list_unproven_changes(self, commit: str) -> list[str]:
        """Describe the dependency changes of `commit` that no workspace installs."""
        start_commit = self._get_snapshot().start_commit
        changes = await self._repository.list_changes(start_commit, commit)
        changed_paths = {change.path for change in changes if manifests.is_dependency_file(change.path)}
        if not changed_paths:
            return []
        old, new = await self._read_commit(start_commit), await self._read_commit(commit)
        notes, removed = [], list[str]()
        for root in (await self.get_downloader()).roots:
            files = root.select_files(new)
            changed_paths -= {root.prefix + path for path in files}
            with suppress(*PARSE_ERRORS):
                removed += root.ecosystem.list_removed_packages(root.select_files(old), files)
        if paths := sorted(path for path in changed_paths if _has_dependency_change(path, old, new)):
            notes.append(f"The checks ran without the dependency changes in {format_list(paths)}")
        if removed:
            notes.append(f"Removed dependencies were not uninstalled for the checks: {format_list(removed)}")
        return notes

    async def close(self) -> None:
        if self._downloader:
            await self._downloader.mirror.close()

    def _find_roots(self, files: Files) -> list[InstallRoot]:
        snapshot = self._get_snapshot()
        return manifests.find_install_roots(files, snapshot.origin.prefix, snapshot.dependency_directories)

    async def _load_user_files(self) -> Files:
        """Read the working tree, which the installed packages match even if the goal starts elsewhere."""
        state_file, snapshot = self._directory / "user-manifests", self._get_snapshot()
        if (files := load_state(state_file, dict[str, bytes])) is None:
            root = Path(snapshot.origin.repository_root)
            paths = await self._list_dependency_files(snapshot.start_commit)
            files = await asyncio.to_thread(
                manifests.read_files, paths, lambda path: manifests.read_host_file(root / path)
            )
            if files:
                save_state(state_file, files)
        return files

    async def _list_dependency_files(self, commit: str) -> list[str]:
        listing = await self._repository.run_git("ls-tree", "-r", "-z", "--name-only", commit)
        return list(filter(manifests.is_dependency_file, split_null_terminated(listing.stdout)))

    async def _read_commit(self, commit: str) -> Files:
        entries = await self._repository.list_entries(commit)
        paths = list(filter(manifests.is_dependency_file, entries))
        batches = self._repository.read_blob_batches([entries[path].blob for path in paths])
        return dict(zip(paths, [blob async for batch in batches for blob in batch], strict=True))


def _has_dependency_change(path: str, old: Files, new: Files) -> bool:
    name = path.rpartition("/")[2]
    versions = [{name: files[path]} if path in files else {} for files in (old, new)]
    for ecosystem in ECOSYSTEMS:
        if ecosystem.installs_ahead and ecosystem.is_dependency_file(path):
            with suppress(*PARSE_ERRORS):
                return ecosystem.build_install_command(*versions) is not None
    return False
