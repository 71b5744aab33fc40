"""The router's dispatch, with a real socket and database in this process."""

import asyncio
from contextlib import closing

import pytest

from lidloop.errors import ErrorCode, LidloopError
from lidloop.protocol import control
from lidloop.protocol.async_client import AsyncClient
from lidloop.protocol.events import PlanEvent
from lidloop.server import router
from lidloop.store.database import Database
from lidloop.store.events import EventLog
from lidloop.store.table import RecordTable
from tests.support.errors import raises_error


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "store.db")) as database:
        yield database


@pytest.fixture
async def serve_routes(database, tmp_path, monkeypatch):
    """Return a function that serves its routes, and returns a function that connects a client."""
    monkeypatch.chdir(tmp_path)  # a relative path keeps the socket's name within the length limit
    endpoint, routers, clients = "ipc://router.sock", [], []

    def connect_client():
        clients.append(AsyncClient(endpoint))
        return clients[-1]

    def serve(*routes):
        routers.append(router.Router(endpoint, database, routes))
        return connect_client

    yield serve
    for client in clients:
        client.close()
    for active_router in routers:
        active_router.stop_serving()
        active_router.close()


async def test_disconnect_cancels_only_the_long_polls_of_that_client(serve_routes, database):
    events, handler_tasks = EventLog(database), asyncio.Queue()
    may_finish_apply = asyncio.Event()

    async def read_events(request, _):
        handler_tasks.put_nowait(asyncio.current_task())
        return await events.read(request)

    async def apply_result(*_):
        handler_tasks.put_nowait(asyncio.current_task())
        await may_finish_apply.wait()
        return ["changed.txt"]

    connect_client = serve_routes(
        control.GetEvents.handled_by(read_events), control.Apply.handled_by(apply_result)
    )
    remaining_client, exiting_client = connect_client(), connect_client()
    calls, tasks = [], []
    for client, request in [
        (remaining_client, control.GetEvents(wait=True)),
        (exiting_client, control.GetEvents(wait=True)),
        (exiting_client, control.Apply("goal")),
    ]:
        calls.append(asyncio.create_task(client.call(request)))
        tasks.append(await handler_tasks.get())
    _, abandoned_poll, apply_task = tasks

    exiting_client.close()
    await asyncio.gather(abandoned_poll, *calls[1:], return_exceptions=True)
    assert abandoned_poll.cancelled()
    may_finish_apply.set()
    assert await apply_task == ["changed.txt"]
    events.append("goal", "", "text", PlanEvent())
    assert [event.text for event in (await calls[0]).events] == ["text"]


async def test_pending_request_limit_applies_to_one_connection(serve_routes, database, monkeypatch):
    monkeypatch.setattr(router, "MAX_PENDING_REQUESTS", 2)
    events = EventLog(database)
    connect_client = serve_routes(control.GetEvents.handled_by(lambda request, _: events.read(request)))
    client = connect_client()
    *polls, excess_poll = [asyncio.create_task(client.call(control.GetEvents(wait=True))) for _ in range(3)]
    with raises_error(ErrorCode.LIMIT_EXCEEDED, "2 pending"):
        await excess_poll
    assert (await connect_client().call(control.GetEvents())).events == []
    events.append("goal", "", "text", PlanEvent())
    assert [len(page.events) for page in await asyncio.gather(*polls)] == [1, 1]


async def test_failed_handler_rolls_back_only_its_own_changes(serve_routes, database):
    names = RecordTable(database, "name", str, "")

    def store_name(request, _):
        names.put(request.name, request.name)
        if not request.muted:
            raise LidloopError("Refused.", code=ErrorCode.INVALID_STATE)

    client = serve_routes(control.MutePeer.handled_by(store_name))()
    requests = [control.MutePeer("first"), control.MutePeer("refused", False), control.MutePeer("last")]
    results = await asyncio.gather(*map(client.call, requests), return_exceptions=True)
    assert [result and result.code for result in results] == [None, ErrorCode.INVALID_STATE, None]
    assert names.get_all() == ["first", "last"]


@pytest.mark.parametrize("handler", [lambda *_: 1 / 0, lambda *_: object()], ids=["raises", "bad result"])
async def test_programming_error_is_logged_and_reported_as_internal(serve_routes, caplog, handler):
    client = serve_routes(control.GetReport.handled_by(handler))()
    with raises_error(ErrorCode.INTERNAL):
        await client.call(control.GetReport("goal"))
    assert "Traceback" in caplog.text
