"""Publishes a result as a branch of the user's repository. Only objects and that branch are written."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from lidloop.errors import ErrorCode, LidloopError
from lidloop.workspace.git import signing
from lidloop.workspace.git.branch_builder import BranchBuilder, BranchContent
from lidloop.workspace.git.followup_base import PublishedBase, load_followup_base
from lidloop.workspace.git.repository import Repository, join_null_terminated, split_null_terminated
from lidloop.workspace.git.snapshot import Snapshot
from lidloop.workspace.git.user_git import UserGit, filter_git_variables
from lidloop.workspace.state_files import load_state, save_state

# A branch that a format 1 version created is never rewritten, so later results get this suffix.
SUCCESSOR_BRANCH_SUFFIX = "-2"
CHECKOUT_DIRECTORY_NAME = "checkout"  # beside the directory that has the private repository
RECORD_FILE_NAME = "branch"


class Publication(NamedTuple):
    """The outcome of publishing. Paths are relative to the project directory; see `BranchContent`."""

    branch: str | None  # None if none of the result's changes can be on a branch
    off_branch_paths: list[str]
    base_paths: list[str]
    uncommitted_paths: list[str]
    signing_error: str = ""  # why the commits are unsigned, although the user's git signs


class BranchStatus(NamedTuple):
    """A goal's branch in the user's repository, and what was last published on it."""

    name: str | None
    tip: str | None  # `published_tip` if the branch was deleted, and None if that commit is gone too
    published_tip: str | None
    published: PublishedBase | None  # None for a branch that a format 1 version created
    worktree: str = ""  # the working tree in which it is checked out
    signing_error: str = ""

    @property
    def is_changed(self) -> bool:
        """Whether the user has moved the branch."""
        return self.tip not in (None, self.published_tip)


class _BranchRecord(Struct, frozen=True):
    """What has been published for a goal."""

    tips: list[str] = field(name="tips")  # oldest first
    off_branch_paths: bytes = field(name="off_branch")  # of the last tip, each terminated by a null byte
    base_paths: bytes = field(default=b"", name="base")
    name: str | None = field(default=None, name="name")
    commit: str | None = field(default=None, name="commit")  # the result that the last tip has
    signed_ids: dict[str, str] = field(default_factory=dict, name="signed")  # by unsigned commit
    signing_error: str = field(default="", name="signing_error")


def accept_tip(goal_directory: Path, tip: str) -> None:
    """Record that the result includes the user's commits up to `tip`, so that the branch may be updated."""
    record = load_state(goal_directory / RECORD_FILE_NAME, _BranchRecord)
    base = load_followup_base(goal_directory)
    if record and base and record.tips[-1] != tip:
        commit = base.published.commit if base.published else base.reviewed_commit
        save_state(
            goal_directory / RECORD_FILE_NAME, replace(record, tips=[*record.tips, tip], commit=commit)
        )


