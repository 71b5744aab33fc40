"""Inhibits idle sleep while a goal is running.

Each inhibitor is tied to a descriptor, a bus connection or the broker's pid, so a killed broker leaves none.
"""

import asyncio
import os
import sys
from contextlib import AsyncExitStack, suppress
from typing import Literal, Protocol

lazy import psutil

from lidloop.host import dbus

type InhibitorKind = Literal["idle", "handle-lid-switch"]  # logind's names

POWER_CHECK_INTERVAL_SECONDS = 10
APPLICATION_NAME = "Lidloop"
INHIBIT_REASON = "A goal is running"

# Desktop environments suspend on their own idle timers, without consulting logind.
GNOME = dbus.Service("org.gnome.SessionManager", "/org/gnome/SessionManager", "org.gnome.SessionManager")
GNOME_SUSPEND_FLAG = 4
KDE_AND_XFCE = dbus.Service(
    "org.freedesktop.PowerManagement",
    "/org/freedesktop/PowerManagement/Inhibit",
    "org.freedesktop.PowerManagement.Inhibit",
)


class PowerSettings(Protocol):
    """The `[power]` table of config.toml."""

    @property
    def keep_awake(self) -> str: ...
    @property
    def lid(self) -> bool: ...


def is_on_mains_power() -> bool:
    battery = psutil.sensors_battery()
    return battery is None or battery.power_plugged is not False


def get_inhibitor_kinds(settings: PowerSettings, is_on_mains: bool) -> list[InhibitorKind]:
    if settings.keep_awake == "never" or (settings.keep_awake == "mains" and not is_on_mains):
        return []
    # The lid switch is never inhibited on battery: a laptop that stays on in a bag overheats.
    return ["idle", "handle-lid-switch"] if settings.lid and is_on_mains else ["idle"]


class SleepInhibitor:
    """Holds the inhibitors that the settings and the power source call for while goals are running."""

    def __init__(self) -> None:
        self._settings: PowerSettings | None = None  # None while no goal is running
        self._changed = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def update(self, has_active_goals: bool, settings: PowerSettings) -> None:
        new_settings = settings if has_active_goals else None
        if new_settings != self._settings:
            self._settings = new_settings
            self._changed.set()
            self._task = self._task or asyncio.create_task(self._maintain_inhibitors())

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _maintain_inhibitors(self) -> None:
        while True:
            held_kinds = await self._get_required_kinds()
            async with AsyncExitStack() as stack:
                if held_kinds:
                    await _acquire_inhibitors(held_kinds, stack)
                while await self._get_required_kinds() == held_kinds:
                    await self._wait_for_change()

    async def _get_required_kinds(self) -> list[InhibitorKind]:
        settings = self._settings
        return get_inhibitor_kinds(settings, await asyncio.to_thread(is_on_mains_power)) if settings else []

    async def _wait_for_change(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(POWER_CHECK_INTERVAL_SECONDS if self._settings else None):
                await self._changed.wait()
        self._changed.clear()


async def _acquire_inhibitors(kinds: list[InhibitorKind], stack: AsyncExitStack) -> None:
    """Acquire the inhibitors, which are released when `stack` closes."""
    if sys.platform == "darwin":
        child = await asyncio.create_subprocess_exec("/usr/bin/caffeinate", "-i", "-w", str(os.getpid()))
        stack.push_async_callback(child.wait)
        stack.callback(lambda: child.returncode is None and child.terminate())
        return
    async with dbus.connect_bus("SYSTEM") as system_bus:
        for kind in kinds:  # one call each, because policy may allow one kind and deny the other
            arguments = (kind, APPLICATION_NAME, INHIBIT_REASON, "block")
            if reply := await system_bus.call_method(dbus.LOGIND, "Inhibit", "ssss", *arguments):
                descriptor = reply[0].to_raw_fd()
                stack.callback(os.close, descriptor)
                os.set_inheritable(descriptor, False)
    session_bus = await stack.enter_async_context(dbus.connect_bus("SESSION"))
    gnome_arguments = (APPLICATION_NAME, 0, INHIBIT_REASON, GNOME_SUSPEND_FLAG)
    if await session_bus.call_method(GNOME, "Inhibit", "susu", *gnome_arguments) is None:
        await session_bus.call_method(KDE_AND_XFCE, "Inhibit", "ss", APPLICATION_NAME, INHIBIT_REASON)
