"""Prepares an ended goal's files for a follow-up, from its git objects and the user's repository alone.

A plan changes nothing that the goal's result depends on until `activate_plan`, which can be repeated.
"""

from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from lidloop.contract.types import Contract
from lidloop.errors import ErrorCode, LidloopError
from lidloop.host.subprocesses import delete_tree
from lidloop.utils.files import sync_directory
from lidloop.utils.text import format_list
from lidloop.workspace.git.followup_base import (
    FollowupBase,
    PublishedBase,
    load_followup_base,
    save_followup_base,
)
from lidloop.workspace.git.publish import BranchStatus, accept_tip
from lidloop.workspace.git.replay import BranchImporter, Replay, replay_commits
from lidloop.workspace.git.repository import split_null_terminated
from lidloop.workspace.git.snapshot import Snapshot, restore_snapshot
from lidloop.workspace.git.snapshot_source import SnapshotSource
from lidloop.workspace.git.user_git import filter_git_variables
from lidloop.workspace.project import Project
from lidloop.workspace.setup import INHERITED_HOSTS_FILE_NAME
from lidloop.workspace.state_files import save_state
from lidloop.workspace.withheld_files import WithheldFiles

MAX_LISTED_PATHS = 10
# What a goal keeps when it gets a new snapshot.
INHERITED_FILE_PATTERNS = ("branch", "published", "apply-backup-*", INHERITED_HOSTS_FILE_NAME)


class FollowupPlan(Struct, frozen=True):
    """The state of a goal's files at the start of a follow-up."""

    snapshot: Snapshot = field(name="snapshot")
    base: FollowupBase = field(name="base")
    has_new_snapshot: bool = field(name="new_snapshot")  # its files are in the staged directory
    user_tip: str | None = field(name="user_tip")  # the tip of the branch, if the user has changed it


