"""The git directories that a workspace's commands use. The broker never reads them.

In each, HEAD is the user's commit, followed by one commit for the snapshot's differences from it and one for
the goal's work, if there are any. The working tree is therefore clean.
"""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from lidloop.workspace.git.fast_import import LIDLOOP_IDENTITY, SUBMODULE_MODE
from lidloop.workspace.git.history import RepositoryHistory, get_history_repository, load_history
from lidloop.workspace.git.portable_config import format_identity_config
from lidloop.workspace.git.repository import ABSENT_MODE, NULL_BLOB, Change, initialize_git_directory
from lidloop.workspace.git.snapshot import Snapshot
from lidloop.workspace.git.working_tree import list_ancestors

# Commands have no terminal for an editor, and a repack would fail on the withheld blobs.
CONFIG = b"""\
[core]
repositoryformatversion = 0
editor = true
[gc]
auto = 0
[maintenance]
auto = false
"""
SNAPSHOT_MESSAGE = "chore: add the uncommitted changes"
WORK_MESSAGE = "chore: add the work of the goal"


class Head(NamedTuple):
    """The HEAD of one repository in a workspace, and the submodules that replace directories of its tree."""

    commit: str
    tree: str
    submodules: list[Change]


class WorkspaceRepositories:
    """Translates commits of the private repository into commits on top of the user's history."""

    def __init__(self, goal_directory: Path, snapshot: Snapshot) -> None:
        self._repository = get_history_repository(goal_directory)
        self._exclude_file = goal_directory / "repository/info/exclude"
        self._history = load_history(goal_directory)
        self._identity = snapshot.git_settings.author if snapshot.git_settings else LIDLOOP_IDENTITY
        self._start_commit = snapshot.start_commit
        self._start_heads: dict[str, Head] | None = None

    def write_global_config(self, home: Path) -> None:
        (home / ".gitconfig").write_bytes(
            self._history.global_config + format_identity_config(self._identity)
        )

    async def get_head_commits(self, commit: str) -> dict[str, str]:
        """Return the HEAD that each repository has for `commit`, by prefix."""
        return {"": commit} | {
            prefix: head.commit for prefix, head in (await self._get_heads(commit)).items()
        }

    async def create_git_directories(
        self, commit: str, tree: Path, index: Path, repository_path: Path
    ) -> None:
        """Create them in the new checkout `tree` of `commit`, whose index is `index`.

        `repository_path` is the path of the private repository in the sandbox.
        """
        objects_directory = repository_path / ("history/objects" if self._history.repositories else "objects")
        heads = await self._get_heads(commit)
        if "" not in heads:
            self._create_git_directory(tree / ".git", objects_directory, b"refs/heads/work", commit, b"")
            shutil.copy2(index, tree / ".git/index")
        for history in self._history.repositories:
            if not (head := heads.get(history.prefix)):
                continue
            work_tree = tree / history.prefix
            directory = work_tree / ".git"
            self._create_git_directory(
                directory, objects_directory, history.branch_ref, head.commit, history.config
            )
            _write_refs(directory, history)
            for submodule in head.submodules:
                (work_tree / submodule.path).mkdir(parents=True, exist_ok=True)
            if not history.prefix:
                shutil.copy2(index, directory / "index")
            if history.prefix or head.submodules:  # `read-tree` keeps the timestamps of unchanged entries
                for arguments in (
                    ("read-tree", "--reset", head.tree),
                    ("update-index", "-q", "--ignore-submodules", "--refresh"),
                ):
                    await self._repository.run_git(*arguments, work_tree=work_tree, index=directory / "index")

    def _create_git_directory(
        self, directory: Path, objects_directory: Path, branch_ref: bytes, commit: str, config: bytes
    ) -> None:
        initialize_git_directory(directory, self._exclude_file.read_bytes())
        (directory / "config").write_bytes(CONFIG + config + format_identity_config(self._identity))
        (directory / "objects/info/alternates").write_bytes(bytes(objects_directory) + b"\n")
        for name in ("hooks", "refs/tags"):
            (directory / name).mkdir()
        if branch_ref:
            _write_ref(directory, b"HEAD", b"ref: " + branch_ref)
        _write_ref(directory, branch_ref or b"HEAD", commit.encode())

    async def _get_heads(self, commit: str) -> dict[str, Head]:
        if self._start_heads is None:
            user_heads = {
                history.prefix: Head(history.head, history.head_tree, [])
                for history in self._history.repositories
            }
            self._start_heads = await self._create_heads(self._start_commit, user_heads, SNAPSHOT_MESSAGE)
        if commit == self._start_commit:
            return self._start_heads
        return await self._create_heads(commit, self._start_heads, WORK_MESSAGE)

    async def _create_heads(self, commit: str, parents: dict[str, Head], message: str) -> dict[str, Head]:
        """Return the head of each repository that is a directory of `commit`, on top of that in `parents`."""
        histories = [history for history in self._history.repositories if history.prefix in parents]
        paths = [path for history in histories for path in _list_directories(history)]
        objects = await self._look_up_paths(commit, paths)
        heads: dict[str, Head] = {}
        for history in histories:
            object_type, _, tree = objects[history.prefix.removesuffix("/")].partition(" ")
            if object_type != "tree":
                continue
            submodules = []
            for path, recorded_commit in history.submodules.items():
                full_path = history.prefix + path
                if submodule_head := heads.get(f"{full_path}/"):
                    submodules.append(_create_submodule_change(path, submodule_head.commit))
                elif f"{full_path}/" not in parents and await self._is_free(commit, full_path, objects):
                    submodules.append(_create_submodule_change(path, recorded_commit))  # not initialized
            if submodules:
                tree = await self._repository.create_edited_tree(tree, submodules)
            parent = parents[history.prefix]
            head = (
                parent.commit
                if tree == parent.tree
                else await self._create_commit(tree, parent.commit, message)
            )
            heads[history.prefix] = Head(head, tree, submodules)
        return heads

    async def _is_free(self, commit: str, path: str, objects: dict[str, str]) -> bool:
        """Return whether `commit` has nothing at `path`, and no file or symlink in place of a parent."""
        ancestors = await self._look_up_paths(commit, list_ancestors(path))
        return not objects[path] and not any(entry.startswith("blob") for entry in ancestors.values())

    async def _look_up_paths(self, commit: str, paths: list[str]) -> dict[str, str]:
        """Return "TYPE ID" for each of `paths` in `commit`, or an empty string if it is absent."""
        if not paths:
            return {}
        names = os.fsencode("".join(f"{commit}:{path.replace('\n', '?')}\n" for path in paths))
        result = await self._repository.run_git(
            "cat-file", "--batch-check=%(objecttype) %(objectname)", stdin=names
        )
        rows = ("" if row.endswith(b" missing") else row.decode() for row in result.stdout.split(b"\n")[:-1])
        return dict(zip(paths, rows, strict=True))

    async def _create_commit(self, tree: str, parent: str, message: str) -> str:
        """Create a commit whose id is the same in every workspace."""
        name_and_email, utc_offset = self._identity.name_and_email, self._identity.utc_offset
        signature = b"%b %d %b" % (name_and_email, self._history.timestamp, utc_offset.encode())
        content = b"tree %b\nparent %b\nauthor %b\ncommitter %b\n\n%b\n" % (
            tree.encode(), parent.encode(), signature, signature, message.encode(),
        )  # fmt: skip
        return await self._repository.run_git_text(
            "hash-object", "-w", "-t", "commit", "--stdin", stdin=content
        )


def _list_directories(history: RepositoryHistory) -> list[str]:
    return [history.prefix.removesuffix("/"), *(history.prefix + path for path in history.submodules)]


def _create_submodule_change(path: str, commit: str) -> Change:
    return Change(path, ABSENT_MODE, SUBMODULE_MODE, NULL_BLOB, commit)


def _write_refs(directory: Path, history: RepositoryHistory) -> None:
    (directory / "packed-refs").write_bytes(history.packed_refs)
    if history.shallow:
        (directory / "shallow").write_bytes(history.shallow)
    for name, target in history.symbolic_refs:
        _write_ref(directory, name, b"ref: " + target)


def _write_ref(directory: Path, name: bytes, content: bytes) -> None:
    file = directory / os.fsdecode(name)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content + b"\n")
