"""A checkout of a goal's result for the user to run and edit. No session can reach it.

In a git project it is a linked worktree on the result's branch, so the user's commits are on that branch.
Its files change only in `update`, because a program may be running them.
"""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from lidloop.contract.types import Contract
from lidloop.errors import ErrorCode, LidloopError
from lidloop.host.subprocesses import clone_directory, delete_tree
from lidloop.utils.text import format_list
from lidloop.workspace.build_products import BuildProductFinder, delete_products
from lidloop.workspace.environments import relocate_environments
from lidloop.workspace.git.origin import CACHE_NAMES
from lidloop.workspace.git.publish import CHECKOUT_DIRECTORY_NAME
from lidloop.workspace.git.repository import ABSENT_MODE, join_null_terminated
from lidloop.workspace.git.snapshot import link_ignored_files
from lidloop.workspace.git.user_git import FATAL_EXIT_CODE, UserGit
from lidloop.workspace.project import Project
from lidloop.workspace.state_files import load_state, save_state

MAX_LISTED_PATHS = 10


class ResultCheckout:
    """Creates, updates and unregisters the checkout of `project`."""

    def __init__(self, project: Project) -> None:
        self.root = project.directory.parent / CHECKOUT_DIRECTORY_NAME
        self._project = project
        self._commit_file = self.root.with_suffix(".commit")  # written last, so it marks a complete checkout
        self._index = self.root.with_suffix(".index")  # only for a result that is on no branch

    @property
    def project_directory(self) -> Path:
        return self.root / self._project.snapshot.origin.prefix

    @property
    def is_worktree(self) -> bool:
        return (self.root / ".git").is_file()

    @property
    def _git(self) -> UserGit:
        return UserGit(self.root, self._project.publisher.git.variables)

    async def update(self, branch: str | None, contract: Contract, environment: Mapping[str, str]) -> bool:
        """Update the checkout, keeping the user's edits. Return whether `branch` is checked out."""
        project = self._project
        previous_commit = load_state(self._commit_file, str) if self.root.is_dir() else None
        if previous_commit and previous_commit != project.result_commit and not (branch and self.is_worktree):
            await self._require_no_edits()
            previous_commit = None
        if previous_commit is None:
            await self._create(branch, contract, environment)
        is_on_branch = bool(branch) and self.is_worktree and await self._switch_branch(str(branch))
        if self.is_worktree and previous_commit != project.result_commit:
            await self._write_off_branch_files(previous_commit)
        save_state(self._commit_file, project.result_commit)
        return is_on_branch

    async def list_edited_paths(self, *, include_untracked: bool) -> list[str]:
        """Return the paths with changes that only the checkout has."""
        if not (self._commit_file.exists() and self.root.is_dir()):
            return []
        snapshot = self._project.snapshot
        if self.is_worktree:
            untracked_option = f"--untracked-files={'normal' if include_untracked else 'no'}"
            rows = await self._git.read_list(
                "status", "--porcelain", "-z", "--no-renames", "--ignore-submodules", untracked_option
            )
            paths = [row[3:] for row in rows]
        else:
            options = ["-z", "--modified", *(["--others", "--exclude-standard"] if include_untracked else [])]
            listing = await self._project.repository.run_git(
                "ls-files", *options, work_tree=self.root, index=self._index
            )
            paths = os.fsdecode(listing.stdout).split("\0")[:-1]
        provided = (*snapshot.nested_repositories, *(f"{path}/" for path in snapshot.dependency_directories))
        return snapshot.origin.format_paths(
            path for path in paths if not path.startswith(provided) and Path(path).name not in CACHE_NAMES
        )

    async def has_detached_commits(self) -> bool:
        """Return whether the user has committed in the checkout while it was on no branch."""
        if not (self._commit_file.exists() and self.is_worktree):
            return False
        known_commits = ["--branches", "--remotes", "--tags", *self._project.publisher.list_own_tips()]
        return bool(
            await self._git.read_text("rev-list", "-1", "--ignore-missing", "HEAD", "--not", *known_commits)
        )

    async def delete(self) -> None:
        """Delete the checkout, and its entry in the user's repository."""
        self._commit_file.unlink(missing_ok=True)
        self._index.unlink(missing_ok=True)
        await delete_tree(self.root)
        if self._project.snapshot.origin.git_directory:
            with suppress(LidloopError, OSError):  # there is no entry, or no repository any more
                await self._project.publisher.git.run("worktree", "remove", "--force", str(self.root))

    async def _create(self, branch: str | None, contract: Contract, environment: Mapping[str, str]) -> None:
        await self.delete()
        if branch:
            options = ["--quiet", "--no-checkout", "--detach"]
            await self._project.publisher.git.run(
                "worktree", "add", *options, str(self.root), f"refs/heads/{branch}"
            )
        # Git writes the tracked files last, so that no symbolic link of the result is followed.
        await self._copy_ignored_files(contract, environment)
        if branch:
            await self._git.run("reset", "--quiet", "--hard", "--no-recurse-submodules")
        else:
            await self._project.repository.run_git(
                "read-tree",
                "--reset",
                "-u",
                self._project.result_commit,
                work_tree=self.root,
                index=self._index,
            )

    async def _copy_ignored_files(self, contract: Contract, environment: Mapping[str, str]) -> None:
        """Copy the user's dependencies and ignored files, without secrets and stale build products."""
        project, links = self._project, self.root.with_suffix(".links")
        snapshot, variables = project.snapshot, {**environment, **project.publisher.git.variables}
        user_root = Path(snapshot.origin.repository_root)
        self.root.mkdir(exist_ok=True)
        if not user_root.is_dir():
            return
        try:
            ignored = await link_ignored_files(project.directory, contract, variables, snapshot.origin, links)
            changes = await project.repository.list_changes(project.start_commit, project.result_commit)
            deleted_paths = [change.path for change in changes if change.mode == ABSENT_MODE]
            finder = BuildProductFinder(
                snapshot.source_directories, set(), [change.path for change in changes], deleted_paths
            )
            await asyncio.to_thread(lambda: delete_products(links, finder.find_products(links)))
            if links.exists():
                await clone_directory(links, self.root)
        finally:
            await delete_tree(links)
        for path in ignored.dependency_directories:
            await clone_directory(user_root / path, self.root / path)
        environments = [self.root / path for path in ignored.dependency_directories]
        await asyncio.to_thread(relocate_environments, environments, [user_root], self.root)

    async def _switch_branch(self, branch: str) -> bool:
        """Check out `branch`, or only its files if another working tree has it."""
        git, ref = self._git, f"refs/heads/{branch}"
        if await self.has_detached_commits():
            raise LidloopError(
                f"The checkout {self.root} has commits that are on no branch.",
                code=ErrorCode.CONFLICT,
                remedy=f"In it, run `git rebase {branch}`, then `git switch -C {branch}`.",
            )
        worktree = await git.read_text("for-each-ref", "--format=%(worktreepath)", ref)
        is_available = worktree in ("", str(self.root))
        target = ["--no-guess", branch] if is_available else ["--detach", ref]
        result = await git.run(
            "switch",
            "--quiet",
            "--no-recurse-submodules",
            *target,
            accepted_exit_codes=(0, 1, FATAL_EXIT_CODE),
        )
        if result.exit_code:
            raise LidloopError(
                f"The checkout {self.root} was not updated: {result.stderr}",
                code=ErrorCode.CONFLICT,
                remedy="Stash your edits in it, and open it again.",
            )
        return is_available

    async def _write_off_branch_files(self, previous_commit: str | None) -> None:
        """Write the files of nested repositories, which no branch has. A file that exists may be edited."""
        project, repository = self._project, self._project.repository
        if not (prefixes := tuple(project.snapshot.nested_repositories)):
            return
        entries = await repository.list_entries(project.result_commit)
        paths = [path for path in entries if path.startswith(prefixes)]
        if previous_commit:
            with suppress(LidloopError):  # a rebase has discarded `previous_commit`
                changes = await repository.list_changes(previous_commit, project.result_commit)
                paths = [
                    change.path
                    for change in changes
                    if change.path in entries and change.path.startswith(prefixes)
                ]
        async with repository.create_temporary_index(project.result_commit) as index:
            await repository.run_git(
                *("checkout-index", "--force", "-z", "--stdin"),
                stdin=join_null_terminated(paths),
                work_tree=self.root,
                index=index,
            )

    async def _require_no_edits(self) -> None:
        if paths := await self.list_edited_paths(include_untracked=True):
            raise LidloopError(
                f"The checkout {self.root} has an earlier result, and your edits to "
                f"{format_list(paths, MAX_LISTED_PATHS)}.",
                code=ErrorCode.CONFLICT,
                remedy="Move that directory elsewhere, and open the goal again.",
            )
