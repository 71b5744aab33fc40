"""Builds a result's commits in the user's repository: their HEAD, followed by the goal's own changes.

Only paths that the goal's diff shows are changed. If the result depends on uncommitted work in such a path,
that work is a separate first commit. All other uncommitted work is in no commit.
"""

import asyncio
import os
import re
from collections.abc import Iterable
from itertools import dropwhile
from pathlib import PurePath
from typing import NamedTuple, Self

from lidloop.workspace.git import fast_import
from lidloop.workspace.git.conversion import EntryConverter
from lidloop.workspace.git.fast_import import LIDLOOP_IDENTITY, SUBMODULE_MODE, Identity
from lidloop.workspace.git.repository import (
    ABSENT_MODE,
    Change,
    Repository,
    TreeEntry,
    join_null_terminated,
    parse_tree_listing,
    split_null_terminated,
)
from lidloop.workspace.git.snapshot import Snapshot
from lidloop.workspace.git.user_git import GitSettings, UserGit
from lidloop.workspace.git.working_tree import list_ancestors

BASE_COMMIT_MESSAGE = b"Add the uncommitted changes that the result depends on"
TRAILER = b"Generated-by: Lidloop"
TRAILERS_PATTERN = re.compile(rb"\n(\n[\w-]+: [^\n]+)+\Z")  # a last paragraph that has only trailers

type Edits = dict[str, TreeEntry | None]  # by path; None is a deletion


class BranchContent(NamedTuple):
    """The commits that were built, and how they differ from the files that the goal worked on."""

    tip: str | None  # None if the repository has no commit and nothing could be added
    off_branch_paths: list[str]  # changed by the goal, but in a nested repository or ignored
    base_paths: list[str]  # in the separate commit of uncommitted work
    uncommitted_paths: list[str]  # in the snapshot, but in no commit


