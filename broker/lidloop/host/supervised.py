"""The broker's side of supervision: its channel to the supervisor, and how it reports start-up."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple, NoReturn
lazy import asyncio

from lidloop.errors import LidloopError
from lidloop.host import locks
from lidloop.host.startup_error import clear_startup_error, save_startup_error

FATAL_EXIT_CODE = 78  # the supervisor does not restart a broker that exits with it
STOP_TIMEOUT_SECONDS = 15  # for a graceful shutdown, after which the broker is killed
CHANNEL_VARIABLE = "LIDLOOP_SUPERVISOR_FD"
READY_VARIABLE = "LIDLOOP_READY_FD"


class SupervisorChannel(NamedTuple):
    """The broker's socket to its supervisor, and the JSON line of secrets that the supervisor sent on it."""

    descriptor: int
    secrets: bytes


@cache
def get_supervisor_channel() -> SupervisorChannel | None:
    """The channel, or None if this broker has no supervisor."""
    if CHANNEL_VARIABLE not in os.environ:
        return None
    descriptor = int(os.environ.pop(CHANNEL_VARIABLE))
    os.set_inheritable(descriptor, False)
    with open(descriptor, "rb", closefd=False) as reader:
        return SupervisorChannel(descriptor, reader.readline())


def acquire_broker_lock() -> None:
    """Take exclusive use of the store. Blocks while a broker whose supervisor died is still stopping."""
    locks.acquire("broker")


def notify_ready() -> None:
    """Report that start-up has finished. The supervisor treats an earlier exit as a failed start."""
    clear_startup_error()
    if descriptor := os.environ.pop(READY_VARIABLE, None):
        with suppress(BrokenPipeError), os.fdopen(int(descriptor), "wb") as pipe:
            pipe.write(b"1")


def exit_with_fatal_error(error: LidloopError) -> NoReturn:
    """Exit because of an `error` that a restart cannot fix. Clients raise it with its code and remedy."""
    save_startup_error(error)
    print(error, file=sys.stderr)
    sys.exit(FATAL_EXIT_CODE)


def watch_supervisor(on_exit: Callable[[], object]) -> None:
    """If the supervisor dies, call `on_exit` on the running loop, and exit after `STOP_TIMEOUT_SECONDS`."""
    loop = asyncio.get_running_loop()

    def wait_for_exit(descriptor: int) -> None:
        with suppress(OSError):
            os.read(descriptor, 1)
        with suppress(RuntimeError):  # the loop is already closed
            loop.call_soon_threadsafe(on_exit)
        time.sleep(STOP_TIMEOUT_SECONDS)
        os._exit(1)

    if channel := get_supervisor_channel():
        threading.Thread(
            target=wait_for_exit, args=[channel.descriptor], name="supervisor-watch", daemon=True
        ).start()
