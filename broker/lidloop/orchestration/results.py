"""Operations on the user's working tree, and the check that a removal loses no work."""

import asyncio
import logging
import sqlite3
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import publication
from lidloop.goal.store import GoalStore
from lidloop.protocol.enums import GoalState, ReviewState
from lidloop.protocol.events import AppliedEvent, WarningEvent
from lidloop.protocol.records import ENDED_STATES, Goal
from lidloop.store.database import Database
from lidloop.store.table import RecordTable
from lidloop.utils.text import format_list
from lidloop.workspace.project import Project

log = logging.getLogger(__name__)

# A goal has a record of this kind while its `applied` field may disagree with the working tree.
PENDING_RECORD_KIND = "pending_apply"
MAX_LISTED_PATHS = 10


class ResultManager:
    """Applies and undoes results, one at a time for each project, and recovers interrupted ones."""

    def __init__(self, database: Database, get_project: Callable[[GoalStore], Project]) -> None:
        self._database = database
        self._get_project = get_project
        self._project_locks = WeakValueDictionary[str, asyncio.Lock]()
        self._tasks: set[asyncio.Task[object]] = set()

    async def apply_result(self, store: GoalStore) -> list[str]:
        """Apply the result, and return the changed paths. Cancelling the caller does not stop it."""
        return await asyncio.shield(self._start_operation(store, Project.apply_result, "Applied to"))

    async def undo_apply(self, store: GoalStore) -> list[str]:
        """Undo the applied result, and return the changed paths. Cancelling the caller does not stop it."""
        return await asyncio.shield(self._start_operation(store, Project.undo_apply, "Removed from"))

    def start_recovery(self, get_store: Callable[[str], GoalStore]) -> None:
        """Complete or revert, in the background, every operation that a previous broker left unfinished."""
        for goal_id in RecordTable(self._database, PENDING_RECORD_KIND, str).get_all():
            self._track_task(asyncio.create_task(self._recover_at_start(get_store(goal_id))))

    def start_format_1_scan(self, get_store: Callable[[str], GoalStore]) -> None:
        """Record, in the background, what each branch of a format 1 version lacks."""
        self._track_task(asyncio.create_task(self._scan_format_1_branches(get_store)))

    @asynccontextmanager
    async def guard_removal(self, store: GoalStore, *, force: bool) -> AsyncIterator[None]:
        """Block other operations during a goal's removal, and refuse one that loses work unless `force`."""
        async with self.lock_project(store):
            if force:
                with suppress(LidloopError, OSError, sqlite3.OperationalError):
                    await self._recover_operation(store)
            elif loss := await self._describe_loss(store):
                message, remedy = loss
                remedy += f" To delete it regardless, run `lidloop rm --force {store.id}`."
                raise LidloopError(message, code=ErrorCode.UNDELIVERED_WORK, remedy=remedy)
            yield

    async def close(self) -> None:
        """Wait for the operations in progress, so that a stop leaves none half done."""
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start_operation(
        self, store: GoalStore, operation: Callable[[Project], Awaitable[list[str]]], event_prefix: str
    ) -> asyncio.Task[list[str]]:
        async def run_operation() -> list[str]:
            async with self.lock_project(store):
                await self._recover_operation(store)
                await self._store_reinstall_commands(store)
                self._get_pending_table(store).put(store.id, store.id)
                try:
                    paths = await operation(self._get_project(store))
                except LidloopError:
                    with suppress(LidloopError, sqlite3.OperationalError):  # the first error is reported
                        await self._recover_operation(store)
                    raise
                self._record_outcome(store, f"{event_prefix} the working tree: {len(paths)} files changed")
                return paths

        return self._track_task(asyncio.create_task(run_operation()))

    async def _store_reinstall_commands(self, store: GoalStore) -> None:
        project = self._get_project(store)
        commands = await project.dependencies.list_reinstall_commands(project.result_commit)
        if commands != store.goal.reinstall_commands:
            with store.edit_goal() as goal:
                goal.reinstall_commands = commands

    def _track_task[T](self, task: asyncio.Task[T]) -> asyncio.Task[T]:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _recover_at_start(self, store: GoalStore) -> None:
        try:
            async with self.lock_project(store):
                await self._recover_operation(store)
        except (LidloopError, OSError, sqlite3.OperationalError) as error:
            log.warning("The interrupted apply of goal %s was not recovered: %s", store.id, error)
            with suppress(sqlite3.OperationalError):  # the disk may be full
                store.add_event(str(error), WarningEvent())

    async def _scan_format_1_branches(self, get_store: Callable[[str], GoalStore]) -> None:
        goals = RecordTable(self._database, "goal", Goal).find_by_state(*ENDED_STATES, GoalState.PAUSED)
        stores = (get_store(goal.id) for goal in goals if goal.branch)
        for store in list(filter(publication.has_format_1_branch, stores)):
            try:
                async with self.lock_project(store):
                    await publication.record_format_1_branch(store, self._get_project(store))
            except (KeyError, LidloopError, OSError, sqlite3.OperationalError) as error:  # KeyError: removed
                log.warning("The branch of goal %s was not compared with its result: %s", store.id, error)

    async def _recover_operation(self, store: GoalStore) -> None:
        if not self._get_pending_table(store).get(store.id):
            return
        text = ""
        if recovery := await self._get_project(store).recover_apply():
            text = f"An interrupted apply or undo was {'completed' if recovery.is_committed else 'reverted'}"
            if recovery.backup_directory:
                text += (
                    f". Files edited since were kept; their old versions are in {recovery.backup_directory}"
                )
        self._record_outcome(store, text)

    def _record_outcome(self, store: GoalStore, event_text: str) -> None:
        """Make the goal's record agree with the working tree."""
        project = self._get_project(store)
        applied_commit = project.applied_commit or ""
        with store.database.transaction():
            if applied_commit != store.internal_state.applied_commit:
                event_text = event_text or "An interrupted apply or undo was completed"
            with store.edit_internal_state() as internal_state, store.edit_goal() as goal:
                internal_state.applied_commit = applied_commit
                goal.applied = applied_commit == project.result_commit
                if goal.applied and goal.review == ReviewState.DISMISSED:
                    goal.review = ReviewState.APPLIED
            self._get_pending_table(store).delete(store.id)
            if event_text:
                store.add_event(event_text, AppliedEvent())

    async def _describe_loss(self, store: GoalStore) -> tuple[str, str] | None:
        """Return what exists only in the goal's directory and how to keep it, or None if nothing does."""
        goal, project = store.goal, self._get_project(store)
        if not goal.is_over:
            return f"Goal {goal.id} is unfinished.", f"`lidloop stop {goal.id}` ends it and keeps its work."
        if not goal.started:
            return None
        try:
            await self._recover_operation(store)
            paths = await project.list_undelivered_paths(goal.branch)
        except (LidloopError, OSError) as error:
            cause = error.message if isinstance(error, LidloopError) else f"{error}."
            return f"Goal {goal.id} may have the only copy of some work. {cause}", "Fix that and try again."
        if paths:
            return (
                f"Goal {goal.id} has the only copy of its changes to {format_list(paths, MAX_LISTED_PATHS)}.",
                f"`lidloop apply {goal.id}` puts them in your working tree.",
            )
        saved_files = {
            "work that was never accepted": sorted(store.directory.glob("t[0-9]*.patch")),
            "your files from before an interrupted apply": project.list_backup_directories(),
        }
        for description, files in saved_files.items():
            if files:
                names = format_list([str(file) for file in files], MAX_LISTED_PATHS)
                return f"Goal {goal.id} has {description}: {names}.", "Move them elsewhere first."
        return None

    @asynccontextmanager
    async def lock_project(self, store: GoalStore) -> AsyncIterator[None]:
        """Exclude every other operation on a result of the goal's project."""
        async with self._project_locks.setdefault(store.goal.project_directory, asyncio.Lock()):
            if store.find_goal() is None:
                raise LidloopError(f"Goal {store.id} has been removed.", code=ErrorCode.NOT_FOUND)
            yield

    def _get_pending_table(self, store: GoalStore) -> RecordTable[str]:
        return RecordTable(self._database, PENDING_RECORD_KIND, str, store.id)
