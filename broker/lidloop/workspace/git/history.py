"""A goal's copy of the history of the user's repository and of each nested one, without withheld files."""

import asyncio
import hashlib
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct, field

from lidloop.contract.types import Contract
from lidloop.errors import LidloopError
from lidloop.host.subprocesses import delete_tree
from lidloop.sandbox.secrets import SecretFilter
from lidloop.workspace.git.fast_import import SUBMODULE_MODE
from lidloop.workspace.git.history_objects import Ancestry, ObjectCopier
from lidloop.workspace.git.history_packs import SharedPacks
from lidloop.workspace.git.origin import Origin
from lidloop.workspace.git.portable_config import read_portable_config
from lidloop.workspace.git.repository import (
    Repository,
    hash_blob,
    initialize_git_directory,
    parse_tree_listing,
)
from lidloop.workspace.git.user_git import FATAL_EXIT_CODE, UserGit
from lidloop.workspace.state_files import load_state, save_state

# If a history cannot be read with one limit, because it is too large or incomplete, the next one applies.
COMMIT_LIMITS = (200_000, 1000, 1)
MAX_FULL_HISTORY_BYTES = 2 << 30  # a repository with larger packs starts at the second limit
PLACEHOLDER = b"Lidloop withholds this file, because it may contain secrets.\n"
BASE_BRANCH_PATTERN = re.compile(rb"refs/(heads|remotes/[^/]+)/(main|master|trunk|develop)")


class RepositoryHistory(Struct, frozen=True):
    """The refs and settings of one repository. Each bytes field is the content of a file in .git."""

    prefix: str = field(name="prefix")  # from the root; empty, or ends in a slash
    head: str = field(name="head")
    head_tree: str = field(name="head_tree")
    branch_ref: bytes = field(name="branch")  # empty if HEAD is detached
    packed_refs: bytes = field(name="packed_refs")
    symbolic_refs: list[tuple[bytes, bytes]] = field(name="symbolic_refs")
    shallow: bytes = field(name="shallow")
    config: bytes = field(name="config")
    submodules: dict[str, str] = field(name="submodules")  # commits, by path relative to `prefix`


class History(Struct, frozen=True):
    """Everything but the objects that the git directories of a workspace are made from."""

    repositories: list[RepositoryHistory] = field(name="repositories")  # innermost first
    global_config: bytes = field(name="global_config")
    timestamp: int = field(name="timestamp")


def get_history_repository(goal_directory: Path) -> Repository:
    """Return the repository with the history's objects. It also reads those of the private repository."""
    return Repository(goal_directory / "repository/history")


def load_history(goal_directory: Path) -> History:
    """Return the stored history. It has no repository for a format 1 goal, or after it was deleted."""
    return load_state(get_history_repository(goal_directory).directory / "state", History) or History(
        [], b"", 0
    )


