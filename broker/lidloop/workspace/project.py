"""A goal's view of the user's project: the snapshot, the workspaces and the result. Its state is on disk."""

import asyncio
import hashlib
import os
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from lidloop.contract.types import Contract, PermissionCheck
from lidloop.errors import ErrorCode, LidloopError
from lidloop.host.subprocesses import delete_tree
from lidloop.protocol.preflight import SuggestedGrant
from lidloop.sandbox.environment import filter_permitted_variables
from lidloop.utils.tasks import BackgroundTasks
from lidloop.workspace.check_outputs import CheckOutputs
from lidloop.workspace.dependencies.service import ProjectDependencies
from lidloop.workspace.diagnosis import FailureDiagnosis
from lidloop.workspace.fingerprint import hash_untracked_files
from lidloop.workspace.git.apply import ResultApplier
from lidloop.workspace.git.followup_base import FollowupBase, load_followup_base
from lidloop.workspace.git.journal import Recovery
from lidloop.workspace.git.publish import BranchPublisher, Publication
from lidloop.workspace.git.repository import Repository, split_null_terminated
from lidloop.workspace.git.snapshot import Snapshot, take_snapshot
from lidloop.workspace.git.snapshot_source import GoalFiles, SnapshotSource
from lidloop.workspace.git.user_git import GitSettings, UserGit, filter_git_variables
from lidloop.workspace.git.working_tree import FileVersion, WorkingTree
from lidloop.workspace.layout import Layout
from lidloop.workspace.revisions import RevisionStore
from lidloop.workspace.setup import HOSTS_FILE_NAME, INHERITED_HOSTS_FILE_NAME
from lidloop.workspace.state_files import load_state, save_state
from lidloop.workspace.withheld_files import WithheldFiles
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

# `merge_commits` labels markers with a commit id, so examples of markers in the project do not match.
CONFLICT_MARKER = "^(<{7}|>{7}) [0-9a-f]{40}(:|\r?$)"
DELETION_DELAY_SECONDS = 1
UNFINISHED_PREFIX = "Unfinished: "


class Result(NamedTuple):
    """A commit of the goal's work, and the paths in which it differs from the snapshot."""

    commit: str
    changed_paths: list[str]


