import asyncio
from types import SimpleNamespace

import pytest

from lidloop.host import keep_awake
from lidloop.host.dbus import DAEMON, LOGIND
from tests.support.polling import wait_until_async

IDLE_AND_LID = {"idle", "handle-lid-switch"}


def make_settings(keep_awake="mains", lid=False):
    return SimpleNamespace(keep_awake=keep_awake, lid=lid)


@pytest.fixture
def battery(monkeypatch):
    battery = SimpleNamespace(power_plugged=True)
    monkeypatch.setattr("psutil.sensors_battery", lambda: battery)
    monkeypatch.setattr(keep_awake, "POWER_CHECK_INTERVAL_SECONDS", 0.02)
    return battery


@pytest.mark.parametrize(
    ("settings", "is_on_mains", "expected_kinds"),
    [
        (make_settings(), True, {"idle"}),
        (make_settings(), False, set()),
        (make_settings("always"), False, {"idle"}),
        (make_settings("never", lid=True), True, set()),
        (make_settings(lid=True), True, IDLE_AND_LID),
        (make_settings("always", lid=True), False, {"idle"}),
    ],
)
def test_inhibitor_kinds_depend_on_the_settings_and_the_power_source(settings, is_on_mains, expected_kinds):
    assert set(keep_awake.get_inhibitor_kinds(settings, is_on_mains)) == expected_kinds


async def test_logind_inhibitors_are_held_only_with_active_goals_on_mains_power(bus, battery):
    bus.start_mock(LOGIND, "logind")
    inhibitor = keep_awake.SleepInhibitor()
    inhibitor.update(True, make_settings(lid=True))
    await wait_until_async(lambda: bus.get_inhibitors() == IDLE_AND_LID)
    battery.power_plugged = False
    await wait_until_async(lambda: not bus.get_inhibitors())
    battery.power_plugged = True
    inhibitor.update(True, make_settings())
    await wait_until_async(lambda: bus.get_inhibitors() == {"idle"})
    inhibitor.update(False, make_settings())
    await wait_until_async(lambda: not bus.get_inhibitors())
    await inhibitor.close()


async def test_close_right_after_the_last_goal_ends_does_not_hang(bus, battery, monkeypatch):
    monkeypatch.setattr(keep_awake, "POWER_CHECK_INTERVAL_SECONDS", 600)
    bus.start_mock(LOGIND, "logind")
    inhibitor = keep_awake.SleepInhibitor()
    inhibitor.update(True, make_settings())
    await wait_until_async(lambda: bus.get_inhibitors() == {"idle"})
    inhibitor.update(False, make_settings())
    await asyncio.sleep(0)
    await inhibitor.close()
    await wait_until_async(lambda: not bus.get_inhibitors())


@pytest.mark.parametrize(
    ("service", "signature"), [(keep_awake.GNOME, "susu"), (keep_awake.KDE_AND_XFCE, "ss")]
)
async def test_the_desktop_inhibitor_uses_a_connection_that_is_closed_on_release(
    bus, battery, service, signature
):
    def count_connections():
        return len(bus.call_method(DAEMON, "ListNames")[0])

    bus.start_mock(service)
    bus.call_mock_method(service, "AddMethod", "sssss", "", "Inhibit", signature, "u", "ret = 1")
    initial_count = count_connections()
    inhibitor = keep_awake.SleepInhibitor()
    inhibitor.update(True, make_settings())
    [arguments] = await wait_until_async(lambda: bus.get_calls(service, "Inhibit"))
    assert arguments[0] == "Lidloop"
    assert count_connections() > initial_count
    await inhibitor.close()
    await wait_until_async(lambda: count_connections() <= initial_count)
