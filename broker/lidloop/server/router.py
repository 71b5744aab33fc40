"""Dispatch of requests to their handlers, and delivery of the replies."""

import asyncio
import inspect
import logging
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import msgspec

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths
from lidloop.protocol.frames import PROBE, Reply, Request, Route, build_error_reply
from lidloop.server.registry import HandlerRegistry, decode_envelope
from lidloop.server.router_socket import IncomingMessage, RouterSocket
from lidloop.store.database import Database
from lidloop.store.errors import translate_storage_error

logger = logging.getLogger(__name__)

MAX_PENDING_REQUESTS = 5000  # for each connection


class Connection(NamedTuple):
    """One client of a router. All requests from the same client have equal connections."""

    router: Router
    routing_id: bytes

    def is_open(self) -> bool:
        """Test whether the client is still connected."""
        return self.router.probe_connection(self.routing_id)


class _Call(NamedTuple):
    routing_id: bytes
    request_id: int
    request: Request[Any]


class Router:
    """Serves `routes` on `endpoint`.

    A handler runs in a transaction, and returns a result or an awaitable of one. An error that it raises
    rolls back its changes; to keep them, it returns the error. Only the router replies, and only after the
    transaction is durable.

    When a client disconnects, the router cancels the awaitables of its `cancel_on_disconnect` requests. All
    others run to completion.
    """

    def __init__(self, endpoint: str, database: Database, routes: Iterable[Route[Connection]]) -> None:
        self._database = database
        self._registry = HandlerRegistry(routes)
        self._pending: dict[bytes, dict[asyncio.Future[Any], _Call]] = {}  # by routing id
        self._socket = RouterSocket(endpoint, self._handle_messages, self._probe_waiting_clients)

    def probe_connection(self, routing_id: bytes) -> bool:
        """Return whether the client is connected. If it is not, cancel its cancellable requests."""
        if self._socket.send_frame(routing_id, PROBE):
            return True
        for future in self._get_cancellable_futures(routing_id):
            future.cancel()
        return False

    def stop_serving(self) -> None:
        """Stop reading requests, and cancel all pending ones."""
        self._socket.stop_reading()
        for futures in self._pending.values():
            for future in futures:
                future.cancel()

    def close(self) -> None:
        self._socket.close()

    def _handle_messages(self, messages: list[IncomingMessage]) -> None:
        """Run the handlers of `messages` with one commit, and then reply to those that have finished."""
        calls = [call for message in messages if (call := self._decode_call(message))]
        outcomes: list[object] = []
        try:
            with self._database.transaction():
                for call in calls:
                    outcomes.append(self._run_handler(call))
        except Exception as error:
            for outcome in outcomes:
                if isinstance(outcome, asyncio.Future):
                    outcome.cancel()
            outcomes = [error] * len(calls)
        for call, outcome in zip(calls, outcomes, strict=True):
            if not isinstance(outcome, asyncio.Future):
                self._send_outcome(call, outcome)

    def _decode_call(self, message: IncomingMessage) -> _Call | None:
        """Decode `message`. If it is invalid, send the error and return None."""
        request_id = 0
        try:
            envelope = decode_envelope(message.frames)
            request_id = envelope.id
            return _Call(message.routing_id, request_id, self._registry.decode_request(envelope))
        except LidloopError as error:
            self._send_reply(message.routing_id, build_error_reply(request_id, error))
            return None

    def _run_handler(self, call: _Call) -> object:
        """Return the handler's result, its exception, or a future whose completion sends the reply."""
        try:
            if len(self._pending.get(call.routing_id, ())) >= MAX_PENDING_REQUESTS:
                raise LidloopError(
                    f"This connection has reached the limit of {MAX_PENDING_REQUESTS} pending requests.",
                    code=ErrorCode.LIMIT_EXCEEDED,
                    remedy="Wait for some replies, or reconnect.",
                )
            with self._database.transaction():
                result = self._registry.call_handler(call.request, Connection(self, call.routing_id))
        except Exception as error:
            if not self._database.in_transaction:
                raise  # SQLite has rolled back the whole batch, as it can on a full disk or an I/O error
            return error
        if not inspect.isawaitable(result):
            return result
        future = asyncio.ensure_future(result)
        self._pending.setdefault(call.routing_id, {})[future] = call
        future.add_done_callback(partial(self._finish_pending_call, call))
        return future

    def _finish_pending_call(self, call: _Call, future: asyncio.Future[Any]) -> None:
        del self._pending[call.routing_id][future]
        if not self._pending[call.routing_id]:
            del self._pending[call.routing_id]
        if not future.cancelled():
            self._send_outcome(call, future.exception() or future.result())

    def _send_outcome(self, call: _Call, outcome: object) -> None:
        if isinstance(outcome, BaseException):
            self._send_reply(call.routing_id, build_error_reply(call.request_id, _translate_error(outcome)))
            return
        try:
            result = msgspec.Raw(msgspec.json.encode(outcome))
        except (TypeError, ValueError) as error:
            self._send_outcome(call, error)
        else:
            self._send_reply(call.routing_id, Reply(call.request_id, result))

    def _send_reply(self, routing_id: bytes, reply: Reply) -> None:
        self._socket.send_frame(routing_id, msgspec.json.encode(reply))

    def _probe_waiting_clients(self) -> None:
        for routing_id in self._pending:
            if self._get_cancellable_futures(routing_id):
                self.probe_connection(routing_id)

    def _get_cancellable_futures(self, routing_id: bytes) -> list[asyncio.Future[Any]]:
        calls = self._pending.get(routing_id, {})
        return [future for future, call in calls.items() if call.request.cancel_on_disconnect]


def _translate_error(error: BaseException) -> LidloopError:
    if isinstance(error, LidloopError):
        return error
    if storage_error := translate_storage_error(error):
        return storage_error
    logger.error("A request handler failed", exc_info=error)
    return LidloopError(
        f"Internal error: {error!r}.",
        code=ErrorCode.INTERNAL,
        remedy=f"The traceback is in {paths.get_log_path()}.",
    )
