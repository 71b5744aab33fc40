"""Publishes a goal's result as a branch, and records how the branch differs from what was checked."""

from collections.abc import Mapping

from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal.store import GoalStore
from lidloop.protocol.events import BranchEvent, WarningEvent
from lidloop.store.table import RecordTable
from lidloop.utils.text import format_list
from lidloop.workspace.git.publish import Publication
from lidloop.workspace.project import Project

MAX_LISTED_PATHS = 10


async def publish_result(
    store: GoalStore, project: Project, signing_environment: Mapping[str, str] | None = None
) -> LidloopError | None:
    """Publish the branch, and return any failure. It is only a warning: `diff` and `apply` still work."""
    publication, failure, base = None, None, project.followup_base
    try:
        if paths := await project.list_unresolved_paths(project.result_commit):
            raise LidloopError(
                f"The conflicts in {format_list(paths, MAX_LISTED_PATHS)} are unresolved, so its branch "
                "still has the earlier result.",
                code=ErrorCode.CONFLICT,
            )
        publication = await project.publish_branch(
            f"lidloop/{store.id}", store.settings.branch_name, signing_environment
        )
    except LidloopError as error:
        failure = error
    notes = _format_notes(publication, base.conflicting_paths if base else []) if publication else []
    branch = publication.branch if publication else None  # an earlier branch does not have this result
    if publication and branch:
        off_branch_count = len(publication.off_branch_paths)
    else:
        off_branch_count = len((await project.get_result()).changed_paths)
    with store.database.transaction(), store.edit_goal() as goal:
        _get_notes_table(store).put(store.id, notes)
        goal.branch, goal.off_branch_count = branch, off_branch_count
        if failure:
            store.add_event(f"The result could not be published as a branch. {failure}", WarningEvent())
        elif branch:
            store.add_event(goal.result_location, BranchEvent())
    return failure


def has_format_1_branch(store: GoalStore) -> bool:
    """Return whether the goal has a branch, but no record of the changes that the branch lacks."""
    return _get_notes_table(store).get(store.id) is None and store.goal.branch is not None


async def record_format_1_branch(store: GoalStore, project: Project) -> None:
    """Record the changes in nested repositories, which a branch of a format 1 version lacks."""
    snapshot, paths = project.snapshot, []
    if prefixes := tuple(snapshot.nested_repositories):
        changes = await project.repository.list_changes(project.start_commit, project.result_commit)
        paths = snapshot.origin.format_paths(
            change.path for change in changes if change.path.startswith(prefixes)
        )
    if not has_format_1_branch(store):  # it was published again meanwhile
        return
    with store.database.transaction(), store.edit_goal() as goal:
        notes = _format_notes(Publication(goal.branch, paths, [], []), [])
        goal.unproven = [*goal.unproven, *_get_notes_table(store).put(store.id, notes)]
        goal.off_branch_count = len(paths)


def get_publication_notes(store: GoalStore) -> list[str]:
    """Return what the user should know about the branch before trusting it."""
    return _get_notes_table(store).get(store.id) or []


def _get_notes_table(store: GoalStore) -> RecordTable[list[str]]:
    return RecordTable(store.database, "publication", list[str], store.id)


def _format_notes(publication: Publication, conflicting_paths: list[str]) -> list[str]:
    notes = {
        "A session resolved the conflicts of a rebase": conflicting_paths,
        "The commits are unsigned until `lidloop pr` signs them": list(
            filter(None, [publication.signing_error])
        ),
        "These changes are in a nested repository or are ignored by git, so no branch has them": (
            publication.off_branch_paths
        ),
        "The result depends on your uncommitted changes, which are the branch's first commit": (
            publication.base_paths
        ),
        "The sessions and checks ran with uncommitted changes that are not on the branch": (
            publication.uncommitted_paths if publication.branch else []
        ),
    }
    return [f"{text}: {format_list(paths, MAX_LISTED_PATHS)}" for text, paths in notes.items() if paths]