class BranchBuilder:
    """Writes objects, but no ref, to the user's repository. The same result always gives the same commits."""

    def __init__(
        self,
        repository: Repository,
        snapshot: Snapshot,
        git: UserGit,
        head_entries: dict[str, TreeEntry],
        start_entries: dict[str, TreeEntry],
    ) -> None:
        self._repository = repository
        self._snapshot = snapshot
        self._git = git
        self._head_entries = head_entries
        self._start_entries = start_entries
        self._converter = EntryConverter(repository, git, head_entries, start_entries)
        self._submodules = {path for path, entry in head_entries.items() if entry.mode == SUBMODULE_MODE}

    @classmethod
    async def create(cls, repository: Repository, snapshot: Snapshot, git: UserGit) -> Self:
        head = snapshot.origin.head
        head_entries = parse_tree_listing((await git.run("ls-tree", "-r", "-z", head)).stdout) if head else {}
        return cls(
            repository, snapshot, git, head_entries, await repository.list_entries(snapshot.start_commit)
        )

    async def build_commits(self, result_commit: str, settings: GitSettings) -> BranchContent:
        start_commit = self._snapshot.start_commit
        changes, rename_sources = await asyncio.gather(
            self._repository.list_changes(start_commit, result_commit),
            self._repository.find_renames(start_commit, result_commit),
        )
        off_branch_paths = await self._find_off_branch_paths(changes)
        edits = await self._convert_changes(
            change for change in changes if change.path not in off_branch_paths
        )
        renamed_paths = {
            source for path, source in rename_sources.items() if path in edits and source in edits
        }
        final_edits = {
            path: entry
            for path, entry in edits.items()
            if entry != self._head_entries.get(path) or path in renamed_paths
        }
        base_edits = await self._find_base_edits(final_edits, renamed_paths)
        tip = await self._write_commits(result_commit, base_edits, final_edits, settings)
        uncommitted_paths = await self._find_uncommitted_paths(
            {change.path for change in changes} | {*base_edits}
        )
        return BranchContent(tip, sorted(off_branch_paths), sorted(base_edits), uncommitted_paths)

    async def _find_off_branch_paths(self, changes: list[Change]) -> set[str]:
        """Return the changed paths that no commit of the user's repository may contain."""
        nested = self._submodules | {path.removesuffix("/") for path in self._snapshot.nested_repositories}
        paths = {
            change.path for change in changes if not nested.isdisjoint(list_ancestors(f"{change.path}/"))
        }
        if self._snapshot.has_all_ignore_rules:
            return paths
        new_paths = {change.path for change in changes}.difference(self._head_entries, paths)
        return paths | await self._find_globally_ignored_paths(new_paths)

    async def _find_globally_ignored_paths(self, paths: set[str]) -> set[str]:
        """Return those of `paths` that the user's git ignores by a rule from outside the working tree."""
        root = self._git.directory
        # check-ignore rejects a path below a symbolic link, and "./" disables pathspec magic.
        pathspecs = [
            f"./{path}"
            for path in paths
            if not any((root / name).is_symlink() for name in list_ancestors(path))
        ]
        fields = await self._git.read_list(
            "check-ignore",
            "-z",
            "-v",
            "--stdin",
            stdin=join_null_terminated(pathspecs),
            accepted_exit_codes=(0, 1),
        )
        return {
            path.removeprefix("./")
            for source, pattern, path in zip(fields[::4], fields[2::4], fields[3::4], strict=True)
            if not pattern.startswith("!")
            and (PurePath(source).is_absolute() or PurePath(source).name != ".gitignore")
        }

    async def _convert_changes(self, changes: Iterable[Change]) -> Edits:
        entries = {change.path: TreeEntry(change.mode, change.blob) for change in changes}
        files = {path: entry for path, entry in entries.items() if entry.mode != ABSENT_MODE}
        converted = await self._converter.convert_entries(files)
        return {path: converted.get(path) for path in entries}

    async def _find_base_edits(self, final_edits: Edits, renamed_paths: set[str]) -> Edits:
        """Return the uncommitted work that `final_edits` depend on. A deletion depends on none."""
        final_files = {path for path, entry in final_edits.items() if entry}
        paths = final_files | renamed_paths
        converted = await self._converter.convert_entries(
            {path: self._start_entries[path] for path in paths if path in self._start_entries}
        )
        edits = {path: converted.get(path) for path in paths}
        # The user may have replaced a committed file with a directory, or the reverse.
        directories = {ancestor for path in paths for ancestor in list_ancestors(path)}
        for path in self._head_entries.keys() - self._start_entries.keys():
            if path in directories or not paths.isdisjoint(list_ancestors(path)):
                edits[path] = None
        return {path: entry for path, entry in edits.items() if entry != self._head_entries.get(path)}

    async def _write_commits(
        self, result_commit: str, base_edits: Edits, final_edits: Edits, settings: GitSettings
    ) -> str | None:
        entries, stream = dict(self._head_entries), list[bytes]()

        def add_commit(timestamp: bytes, person: bytes, message: bytes, edits: Edits) -> None:
            # Deletions come first, because a file may become a directory or the reverse.
            commands = [
                fast_import.encode_deletion(path)
                for path, entry in sorted(edits.items())
                if entry is None and entries.pop(path, None) is not None
            ]
            for path, entry in sorted(edits.items()):
                if entry and entry != entries.get(path):
                    entries[path] = entry
                    commands.append(fast_import.encode_blob_reference(path, *entry))
            if commands:
                author, message = settings.author, message.strip()
                if person != LIDLOOP_IDENTITY.name_and_email:  # it was imported from the branch
                    author = Identity(person, author.utc_offset)
                elif TRAILER not in message:
                    message += b"\n" + TRAILER if TRAILERS_PATTERN.search(message) else b"\n\n" + TRAILER
                stream.append(
                    fast_import.encode_commit(int(timestamp), message + b"\n", author, settings.committer)
                )
                stream.extend(commands)

        options = ["-z", "--first-parent", "--reverse", "--format=%H%n%ct%n%an <%ae>%n%B"]
        log = await self._repository.run_git("log", *options, result_commit)
        rows = (row.split(b"\n", 3) for row in log.stdout.split(b"\0")[:-1])
        start_commit = self._snapshot.start_commit.encode()
        (parent, timestamp, _, _), *commits = dropwhile(lambda row: row[0] != start_commit, rows)
        add_commit(timestamp, LIDLOOP_IDENTITY.name_and_email, BASE_COMMIT_MESSAGE, base_edits)
        for commit, timestamp, person, message in commits:
            changes = await self._repository.list_changes(os.fsdecode(parent), os.fsdecode(commit))
            # The intermediate versions of a file that the result deletes are not published.
            edits = await self._convert_changes(
                change
                for change in changes
                if change.path in final_edits and (final_edits[change.path] or change.mode == ABSENT_MODE)
            )
            add_commit(timestamp, person, message, edits)
            parent = commit
        head = self._snapshot.origin.head
        if not stream:
            return head
        stream = [fast_import.encode_parent(head) if head else b"", *stream, fast_import.encode_end()]
        return await self._git.read_text("fast-import", "--quiet", stdin=b"".join(stream))

    async def _find_uncommitted_paths(self, excluded_paths: set[str]) -> list[str]:
        """Return the paths that differ between HEAD and the snapshot, except `excluded_paths`."""
        head_entries, start_entries = self._head_entries, self._start_entries
        untracked_paths = {
            path
            for path in start_entries.keys() - head_entries.keys() - excluded_paths
            if self._submodules.isdisjoint(list_ancestors(path))
        }
        candidates = head_entries.keys() & split_null_terminated(self._snapshot.uncommitted_paths)
        candidates -= excluded_paths
        converted = await self._converter.convert_entries(
            {path: start_entries[path] for path in candidates if path in start_entries}, store=False
        )
        return sorted(
            untracked_paths | {path for path in candidates if converted.get(path) != head_entries[path]}
        )