class FollowupPlanner:
    """Plans one follow-up of `project`. `shell_environment` configures the user's git."""

    def __init__(
        self,
        project: Project,
        contract: Contract,
        environment: Mapping[str, str],
        shell_environment: Mapping[str, str],
    ) -> None:
        self._original = self._project = project
        self._contract = contract
        self._environment = environment
        self._shell_environment = shell_environment
        self._git = project.publisher.git
        self._previous = load_followup_base(project.directory) or FollowupBase("", project.start_commit)
        self._omitted_paths = set(self._previous.omitted_paths)

    async def create_plan(
        self, status: BranchStatus, *, is_proven: bool, rebase: bool, source: SnapshotSource | None
    ) -> FollowupPlan:
        """Include the user's changes to the branch. With `rebase`, move to `source` or the working tree."""
        result, previous = self._original.result_commit, self._previous
        await discard_plan(self._original.directory)
        user_tip = status.tip if status.is_changed else None
        if user_tip:
            base = await self._include_branch(status, user_tip)
        elif not is_proven and (previous.conflicting_paths or await self._original.is_unfinished(result)):
            base = replace(previous, reviewed_commit=result)  # the follow-up replaces the unfinished commit
        else:
            is_final = status.tip and status.published and not status.signing_error
            base = FollowupBase(result, result, status.published if is_final else previous.published)
        if rebase:
            base = await self._rebase(base, source)
        snapshot = self._project.snapshot
        if self._project is self._original:
            environment = {**self._environment, **self._git.variables}
            snapshot = await restore_snapshot(self._project.directory, self._contract, environment, snapshot)
        base = replace(base, omitted_paths=sorted(self._omitted_paths))
        return FollowupPlan(snapshot, base, self._project is not self._original, user_tip)

    async def _include_branch(self, status: BranchStatus, tip: str) -> FollowupBase:
        original, published = self._original, status.published
        head = original.snapshot.origin.head
        published_commit = published.commit if published else original.result_commit
        fork_point = await self._find_fork_point(status, tip)
        commit = None
        if fork_point == head and status.published_tip:
            if await self._git.is_ancestor(status.published_tip, tip):
                commit = await self._import_commits(status.published_tip, tip, published_commit)
            elif head:  # the user has rewritten the goal's commits
                commit = await self._import_commits(head, tip, original.start_commit)
                commit = commit and await self._add_off_branch_changes(published, commit)
        if commit is None and fork_point:  # the branch has a new base, or conflicts with uncommitted work
            await self._take_snapshot(SnapshotSource(fork_point), [original.result_commit, published_commit])
            commit = await self._import_commits(fork_point, tip, self._project.start_commit)
            commit = commit and await self._add_off_branch_changes(published, commit)
        if commit is None:
            raise LidloopError(
                f"The commits on the branch {status.name} cannot be combined with the goal's result.",
                code=ErrorCode.CONFLICT,
                remedy=f"Start a new goal from it with `lidloop run --from {status.name}`.",
            )
        # The branch lacks the latest result if the user changed it while the goal was running.
        replay = await replay_commits(
            self._project.repository, published_commit, original.result_commit, commit
        )
        return self._create_base(replay, published and replace(published, commit=commit, tip=tip))

    async def _find_fork_point(self, status: BranchStatus, tip: str) -> str | None:
        """Return the newest commit of `tip` that is also on the project's own branches."""
        head = self._original.snapshot.origin.head
        patterns = ["refs/heads/main", "refs/heads/master", "refs/remotes/*/HEAD"]
        patterns += ["refs/remotes/*/main", "refs/remotes/*/master"]
        listing = await self._git.read_text("for-each-ref", "--format=%(objectname)", *patterns)
        candidates = [*listing.split(), *(["HEAD"] if await self._git.has_commit("HEAD") else [])]
        # A ref that has the goal's own commits is no base, unless the goal is rebased onto it.
        own_commits = [status.published_tip or tip, tip]
        bases = [
            candidate
            for candidate in candidates
            if not any([await self._git.is_ancestor(commit, candidate) for commit in own_commits])
        ]
        if not (bases := [*filter(None, [head]), *bases]):
            return None
        result = await self._git.run("merge-base", tip, *bases, accepted_exit_codes=(0, 1))
        return result.stdout.decode().strip() or None

    async def _import_commits(self, old_tip: str, tip: str, new_base: str) -> str | None:
        origin = self._project.snapshot.origin
        importer = BranchImporter(self._project.repository, self._git, self._contract, origin)
        commit = await importer.import_commits(old_tip, tip, new_base)
        self._omitted_paths.update(origin.format_paths(importer.omitted_paths))
        return commit

    async def _add_off_branch_changes(self, published: PublishedBase | None, commit: str) -> str:
        if not (published and (paths := set(split_null_terminated(published.off_branch_paths)))):
            return commit
        changes = await self._original.repository.list_changes(self._original.start_commit, published.commit)
        repository = self._project.repository
        tree = await repository.create_edited_tree(commit, (item for item in changes if item.path in paths))
        return await repository.create_commit(tree, [commit], "Keep the changes that are on no branch")

    async def _rebase(self, base: FollowupBase, source: SnapshotSource | None) -> FollowupBase:
        if self._omitted_paths:
            raise LidloopError(
                "A rebase would drop your changes to files that sessions cannot see: "
                f"{format_list(sorted(self._omitted_paths), MAX_LISTED_PATHS)}.",
                code=ErrorCode.CONFLICT,
                remedy="Rebase the branch with git, and then continue the goal without --rebase.",
            )
        old_start = self._project.start_commit
        await self._take_snapshot(source, [base.reviewed_commit])
        project = self._project
        replay = await replay_commits(
            project.repository, old_start, base.reviewed_commit, project.start_commit
        )
        if not replay.conflicting_paths and (marked := await project.list_marked_paths(replay.commit)):
            # The conflicts of an earlier rebase are still unresolved.
            return FollowupBase(replay.commit, project.start_commit, None, marked, base.conflict_message)
        return self._create_base(replay, None)

    def _create_base(self, replay: Replay, published: PublishedBase | None) -> FollowupBase:
        paths = self._project.snapshot.origin.format_paths(replay.conflicting_paths)
        return FollowupBase(
            replay.commit, replay.last_clean_commit, published, paths, replay.conflict_message
        )

    async def _take_snapshot(self, source: SnapshotSource | None, commits: list[str]) -> None:
        """Take a new snapshot in the staged directory, and copy `commits` to its repository."""
        original, staged_directory = self._original, _get_staged_directory(self._original.directory)
        temporary_directory = staged_directory.with_suffix(".tmp")
        await delete_tree(temporary_directory)
        project = Project(temporary_directory, self._contract, self._environment)
        shell_variables = filter_git_variables(self._shell_environment)
        await project.take_snapshot(
            shell_variables, source, None if self._shell_environment else original.git_settings
        )
        pack_prefix = project.repository.directory / "objects/pack/pack"
        pack_prefix.parent.mkdir(exist_ok=True)
        await self._project.repository.run_git(
            "pack-objects", "--quiet", "--revs", pack_prefix, stdin="\n".join([*commits, ""]).encode()
        )
        for pattern in INHERITED_FILE_PATTERNS:
            for path in original.directory.glob(pattern):
                path.copy_into(project.directory, follow_symlinks=False, preserve_metadata=True)
        for path_name in WithheldFiles(
            original.directory, self._contract, original.snapshot
        ).list_granted_paths():
            project.grant_withheld_file(f"{original.snapshot.origin.repository_root}/{path_name}")
        await delete_tree(staged_directory)
        temporary_directory.rename(staged_directory)
        self._project = Project(staged_directory, self._contract, self._environment)


def activate_plan(goal_directory: Path, plan: FollowupPlan) -> None:
    """Make `plan` the state of `goal_directory`. Any `Project` of it must then reload its snapshot."""
    if plan.has_new_snapshot and (staged_directory := _get_staged_directory(goal_directory)).exists():
        if goal_directory.exists():
            goal_directory.rename(_get_replaced_directory(goal_directory))
        staged_directory.rename(goal_directory)
        sync_directory(goal_directory.parent)
    save_state(goal_directory / "snapshot", plan.snapshot)
    save_followup_base(goal_directory, plan.base)
    save_state(goal_directory / "result", plan.base.reviewed_commit)
    if plan.user_tip:
        accept_tip(goal_directory, plan.user_tip)


async def discard_plan(goal_directory: Path) -> None:
    """Delete the files of a plan that was not activated, and those that an activated one replaced."""
    staged_directory = _get_staged_directory(goal_directory)
    for directory in (
        staged_directory,
        staged_directory.with_suffix(".tmp"),
        _get_replaced_directory(goal_directory),
    ):
        await delete_tree(directory)


def _get_staged_directory(goal_directory: Path) -> Path:
    return goal_directory.with_name(f"{goal_directory.name}-staged")


def _get_replaced_directory(goal_directory: Path) -> Path:
    return goal_directory.with_name(f"{goal_directory.name}-replaced")
