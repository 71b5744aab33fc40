"""Changes several files of the working tree as one transaction, which can be recovered after a crash.

1. The blobs of both versions of each file are stored in the goal's private repository.
2. The next `ApplyState`, which includes the transaction, is saved as the journal.
3. Every new version is written to a temporary file and flushed. No target has changed yet.
4. Each target is compared with its recorded version, and then deleted or replaced by a rename.
5. The journal is renamed to the state file. This commits the transaction, and needs no free space.

While a journal exists, recovery commits it if every file has its new version, and otherwise reverts it.
"""

import asyncio
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field

from lidloop.utils.files import sync_directory
from lidloop.workspace.git.repository import ABSENT_MODE, EMPTY_TREE, NULL_BLOB, Change, Repository
from lidloop.workspace.git.working_tree import FileVersion, WorkingTree, list_ancestors, sync_paths
from lidloop.workspace.state_files import load_state, save_state


class FileUpdate(Struct, frozen=True, array_like=True):
    """The replacement of one file, where None is no file. The field order is the stored format."""

    encoded_path: bytes  # a path need not be valid UTF-8
    old: FileVersion | None
    new: FileVersion | None

    @property
    def path(self) -> str:
        return os.fsdecode(self.encoded_path)

    def invert(self) -> FileUpdate:
        return FileUpdate(self.encoded_path, self.new, self.old)

    def to_change(self) -> Change:
        old, new = (version or FileVersion(ABSENT_MODE, NULL_BLOB) for version in (self.old, self.new))
        return Change(self.path, old.mode, new.mode, old.blob, new.blob)


class Transaction(Struct, frozen=True):
    """The file updates of one apply or undo, with directory permissions by encoded path."""

    token: str = field(name="token")  # random; part of the name of every temporary file
    updates: list[FileUpdate] = field(name="updates")
    old_directories: dict[bytes, int] = field(name="old_directories")  # those that a revert restores
    new_directories: dict[bytes, int] = field(name="new_directories")  # those that must exist afterwards

    @property
    def paths(self) -> list[str]:
        return [update.path for update in self.updates]


class ApplyState(Struct, frozen=True):
    """What the working tree holds of a goal's results."""

    applied_commit: str | None = field(name="applied")
    undo_stack: list[Transaction] = field(name="undo_stack")  # oldest first
    transaction: Transaction = field(name="transaction")  # the one that leads to this state


class Recovery(NamedTuple):
    """The outcome of recovering an interrupted transaction."""

    is_committed: bool
    backup_directory: Path | None = None  # has the old versions of files that were edited in the meantime


