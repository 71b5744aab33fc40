"""The blocking client, which the CLI, the tray app's threads and `Peer` use."""

import itertools
import time
from typing import NamedTuple, Self

import zmq

from lidloop.errors import ErrorCode, LidloopError
from lidloop.host import paths
from lidloop.protocol.frames import PROBE, Reply, Request, decode_reply, decode_result, encode_request
lazy from lidloop.host import supervisor

CONNECT_TIMEOUT_SECONDS = 30
RETRY_INTERVAL_SECONDS = 0.01


class BrokerUnavailableError(LidloopError):
    """The broker is not running, failed to start, or exited before it replied."""

    def __init__(
        self, message: str, *, code: ErrorCode = ErrorCode.BROKER_UNAVAILABLE, remedy: str = ""
    ) -> None:
        super().__init__(message, code=code, remedy=remedy)


def create_connection_lost_error() -> BrokerUnavailableError:
    return BrokerUnavailableError(
        "The broker stopped before it replied.",
        remedy="Check with `lidloop list` whether the request took effect before you try again.",
    )


class _Connection(NamedTuple):
    socket: zmq.Socket[bytes]
    monitor: zmq.Socket[bytes]  # readable once the connection is lost


class Client:
    """A connection to `endpoint`, by default the control socket. Use it from one thread.

    With `start`, a call starts the broker if it is not running.
    """

    def __init__(self, endpoint: str | None = None, *, start: bool = True) -> None:
        self._endpoint = endpoint or paths.get_control_endpoint()
        self._can_start_broker = start
        self._request_ids = itertools.count(1)
        self._connection: _Connection | None = None

    def call[R](self, request: Request[R], timeout: float | None = None) -> R:
        """Send `request` and return its result.

        Raise `LidloopError` if the broker refuses it, and `TimeoutError` after `timeout` seconds.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        request_id = next(self._request_ids)
        frame = encode_request(request_id, request)
        if self._connection and self._connection.monitor.poll(0):
            self.close()  # the broker exited between calls
        connection = self._connection or self._connect(start_broker=self._can_start_broker)
        while (reply := _exchange_frames(connection, request_id, frame, deadline)) is None:
            self.close()
            if not (request.idempotent and self._can_start_broker):
                raise create_connection_lost_error()
            # Only the supervisor may restart the broker now, or a waiting client would undo `broker stop`.
            connection = self._connect(start_broker=False)
        return decode_result(request, reply)

    def close(self) -> None:
        if self._connection:
            socket, monitor = self._connection
            socket.disable_monitor()
            monitor.close(0)
            socket.close(0)
            self._connection = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self, *, start_broker: bool) -> _Connection:
        deadline = time.monotonic() + CONNECT_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            if connection := self._try_connect():
                return connection
            if start_broker:
                supervisor.start_broker()
                start_broker = False
            is_running = supervisor.is_broker_running()  # first: a supervisor saves its error, then exits
            if error := supervisor.get_startup_error():
                raise BrokerUnavailableError(error.message, code=error.code, remedy=error.remedy)
            if not is_running:
                raise BrokerUnavailableError("The broker is not running.", remedy="Any command starts it.")
            time.sleep(RETRY_INTERVAL_SECONDS)
        raise BrokerUnavailableError(
            f"The broker did not accept a connection within {CONNECT_TIMEOUT_SECONDS} s.",
            remedy=f"See {paths.get_log_path()}, or run `lidloop broker stop` and try again.",
        )

    def _try_connect(self) -> _Connection | None:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.DEALER)
        # With automatic reconnection, an idle client's monitor would fill up and block ZeroMQ's I/O thread.
        socket.set(zmq.RECONNECT_IVL, -1)
        monitor = socket.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED
        )
        self._connection = _Connection(socket, monitor)
        socket.connect(self._endpoint)
        event = None
        try:
            if monitor.poll(CONNECT_TIMEOUT_SECONDS * 1000):
                event = int.from_bytes(monitor.recv_multipart()[0][:2], "little")
        finally:
            if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.close()
        return self._connection


def _exchange_frames(
    connection: _Connection, request_id: int, frame: bytes, deadline: float | None
) -> Reply | None:
    """Send `frame` and return its reply, or None if the connection is lost first."""
    socket, monitor = connection
    try:
        socket.send(frame, zmq.NOBLOCK)
    except zmq.Again:  # the connection was just lost, and a blocking send would never return
        return None
    poll_items = [(socket, zmq.POLLIN), (monitor, zmq.POLLIN)]
    while True:
        timeout_ms = -1 if deadline is None else int(max(deadline - time.monotonic(), 0) * 1000)
        ready_items = zmq.zmq_poll(poll_items, timeout_ms)
        if not ready_items:
            raise TimeoutError("The broker did not reply within the timeout.")
        if ready_items[0][0] is monitor:
            return None
        reply_frame = socket.recv()
        # The id 0 reports a frame that the broker could not decode.
        if reply_frame != PROBE and (reply := decode_reply(reply_frame)).id in (request_id, 0):
            return reply
