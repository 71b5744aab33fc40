"""Replays commits of a goal's private repository, or of the user's branch, on another commit."""

import asyncio
import itertools
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from lidloop.contract.types import Contract
from lidloop.host.subprocesses import delete_tree
from lidloop.sandbox.secrets import SecretFilter, read_file_head
from lidloop.workspace.git.fast_import import SUBMODULE_MODE
from lidloop.workspace.git.origin import Origin
from lidloop.workspace.git.repository import MAX_FILE_BYTES, Repository, join_null_terminated
from lidloop.workspace.git.user_git import UserGit

MAX_IMPORTED_COMMITS = 50  # more are imported as one
LOG_OPTIONS = ("-z", "--first-parent", "--reverse", "--no-show-signature", "--format=%H %P%n%an%n%ae%n%B")


class CommitInfo(NamedTuple):
    """The metadata that a replay keeps."""

    id: str
    parents: list[str]
    author: tuple[str, str]  # the name and the email address
    message: str


class Replay(NamedTuple):
    """The outcome of a replay. After a conflict, `commit` has the remaining changes and conflict markers."""

    commit: str
    last_clean_commit: str
    conflicting_paths: list[str]
    conflict_message: str


def parse_log(listing: bytes) -> list[CommitInfo]:
    """Parse the output of `git log` with `LOG_OPTIONS`."""
    rows = (row.split("\n", 3) for row in listing.decode(errors="replace").split("\0")[:-1])
    return [
        CommitInfo(ids.split()[0], ids.split()[1:], (name, email), message.strip())
        for ids, name, email, message in rows
    ]


async def replay_commits(repository: Repository, old_base: str, tip: str, new_base: str) -> Replay:
    """Apply the changes of each commit from `old_base` to `tip` to `new_base`. Empty commits are dropped."""
    commits = parse_log((await repository.run_git("log", *LOG_OPTIONS, f"{old_base}..{tip}")).stdout)
    current, previous = new_base, old_base
    for index, commit in enumerate(commits):
        tree, conflicts = await repository.merge_trees(previous, current, commit.id)
        if conflicts:  # no commit that is published may have markers, so the rest becomes one commit
            tree, conflicts = await repository.merge_trees(previous, current, tip)
            message = _join_messages(commits[index:])
            merged = await repository.create_commit(tree, [current], message)
            return Replay(merged, current if conflicts else merged, conflicts, message if conflicts else "")
        current, previous = await _append_commit(repository, current, tree, commit), commit.id
    return Replay(current, current, [], "")


class BranchImporter:
    """Copies commits of the user's repository to the private one, without the files that are withheld."""

    def __init__(self, repository: Repository, git: UserGit, contract: Contract, origin: Origin) -> None:
        self.omitted_paths: set[str] = set()
        self._repository = repository
        self._git = git
        self._contract = contract
        self._origin = origin

    async def import_commits(self, old_tip: str, tip: str, new_base: str) -> str | None:
        """Apply the changes from `old_tip` to `tip` to the private commit `new_base`. None on a conflict."""
        commits = parse_log((await self._git.run("log", *LOG_OPTIONS, f"{old_tip}..{tip}")).stdout)
        is_linear = all(
            commit.parents == [parent]
            for commit, parent in zip(commits, [old_tip, *(commit.id for commit in commits)], strict=False)
        )
        if commits and not (is_linear and len(commits) <= MAX_IMPORTED_COMMITS):
            own_commits = [commit for commit in commits if len(commit.parents) < 2] or commits
            commits = [commits[-1]._replace(message=_join_messages(own_commits))]
        current, previous = new_base, old_tip
        for commit in commits:
            old_files, new_files = await self._import_changed_files(previous, commit.id)
            tree, conflicts = await self._repository.merge_trees(old_files, current, new_files)
            if conflicts:
                return None
            current, previous = await _append_commit(self._repository, current, tree, commit), commit.id
        return current

    async def _import_changed_files(self, old: str, new: str) -> tuple[str, str]:
        """Return two private commits that have only the changed files, as a checkout would write them."""
        fields = await self._git.read_list("diff-tree", "-r", "-z", "--no-renames", old, new)
        modes = {path: row[1:].split()[:2] for row, path in itertools.batched(fields, 2, strict=True)}
        directory = Path(tempfile.mkdtemp(dir=self._repository.directory.parent))
        try:
            roots = [directory / "old", directory / "new"]
            omitted_paths = {path for path in modes if SUBMODULE_MODE in modes[path]}
            for side, (commit, root) in enumerate(zip((old, new), roots, strict=True)):
                paths = [path for path in modes if int(modes[path][side]) and path not in omitted_paths]
                await self._export_files(commit, paths, root)
                omitted_paths |= await asyncio.to_thread(self._select_omitted_paths, root, paths)
            self.omitted_paths |= omitted_paths
            old_files, new_files = [
                await self._repository.create_initial_commit(
                    root, [path for path in modes if int(modes[path][side]) and path not in omitted_paths]
                )
                for side, root in enumerate(roots)
            ]
            return old_files, new_files
        finally:
            await delete_tree(directory)

    async def _export_files(self, commit: str, paths: list[str], root: Path) -> None:
        git = self._git.with_index(root.with_suffix(".index"))
        await git.run("read-tree", "--no-recurse-submodules", commit)
        await git.run(
            "checkout-index", "-z", "--stdin", f"--prefix={root}/", stdin=join_null_terminated(paths)
        )

    def _select_omitted_paths(self, root: Path, paths: list[str]) -> set[str]:
        prefix = self._origin.prefix
        by_content = SecretFilter(self._contract, root, prefix)
        by_path = SecretFilter(self._contract, Path(self._origin.repository_root), prefix)

        def is_omitted(path: str) -> bool:
            if os.lstat(root / path).st_size > MAX_FILE_BYTES:
                return True
            is_withheld = by_path.is_withheld_by_path(path) or by_content.is_withheld(path)
            return is_withheld and not by_path.is_fixture(path, read_file_head(root / path))

        return set(filter(is_omitted, paths))


async def _append_commit(repository: Repository, parent: str, tree: str, source: CommitInfo) -> str:
    if not await repository.list_changes(parent, tree):
        return parent
    return await repository.create_commit(tree, [parent], source.message, source.author)


def _join_messages(commits: list[CommitInfo]) -> str:
    return "\n\n".join(commit.message for commit in commits)