class Project:
    """Manages a goal's files in its private `goal_directory`.

    Paths in parameters and return values are relative to the contract's project directory.
    """

    def __init__(self, goal_directory: Path, contract: Contract, environment: Mapping[str, str]) -> None:
        self.directory = goal_directory.resolve()
        self._contract = contract
        self._environment = filter_permitted_variables(contract, environment)
        self.repository = Repository(self.directory / "repository")
        self._snapshot_file = self.directory / "snapshot"
        self._result_file = self.directory / "result"
        self._cached_snapshot: Snapshot | None = None
        self._workspaces: dict[str, Workspace] = {}
        self._workspace_locks: dict[str, asyncio.Lock] = {}
        self._deletion_tasks = BackgroundTasks()
        self._snapshot_lock = asyncio.Lock()
        self._result_lock = asyncio.Lock()
        self.dependencies = self._create_dependencies(environment)

    def reset_environment(self, environment: Mapping[str, str]) -> None:
        """Use `environment` for the workspaces that are opened from now on. Call `close` first."""
        self._environment = filter_permitted_variables(self._contract, environment)
        self._workspaces.clear()
        self.dependencies = self._create_dependencies(environment)

    def set_contract(self, contract: Contract) -> None:
        """Use the amended `contract` from the next `reset_environment` on."""
        self._contract = contract

    async def take_snapshot(
        self,
        shell_environment: Mapping[str, str] | None = None,
        source: SnapshotSource | None = None,
        git_settings: GitSettings | None = None,
    ) -> str:
        """Take the snapshot unless there is one, and return the start commit.

        `shell_environment` is that of the launching shell, which configures the user's git. For a goal that
        starts later, `git_settings` were read in that shell. `source` replaces the working tree.
        """
        async with self._snapshot_lock:
            if not self._snapshot_file.exists():
                self.directory.mkdir(0o700, parents=True, exist_ok=True)
                environment = self._environment | filter_git_variables(shell_environment or {})
                environment |= git_settings.variables if git_settings else {}
                snapshot = await take_snapshot(self.directory, self._contract, environment, source)
                if source:
                    self.dependencies.mark_start_untrusted()
                    if source.setup_hosts is not None:
                        save_state(self.directory / INHERITED_HOSTS_FILE_NAME, source.setup_hosts)
                git_settings = git_settings or snapshot.git_settings
                save_state(self._snapshot_file, replace(snapshot, git_settings=git_settings))
        return self.start_commit

    def get_start_source(self) -> SnapshotSource:
        """Return the source from which another `Project` takes the same snapshot."""
        uncommitted_paths = split_null_terminated(self.snapshot.uncommitted_paths)
        files = GoalFiles(self.repository, self.start_commit, uncommitted_paths)
        inherited_hosts = load_state(self.directory / INHERITED_HOSTS_FILE_NAME, list[str])
        return SnapshotSource(self.snapshot.origin.head, files, inherited_hosts)

    def list_setup_hosts(self) -> list[str]:
        """Return the hosts that `setup` may reach after its first run."""
        return load_state(self.directory / HOSTS_FILE_NAME, list[str]) or []

    async def get_result_source(self, branch: str | None) -> SnapshotSource:
        """Return the source of a goal that continues from the result, with a branch on top of `branch`.

        If the user has changed the published `branch`, its files replace those of the result.
        """
        ref = self.snapshot.origin.head
        if branch:
            ref, is_changed = await self.publisher.find_tip(branch)
            if is_changed:
                return SnapshotSource(ref, setup_hosts=self.list_setup_hosts())
        uncommitted_paths = split_null_terminated(self.snapshot.uncommitted_paths)
        files = GoalFiles(self.repository, self.result_commit, uncommitted_paths)
        return SnapshotSource(ref, files, self.list_setup_hosts())

    async def compute_fingerprint(self) -> str:
        """Return a digest of the snapshot's files, the installed dependencies and the commands' variables."""
        origin = self.snapshot.origin
        tree = await self.repository.run_git_text("rev-parse", f"{self.start_commit}^{{tree}}")
        host_paths = [*self._environment.get("PATH", "").split(":"), *self._contract.permissions.read]
        untracked_digest = await asyncio.to_thread(
            hash_untracked_files,
            self.directory / "carried",
            [Path(origin.repository_root, path) for path in self.snapshot.dependency_directories],
            map(Path, host_paths),
        )
        inputs = (origin, tree, untracked_digest, sorted(self._environment.items()))
        return hashlib.sha256(ascii(inputs).encode()).hexdigest()

    async def reset_setup(self) -> None:
        """Discard what the first run of `setup` left, so that the next one is a first run again."""
        (self.directory / HOSTS_FILE_NAME).unlink(missing_ok=True)
        await delete_tree(self.directory / "installed")

    @property
    def git_settings(self) -> GitSettings | None:
        return self.snapshot.git_settings

    async def upgrade_snapshot(self, shell_environment: Mapping[str, str]) -> None:
        """Add the git settings of the resuming shell to a format 1 snapshot, which has none."""
        root = Path(self.snapshot.origin.repository_root)
        if self.snapshot.git_settings is None and shell_environment and root.is_dir():
            git = UserGit(root, self._environment | filter_git_variables(shell_environment))
            self._cached_snapshot = replace(self.snapshot, git_settings=await git.read_settings())
            save_state(self._snapshot_file, self._cached_snapshot)

    @property
    def revisions(self) -> RevisionStore:
        return RevisionStore(self.repository, self.snapshot.origin)

    def reload_snapshot(self) -> None:
        """Read the snapshot again, after a follow-up has replaced it."""
        self._cached_snapshot = None

    @property
    def followup_base(self) -> FollowupBase | None:
        return load_followup_base(self.directory)

    @property
    def start_commit(self) -> str:
        return self.snapshot.start_commit

    @property
    def result_commit(self) -> str:
        return load_state(self._result_file, str) or self.start_commit

    @property
    def applied_commit(self) -> str | None:
        """The result that was applied last and has not been undone."""
        return self._applier.get_applied_commit()

    @property
    def withheld_paths(self) -> list[str]:
        """Secret or denied files that no workspace has, up to `MAX_WITHHELD_PATHS`."""
        return self.snapshot.withheld_paths

    def set_check_outputs(self, outputs: CheckOutputs) -> None:
        """Omit `outputs` from the commits of every workspace, unless its session stages them."""
        outputs.save(self.directory)

    def list_check_output_paths(self) -> list[str]:
        return self.snapshot.origin.format_paths(CheckOutputs.load(self.directory).list_paths())

    def grant_withheld_file(self, file: str) -> None:
        """Give every workspace the withheld file at the absolute path `file`, before its next command."""
        WithheldFiles(self.directory, self._contract, self.snapshot).grant_file(Path(file))

    def find_missing_grants(
        self, command: str, output: str, shell_environment: Mapping[str, str]
    ) -> list[SuggestedGrant]:
        """Return what the sandbox denied to the failed `command`. Empty if it failed for another reason."""
        layout = self._create_layout("diagnosis")
        return FailureDiagnosis(layout, shell_environment).find_missing_grants(command, output)

    async def open_workspace(
        self, name: str, check_permission: PermissionCheck, commit: str | None = None, *, clean: bool = False
    ) -> Workspace:
        """Return the workspace `name` with its work, or create it at `commit`, by default the result.

        A `clean` workspace is for checks, and has no stale build products.
        """
        async with self._workspace_locks.setdefault(name, asyncio.Lock()):
            if name not in self._workspaces:
                layout = self._create_layout(_encode_directory_name(name))
                downloader = await self.dependencies.get_downloader()
                workspace = Workspace(layout, check_permission, lambda: self.result_commit, downloader)
                await workspace.create(commit or self.result_commit, clean=clean)
                self._workspaces[name] = workspace
            self._workspaces[name].proxy.check_permission = check_permission
            return self._workspaces[name]

    async def discard_workspace(self, name: str) -> None:
        async with self._workspace_locks.setdefault(name, asyncio.Lock()):
            if workspace := self._workspaces.pop(name, None):
                await workspace.close()
            directory = self.directory / "copies" / _encode_directory_name(name)
            if directory.exists():
                self._deletion_tasks.start(_delete_later(self._move_to_trash(directory)))

    async def get_result(self, commit: str | None = None) -> Result:
        commit = commit or self.result_commit
        return Result(commit, await self.list_changed_paths(self.start_commit, commit))

    async def list_changed_paths(self, old: str, new: str) -> list[str]:
        changes = await self.repository.list_changes(old, new)
        return self.snapshot.origin.format_paths(change.path for change in changes)

    async def find_modified_paths(self, paths: list[str]) -> list[str]:
        """Return those of `paths` that differ between the snapshot and the user's working tree."""
        origin, entries = self.snapshot.origin, await self.repository.list_entries(self.start_commit)
        working_tree = WorkingTree(Path(origin.repository_root))

        def is_modified(path: str) -> bool:
            entry = entries.get(origin.prefix + path)
            version = FileVersion(entry.mode, entry.blob) if entry else None
            return not working_tree.has_version(origin.prefix + path, version)

        return await asyncio.to_thread(lambda: list(filter(is_modified, paths)))

    async def get_diff(
        self, old: str, new: str, paths: list[str] | None = None, max_bytes: int | None = None
    ) -> str:
        """Return the first `max_bytes` of the diff, followed by an omission marker if it is longer."""
        if paths == []:
            return ""
        pathspecs = [self.snapshot.origin.prefix + path for path in paths or []]
        with tempfile.NamedTemporaryFile(dir=self.directory) as file:
            await self._write_diff(Path(file.name), "-p", old, new, "--", *pathspecs)
            text = (await asyncio.to_thread(file.read, max_bytes or -1)).decode(errors="replace")
            omitted_bytes = Path(file.name).stat().st_size - file.tell()
        return f"{text}\n{render_prompt('workspace.cut', count=omitted_bytes)}" if omitted_bytes else text

    async def write_patch(self, old: str, new: str, file: Path, *, binary: bool = True) -> None:
        """Atomically replace `file` with the diff. With `binary`, it is exact enough for `git apply`."""
        temporary_file = self.directory / f"patch-{os.urandom(8).hex()}"
        try:
            await self._write_diff(temporary_file, "--binary" if binary else "-p", old, new)
            temporary_file.replace(file)
        finally:
            temporary_file.unlink(missing_ok=True)

    async def merge_commit(self, commit: str, message: str) -> list[str]:
        """Merge `commit` into the result, or return the paths that conflict or contain conflict markers."""
        async with self._result_lock:
            repository, result_commit = self.repository, self.result_commit
            if await repository.find_merge_base(commit, result_commit) == commit:
                return []
            tree, conflicts = await repository.merge_commits(result_commit, commit)
            if not conflicts:
                marked_changes = await repository.list_changes(result_commit, tree, f"-G{CONFLICT_MARKER}")
                conflicts = [change.path for change in marked_changes]
                if conflicts:  # the task may have removed the markers of a rebase
                    remaining = await repository.list_changes(self.start_commit, tree, f"-G{CONFLICT_MARKER}")
                    conflicts = [change.path for change in remaining if change.path in conflicts]
            if not conflicts:
                save_state(
                    self._result_file, await repository.create_commit(tree, [result_commit, commit], message)
                )
            return self.snapshot.origin.format_paths(conflicts)

    async def adopt_commit(self, commit: str, message: str | None = None) -> None:
        """Replace the result with the files of `commit`, as one commit after the snapshot or the last review.

        Without `message` it has that of `commit`, and a result with the same files stays as it is.
        """
        async with self._result_lock:
            repository, base = self.repository, self.followup_base
            parent = base.parent_commit if base else self.start_commit
            if not await repository.list_changes(self.result_commit, commit) and (
                message is None or message.strip() == await self._read_message(self.result_commit)
            ):
                return
            if await repository.list_changes(parent, commit):
                message = message or await self._read_message(commit)
                parent = await repository.create_commit(f"{commit}^{{tree}}", [parent], message)
            save_state(self._result_file, parent)

    async def is_unfinished(self, commit: str) -> bool:
        """Return whether `commit` only saves the work of a session that was paused or stopped."""
        return (await self._read_message(commit)).startswith(UNFINISHED_PREFIX)

    async def list_session_paths(self, commit: str) -> list[str]:
        """Return the changed paths of `commit`, without those that are as the last follow-up found them."""
        paths = await self.list_changed_paths(self.start_commit, commit)
        if base := self.followup_base:
            new_paths = set(await self.list_changed_paths(base.reviewed_commit, commit))
            return [path for path in paths if path in new_paths]
        return paths

    async def list_marked_paths(self, commit: str) -> list[str]:
        """Return the paths to which `commit` has added conflict markers."""
        changes = await self.repository.list_changes(self.start_commit, commit, f"-G{CONFLICT_MARKER}")
        return self.snapshot.origin.format_paths(change.path for change in changes)

    async def list_unresolved_paths(self, commit: str) -> list[str]:
        """Return the paths in which `commit` still has the conflict markers of a rebase."""
        base = self.followup_base
        return await self.list_marked_paths(commit) if base and base.conflicting_paths else []

    async def find_merge_base(self, commit: str) -> str:
        return await self.repository.find_merge_base(commit, self.result_commit)

    async def revert_paths(self, commit: str, paths: list[str], source_commit: str | None = None) -> str:
        """Return a child of `commit` that has `paths` as in `source_commit`, by default the snapshot."""
        requested_paths, origin = set(paths), self.snapshot.origin
        changes = await self.repository.list_changes(commit, source_commit or self.start_commit)
        selected = (change for change in changes if origin.format_paths([change.path])[0] in requested_paths)
        tree = await self.repository.create_edited_tree(commit, selected)
        return await self.repository.create_commit(tree, [commit], "Restore the original files")

    async def publish_branch(
        self,
        branch: str,
        preferred_branch: str | None = None,
        signing_environment: Mapping[str, str] | None = None,
    ) -> Publication | None:
        """Publish the result to the user's repository. Return None if the project has no repository."""
        if not self.snapshot.origin.git_directory:
            return None
        async with self._result_lock:
            return await self.publisher.publish_result(
                self.result_commit, branch, preferred_branch, signing_environment
            )

    async def apply_result(self) -> list[str]:
        """Apply the result to the user's working tree, and return the paths that changed."""
        paths = await self._run_to_completion(lambda: self._applier.apply_result(self.result_commit))
        return self.snapshot.origin.format_paths(paths)

    async def undo_apply(self) -> list[str]:
        """Remove the applied results from the user's working tree, and return the paths that changed."""
        return self.snapshot.origin.format_paths(await self._run_to_completion(self._applier.undo_apply))

    async def recover_apply(self) -> Recovery | None:
        """Complete or revert an interrupted apply or undo. Return None if there is none."""
        return await self._run_to_completion(self._applier.recover_transaction)

    def list_backup_directories(self) -> list[Path]:
        """Return the directories with the user's files that `recover_apply` could not restore."""
        return self._applier.journal.list_backup_directories()

    async def list_undelivered_paths(self, branch: str | None) -> list[str]:
        """Return the changed paths that neither the published `branch` nor the working tree has."""
        async with self._result_lock:
            changes = await self.repository.list_changes(self.start_commit, self.result_commit)
            paths = [change.path for change in changes]
            if paths and branch:
                paths = await self.publisher.list_unpublished_paths(paths, branch)
            if paths:
                paths = await self._applier.list_missing_paths(self.result_commit, dict.fromkeys(paths))
            return self.snapshot.origin.format_paths(paths)

    async def close(self) -> None:
        """End the processes of every workspace."""
        await asyncio.gather(*(workspace.close() for workspace in self._workspaces.values()))
        await self.dependencies.close()

    async def delete_workspaces(self) -> None:
        """Delete the workspaces and the files that they are created from. The result is kept."""
        await self._close_workspaces()
        for name in ("copies", "carried", "installing", "installed", "trial", "repository/history"):
            if (self.directory / name).exists():
                self._move_to_trash(self.directory / name)
        await delete_tree(self.directory / "trash")

    async def delete_all_data(self) -> None:
        await self._close_workspaces()
        self._cached_snapshot = None
        await delete_tree(self.directory)

    def _create_layout(self, name: str) -> Layout:
        return Layout(self.directory, name, self._contract, self._environment, self.snapshot)

    def _create_dependencies(self, environment: Mapping[str, str]) -> ProjectDependencies:
        return ProjectDependencies(self.directory, lambda: self.snapshot, self._create_layout, environment)

    async def _run_to_completion[T](self, operation: Callable[[], Awaitable[T]]) -> T:
        """Run `operation` under the result lock, and let it finish even if the caller is cancelled."""

        async def run_locked() -> T:
            async with self._result_lock:
                return await operation()

        return await asyncio.shield(run_locked())

    async def _read_message(self, commit: str) -> str:
        return await self.repository.run_git_text("log", "-1", "--format=%B", commit)

    async def _write_diff(self, file: Path, *arguments: str) -> None:
        relative_option = f"--relative={self.snapshot.origin.prefix}"
        await self.repository.run_git("diff-tree", "-M", relative_option, f"--output={file}", *arguments)

    async def _close_workspaces(self) -> None:
        await self.close()
        self._workspaces.clear()
        self._deletion_tasks.cancel()
        await self._deletion_tasks.wait()

    def _move_to_trash(self, directory: Path) -> Path:
        """Rename `directory` before its deletion, so that a partly deleted one is never used."""
        (self.directory / "trash").mkdir(exist_ok=True)
        return directory.rename(self.directory / "trash" / os.urandom(8).hex())

    @property
    def _applier(self) -> ResultApplier:
        return ResultApplier(self.repository, self.snapshot)

    @property
    def publisher(self) -> BranchPublisher:
        return BranchPublisher(self.repository, self.snapshot, self._environment)

    @property
    def snapshot(self) -> Snapshot:
        self._cached_snapshot = self._cached_snapshot or load_state(self._snapshot_file, Snapshot)
        if self._cached_snapshot is None:
            raise LidloopError(
                f"The goal has no result, because its snapshot {self._snapshot_file} is missing.",
                code=ErrorCode.NOT_FOUND,
                remedy="Start a new goal.",
            )
        return self._cached_snapshot


async def _delete_later(directory: Path) -> None:
    """Delete `directory` after a delay. That can take seconds, and the work that follows is more urgent."""
    await asyncio.sleep(DELETION_DELAY_SECONDS)
    await delete_tree(directory)


def _encode_directory_name(name: str) -> str:
    return quote(name, safe="").replace(".", "%2E")
