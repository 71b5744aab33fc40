"""These tests set the suspended time directly. tests/recovery moves the clocks of a real process."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from lidloop.host import sleep
from lidloop.host.dbus import LOGIND


@pytest.fixture
def sleep_durations(monkeypatch):
    """A list of seconds. Appending to it simulates a sleep of that duration."""
    durations = []
    monkeypatch.setattr(sleep, "get_suspended_seconds", lambda: sum(durations))
    monkeypatch.setattr(sleep, "CLOCK_POLL_INTERVAL_SECONDS", 0.01)
    return durations


@asynccontextmanager
async def run_monitor():
    reports = asyncio.Queue()
    monitor = sleep.SleepMonitor(reports.put_nowait)
    task = asyncio.create_task(monitor.run())
    yield monitor, reports
    task.cancel()
    await asyncio.wait([task])


async def wait_for_subscription(bus, reports):
    """Announce and abort suspends until the monitor reports one."""
    while reports.empty():
        await asyncio.to_thread(bus.emit_prepare_for_sleep, True)
        await asyncio.to_thread(bus.emit_prepare_for_sleep, False)


async def wait_for_nonzero_report(reports):
    while not (seconds := await reports.get()):
        pass
    return seconds


async def test_clock_polling_reports_each_sleep_once(sleep_durations):
    async with run_monitor() as (monitor, reports):
        monitor.set_active(True)
        for seconds in (28_800, 5):
            sleep_durations.append(seconds)
            assert await reports.get() == seconds


async def test_a_sleep_before_activation_is_not_reported(sleep_durations):
    async with run_monitor() as (monitor, reports):
        sleep_durations.append(1000)
        monitor.set_active(True)
        sleep_durations.append(5)
        assert await reports.get() == 5


async def test_logind_reports_a_sleep_while_clock_polling_is_off(sleep_durations, bus):
    bus.start_mock(LOGIND, "logind")
    async with run_monitor() as (_, reports):
        await wait_for_subscription(bus, reports)
        assert reports.get_nowait() == 0  # an aborted suspend is also reported
        bus.emit_prepare_for_sleep(True)
        sleep_durations.append(60)
        bus.emit_prepare_for_sleep(False)
        assert await wait_for_nonzero_report(reports) == 60


def test_the_real_suspended_time_is_constant_while_awake():
    initial_seconds = max(sleep.get_suspended_seconds() for _ in range(100))
    assert sleep.get_suspended_seconds() - initial_seconds < sleep.MIN_SLEEP_SECONDS
