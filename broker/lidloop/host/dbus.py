"""A small asyncio D-Bus client for Linux. A missing bus or service is normal, so it is not an error.

It drives jeepney's blocking connection from the event loop, because jeepney's asyncio connection cannot
receive the file descriptors that logind returns.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import Any, Literal, NamedTuple

lazy import jeepney
lazy from jeepney.io import blocking

CALL_TIMEOUT_SECONDS = 5


class Service(NamedTuple):
    """The address of a D-Bus interface."""

    name: str
    path: str
    interface: str


DAEMON = Service("org.freedesktop.DBus", "/org/freedesktop/DBus", "org.freedesktop.DBus")
LOGIND = Service("org.freedesktop.login1", "/org/freedesktop/login1", "org.freedesktop.login1.Manager")


class Bus:
    """A connection to a message bus. If `connection` is None, or once it is lost, every call returns None."""

    def __init__(self, connection: blocking.DBusConnection | None) -> None:
        self._connection = connection
        self._pending_replies: dict[int, asyncio.Future[jeepney.Message]] = {}
        self._signal_handlers: dict[str, Callable[..., object]] = {}
        if connection:
            asyncio.get_running_loop().add_reader(connection.sock, self._read_messages, connection)

    async def call_method(
        self, service: Service, method: str, signature: str = "", *arguments: object
    ) -> tuple[Any, ...] | None:
        """Return the body of the reply, or None after an error reply or `CALL_TIMEOUT_SECONDS`."""
        if not self._connection:
            return None
        address = jeepney.DBusAddress(service.path, service.name, service.interface)
        serial = next(self._connection.outgoing_serial)
        self._pending_replies[serial] = future = asyncio.get_running_loop().create_future()
        try:
            self._connection.send(
                jeepney.new_method_call(address, method, signature or None, arguments), serial
            )
            async with asyncio.timeout(CALL_TIMEOUT_SECONDS):
                reply = await future
        except OSError:  # includes TimeoutError
            return None
        finally:
            del self._pending_replies[serial]
        return reply.body if reply.header.message_type == jeepney.MessageType.method_return else None

    async def subscribe(self, service: Service, signal_name: str, handler: Callable[..., object]) -> None:
        """Call `handler` with the arguments of each `signal_name` that `service` broadcasts."""
        self._signal_handlers[signal_name] = handler
        rule = f"type='signal',sender='{service.name}',member='{signal_name}'"
        await self.call_method(DAEMON, "AddMatch", "s", rule)

    def close(self) -> None:
        if self._connection:
            asyncio.get_running_loop().remove_reader(self._connection.sock)
            self._connection.close()
            self._connection = None

    def _read_messages(self, connection: blocking.DBusConnection) -> None:
        while True:
            try:
                message = connection.receive(timeout=0)
            except TimeoutError:
                return None
            except OSError:
                return self.close()
            self._dispatch_message(message)

    def _dispatch_message(self, message: jeepney.Message) -> None:
        fields = {field.name: value for field, value in message.header.fields.items()}
        if message.header.message_type == jeepney.MessageType.signal:
            # Any client can address a signal to this connection. Only a broadcast has passed the match rule.
            if "destination" not in fields and (handler := self._signal_handlers.get(fields["member"])):
                handler(*message.body)
        elif (future := self._pending_replies.get(fields.get("reply_serial", 0))) and not future.done():
            future.set_result(message)


@asynccontextmanager
async def connect_bus(kind: Literal["SYSTEM", "SESSION"]) -> AsyncIterator[Bus]:
    connection = None
    if sys.platform == "linux":
        # KeyError: no address is set. RuntimeError and ValueError: the address or the handshake is invalid.
        with suppress(OSError, KeyError, RuntimeError, ValueError, jeepney.DBusErrorResponse):
            connection = await asyncio.to_thread(
                blocking.open_dbus_connection, kind, enable_fds=True, auth_timeout=CALL_TIMEOUT_SECONDS
            )
    with closing(Bus(connection)) as bus:
        yield bus
