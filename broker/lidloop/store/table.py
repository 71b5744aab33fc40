"""Typed records, stored as JSON."""

from functools import cache
from typing import Any

import msgspec

from lidloop.store.database import Database
from lidloop.store.errors import create_damaged_store_error

_get_decoder = cache(msgspec.json.Decoder[Any])


class RecordTable[T]:
    """The records of one `kind` and one goal, in insertion order. Without `goal_id` it reads all goals."""

    def __init__(
        self, database: Database, kind: str, record_type: type[T], goal_id: str | None = None
    ) -> None:
        self._database = database
        self._kind = kind
        self._goal_id = goal_id
        self._decode = _get_decoder(record_type).decode  # type: ignore[arg-type]
        self._scope_sql = "kind = ?" if goal_id is None else "kind = ? AND goal = ?"
        self._scope_values = [kind] if goal_id is None else [kind, goal_id]

    def put(self, key: object, record: T) -> T:
        """Insert or replace the record at `key`, and return it."""
        assert self._goal_id is not None
        self._database.execute(
            "INSERT INTO records (kind, goal, id, state, body) VALUES (?, ?, ?, ?, ?)"
            " ON CONFLICT (goal, kind, id) DO UPDATE SET state = excluded.state, body = excluded.body",
            self._kind,
            self._goal_id,
            str(key),
            getattr(record, "state", None),
            msgspec.json.encode(record).decode(),
        )
        return record

    def get(self, key: object) -> T | None:
        return next(iter(self._select("id = ?", str(key))), None)

    def __getitem__(self, key: object) -> T:
        if not (records := self._select("id = ?", str(key))):
            raise KeyError(f"No {self._kind} record with the key {key!r} in the goal {self._goal_id!r}")
        return records[0]

    def get_all(self) -> list[T]:
        return self._select("1")

    def find_by_state(self, *states: str) -> list[T]:
        return self._select(f"state IN ({','.join('?' * len(states))})", *states)

    def find_by_prefix(self, prefix: str) -> list[T]:
        return self._select("substr(id, 1, ?) = ?", len(prefix), prefix)

    def count(self) -> int:
        sql = f"SELECT count(*) FROM records WHERE {self._scope_sql}"
        return self._database.query_int(sql, *self._scope_values)

    def delete(self, key: object) -> None:
        sql = f"DELETE FROM records WHERE {self._scope_sql} AND id = ?"
        self._database.execute(sql, *self._scope_values, str(key))

    def _select(self, condition: str, *values: object) -> list[T]:
        # Without the hint, SQLite picks the state index and scans every goal's records of this kind.
        index_hint = "" if self._goal_id is None else "INDEXED BY sqlite_autoindex_records_1"
        sql = f"SELECT body FROM records {index_hint} WHERE {self._scope_sql} AND {condition} ORDER BY rowid"
        try:
            return [
                self._decode(body) for (body,) in self._database.execute(sql, *self._scope_values, *values)
            ]
        except msgspec.DecodeError as error:
            cause = f"a record of the kind {self._kind!r} cannot be decoded ({error})"
            raise create_damaged_store_error(self._database.path, cause) from error
