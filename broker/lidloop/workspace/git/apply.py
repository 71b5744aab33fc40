"""Applies a result to the user's working tree and undoes that, merging with the user's own edits."""

import asyncio
import errno
import os
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lidloop.errors import ErrorCode, LidloopError
from lidloop.utils.text import format_list
from lidloop.workspace.git.fast_import import EXECUTABLE_MODE, SYMLINK_MODE, get_file_mode
from lidloop.workspace.git.journal import (
    ApplyState,
    ConcurrentEditError,
    FileUpdate,
    Journal,
    Recovery,
    Transaction,
    encode_directories,
)
from lidloop.workspace.git.repository import ABSENT_MODE, EMPTY_TREE, Change, Repository
from lidloop.workspace.git.snapshot import Snapshot
from lidloop.workspace.git.working_tree import FileVersion, WorkingTree, list_ancestors
from lidloop.workspace.state_files import load_state

MAX_LISTED_CONFLICTS = 10


class _Merge(NamedTuple):
    """The outcome of merging changes into the user's files, none of which has been written yet."""

    changes: list[Change]  # from the user's files to the merged files
    conflicts: list[str]
    rename_sources: dict[str, str]  # by destination
    permissions: dict[str, int]  # of the user's regular files


class ResultApplier:
    """Applies and undoes a goal's results. Each operation changes either all of its files or none."""

    def __init__(self, repository: Repository, snapshot: Snapshot) -> None:
        self._repository = repository
        self._snapshot = snapshot
        self._working_tree = WorkingTree(Path(snapshot.origin.repository_root))
        self.journal = Journal(repository, self._working_tree, snapshot.origin.prefix)

    def get_applied_commit(self) -> str | None:
        """Return the result that was applied last and has not been undone."""
        state = self.journal.load_state()
        return state.applied_commit if state else self._get_unrecorded_commit()

    async def apply_result(self, result_commit: str) -> list[str]:
        """Merge `result_commit` into the working tree, and return the paths that changed."""
        await self.recover_transaction()
        with self._translate_errors("Nothing was applied"):
            merge = await self._merge_changes([await self._list_unapplied_changes(result_commit)])
            if merge.conflicts:
                raise LidloopError(
                    f"Nothing was applied: the result conflicts with your changes to {self._format(merge)}.",
                    code=ErrorCode.CONFLICT,
                    remedy="Stash those changes and apply again.",
                )
            transaction = await asyncio.to_thread(self._plan_transaction, merge, [])
            undo_stack = [*self._load_undo_stack(), *([transaction] if transaction.updates else [])]
            await self._run_transaction(ApplyState(result_commit, undo_stack, transaction))
        return transaction.paths

    async def undo_apply(self) -> list[str]:
        """Reverse every recorded apply, keeping later edits, and return the paths that changed."""
        await self.recover_transaction()
        undo_stack, unrecorded_commit = self._load_undo_stack(), self._get_unrecorded_commit()
        if unrecorded_commit and not undo_stack:
            raise LidloopError(
                "Nothing was undone: an earlier Lidloop version applied this result without an undo record.",
                code=ErrorCode.INVALID_STATE,
                remedy="Reverse it by piping `lidloop diff` into `git apply --reverse`.",
            )
        if not self.get_applied_commit():
            return []
        with self._translate_errors("Nothing was undone"):
            steps = [[update.invert().to_change() for update in step.updates] for step in undo_stack[::-1]]
            merge = await self._merge_changes(steps)
            if merge.conflicts:
                raise LidloopError(
                    f"Nothing was undone: it would overwrite your later changes to {self._format(merge)}.",
                    code=ErrorCode.CONFLICT,
                    remedy="Save those changes elsewhere, revert them, and undo again.",
                )
            transaction = await asyncio.to_thread(self._plan_transaction, merge, undo_stack)
            await self._run_transaction(ApplyState(unrecorded_commit, [], transaction))
        return transaction.paths

    async def recover_transaction(self) -> Recovery | None:
        """Complete or revert an interrupted apply or undo. Return None if there is none."""
        if not self.journal.is_pending:
            return None
        with self._translate_errors(
            "An interrupted apply or undo is only partly reverted, and its journal has your files"
        ):
            return await self.journal.recover_transaction()

    async def list_missing_paths(self, result_commit: str, paths: Collection[str]) -> list[str]:
        """Return those of `paths` whose change in `result_commit` the working tree does not contain."""
        if not self._working_tree.root.is_dir():
            return list(paths)
        changes = [
            change for change in await self._list_unapplied_changes(result_commit) if change.path in paths
        ]
        merge = await self._merge_changes([changes])
        return sorted({*merge.conflicts, *(change.path for change in merge.changes)})

    def _get_unrecorded_commit(self) -> str | None:
        """Return the result that a format 1 version applied, which has no undo record."""
        return load_state(self._repository.directory.with_name("applied"), str)

    def _load_undo_stack(self) -> list[Transaction]:
        return state.undo_stack if (state := self.journal.load_state()) else []

    async def _list_unapplied_changes(self, result_commit: str) -> list[Change]:
        """Return the changes to `result_commit` from the part of an earlier result that is still applied."""
        repository, base = self._repository, self._snapshot.start_commit
        if applied_commit := self.get_applied_commit():
            applied_changes = await repository.list_changes(base, applied_commit)
            merge = await self._merge_changes([applied_changes])
            # A conflict means that the user edited the applied lines. A clean change means that they
            # reverted them.
            reverted_paths = {change.path for change in merge.changes}.difference(merge.conflicts)
            inverse = (change.invert() for change in applied_changes if change.path in reverted_paths)
            base = await repository.create_edited_tree(applied_commit, inverse)
        return await repository.list_changes(base, result_commit)

    async def _merge_changes(self, steps: list[list[Change]]) -> _Merge:
        """Merge each of `steps` in turn into the user's files, and store those files in the repository.

        The trees contain only the paths of `steps`, so the cost does not depend on the project's size.
        """
        repository, working_tree = self._repository, self._working_tree
        paths = dict.fromkeys(change.path for step in steps for change in step)
        files, conflicts = await asyncio.to_thread(working_tree.inspect_paths, paths)
        if conflicts or not paths:
            return _Merge([], conflicts, {}, {})
        current_commit = await repository.create_initial_commit(working_tree.root, list(files))
        merged_tree = f"{current_commit}^{{tree}}"
        for step in steps:
            merged_tree, conflicts = await self._merge_step(merged_tree, step)
            if conflicts:
                break
        changes, rename_sources = await asyncio.gather(
            repository.list_changes(current_commit, merged_tree),
            repository.find_renames(current_commit, merged_tree),
        )
        permissions = {
            path: stat.S_IMODE(status.st_mode)
            for path, status in files.items()
            if stat.S_ISREG(status.st_mode)
        }
        return _Merge(changes, conflicts, rename_sources, permissions)

    async def _merge_step(self, current_tree: str, changes: list[Change]) -> tuple[str, list[str]]:
        repository = self._repository
        old_tree, new_tree = await asyncio.gather(
            repository.create_edited_tree(EMPTY_TREE, map(Change.invert, changes)),
            repository.create_edited_tree(EMPTY_TREE, changes),
        )
        # In partial trees, a directory would appear renamed although its other files are still there.
        return await repository.merge_trees(old_tree, current_tree, new_tree, detect_directory_renames=False)

    def _plan_transaction(self, merge: _Merge, undone_transactions: list[Transaction]) -> Transaction:
        original_versions, original_directories = _collect_originals(undone_transactions)
        updates = []
        for change in merge.changes:
            self._check_writable(change.path)
            old = new = None
            old_permissions = merge.permissions.get(change.path)
            if change.old_mode != ABSENT_MODE:
                old = FileVersion(change.old_mode, change.old_blob, old_permissions)
            if change.mode != ABSENT_MODE:
                current = merge.permissions.get(merge.rename_sources.get(change.path, change.path))
                permissions = _choose_permissions(change.mode, current, original_versions.get(change.path))
                new = FileVersion(change.mode, change.blob, permissions)
            updates.append(FileUpdate(os.fsencode(change.path), old, new))
        directories = self._working_tree.read_directory_permissions([update.path for update in updates])
        return Transaction(
            os.urandom(6).hex(), updates, encode_directories(directories), original_directories
        )

    def _check_writable(self, path: str) -> None:
        if not os.access(directory := self._working_tree.find_nearest_directory(path), os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(directory))

    async def _run_transaction(self, state: ApplyState) -> None:
        try:
            await self.journal.run_transaction(state)
        except OSError, LidloopError, ConcurrentEditError:
            await self.recover_transaction()
            if self.journal.load_state() != state:
                raise

    def _format(self, merge: _Merge) -> str:
        return format_list(self._snapshot.origin.format_paths(merge.conflicts), MAX_LISTED_CONFLICTS)

    @contextmanager
    def _translate_errors(self, outcome: str) -> Iterator[None]:
        """Check that the project exists, and convert errors to ones whose message starts with `outcome`."""
        if not (root := self._working_tree.root).is_dir():
            remedy = "Restore the directory, or take the result from `lidloop diff`."
            raise LidloopError(f"{outcome}: {root} does not exist.", code=ErrorCode.NOT_FOUND, remedy=remedy)
        try:
            yield
        except ConcurrentEditError as error:
            [path] = self._snapshot.origin.format_paths([error.path])
            message = f"{outcome}: {path} changed during the operation."
            raise LidloopError(message, code=ErrorCode.CONFLICT, remedy="Try again.") from error
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                code, remedy = ErrorCode.DISK_FULL, "Free some disk space and try again."
            else:
                code, remedy = ErrorCode.IO_ERROR, "Fix that and try again."
            raise LidloopError(f"{outcome}: {error}.", code=code, remedy=remedy) from error


