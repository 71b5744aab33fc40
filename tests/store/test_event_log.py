import asyncio

from lidloop.protocol.control import GetEvents
from lidloop.protocol.enums import EventKind
from lidloop.protocol.events import ModelTextEvent, PlanEvent
from lidloop.store.events import EventLog


async def read_texts(events, **query):
    page = await events.read(GetEvents(**query))
    return [event.text.removeprefix("100% Number ") for event in page.events]


async def test_events_are_filtered_and_paged(database):
    events = EventLog(database)
    with database.transaction():
        for index in range(3000):
            events.append("goal", f"t{index % 2}", f"100% Number {index}", ModelTextEvent(index))
    assert await read_texts(events, session="t1", limit=2) == ["1", "3"]
    assert await read_texts(events, last=True, before=3000, limit=2) == ["2997", "2998"]
    assert await read_texts(events, search="% number 2999") == ["2999"]


async def test_waiting_read_returns_only_a_matching_event(database):
    events = EventLog(database)
    waiting_read = asyncio.create_task(read_texts(events, wait=True, kinds=[EventKind.PLAN]))
    for text, data in [("text", ModelTextEvent(1)), ("plan", PlanEvent())]:
        await asyncio.sleep(0)
        events.append("goal", "", text, data)
    assert await waiting_read == ["plan"]


def test_sequence_number_of_a_deleted_goal_is_not_reused(database):
    events = EventLog(database)
    events.append("goal", "", "", PlanEvent())
    database.delete_goal("goal")
    events.append("other", "", "", PlanEvent())
    assert events.last_seq == 2
