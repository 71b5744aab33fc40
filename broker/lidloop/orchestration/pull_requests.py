"""Pushes a goal's branch and opens its pull request. Only the control socket reaches this."""

import hashlib
from typing import NamedTuple

import msgspec

from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal.pull_request_text import merge_bodies, render_body
from lidloop.goal.store import GoalStore
from lidloop.host.github import GitHubCli
from lidloop.host.github_pulls import GitHubRepository, Pull
from lidloop.orchestration.manager import GoalManager
from lidloop.orchestration.reviews import get_settled_project, update_branch
from lidloop.protocol.enums import ReviewState
from lidloop.protocol.events import ReviewEvent
from lidloop.protocol.review_requests import (
    PreviewPullRequest,
    PublishPullRequest,
    PullRequest,
    PullRequestPreview,
)
from lidloop.utils.text import format_list
from lidloop.workspace.git.publish import BranchStatus
from lidloop.workspace.git.remote import Remote, RemoteBranches, filter_shell_variables
from lidloop.workspace.git.repository import split_null_terminated
from lidloop.workspace.git.user_git import UserGit
from lidloop.workspace.project import Project

MAX_LISTED_PATHS = 10


class _Plan(NamedTuple):
    preview: PullRequestPreview
    remote: Remote
    remote_tip: str | None
    repository: GitHubRepository | None
    head: str  # OWNER:BRANCH
    pull: Pull | None


async def preview_pull_request(
    manager: GoalManager, store: GoalStore, request: PreviewPullRequest
) -> PullRequestPreview:
    return (await _create_plan(manager, store, request)).preview


async def publish_pull_request(
    manager: GoalManager, store: GoalStore, request: PublishPullRequest
) -> PullRequest:
    preview, remote, remote_tip, repository, head, pull = await _create_plan(manager, store, request)
    if preview.digest != request.digest:
        raise LidloopError(
            "Nothing was published, because the branch or the pull request has changed since the preview.",
            code=ErrorCode.CONFLICT,
            remedy=f"Run `lidloop pr {store.id}` again.",
        )
    if remote_tip != preview.tip:
        await remote.push_commit(preview.tip, preview.branch, remote_tip)
    is_new = pull is None
    if repository and pull:
        pull = await repository.update_pull(pull.number, body=preview.body, base=preview.base)
    elif repository:
        pull = await repository.create_pull(
            title=preview.title, body=preview.body, head=head, base=preview.base, draft=request.draft
        )
    url = pull.html_url if pull else None
    if store.find_goal():
        with store.database.transaction(), store.edit_goal() as goal:
            goal.review = ReviewState.PUBLISHED if goal.is_over else None
            goal.pull_request_url = url or goal.pull_request_url
            store.add_event(
                f"Pushed {preview.branch} to {remote.name}" + (f": {url}" if url else ""), ReviewEvent()
            )
    return PullRequest(url, is_new, remote.name, preview.branch, preview.title, preview.body)


async def _create_plan(
    manager: GoalManager, store: GoalStore, request: PreviewPullRequest | PublishPullRequest
) -> _Plan:
    project = await get_settled_project(manager, store)
    environment = filter_shell_variables(request.environment)
    async with manager.results.lock_project(store):
        await project.upgrade_snapshot(environment)
        status = await update_branch(store, project, environment, sign=True)
    branch, tip = _require_publishable(store, project, status)
    git = UserGit(project.publisher.git.directory, {}).with_variables(environment)
    remote = await Remote.find(git, request.remote)
    branches = await remote.list_branches()
    await _require_known_tip(store, project, remote, branch, tip, branches)
    cli = GitHubCli(git.directory, environment)
    repository = await GitHubRepository.find(cli) if cli.is_installed else None
    head = f"{remote.owner or (repository.owner if repository else '')}:{branch}"
    pull = await repository.find_open_pull(head) if repository else None
    base = request.base or (
        pull.base.ref if pull else await _select_base(store, project, git, remote, branches)
    )
    if branch in (base, branches.default):
        raise LidloopError(
            f"The result's branch {branch} is the base branch of {remote.name}.", code=ErrorCode.INVALID_VALUE
        )
    # Local refs of the remote stand in for tips that have not been fetched.
    pushed = ["--ignore-missing", "--not", *set(branches.tips.values()), f"--remotes={remote.name}"]
    commits = await _read_log(git, "--format=%h %s", tip, *pushed)
    paths = sorted(
        set(await git.read_list("log", "-z", "--no-show-signature", "--format=", "--name-only", tip, *pushed))
    )
    start = project.snapshot.origin.head
    subjects = await _read_log(git, "--format=%s", "--first-parent", f"{start}..{tip}" if start else tip)
    changed_paths = (await project.get_result()).changed_paths
    body = render_body(store, subjects, changed_paths, has_user_commits=status.is_changed)
    warnings = await _list_warnings(project, git, status, branches.tips.get(branch), pushed)
    has_base_commit = bool(status.published and status.published.base_paths)
    preview = PullRequestPreview(
        remote=remote.name,
        remote_url=remote.display_url,
        branch=branch,
        base=base,
        tip=tip,
        commits=commits,
        paths=[path.encode(errors="replace").decode() for path in paths],
        title=pull.title if pull else next(iter(subjects[has_base_commit:]), store.title),
        body=merge_bodies(pull.body or "", body) if pull else body,
        url=pull.html_url if pull else None,
        repository_url=repository.url if repository else None,
        warnings=warnings,
        digest="",
    )
    preview.digest = hashlib.sha256(msgspec.json.encode(preview)).hexdigest()
    return _Plan(preview, remote, branches.tips.get(branch), repository, head, pull)


