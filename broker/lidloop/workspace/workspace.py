"""A session's private checkout of the project, and the sandbox in which its commands run."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from lidloop.contract.types import Action, PermissionCheck, deny_all
from lidloop.errors import LidloopError
from lidloop.host.subprocesses import delete_tree
from lidloop.sandbox import toolchains
from lidloop.sandbox.command import BackgroundJob, CapturedOutput, CommandResult
from lidloop.sandbox.filesystem import SandboxFilesystem
from lidloop.sandbox.policy import Mount, SandboxPolicy
from lidloop.sandbox.proxy import NetworkProxy
from lidloop.sandbox.proxy_selection import ProxySelector
from lidloop.sandbox.sandbox import Sandbox
from lidloop.sandbox.secrets import SecretFilter
from lidloop.workspace.check_outputs import CheckOutputs
from lidloop.workspace.dependencies.downloader import Downloader
from lidloop.workspace.dependencies.installer import DependencyInstaller, add_notes
from lidloop.workspace.git.fast_import import SUBMODULE_MODE
from lidloop.workspace.git.repository import ABSENT_MODE, NULL_BLOB, Change, Repository
from lidloop.workspace.git.workspace_repositories import WorkspaceRepositories
from lidloop.workspace.layout import Layout
from lidloop.workspace.native_extensions import list_rebuild_commands
from lidloop.workspace.setup import SetupRunner
from lidloop.workspace.staging import StagingArea
from lidloop.workspace.state_files import load_state, save_state
from lidloop_resources import render_prompt

DEFAULT_MAX_CHARACTERS = 30_000
DEPENDENCY_DIRECTORY_NAMES = frozenset({".venv", "node_modules"})


class Workspace:
    """Runs a session's commands, and commits its changes to the goal's private repository."""

    def __init__(
        self,
        layout: Layout,
        check_permission: PermissionCheck,
        get_result_commit: Callable[[], str],
        downloader: Downloader,
    ) -> None:
        self.root = str(layout.sandbox_project_directory)  # the project directory, as commands see it
        self.proxy = NetworkProxy(layout.contract.permissions.network, check_permission)
        self._layout = layout
        self._contract = layout.contract
        self._get_result_commit = get_result_commit
        self._repository = Repository(layout.goal_directory / "repository")
        self._git_repositories = WorkspaceRepositories(layout.goal_directory, layout.snapshot)
        self._head_file = layout.directory / "head"
        self._sandbox = Sandbox(
            layout.directory,
            layout.build_policy,
            layout.build_environment(),
            self.proxy,
            self._contract.permissions.sandbox,
        )
        self._staging = StagingArea(layout, self._sandbox)
        self._installer = DependencyInstaller(layout, self._sandbox, self._staging, downloader)
        self._setup = SetupRunner(layout, self._sandbox, self._staging, self._installer)
        self._commit_lock = asyncio.Lock()
        self._proxy_selector = ProxySelector(
            layout.contract.permissions.network, self._installer.build_restore_command()
        )
        self._provided_file = layout.directory / "provided"
        self._is_clean = False
        self._rebuild_commands: list[str] = []
        self.withheld_files = layout.withheld_files

    async def create(self, commit: str, *, clean: bool = False) -> None:
        """Check out `commit`, unless the workspace exists. The head file, written last, marks it complete.

        A `clean` checkout is for checks, and has no stale build products.
        """
        self._is_clean = self._installer.keeps_lock_files = clean
        layout = self._layout
        if self._head_file.exists():
            return
        await delete_tree(layout.directory)
        await layout.create_directories()
        changes = await self._repository.list_changes(layout.snapshot.start_commit, commit) if clean else []
        if clean:
            await asyncio.to_thread(layout.remove_build_products, changes)
        self._git_repositories.write_global_config(layout.directory / "home")
        index = layout.directory / "staging/index"
        await self._repository.run_git(
            "read-tree", "--reset", "-u", commit, work_tree=layout.tree, index=index
        )
        await self._git_repositories.create_git_directories(
            commit, layout.tree, index, layout.sandbox_git_directory
        )
        if changes:
            self._rebuild_commands = await asyncio.to_thread(list_rebuild_commands, layout, changes)
        (layout.directory / "io").mkdir()
        shutil.copy2(index, layout.directory / "io/index")
        save_state(self._head_file, commit)

    async def run_command(
        self, command: str, timeout: float, max_characters: int = DEFAULT_MAX_CHARACTERS
    ) -> CommandResult:
        """Run `command` in the sandbox. Cancellation kills it."""
        await self.provide_granted_files()
        notes = await self._installer.prepare_command(command)
        run = partial(self._run_with_proxy_selection, command, timeout, max_characters)
        return add_notes(await self._installer.run_with_downloads(run, may_repeat=self._is_clean), notes)

    async def _run_with_proxy_selection(
        self, command: str, timeout: float, max_characters: int
    ) -> CommandResult:
        result = await self._sandbox.run(
            self._proxy_selector.prepare_command(command), timeout, max_characters
        )
        if not (self._contract.permissions.sandbox and self._proxy_selector.record_result(command, result)):
            return result
        if self._is_clean:  # unlike a session's command, a check may run twice
            return await self._sandbox.run(command, timeout, max_characters)
        return replace(result, notes=[*result.notes, render_prompt("workspace.proxy_needed")])

    async def request_withheld_file(self, file: Path) -> str | None:
        """Provide the withheld `file` and return None if the user has granted it, or return a request id."""
        if not (request_id := self.proxy.check_permission(Action("secret", str(file)))):
            self.withheld_files.grant_file(file)
            await self.provide_granted_files()
        return request_id

    async def provide_granted_files(self) -> None:
        """Write each withheld file that has been granted since the snapshot, once."""
        if not (granted_paths := self.withheld_files.list_granted_paths()):
            return
        provided_paths = load_state(self._provided_file, list[str]) or []
        if new_paths := [path for path in granted_paths if path not in provided_paths]:
            filesystem = await self._sandbox.get_filesystem()
            for path in new_paths:
                # The user may have deleted the file, or a session may have replaced its directory.
                with suppress(OSError):
                    content = (self._layout.repository_root / path).read_bytes()
                    filesystem.write_file(f"{self._layout.sandbox_repository_root}/{path}", content)
            save_state(self._provided_file, granted_paths)

    async def capture_output(
        self, command: str, timeout: float, max_bytes: int, readable_path: str | None = None
    ) -> CapturedOutput:
        """Return the exact output of `command`. With `readable_path`, a separate sandbox shows only that."""
        if readable_path is None:
            return await self._sandbox.capture(command, timeout, max_bytes)
        host_paths, path = self._layout.host_paths, Path(readable_path)
        hidden_paths = [*host_paths.hidden, self._layout.goal_directory, self._layout.repository_root]
        spellings = {path, path.resolve()} - {Path("/")}
        visible_paths = [
            spelling for spelling in spellings if not toolchains.is_hidden(spelling, hidden_paths)
        ]
        mount_paths = toolchains.filter_outermost_paths([*host_paths.readable, *visible_paths])
        mounts = [Mount(mount_path, mount_path) for mount_path in mount_paths]
        directory = Path(tempfile.mkdtemp(dir=self._layout.directory))
        sandbox = Sandbox(
            directory,
            lambda: SandboxPolicy(Path("/"), mounts, hidden_paths),
            {"PATH": self._layout.build_environment()["PATH"], "LANG": "C.UTF-8"},
            NetworkProxy([], deny_all),
            self._contract.permissions.sandbox,
        )
        try:
            return await sandbox.capture(command, timeout, max_bytes)
        finally:
            await sandbox.close()
            await delete_tree(directory)

    async def start_job(self, command: str, max_characters: int = DEFAULT_MAX_CHARACTERS) -> BackgroundJob:
        await self.provide_granted_files()
        await self._installer.prepare_command(command)
        job = await self._sandbox.start(self._proxy_selector.prepare_command(command), max_characters)
        job.text_output.start_saving()
        return job

    def find_output_file(self, result: CommandResult) -> Path | None:
        """Return the host's path of the whole output of `result`, if it was saved."""
        file = self._layout.directory / "io/output" / Path(result.output_file or "none").name
        return file if file.is_file() else None

    def share_file(self, file: Path) -> str:
        """Give commands read access to a copy of `file`, and return the path at which they see it."""
        directory = self._layout.directory / "io/shared"
        directory.mkdir(exist_ok=True)
        if not (directory / file.name).exists():
            file.copy_into(directory)
        return f"{self._sandbox.io_mount_path}/shared/{file.name}"

    async def get_filesystem(self) -> SandboxFilesystem:
        """Return direct access to the paths that `is_readable` or `is_writable` accepts."""
        return await self._sandbox.get_filesystem()

    def is_readable(self, path: str) -> bool:
        """Return whether commands can read the absolute `path` without a grant."""
        return self._policy.is_readable(Path(os.path.normpath(path)))

    def is_writable(self, path: str) -> bool:
        mount = self._policy.find_enclosing_mount(Path(path))
        return bool(mount and mount.writable) and self.is_readable(path)

    async def run_setup(self, is_first_run: bool = False) -> list[tuple[str, CommandResult]]:
        """Install changed dependencies, or run the contract's `setup` if it has not run with them.

        With `is_first_run`, it may connect to any public host. Later workspaces inherit those hosts and the
        installed files, so no session may have used this workspace.
        """
        await self.provide_granted_files()
        if is_first_run:
            self._installer.start_recording()
        results = [*await self._installer.install_changes(), *await self._setup.run_if_needed(is_first_run)]
        while (
            self._rebuild_commands
        ):  # after a failure the extension is absent, and a check may still build it
            await self.run_command(self._rebuild_commands.pop(), self._contract.done.timeout)
        return results

    async def commit_changes(self, message: str) -> str:
        """Commit all files that are neither ignored nor secret. Return the head if nothing changed."""
        async with self._commit_lock:
            return await self._commit_unlocked(message)

    async def merge_latest_result(self) -> list[str]:
        """Commit, merge the latest result into the workspace, and return the conflicting paths."""
        async with self._commit_lock:
            head, result = await self._commit_unlocked("Work in progress"), self._get_result_commit()
            base = await self._repository.find_merge_base(head, result)
            if base == result:
                return []
            merged, conflicts = result, list[str]()
            if base != head:
                tree, conflicts = await self._repository.merge_commits(head, result)
                merged = await self._repository.create_commit(tree, [head, result], "Merge the latest result")
            await self._staging.switch_commit(
                head, merged, await self._git_repositories.get_head_commits(merged)
            )
            save_state(self._head_file, merged)
            self._setup.invalidate_timestamps()
            return self._layout.snapshot.origin.format_paths(conflicts)

    async def list_modified_paths(self, commit: str) -> list[str]:
        """Return the files of `commit` that are modified or deleted here and that no check rewrites."""
        rewritten_paths = set(CheckOutputs.load(self._layout.goal_directory).list_paths())
        paths = await self._staging.list_modified_paths(commit)
        return self._layout.snapshot.origin.format_paths(
            path for path in paths if path not in rewritten_paths
        )

    async def find_check_outputs(self, checks_passed: bool) -> CheckOutputs:
        """Return what the checks have written in this workspace, which no session may have used.

        Tracked files count only if `checks_passed`, because a failing formatter's changes are the fix.
        """
        head = load_state(self._head_file, str)
        assert head
        outputs = await self._staging.find_check_outputs(head, include_tracked=checks_passed)
        additions = [
            Change(os.fsdecode(path).rstrip("/"), ABSENT_MODE, "", NULL_BLOB, "")
            for path in outputs.created_paths
        ]
        allowed_paths = {os.fsencode(change.path) for change in await self._filter_allowed_changes(additions)}
        created_paths = frozenset(
            path for path in outputs.created_paths if path.rstrip(b"/") in allowed_paths
        )
        return CheckOutputs(created_paths, outputs.rewritten_blobs)

    async def close(self) -> None:
        await self._sandbox.close()

    @cached_property
    def _policy(self) -> SandboxPolicy:
        return self._sandbox.get_policy()

    async def _commit_unlocked(self, message: str) -> str:
        head = load_state(self._head_file, str)
        assert head
        try:
            tree = await self._import_tree(head, reset_index=False)
        except LidloopError:
            tree = await self._import_tree(head, reset_index=True)
        if tree is None:
            return head
        commit = await self._repository.create_commit(tree, [head], message)
        save_state(self._head_file, commit)
        return commit

    async def _omit_check_outputs(self, changes: list[Change]) -> list[Change]:
        """Return `changes` without the checks' outputs, except those that the session has staged."""
        outputs = CheckOutputs.load(self._layout.goal_directory)
        if omitted_paths := {change.path for change in changes if outputs.contains_change(change)}:
            start_commit = self._layout.snapshot.start_commit
            omitted_paths.difference_update(await self._staging.list_session_staged_paths(start_commit))
        return [change for change in changes if change.path not in omitted_paths]

    async def _import_tree(self, head: str, reset_index: bool) -> str | None:
        """Import the workspace's tree without the changes that a result may not have. None if unchanged."""
        staged = await self._staging.stage_changes(head, reset_index)
        if staged is None:
            return None
        await self._repository.import_pack(*staged)
        tree = f"{staged[0]}^{{tree}}"
        changes = await self._repository.list_changes(head, tree)
        allowed_changes = await self._omit_check_outputs(await self._filter_allowed_changes(changes))
        if not allowed_changes:
            return None
        return (
            tree
            if allowed_changes == changes
            else await self._repository.create_edited_tree(head, allowed_changes)
        )

    async def _filter_allowed_changes(self, changes: list[Change]) -> list[Change]:
        """Return those of `changes` that a result may have."""
        snapshot = self._layout.snapshot
        secrets = SecretFilter(self._contract, self._layout.repository_root, snapshot.origin.prefix)

        def is_allowed(change: Change) -> bool:
            # Dependency directories come first on the checks' PATH, so a session may not add programs there.
            # A file that the user ignores is never committed, even if a session edits .gitignore.
            if change.old_mode == ABSENT_MODE and (
                not DEPENDENCY_DIRECTORY_NAMES.isdisjoint(change.path.split("/"))
                or self._layout.is_provided_by_host(change.path)
            ):
                return False
            is_in_project = change.path.startswith(snapshot.origin.prefix) and change.mode != SUBMODULE_MODE
            return is_in_project and (not secrets.is_withheld(change.path) or is_fixture(change))

        def is_fixture(change: Change) -> bool:
            # A new fixture may not replace a withheld file of the user's.
            return secrets.is_fixture(change.path) and (
                change.old_mode != ABSENT_MODE
                or not os.path.lexists(self._layout.repository_root / change.path)
            )

        return await asyncio.to_thread(list, filter(is_allowed, changes))
