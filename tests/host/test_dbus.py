import asyncio

from jeepney import DBusAddress, HeaderFields, new_signal
from jeepney.io.blocking import open_dbus_connection

from lidloop.host import dbus
from lidloop.host.dbus import DAEMON, LOGIND


async def test_calls_return_none_without_a_bus():
    async with dbus.connect_bus("SESSION") as connection:
        assert await connection.call_method(DAEMON, "GetId") is None


async def test_calls_return_none_for_a_missing_service_and_after_the_bus_exits(bus):
    async with dbus.connect_bus("SYSTEM") as connection:
        assert await connection.call_method(DAEMON, "NameHasOwner", "s", LOGIND.name) == (False,)
        assert await connection.call_method(LOGIND, "ListInhibitors") is None
        bus.kill_processes()
        for _ in range(2):
            assert await connection.call_method(DAEMON, "GetId") is None


async def test_a_signal_addressed_to_the_connection_is_ignored(bus):
    bus.start_mock(LOGIND, "logind")
    received = asyncio.Queue()
    async with dbus.connect_bus("SYSTEM") as connection:
        await connection.subscribe(LOGIND, "PrepareForSleep", received.put_nowait)
        await connection.call_method(DAEMON, "RequestName", "su", "test.Subscriber", 0)
        signal = new_signal(
            DBusAddress(LOGIND.path, interface=LOGIND.interface), "PrepareForSleep", "b", (True,)
        )
        signal.header.fields[HeaderFields.destination] = "test.Subscriber"
        with open_dbus_connection(bus.address) as sender:
            sender.send(signal)
            sender.bus_proxy.GetId()  # the reply shows that the bus has routed the signal
        bus.emit_prepare_for_sleep(False)
        assert await received.get() is False
