"""Grants, permission requests, and the limits on the paths that a result may change."""

from lidloop.contract.config import Config
from lidloop.contract.types import Action, PermissionCheck
from lidloop.goal.records import Grant, PermissionRequest
from lidloop.goal.store import GoalStore
from lidloop.protocol.events import PermissionRequestEvent
from lidloop.protocol.records import GrantScope
from lidloop.tools.guard import Guard
from lidloop.utils.text import format_list
from lidloop.workspace.project import Project
from lidloop.workspace.workspace import Workspace
from lidloop_resources import render_prompt

MAX_PERMISSION_REQUESTS = 1000
MAX_LISTED_PATHS = 20


def is_granted(store: GoalStore, config: Config, action: Action, *, include_spent: bool = False) -> bool:
    """Whether `config` or the goal has a grant of `action`. This has no side effect.

    With `include_spent`, a single-use grant that has been used counts too.
    """
    if action in config.granted:
        return True
    grant = store.grants.get(_get_key(action))
    return grant is not None and (include_spent or not (grant.is_single_use and grant.is_used))


def check_permission(store: GoalStore, session_id: str, action: Action) -> str | None:
    """Use a grant of `action` and return None, or store a permission request and return its id."""
    if not is_granted(store, store.config_file.load_or_default(), action):
        return _add_permission_request(store, session_id, action)
    # A use of the config's grant is stored as a spent one: revoking it then denies further uses, but does
    # not discard a file that was written under it.
    grant = store.grants.get(_get_key(action)) or Grant(action, is_single_use=True)
    if not grant.is_used:
        grant.is_used = True
        store.grants.put(_get_key(action), grant)
    return None


def add_grant(store: GoalStore, action: Action, scope: GrantScope) -> None:
    if scope == "always":
        store.config_file.add_grant(action)
    previous = store.grants.get(_get_key(action))
    is_single_use = scope == "once" and (previous is None or previous.is_single_use)
    store.grants.put(_get_key(action), Grant(action, is_single_use))


def find_disallowed_paths(store: GoalStore, guard: Guard, changed_paths: list[str]) -> list[str]:
    """Return those of `changed_paths` that neither `guard` nor a grant allows to change.

    A command can write anywhere in its workspace, so the limits are enforced on the commit.
    """
    config = store.config_file.load_or_default()
    return [
        path
        for path in changed_paths
        if not (guard.can_write(path) or is_granted(store, config, Action("write", path), include_spent=True))
    ]


def get_path_violation(
    store: GoalStore, guard: Guard, request_permission: PermissionCheck, changed_paths: list[str]
) -> str | None:
    """Store permission requests for the disallowed `changed_paths`, and describe them for a model."""
    paths = find_disallowed_paths(store, guard, changed_paths)
    if not paths:
        return None
    entries = [
        f"{path} (request {request_permission(Action('write', path))})" for path in paths[:MAX_LISTED_PATHS]
    ]
    return render_prompt(
        "team.paths_not_permitted", paths=format_list(entries + paths[MAX_LISTED_PATHS:], MAX_LISTED_PATHS)
    )


async def commit_work(
    store: GoalStore, project: Project, workspace: Workspace, guard: Guard, message: str, *, is_solo: bool
) -> str:
    """Commit `workspace`, reverting the disallowed files that `setup` itself rewrites, such as lock files."""
    commit = await workspace.commit_changes(message)
    if paths := find_disallowed_paths(store, guard, store.settings.setup_changed_paths):
        base_commit = project.start_commit if is_solo else await project.find_merge_base(commit)
        return await project.revert_paths(commit, paths, base_commit)
    return commit


def _add_permission_request(store: GoalStore, session_id: str, action: Action) -> str:
    key = f"{session_id} {_get_key(action)}"
    if previous := store.permission_requests.get(key):
        return previous.id
    if (request_count := store.permission_requests.count()) >= MAX_PERMISSION_REQUESTS:
        return f"(none: the goal has reached its limit of {MAX_PERMISSION_REQUESTS} permission requests)"
    request = PermissionRequest(f"r{request_count + 1}", session_id, action)
    with store.database.transaction():
        store.permission_requests.put(key, request)
        text = f"{request.id}: {action.kind} {action.target}"
        store.add_event(text, PermissionRequestEvent(request.id), session_id)
    return request.id


def _get_key(action: Action) -> str:
    return f"{action.kind} {action.target}"
