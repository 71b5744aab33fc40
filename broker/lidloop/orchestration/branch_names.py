"""Validates the name that the user chose for a result branch, before any work is paid for."""

from pathlib import Path

from lidloop.errors import ErrorCode, LidloopError
from lidloop.orchestration.manager import GoalManager
from lidloop.protocol.control import Launch
from lidloop.protocol.enums import GoalState
from lidloop.protocol.records import ACTIVE_STATES
from lidloop.workspace.git.origin import find_origin
from lidloop.workspace.git.publish import find_conflicting_branch
from lidloop.workspace.git.user_git import UserGit

MAX_NAME_BYTES = 200


async def validate_branch_name(manager: GoalManager, request: Launch, name: str) -> None:
    project_directory = request.contract.project_directory
    origin = await find_origin(Path(project_directory).resolve(), request.environment)
    git = UserGit(origin.repository_root, request.environment)
    goals = manager.goals.find_by_state(*ACTIVE_STATES, GoalState.PAUSED)
    owner_ids = [
        goal.id
        for goal in goals
        if goal.project_directory == project_directory
        and manager.get_store(goal.id).settings.branch_name == name
    ]
    remedy = "Choose another name."
    if not origin.git_directory:
        message, remedy = f"{project_directory} is not a git repository.", "Omit --branch."
    elif not await _is_valid_name(git, name):
        message = f"{name[:MAX_NAME_BYTES]!r} is not a valid branch name."
        remedy = "Use a name such as fix/export-rows, without spaces."
    elif existing := await find_conflicting_branch(git, name):
        message = f"The branch {existing} already exists."
        remedy += f" To start from that branch, add --from {existing}."
    elif owner_ids:
        message = f"Goal {owner_ids[0]} will create the branch {name}."
    else:
        return
    raise LidloopError(message, code=ErrorCode.INVALID_VALUE, field="--branch", remedy=remedy)


async def _is_valid_name(git: UserGit, name: str) -> bool:
    if name in ("HEAD", "@") or name.startswith(("-", "refs/")) or not name.isprintable():
        return False
    result = await git.run("check-ref-format", f"refs/heads/{name}", accepted_exit_codes=(0, 1))
    return not result.exit_code and len(name.encode()) <= MAX_NAME_BYTES
