"""A ZeroMQ ROUTER socket, driven by the asyncio event loop."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

import zmq

from lidloop.protocol.frames import MAX_FRAME_BYTES

MAX_BATCH_SIZE = 200  # messages read before other tasks may run
DISCONNECT_DELAY_SECONDS = (
    0.05  # the socket forgets a client shortly after its monitor reports the disconnect
)

# Plain integers, because combining the flag enums takes longer than sending a frame.
_NOBLOCK = int(zmq.NOBLOCK)
_NOBLOCK_MORE = int(zmq.NOBLOCK | zmq.SNDMORE)


class IncomingMessage(NamedTuple):
    """The frames of one ZeroMQ message, and the routing id of the client that sent it."""

    routing_id: bytes
    frames: list[memoryview]


class RouterSocket:
    """Binds `endpoint`, and passes incoming messages to `on_messages` in batches.

    `on_disconnect` is called after one or more clients have disconnected. ZeroMQ does not identify them.
    """

    def __init__(
        self,
        endpoint: str,
        on_messages: Callable[[list[IncomingMessage]], None],
        on_disconnect: Callable[[], None],
    ) -> None:
        self._on_messages = on_messages
        self._on_disconnect = on_disconnect
        self._loop = asyncio.get_running_loop()
        self._is_reading = True
        self._is_read_scheduled = False
        self._socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.ROUTER)
        self._socket.set(zmq.ROUTER_MANDATORY, 1)
        # Above this size ZeroMQ disconnects the client silently. Below it, the broker can send an error.
        self._socket.set(zmq.MAXMSGSIZE, 4 * MAX_FRAME_BYTES)
        self._socket.set(zmq.RCVHWM, 100)
        self._monitor: zmq.Socket[bytes] = self._socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._socket.bind(endpoint)
        self._loop.add_reader(self._socket.fileno(), self._read_messages)
        self._schedule_read()
        self._poll_monitor()

    def send_frame(self, routing_id: bytes, frame: bytes) -> bool:
        """Send `frame` without blocking, and return whether the client is connected."""
        # The socket's descriptor is edge-triggered, and any operation on the socket can consume an edge.
        self._schedule_read()
        try:
            self._socket.send(routing_id, _NOBLOCK_MORE)
            self._socket.send(frame, _NOBLOCK)
        except zmq.ZMQError as error:
            return isinstance(error, zmq.Again)  # a full queue: the client is connected but not reading
        return True

    def stop_reading(self) -> None:
        self._is_reading = False
        self._loop.remove_reader(self._socket.fileno())
        self._loop.remove_reader(self._monitor.fileno())
        self._socket.disable_monitor()

    def close(self) -> None:
        self._monitor.close(linger=0)
        self._socket.close(linger=200)

    def _schedule_read(self) -> None:
        if not self._is_read_scheduled:
            self._is_read_scheduled = True
            self._loop.call_soon(self._read_messages)

    def _read_messages(self) -> None:
        self._is_read_scheduled = False
        if not self._is_reading:
            return
        messages: list[IncomingMessage] = []
        try:
            while len(messages) < MAX_BATCH_SIZE:
                routing_id = self._socket.recv(_NOBLOCK)
                frames = [self._socket.recv(copy=False)]
                while frames[-1].more:
                    frames.append(self._socket.recv(copy=False))
                messages.append(IncomingMessage(routing_id, [frame.buffer for frame in frames]))
            self._schedule_read()
        except zmq.Again:
            pass
        if messages:
            self._on_messages(messages)

    def _poll_monitor(self) -> None:
        """Report the disconnects so far after a delay, or wait for the next if there are none."""
        has_disconnects = False
        while self._monitor.poll(0):
            self._monitor.recv_multipart()
            has_disconnects = True
        if has_disconnects:
            self._loop.remove_reader(self._monitor.fileno())
            self._loop.call_later(DISCONNECT_DELAY_SECONDS, self._report_disconnects)
        else:
            self._loop.add_reader(self._monitor.fileno(), self._poll_monitor)

    def _report_disconnects(self) -> None:
        if self._is_reading:
            self._poll_monitor()
            self._on_disconnect()
