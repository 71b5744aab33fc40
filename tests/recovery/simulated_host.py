"""A real broker on a simulated host that can suspend and lose power."""

import signal
import struct
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from lidloop.host import supervisor
from tests.support.broker import BrokerHarness
from tests.support.isolation import create_isolated_environment
from tests.support.polling import wait_until

SECONDS_PER_HOUR = 3600
BLOCKING_COMMAND = "sleep 86400"

requires_suspend = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD to move the clocks")


def filter_alive(processes: list[psutil.Process]) -> list[psutil.Process]:
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))


def signal_all(processes: list[psutil.Process], signal_number: int) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


class SimulatedHost(BrokerHarness):
    """A broker whose processes can be frozen, killed together, and shown a different time."""

    def __init__(self, directory: Path, **variables: str) -> None:
        self._clock_path = directory / "clock-offsets"
        self._clock_path.write_bytes(bytes(16))
        self._suspended_seconds = 0
        if sys.platform == "linux":
            source_path, library_path = Path(__file__).with_name("clock.c"), directory / "clock.so"
            subprocess.run(["cc", "-shared", "-fPIC", "-o", library_path, source_path, "-ldl"], check=True)
            variables |= {"LD_PRELOAD": str(library_path), "CLOCK_OFFSETS_FILE": str(self._clock_path)}
        super().__init__(create_isolated_environment(directory) | variables)
        # As after a start at login, the only API key is the one that a goal is launched with.
        del self.environment["ANTHROPIC_API_KEY"]

    @property
    def supervisor(self) -> psutil.Process:
        with self._patch_environment():
            return psutil.Process(wait_until(supervisor.get_supervisor_pid))

    def get_processes(self) -> list[psutil.Process]:
        """The supervisor and its descendants. On Linux it is a subreaper, so this includes orphans."""
        supervisor_process = self.supervisor
        return filter_alive([supervisor_process, *supervisor_process.children(recursive=True)])

    def get_command_processes(self) -> list[psutil.Process]:
        """All processes except the supervisor and the broker."""
        own_processes = (self.supervisor, self.process)
        return [process for process in self.get_processes() if process not in own_processes]

    def wait_for_blocked_commands(self, count: int = 1) -> list[psutil.Process]:
        """Wait for `count` processes of `BLOCKING_COMMAND`. Killing one lets its shell command continue."""

        def is_blocking_command(process):
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                return process.cmdline() == BLOCKING_COMMAND.split()

        return wait_until(
            lambda: (
                len(processes := list(filter(is_blocking_command, self.get_processes()))) >= count
                and processes
            )
        )

    def wait_for_commands_to_exit(self) -> None:
        expected_processes = [self.supervisor, self.process]
        wait_until(lambda: self.get_processes() == expected_processes)

    def suspend(self, seconds: int) -> float:
        """Simulate a suspend of `seconds`, and return the monotonic time of waking. Connections stay open."""
        frozen_processes = self._freeze_processes()
        self._suspended_seconds += seconds
        with self._clock_path.open("r+b") as clock_file:
            clock_file.write(struct.pack("q", self._suspended_seconds))
        woke_at = time.monotonic()
        signal_all(frozen_processes, signal.SIGCONT)
        return woke_at

    def advance_clock(self, seconds: int) -> None:
        with self._clock_path.open("r+b") as clock_file:
            clock_file.write(struct.pack("qq", self._suspended_seconds, seconds))

    def simulate_power_loss(self) -> None:
        """Kill all processes at the same instant, so that none can clean up."""
        frozen_processes = self._freeze_processes()
        signal_all(frozen_processes, signal.SIGKILL)
        with self._patch_environment():  # a process can be a zombie while its last thread holds the lock
            wait_until(lambda: not filter_alive(frozen_processes) and not supervisor.is_broker_running())
        self._client.close()

    def _freeze_processes(self) -> list[psutil.Process]:
        frozen_processes = []
        while new_processes := [
            process for process in self.get_processes() if process not in frozen_processes
        ]:
            signal_all(new_processes, signal.SIGSTOP)
            frozen_processes += new_processes
        return frozen_processes
