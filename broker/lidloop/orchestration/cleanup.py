"""Cleanup after a goal is over or removed. A scheduled cleanup is stored, so it survives a restart."""

import asyncio
import logging
import sqlite3
from contextlib import suppress
from typing import NamedTuple

from lidloop.errors import ErrorCode, LidloopError
from lidloop.goal import results
from lidloop.goal.credentials import CredentialStore
from lidloop.goal.store import GoalStore
from lidloop.host.subprocesses import delete_tree
from lidloop.orchestration.disk_space import DiskSpaceReclaimer
from lidloop.orchestration.projects import ProjectRegistry
from lidloop.protocol.events import WarningEvent
from lidloop.workspace.project import Project

log = logging.getLogger(__name__)


class _CleanupJob(NamedTuple):
    task: asyncio.Task[None]
    save_finished: asyncio.Event  # only the slow deletion remains, for which no request needs to wait


class CleanupManager:
    """Saves the remaining work of ended goals, and then deletes their workspaces and secrets."""

    def __init__(
        self, credentials: CredentialStore, projects: ProjectRegistry, reclaimer: DiskSpaceReclaimer
    ) -> None:
        self._reclaimer = reclaimer
        self._credentials = credentials
        self._projects = projects
        self._jobs: dict[str, _CleanupJob] = {}
        self._save_errors: dict[str, str] = {}  # by goal id: why some work is only in its workspaces

    def start_cleanup(self, store: GoalStore) -> None:
        """Start the goal's cleanup in the background, if one is scheduled."""
        if store.is_cleanup_scheduled:
            save_finished = asyncio.Event()
            task = asyncio.create_task(self._clean_up(store, save_finished))
            self._jobs[store.id] = _CleanupJob(task, save_finished)

    async def wait_until_saved(self, store: GoalStore) -> None:
        """Wait for the attempt to save the work. Retry a failed one, as the cause may have been fixed."""
        if store.id in self._save_errors and store.id not in self._jobs:
            self.start_cleanup(store)
        if job := self._jobs.get(store.id):
            await job.save_finished.wait()

    def raise_if_unsaved(self, goal_id: str) -> None:
        """Raise if any work of the goal could not be saved."""
        if cause := self._save_errors.get(goal_id):
            raise LidloopError(
                cause,
                code=ErrorCode.UNDELIVERED_WORK,
                remedy=f"Fix that and try again, or discard the work with `lidloop rm --force {goal_id}`.",
            )

    def raise_if_undelivered(self, store: GoalStore) -> None:
        """Raise if the result could not be saved. An unsaved task does not affect the result."""
        if not store.internal_state.delivered_commit:
            self.raise_if_unsaved(store.id)

    async def wait_for_cleanup(self, goal_id: str) -> None:
        if job := self._jobs.get(goal_id):
            await asyncio.wait([job.task])

    async def remove_goal(self, store: GoalStore) -> None:
        """Delete the goal's records, and then its files."""
        await self.wait_for_cleanup(store.id)
        self._save_errors.pop(store.id, None)
        with store.database.transaction():
            store.database.delete_goal(store.id)
            store.schedule_cleanup()
        await self._delete_files(store)

    async def close(self) -> None:
        tasks = [job.task for job in self._jobs.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _clean_up(self, store: GoalStore, save_finished: asyncio.Event) -> None:
        try:
            if store.find_goal() is None:  # a crash interrupted its launch or its removal
                await self._delete_files(store)
                return
            project = self._projects.get_project(store)
            if not await self._try_save_work(store, project):
                return
            save_finished.set()
            await project.delete_workspaces()
            self._credentials.delete_goal_secrets(store.id)
            self._reclaimer.start_sharing(store)
            store.unschedule_cleanup()
        except (OSError, LidloopError) as error:
            log.warning("The workspaces of goal %s were not deleted: %s", store.id, error)
        finally:
            save_finished.set()
            del self._jobs[store.id]

    async def _try_save_work(self, store: GoalStore, project: Project) -> bool:
        try:
            await results.save_remaining_work(store, project)
        except (OSError, sqlite3.OperationalError, LidloopError) as error:
            cause = (
                f"Some work is only in its workspace, under {store.work_directory}: {str(error).rstrip('.')}."
            )
            if store.id not in self._save_errors:
                with suppress(sqlite3.OperationalError):  # the disk may be full
                    store.add_event(cause, WarningEvent())
            self._save_errors[store.id] = cause
            return False
        self._save_errors.pop(store.id, None)
        return True

    async def _delete_files(self, store: GoalStore) -> None:
        async with self._reclaimer.guard_deletion(store.id):
            self._projects.discard_project(store.id)
            await delete_tree(store.directory)
            await delete_tree(store.demo_directory)
            self._credentials.delete_goal_secrets(store.id)
            store.database.delete_goal(store.id)