class ConcurrentEditError(Exception):
    """A file differs from the version that the transaction was planned for."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self.path = path


class Journal:
    """Runs and recovers transactions on `working_tree`. `project_prefix` is never deleted, even if empty."""

    def __init__(self, repository: Repository, working_tree: WorkingTree, project_prefix: str) -> None:
        self._repository = repository
        self._working_tree = working_tree
        self._project_directories = list_ancestors(project_prefix)
        self._directory = repository.directory.parent
        self._journal_file = self._directory / "apply-journal"
        self._state_file = self._directory / "apply-state"

    @property
    def is_pending(self) -> bool:
        return self._journal_file.exists()

    def load_state(self) -> ApplyState | None:
        return load_state(self._state_file, ApplyState)

    def list_backup_directories(self) -> list[Path]:
        return sorted(self._directory.glob("apply-backup-*"))

    async def run_transaction(self, state: ApplyState) -> None:
        """Perform `state.transaction` and commit `state`. After an exception, call `recover_transaction`."""
        transaction = state.transaction
        await asyncio.to_thread(save_state, self._journal_file, state)
        await self._update_files(transaction.token, transaction.updates, transaction.new_directories)
        await asyncio.to_thread(self._commit_journal, transaction)

    async def recover_transaction(self) -> Recovery | None:
        """Commit or revert the pending transaction, if any. This can itself be interrupted and repeated."""
        if (state := load_state(self._journal_file, ApplyState)) is None:
            return None
        transaction = state.transaction
        performed = await asyncio.to_thread(self._list_performed_updates, transaction)
        if len(performed) == len(transaction.updates):
            await asyncio.to_thread(self._commit_journal, transaction)
            return Recovery(is_committed=True)
        inverse = [update.invert() for update in performed]
        await self._update_files(transaction.token, inverse, transaction.old_directories, skip_edited=True)
        await asyncio.to_thread(self._finalize_directories, transaction, transaction.old_directories)
        backup_directory = await self._back_up_unrestored_files(transaction)
        self._journal_file.unlink()
        return Recovery(is_committed=False, backup_directory=backup_directory)

    def _commit_journal(self, transaction: Transaction) -> None:
        self._finalize_directories(transaction, transaction.new_directories)
        self._journal_file.replace(self._state_file)
        sync_directory(self._directory)

    def _list_performed_updates(self, transaction: Transaction) -> list[FileUpdate]:
        tree = self._working_tree
        tree.delete_temporary_files(_get_temporary_prefix(transaction.token), transaction.paths)
        return [update for update in transaction.updates if tree.has_version(update.path, update.new)]

    async def _update_files(
        self,
        token: str,
        updates: list[FileUpdate],
        directories: Mapping[bytes, int],
        *,
        skip_edited: bool = False,
    ) -> None:
        tree, temporary_files = self._working_tree, dict[str, Path]()
        versions = [(update.path, update.new) for update in updates if update.new]

        def write_batch(contents: list[bytes]) -> None:
            for content in contents:
                path, version = versions[index := len(temporary_files)]
                name = f"{_get_temporary_prefix(token)}{index}"
                temporary_files[path] = tree.write_temporary_file(name, path, version, content)

        def perform_update(update: FileUpdate, permissions: dict[str, int]) -> bool:
            if not tree.has_version(update.path, update.old):
                return False
            if update.new:
                return tree.install_file(temporary_files[update.path], update.path, permissions)
            (tree.root / update.path).unlink()
            return True

        def replace_targets() -> None:
            sync_paths(temporary_files.values())
            permissions = decode_directories(directories)
            # Deletions come first, because a file may become a directory or the reverse.
            for update in sorted(updates, key=lambda update: update.new is not None):
                if perform_update(update, permissions):
                    continue
                if not skip_edited:
                    raise ConcurrentEditError(update.path)
                if update.new:
                    temporary_files[update.path].unlink()

        async for contents in self._repository.read_blob_batches([version.blob for _, version in versions]):
            await asyncio.to_thread(write_batch, contents)
        await asyncio.to_thread(replace_targets)

    def _finalize_directories(self, transaction: Transaction, directories: Mapping[bytes, int]) -> None:
        """Make `directories` exist, delete other directories that are now empty, and flush the renames."""
        tree, permissions = self._working_tree, decode_directories(directories)
        tree.delete_empty_ancestors(transaction.paths, {*permissions, *self._project_directories})
        tree.restore_directories(permissions)
        sync_paths(tree.list_existing_ancestors(transaction.paths))

    async def _back_up_unrestored_files(self, transaction: Transaction) -> Path | None:
        """Save the old version of each file that the revert had to skip, since it may exist nowhere else."""
        changes = await asyncio.to_thread(
            lambda: [
                update.invert().to_change()
                for update in transaction.updates
                if update.old and not self._working_tree.has_version(update.path, update.old)
            ]
        )
        if not changes:
            return None
        directory = self._directory / f"apply-backup-{transaction.token}"
        directory.mkdir(0o700, exist_ok=True)
        tree = await self._repository.create_edited_tree(EMPTY_TREE, changes)
        async with self._repository.create_temporary_index() as index:
            await self._repository.run_git(
                "read-tree", "--reset", "-u", tree, work_tree=directory, index=index
            )
        await asyncio.to_thread(sync_paths, [directory, *directory.rglob("*")])
        return directory


def encode_directories(directories: Mapping[str, int]) -> dict[bytes, int]:
    return {os.fsencode(path): permissions for path, permissions in directories.items()}


def decode_directories(directories: Mapping[bytes, int]) -> dict[str, int]:
    return {os.fsdecode(path): permissions for path, permissions in directories.items()}


def _get_temporary_prefix(token: str) -> str:
    return f".lidloop-apply-{token}-"
