"""The event log."""

import asyncio
import time
from typing import Any

import msgspec

from lidloop.protocol.control import EventPage, GetEvents
from lidloop.protocol.enums import EventKind
from lidloop.protocol.events import EventData
from lidloop.protocol.records import Event
from lidloop.store.database import Database
from lidloop.store.pages import take_page

MAX_PAGE_EVENTS = 10_000
BATCH_DELAY_SECONDS = 0.02  # lets a follower of a busy goal receive several events in one reply
MAX_BLOCKING_SCAN_ROWS = 2000  # a longer scan runs in a thread


class EventLog:
    """The append-only log of all goals' events, with filtered, paged and blocking reads."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._appended = asyncio.Event()

    def append(self, goal_id: str, session_id: str, text: str, data: EventData) -> None:
        """Log an event of the kind that `data` determines. Either id may be ""."""
        self.database.execute(
            "INSERT INTO events (at, goal, session, kind, text, data) VALUES (?, ?, ?, ?, ?, ?)",
            time.time(),
            goal_id,
            session_id,
            data.event_kind,
            text,
            msgspec.json.encode(data),
        )
        self._appended.set()  # readers resume only after the current transaction has ended

    @property
    def last_seq(self) -> int:
        return self.database.query_int("SELECT seq FROM sqlite_sequence WHERE name = 'events'")

    async def read(self, query: GetEvents) -> EventPage:
        """Return the page that `query` selects. With `query.wait`, wait until it is not empty."""
        page = await self._read_page(query, query.after)
        while query.wait and not page.events:
            if page.seq >= self.last_seq:
                self._appended.clear()
                await self._appended.wait()
            await asyncio.sleep(BATCH_DELAY_SECONDS)
            page = await self._read_page(query, page.seq)
        return page

    async def _read_page(self, query: GetEvents, after_seq: int) -> EventPage:
        end_seq = self.last_seq if query.before is None else min(self.last_seq, query.before - 1)
        limit = min(max(query.limit, 1), MAX_PAGE_EVENTS)
        conditions: dict[str, list[object]] = {"seq > ? AND seq <= ?": [after_seq, end_seq]}
        if query.goal is not None:
            conditions["goal = ?"] = [query.goal]
        if query.session is not None:
            conditions["session = ?"] = [query.session]
        if query.kinds:
            conditions[f"kind IN ({','.join('?' * len(query.kinds))})"] = [*query.kinds]
        if query.search:
            conditions["instr(lower(text), lower(?))"] = [query.search]
        sql = (
            f"SELECT seq, at, goal, session, kind, text, data FROM events WHERE {' AND '.join(conditions)}"
            f" ORDER BY seq {'DESC' if query.last else 'ASC'} LIMIT ?"
        )
        values = [*(value for condition_values in conditions.values() for value in condition_values), limit]
        if end_seq - after_seq > MAX_BLOCKING_SCAN_ROWS:
            rows = await self.database.query_in_thread(sql, *values, size=_get_text_size)
        else:
            rows = take_page(self.database.execute(sql, *values), _get_text_size)
        if query.last:
            rows.reverse()
        events = [
            Event(seq, timestamp, goal_id, session_id, EventKind(kind), text, msgspec.json.decode(data))
            for seq, timestamp, goal_id, session_id, kind, text, data in rows
        ]
        return EventPage(events, events[-1].seq if events and not query.last else end_seq)


def _get_text_size(row: tuple[Any, ...]) -> int:
    return len(row[5])
