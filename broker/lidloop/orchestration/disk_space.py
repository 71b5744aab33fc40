"""Reclaims the disk space of ended and removed goals, in the background."""

import asyncio
import logging
import sqlite3
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from weakref import WeakValueDictionary

from lidloop.errors import LidloopError
from lidloop.goal.store import GoalStore
from lidloop.host import paths
from lidloop.store.database import Database
from lidloop.utils.tasks import BackgroundTasks
from lidloop.workspace.git.pack_pool import PackPool, list_unshared_packs
from lidloop.workspace.git.repository import Repository

logger = logging.getLogger(__name__)


class DiskSpaceReclaimer:
    """Shares the snapshots of ended goals, and releases what removed goals used. A failure is only logged."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._pool = PackPool(paths.get_data_directory() / "packs")
        self._tasks = BackgroundTasks()
        self._goal_locks = WeakValueDictionary[str, asyncio.Lock]()

    def start_initial_scan(self, get_store: Callable[[str], GoalStore]) -> None:
        """Share the snapshots that an interruption or an earlier version left unshared."""
        self._tasks.start(self._scan_goals(get_store))

    def start_sharing(self, store: GoalStore) -> None:
        self._tasks.start(self._share_snapshot(store))

    @asynccontextmanager
    async def guard_deletion(self, goal_id: str) -> AsyncIterator[None]:
        """Exclude sharing while the block deletes the goal, and then release the space that it used."""
        async with self._goal_locks.setdefault(goal_id, asyncio.Lock()):
            yield
        try:
            await self._pool.delete_unused_packs()
            self._database.release_free_pages()
        except (OSError, sqlite3.OperationalError) as error:
            logger.warning("The space of goal %s was not released: %s", goal_id, error)

    async def close(self) -> None:
        self._tasks.cancel()
        await self._tasks.wait()

    async def _share_snapshot(self, store: GoalStore) -> None:
        try:
            async with self._goal_locks.setdefault(store.id, asyncio.Lock()):
                await self._pool.share_packs(Repository(_get_repository_directory(store.work_directory)))
        except (OSError, LidloopError) as error:
            logger.warning("The snapshot of goal %s was not deduplicated: %s", store.id, error)

    async def _scan_goals(self, get_store: Callable[[str], GoalStore]) -> None:
        def list_goal_ids() -> list[str]:
            directories = (paths.get_data_directory() / "goals").glob("*/work")
            return [
                directory.parent.name
                for directory in directories
                if list_unshared_packs(_get_repository_directory(directory))
            ]

        for goal_id in await asyncio.to_thread(list_goal_ids):
            store = get_store(goal_id)
            if (goal := store.find_goal()) and goal.is_over:
                await self._share_snapshot(store)


def _get_repository_directory(work_directory: Path) -> Path:
    return work_directory / "repository"