class HistoryBuilder:
    """Copies histories to `get_history_repository`. `environment` configures the user's git."""

    def __init__(
        self, goal_directory: Path, contract: Contract, origin: Origin, environment: Mapping[str, str]
    ) -> None:
        self._repository = get_history_repository(goal_directory)
        self._shared_packs = SharedPacks(goal_directory, self._repository.directory)
        self._deny_rules = contract.permissions.deny
        self._origin = origin
        self._root = Path(origin.repository_root)
        self._secrets = SecretFilter(contract, self._root, origin.prefix)
        self._environment = environment

    async def copy_root_history(self) -> RepositoryHistory | None:
        """Replace all copied objects with those of the outermost repository. Call this first."""
        await delete_tree(self._repository.directory)
        initialize_git_directory(self._repository.directory, b"")
        (self._repository.directory / "objects/pack").mkdir()
        (self._repository.directory / "objects/info/alternates").write_text("../../objects\n")
        return await self._copy_history("", self._origin.head) if self._origin.head else None

    async def save_history(self, root_history: RepositoryHistory | None, nested_prefixes: list[str]) -> None:
        """Copy the histories of the nested repositories, and store all for `load_history`."""
        histories = [
            await self._copy_history(prefix, "HEAD") for prefix in sorted(nested_prefixes, reverse=True)
        ]
        config = await read_portable_config(UserGit("/", self._environment), "global", "command")
        repositories = [history for history in (*histories, root_history) if history]
        save_state(self._repository.directory / "state", History(repositories, config, int(time.time())))

    async def _copy_history(self, prefix: str, revision: str) -> RepositoryHistory | None:
        """Return None if the repository has no readable commit, or has ids of another hash algorithm."""
        git = UserGit(self._root / prefix, self._environment)
        if not (git.directory / ".git").exists():
            return None
        git.variables |= {
            "GIT_DIR": ".git",  # a submodule that has lost its repository must not find the parent's
            "GIT_ALLOW_PROTOCOL": "none",  # a partial clone would download what it lacks
            "GIT_NO_REPLACE_OBJECTS": "1",
            "GIT_FLUSH": "0",
        }
        options = ["--path-format=absolute", "--git-common-dir", "--show-object-format"]
        result = await git.run(
            "rev-parse", *options, revision, f"{revision}^{{tree}}", accepted_exit_codes=(0, FATAL_EXIT_CODE)
        )
        if result.exit_code:
            return None
        directory, algorithm, head, head_tree = os.fsdecode(result.stdout).removesuffix("\n").rsplit("\n", 3)
        if algorithm != "sha1":
            return None
        pack_bytes = sum(file.stat().st_size for file in Path(directory).glob("objects/pack/pack-*.pack"))
        for max_commit_count in COMMIT_LIMITS[pack_bytes > MAX_FULL_HISTORY_BYTES :]:
            try:
                return await self._copy_commits(
                    git, Path(directory), prefix, head, head_tree, max_commit_count
                )
            except LidloopError:
                continue
        return None

    async def _copy_commits(
        self, git: UserGit, git_directory: Path, prefix: str, head: str, head_tree: str, max_commit_count: int
    ) -> RepositoryHistory:
        copier = ObjectCopier(git, prefix, self._secrets)
        tree_listing, ref_listing, config = await asyncio.gather(
            git.run("ls-tree", "-r", "-z", head),
            git.run("for-each-ref", f"--format={_Refs.FORMAT}", "refs/heads", "refs/tags", "refs/remotes"),
            read_portable_config(git, "local", "worktree"),
        )
        head_entries = await asyncio.to_thread(parse_tree_listing, tree_listing.stdout)
        shallow_file = git_directory / "shallow"
        user_shallow_commits = shallow_file.read_bytes().split() if shallow_file.exists() else []
        directories = git_directory / "objects", self._repository.directory / "objects"
        inputs = (self._origin, self._deny_rules, prefix, head, max_commit_count, user_shallow_commits)
        key = hashlib.sha256(ascii(inputs).encode()).hexdigest()
        if not (ancestry := await asyncio.to_thread(self._shared_packs.link_packs, key)):
            is_partial_clone = any(git_directory.glob("objects/pack/*.promisor"))
            ancestry, objects = await copier.list_ancestry(
                head, head_entries, max_commit_count, is_partial_clone
            )
            self._shared_packs.publish_packs(key, await copier.write_pack(objects, *directories), ancestry)
        refs = _Refs()
        await refs.add_reachable_refs(git, ref_listing.stdout, head, ancestry)
        if refs.tag_objects:
            await copier.write_pack(refs.tag_objects, *directories)
        if ancestry.withheld_blobs:  # git reads the placeholder instead, so that `git log -p` works
            await self._repository.run_git("hash-object", "-w", "--stdin", stdin=PLACEHOLDER)
            placeholder = hash_blob(PLACEHOLDER).encode()
            refs.targets |= {b"refs/replace/" + blob: placeholder for blob in ancestry.withheld_blobs}
        shallow_commits = ancestry.commits.intersection(user_shallow_commits)
        return RepositoryHistory(
            prefix=prefix,
            head=head,
            head_tree=head_tree,
            branch_ref=refs.current_branch,
            packed_refs=b"".join(
                b"%b %b\n" % (target, name) for name, target in sorted(refs.targets.items())
            ),
            symbolic_refs=[(name, target) for name, target in refs.symbolic_refs if target in refs.targets],
            shallow=b"".join(
                commit + b"\n" for commit in sorted(shallow_commits.union(ancestry.shallow_commits))
            ),
            config=config,
            submodules={
                path: entry.blob for path, entry in head_entries.items() if entry.mode == SUBMODULE_MODE
            },
        )


class _Refs:
    """The refs that point into an ancestry."""

    FORMAT = "%(refname)%00%(objectname)%00%(*objectname)%00%(symref)%00%(HEAD)"

    def __init__(self) -> None:
        self.targets: dict[bytes, bytes] = {}
        self.symbolic_refs: list[tuple[bytes, bytes]] = []
        self.tag_objects: list[bytes] = []
        self.current_branch = b""

    async def add_reachable_refs(self, git: UserGit, listing: bytes, head: str, ancestry: Ancestry) -> None:
        for row in listing.splitlines():
            name, target, peeled_target, symbolic_target, head_marker = row.split(b"\0")
            if symbolic_target:
                self.symbolic_refs.append((name, symbolic_target))
            elif (peeled_target or target) in ancestry.commits:
                self.targets[name] = target
                if peeled_target:
                    self.tag_objects.append(target)
                if head_marker == b"*" and target == head.encode():
                    self.current_branch = name
            elif BASE_BRANCH_PATTERN.fullmatch(name):
                # At the merge base, the branch gives `git diff main...HEAD` the same result.
                result = await git.run("merge-base", head, target.decode(), accepted_exit_codes=(0, 1))
                if (base := result.stdout.strip()) in ancestry.commits:
                    self.targets[name] = base
