"""The asyncio client, which a goal's sessions and `lidloop mcp` use."""

import asyncio
import itertools

import zmq
import zmq.asyncio

from lidloop.protocol.client import create_connection_lost_error
from lidloop.protocol.frames import PROBE, Reply, Request, decode_reply, decode_result, encode_request

# No other process can reach an inproc endpoint, so every client of this one is a goal's session.
SESSIONS_ENDPOINT = "inproc://sessions"


class AsyncClient:
    """A connection to one broker process, with concurrent and cancellable calls.

    It closes when that broker exits. Once `is_closed`, every call raises `BrokerUnavailableError`.
    """

    def __init__(self, endpoint: str = SESSIONS_ENDPOINT) -> None:
        self.is_closed = False
        self._request_ids = itertools.count(1)
        self._pending_replies: dict[int, asyncio.Future[Reply | None]] = {}
        # An inproc endpoint exists only within its context, so this wraps the context that the broker uses.
        self._socket = zmq.asyncio.Context(zmq.Context.instance()).socket(zmq.DEALER)
        self._tasks = [asyncio.create_task(self._read_replies())]
        self._monitor: zmq.asyncio.Socket | None = None
        if endpoint != SESSIONS_ENDPOINT:  # only a connection to another process can be lost
            self._socket.reconnect_ivl = 20
            self._socket.reconnect_ivl_max = 1000
            self._monitor = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
            self._tasks.append(asyncio.create_task(self._close_on_disconnect(self._monitor)))
        self._socket.connect(endpoint)

    async def call[R](self, request: Request[R]) -> R:
        """Send `request` and return its result. If no broker is listening yet, wait for one."""
        reply = None
        if not self.is_closed:
            request_id = next(self._request_ids)
            frame = encode_request(request_id, request)
            self._pending_replies[request_id] = asyncio.get_running_loop().create_future()
            try:
                self._socket.send(frame)
                reply = await self._pending_replies[request_id]
            finally:
                del self._pending_replies[request_id]
        if reply is None:
            raise create_connection_lost_error()
        return decode_result(request, reply)

    def close(self) -> None:
        if self.is_closed:
            return
        self.is_closed = True
        for task in self._tasks:
            task.cancel()
        if self._monitor:
            self._socket.disable_monitor()
            self._monitor.close(0)
        self._socket.close(0)
        for request_id in self._pending_replies:
            self._resolve_call(request_id, None)

    async def _read_replies(self) -> None:
        while True:
            if (frame := await self._socket.recv()) != PROBE:
                reply = decode_reply(frame)
                # The id 0 reports a frame that the broker could not decode, so it applies to every call.
                for request_id in [reply.id] if reply.id else self._pending_replies:
                    self._resolve_call(request_id, reply)

    async def _close_on_disconnect(self, monitor: zmq.asyncio.Socket) -> None:
        await monitor.recv_multipart()
        self.close()

    def _resolve_call(self, request_id: int, reply: Reply | None) -> None:
        if (future := self._pending_replies.get(request_id)) and not future.done():
            future.set_result(reply)