class BranchPublisher:
    """Creates and updates a goal's branch, unless the user has taken it over."""

    def __init__(self, repository: Repository, snapshot: Snapshot, environment: Mapping[str, str]) -> None:
        self._repository = repository
        self._snapshot = snapshot
        self._directory = repository.directory.parent
        self._record_file = self._directory / RECORD_FILE_NAME
        self._format_1_file = self._directory / "published"
        # A format 1 goal that continues after a restart has no shell, only the broker's environment.
        variables = (
            snapshot.git_settings.variables if snapshot.git_settings else filter_git_variables(os.environ)
        )
        self.git = UserGit(snapshot.origin.repository_root, {**environment, **variables})

    async def publish_result(
        self,
        result_commit: str,
        branch: str,
        preferred_branch: str | None = None,
        signing_environment: Mapping[str, str] | None = None,
    ) -> Publication:
        """Publish as `preferred_branch` if that name is still free, and otherwise as `branch`.

        `signing_environment` is that of a user who is present to unlock the signing key.
        """
        origin, record = self._snapshot.origin, self._load_record() or _BranchRecord([], b"")
        if not self.git.directory.is_dir():
            raise LidloopError(f"{self.git.directory} does not exist.", code=ErrorCode.NOT_FOUND)
        base, content = await self._build_commits(result_commit)
        if record.name:
            branch = record.name
        elif self._format_1_file.exists():
            branch += SUCCESSOR_BRANCH_SUFFIX
        elif preferred_branch and not await find_conflicting_branch(self.git, preferred_branch):
            branch = preferred_branch
        tip, signing_error = None if content.tip == origin.head else content.tip, ""
        if tip and tip != base and await signing.is_signing_enabled(self.git):
            try:
                tip = await self._sign_commits(base, tip, record, signing_environment)
            except LidloopError as error:
                signing_error = error.message
        updated_record = replace(
            record,
            tips=[*record.tips, tip or ""],
            off_branch_paths=join_null_terminated(content.off_branch_paths),
            base_paths=join_null_terminated(content.base_paths),
            name=branch if tip else None,
            commit=result_commit,
            signing_error=signing_error,
        )
        await self._update_branch(branch, updated_record)
        return Publication(
            branch=branch if tip else None,
            off_branch_paths=origin.format_paths(content.off_branch_paths),
            base_paths=origin.format_paths(content.base_paths),
            uncommitted_paths=origin.format_paths(content.uncommitted_paths),
            signing_error=signing_error,
        )

    async def list_unpublished_paths(self, paths: list[str], branch: str) -> list[str]:
        """Return those of the result's `paths` that are neither on `branch` nor merged from it."""
        if record := self._load_record():
            off_branch_paths = set(split_null_terminated(record.off_branch_paths))
        else:
            nested_repositories = tuple(self._snapshot.nested_repositories)
            off_branch_paths = {path for path in paths if path.startswith(nested_repositories)}
        if (tips := self.list_own_tips()) and await self._is_reachable(branch, tips[-1]):
            return [path for path in paths if path in off_branch_paths]
        return paths

    async def find_tip(self, branch: str) -> tuple[str | None, bool]:
        """Return the tip of `branch`, and whether the user moved it. A deleted branch has its last tip."""
        status = await self.get_status(branch)
        return status.tip or status.published_tip, status.is_changed

    async def get_status(self, branch: str | None) -> BranchStatus:
        """Return the status of `branch`, or for None of the branch that has an earlier result."""
        record, tips = self._load_record(), self.list_own_tips()
        name = (record and record.name) or branch
        if not (name and tips and self.git.directory.is_dir()):
            return BranchStatus(None, None, None, None)
        tip, worktree = await self._read_branch(name)
        if not tip and await self.git.has_commit(tips[-1]):
            tip = tips[-1]
        published = None
        if record and record.commit:
            published = PublishedBase(record.commit, tips[-1], record.off_branch_paths, record.base_paths)
        signing_error = record.signing_error if record else ""
        return BranchStatus(name, tip or None, tips[-1], published, worktree, signing_error)

    def list_own_tips(self) -> list[str]:
        """Return the commits that were published, or that a result includes, oldest first."""
        record = self._load_record()
        return list(filter(None, record.tips if record else load_state(self._format_1_file, list[str]) or []))

    def _load_record(self) -> _BranchRecord | None:
        return load_state(self._record_file, _BranchRecord)

    async def _build_commits(self, result_commit: str) -> tuple[str | None, BranchContent]:
        """Return the commit that is built on, and the content. A follow-up keeps the published commits."""
        snapshot, followup = self._snapshot, load_followup_base(self._directory)
        published = followup.published if followup else None
        if published and await self.git.has_commit(published.tip):
            origin = replace(snapshot.origin, head=published.tip)
            snapshot = replace(snapshot, origin=origin, start_commit=published.commit)
        else:
            published = PublishedBase("", "")
        builder = await BranchBuilder.create(self._repository, snapshot, self.git)
        settings = snapshot.git_settings or await self.git.read_settings()
        content = await builder.build_commits(result_commit, settings)
        off_branch_paths = {*content.off_branch_paths, *split_null_terminated(published.off_branch_paths)}
        return snapshot.origin.head, BranchContent(
            content.tip,
            sorted(off_branch_paths),
            sorted({*content.base_paths, *split_null_terminated(published.base_paths)}),
            [path for path in content.uncommitted_paths if path not in off_branch_paths],
        )

    async def _sign_commits(
        self, base: str | None, tip: str, record: _BranchRecord, environment: Mapping[str, str] | None
    ) -> str:
        git = self.git.with_variables(environment or {})
        timeout = signing.INTERACTIVE_TIMEOUT_SECONDS if environment else signing.UNATTENDED_TIMEOUT_SECONDS
        return await signing.sign_commits(git, base, tip, record.signed_ids, timeout)

    async def _is_reachable(self, branch: str, tip: str) -> bool:
        """Return whether `branch` exists, perhaps rebased, or any other ref contains `tip`."""
        try:
            for selector in (f"refs/heads/{branch}", f"--contains={tip}"):
                if await self.git.read_text("for-each-ref", "--count=1", selector):
                    return True
        except OSError, LidloopError:  # the repository or the commit no longer exists
            pass
        return False

    async def _read_branch(self, branch: str) -> tuple[str, str]:
        """Return the tip of `branch` and the working tree that has it checked out, each "" if none."""
        options = ["--count=1", "--format=%(objectname) %(worktreepath)"]
        tip, _, worktree = (
            await self.git.read_text("for-each-ref", *options, f"refs/heads/{branch}")
        ).partition(" ")
        return tip, worktree

    async def _update_branch(self, branch: str, record: _BranchRecord) -> None:
        """Point `branch` at the last tip of `record`, or delete the branch if that is empty."""
        (*own_tips, tip), ref = record.tips, f"refs/heads/{branch}"
        current_tip, worktree = await self._read_branch(branch)
        is_own_checkout = worktree == str(self._directory.with_name(CHECKOUT_DIRECTORY_NAME))
        is_taken = (worktree and not is_own_checkout) or (current_tip and current_tip not in own_tips)
        if current_tip != tip and is_taken:
            raise LidloopError(
                f"The branch {branch} is checked out or has your own commits, so it was not updated.",
                code=ErrorCode.CONFLICT,
                remedy="`lidloop diff` and `lidloop apply` give the latest result.",
            )
        save_state(self._record_file, record)
        if current_tip == tip:
            return
        if worktree and Path(worktree).is_dir():  # its files change only when the user opens it again
            await UserGit(worktree, self.git.variables).run("update-ref", "--no-deref", "HEAD", current_tip)
        await self.git.run("update-ref", *([ref, tip] if tip else ["-d", ref]), current_tip)


async def find_conflicting_branch(git: UserGit, name: str) -> str | None:
    """Return a branch whose name is `name`, or is a directory of it or below it."""
    names = (await git.read_text("for-each-ref", "--format=%(refname:lstrip=2)", "refs/heads/")).splitlines()
    path = f"{name}/".casefold()  # the file system may ignore case
    return next(
        (other for other in names if path.startswith(key := f"{other}/".casefold()) or key.startswith(path)),
        None,
    )
