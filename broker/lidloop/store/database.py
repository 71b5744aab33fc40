"""The database connection and its transactions."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from lidloop.errors import ErrorCode, LidloopError
from lidloop.store import schema
from lidloop.store.errors import create_damaged_store_error, translate_storage_error
from lidloop.store.pages import take_page

logger = logging.getLogger(__name__)

RESERVED_DISK_BYTES = 4 * 1024 * 1024
MAX_IDLE_WAL_BYTES = 8 * 1024 * 1024
MIN_VACUUM_PAGES = 256


class Database:
    """The broker's SQLite connection. Use it only on the event loop, and never await inside a transaction."""

    def __init__(self, path: Path) -> None:
        """Open or create the database, and migrate it. A damaged or newer file is refused unmodified."""
        self.path = path
        self._reserve_path = path.with_suffix(".ballast")
        self._commit_callbacks: list[Callable[[], object]] = []
        check_store(path)
        with _translate_errors(path):
            self._connection = sqlite3.connect(path, isolation_level=None)
            if not self.query_int(
                "PRAGMA auto_vacuum"
            ):  # otherwise this would write, and fail on a full disk
                self.execute("PRAGMA auto_vacuum = INCREMENTAL")  # applies to a new file, or at a VACUUM
            self._connection.executescript(
                f"PRAGMA journal_size_limit = {MAX_IDLE_WAL_BYTES};"
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA checkpoint_fullfsync = ON"
            )
            schema.migrate(self._connection)
            self._convert_to_auto_vacuum()
            self.execute(
                "PRAGMA temp_store = MEMORY"
            )  # after VACUUM, whose temporary file is the whole store

    def execute(self, sql: str, *values: object) -> sqlite3.Cursor:
        return self._connection.execute(sql, values)

    def query_int(self, sql: str, *values: object) -> int:
        """Return the first column of the first row, or 0 if it is missing or NULL."""
        row = self._connection.execute(sql, values).fetchone()
        return (row and row[0]) or 0

    def insert(self, sql: str, *values: object) -> int:
        """Execute an INSERT statement and return the new row id."""
        return self._connection.execute(sql, values).lastrowid or 0

    async def query_in_thread(
        self, sql: str, *values: object, size: Callable[[Any], int] | None = None
    ) -> list[Any]:
        """Run a slow query without blocking the event loop.

        If `size` gives the size of a row, return only the first page of rows.
        """

        def run_query() -> list[Any]:
            with _connect_read_only(self.path) as connection:
                rows = connection.execute(sql, values)
                return take_page(rows, size) if size else list(rows)

        return await asyncio.to_thread(run_query)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the block atomically. Transactions nest, and become durable when the outermost one ends."""
        callback_count = len(self._commit_callbacks)
        self._connection.execute("SAVEPOINT change")
        try:
            yield
            self._connection.execute("RELEASE change")
        except BaseException:
            del self._commit_callbacks[callback_count:]
            if self._connection.in_transaction:  # SQLite rolls back by itself on a full disk or I/O error
                self._connection.execute("ROLLBACK TO change")
                self._connection.execute("RELEASE change")
            raise
        if not self._connection.in_transaction:
            self._run_commit_callbacks()

    @contextmanager
    def unsynced_transaction(self) -> Iterator[None]:
        """Run a transaction without fsync. It survives a crash, and a power loss after the next fsync."""
        if self._connection.in_transaction:
            yield
            return
        self._connection.execute("PRAGMA synchronous = NORMAL")
        try:
            with self.transaction():
                yield
        finally:
            self._connection.execute("PRAGMA synchronous = FULL")

    @property
    def in_transaction(self) -> bool:
        return self._connection.in_transaction

    def after_commit(self, callback: Callable[[], object]) -> None:
        """Run `callback` when the outermost transaction commits, or now if there is no transaction."""
        if self._connection.in_transaction:
            self._commit_callbacks.append(callback)
        else:
            callback()

    def delete_goal(self, goal_id: str) -> None:
        with self.transaction():
            for table in schema.GOAL_TABLES:
                self.execute(f"DELETE FROM {table} WHERE goal = ?", goal_id)

    def release_free_pages(self) -> None:
        """Shrink the file by the pages of deleted rows. This does not wait for readers."""
        self._connection.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(PASSIVE)")

    def reserve_disk_space(self) -> None:
        """Write a filler file, whose release makes it possible to record that the disk is full."""
        with suppress(OSError):
            if not self._reserve_path.exists() or self._reserve_path.stat().st_size < RESERVED_DISK_BYTES:
                self._reserve_path.write_bytes(b"\xa5" * RESERVED_DISK_BYTES)

    def release_disk_space(self) -> None:
        self._reserve_path.unlink(missing_ok=True)

    def close(self) -> None:
        self._connection.close()

    def _convert_to_auto_vacuum(self) -> None:
        """Rewrite a store that was created without auto-vacuum, once it has free pages to release."""
        if (
            not self.query_int("PRAGMA auto_vacuum")
            and self.query_int("PRAGMA freelist_count") >= MIN_VACUUM_PAGES
        ):
            with suppress(sqlite3.OperationalError):  # VACUUM needs free space, and is atomic
                self._connection.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    def _run_commit_callbacks(self) -> None:
        callbacks, self._commit_callbacks = self._commit_callbacks, []
        for callback in callbacks:
            try:
                callback()
            except Exception:  # the transaction has committed, so its caller must not see a failure
                logger.exception("A commit callback failed")


def check_store(path: Path) -> None:
    """Raise `LidloopError` if the store at `path` is damaged, unreadable or too new. It only reads."""
    if not _get_file_size(path):
        wal_path = path.with_name(f"{path.name}-wal")
        if _get_file_size(wal_path):  # SQLite would delete it
            raise create_damaged_store_error(path, f"it is empty or missing, but {wal_path.name} has data")
        return
    with _translate_errors(path), _connect_read_only(path) as connection:
        version = schema.get_version(connection)
        if version > len(schema.MIGRATIONS):
            raise LidloopError(
                f"The store {path} has format {version}, from a newer Lidloop. This version reads formats up "
                f"to {len(schema.MIGRATIONS)}, and has not changed the store.",
                code=ErrorCode.STORE_TOO_NEW,
                remedy="Upgrade Lidloop.",
            )
        if damage := schema.find_damage(connection):
            raise create_damaged_store_error(path, damage)


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        if storage_error := translate_storage_error(error, path):
            raise storage_error from error
        raise


def _connect_read_only(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True))


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