def _collect_originals(
    transactions: list[Transaction],
) -> tuple[dict[str, FileVersion | None], dict[bytes, int]]:
    """Return the files and the directory permissions from before the first of `transactions`."""
    versions: dict[str, FileVersion | None] = {}
    directories: dict[bytes, int] = {}
    for transaction in transactions:
        visited = {os.fsencode(ancestor) for path in versions for ancestor in list_ancestors(path)}
        directories |= {
            path: mode for path, mode in transaction.old_directories.items() if path not in visited
        }
        versions = {update.path: update.old for update in transaction.updates} | versions
    return versions, directories


def _choose_permissions(mode: str, current: int | None, original: FileVersion | None) -> int | None:
    """Return the permissions for a file with the git `mode`, or None for the default.

    They are the `current` ones. An undo restores those of `original`, unless the user has changed them.
    """
    if original and original.permissions is not None:
        is_unchanged = current is None or current == _set_executable(
            original.permissions, get_file_mode(current)
        )
        current = original.permissions if is_unchanged else current
    return None if current is None or mode == SYMLINK_MODE else _set_executable(current, mode)


def _set_executable(permissions: int, mode: str) -> int:
    """Adjust `permissions` to the git `mode`. Whoever may read an executable file may execute it."""
    if get_file_mode(permissions) == mode:
        return permissions
    if mode == EXECUTABLE_MODE:
        return permissions | stat.S_IXUSR | (permissions & 0o044) >> 2
    return permissions & ~0o111