def _require_publishable(store: GoalStore, project: Project, status: BranchStatus) -> tuple[str, str]:
    """Return the branch and its tip."""
    remedy = f"Run `lidloop continue {store.id} TEXT`, which includes your commits and updates the branch."
    if project.result_commit == project.start_commit:
        message, remedy = f"Goal {store.id} changed nothing.", ""
    elif not (status.name and status.tip):
        message, remedy = (
            f"The result of goal {store.id} is on no branch.",
            f"Use `lidloop apply {store.id}`.",
        )
    elif not store.goal.branch:
        message = f"The branch {status.name} lacks the result, as it was in use or changed."
        remedy = remedy if status.is_changed else "Switch to another branch, and try again."
    elif not status.published:
        message = f"An earlier version created {status.name}, which may have your uncommitted work."
    elif status.signing_error and not status.is_changed:
        message = f"Your git signs commits, but {status.signing_error.rstrip('.')}."
        remedy = "Unlock your signing key, and try again."
    else:
        return status.name, status.tip
    raise LidloopError(f"Nothing was published. {message}", code=ErrorCode.INVALID_STATE, remedy=remedy)


async def _require_known_tip(
    store: GoalStore, project: Project, remote: Remote, branch: str, tip: str, branches: RemoteBranches
) -> None:
    """Refuse to replace commits on the remote that neither the branch nor an earlier result has."""
    if not (remote_tip := branches.tips.get(branch)):
        return
    for known_tip in dict.fromkeys([tip, *reversed(project.publisher.list_own_tips())]):
        if await project.publisher.git.is_ancestor(remote_tip, known_tip):
            return
    raise LidloopError(
        f"Nothing was published. The branch {branch} on {remote.name} has commits that yours lacks.",
        code=ErrorCode.CONFLICT,
        remedy=f"Run `git pull --rebase {remote.name} {branch}` in the path of `lidloop open {store.id}`.",
    )


async def _select_base(
    store: GoalStore, project: Project, git: UserGit, remote: Remote, branches: RemoteBranches
) -> str:
    """Return the default branch if it has the start commit, or else the branch of the start."""
    goal, start = store.goal, project.snapshot.origin.head
    default = branches.default or next((name for name in ("main", "master") if name in branches.tips), None)

    async def has_start(name: str) -> bool:
        tips = (branches.tips[name], f"refs/remotes/{remote.name}/{name}")
        return bool(start) and any([await git.is_ancestor(str(start), tip) for tip in tips])

    source = (goal.base_ref or "").removeprefix(f"{remote.name}/")
    if source in branches.tips and not goal.after:
        return source
    if default and await has_start(default):
        return default
    if source in branches.tips:
        return source
    if goal.after and source:
        raise LidloopError(
            f"Goal {goal.id} builds on goal {goal.after}, whose branch {source} is not on {remote.name}.",
            code=ErrorCode.INVALID_STATE,
            remedy=f"Run `lidloop pr {goal.after}` first, or choose a base with --base.",
        )
    current = await git.read_text("branch", "--show-current")
    if current in branches.tips and current != goal.branch and start and await git.is_ancestor(start, "HEAD"):
        return current
    if default:
        return default
    raise LidloopError(
        f"{remote.name} has no default branch.", code=ErrorCode.NOT_FOUND, remedy="Choose a base with --base."
    )


async def _list_warnings(
    project: Project, git: UserGit, status: BranchStatus, remote_tip: str | None, pushed: list[str]
) -> list[str]:
    origin, warnings = project.snapshot.origin, []
    if origin.head and (count := int(await git.read_text("rev-list", "--count", origin.head, *pushed))):
        warnings.append(f"It also publishes {count} of your earlier commits that the remote lacks.")
    if status.published and (paths := split_null_terminated(status.published.base_paths)):
        names = format_list(origin.format_paths(paths), MAX_LISTED_PATHS)
        warnings.append(f"It publishes your uncommitted changes that the result depends on: {names}.")
    if remote_tip and not await git.is_ancestor(remote_tip, str(status.tip)):
        warnings.append("It replaces the commits that were pushed earlier, because the branch was rewritten.")
    return warnings


async def _read_log(git: UserGit, *arguments: str) -> list[str]:
    output = (await git.run("log", "-z", "--reverse", "--no-show-signature", *arguments)).stdout
    return output.decode(errors="replace").split("\0")[:-1]
