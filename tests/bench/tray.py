"""The tray app on a real X server: start-up time, checkpoint latency, and idle memory and wake-ups."""

import queue
import threading
import time
from contextlib import closing, suppress
from statistics import median

import psutil
from jeepney import HeaderFields
from jeepney.bus_messages import Monitoring
from jeepney.io.blocking import open_dbus_connection

from tests.bench.harness import BenchmarkHarness, format_milliseconds, print_table, run_broker
from tests.desktop.virtual_desktop import VirtualDesktop
from tests.mock_api.script import call_tool
from tests.support.goals import SOLVE, GoalHarness
from tests.support.polling import TIMEOUT_SECONDS, wait_until
from tests.support.projects import FILES, make_project

RUN_COUNT = 9
IDLE_SECONDS = 20


class BusMonitor:
    """Records the time of each method call and signal on the session bus."""

    def __init__(self, desktop: VirtualDesktop) -> None:
        self._timestamps_by_member: dict[str, queue.SimpleQueue[float]] = {}
        self._connection = open_dbus_connection(desktop.bus.address)
        self._connection.send_and_get_reply(Monitoring().BecomeMonitor([]))
        threading.Thread(target=self._record_messages, daemon=True).start()

    def measure_delay(self, member: str, start_time: float) -> float:
        """Wait for the first message `member` after `start_time`, and return its delay in seconds."""
        while (timestamp := self._get_queue(member).get(timeout=TIMEOUT_SECONDS)) < start_time:
            pass
        return timestamp - start_time

    def _get_queue(self, member: str):
        return self._timestamps_by_member.setdefault(member, queue.SimpleQueue())

    def _record_messages(self) -> None:
        with suppress(OSError):
            while message := self._connection.receive():
                self._get_queue(message.header.fields.get(HeaderFields.member)).put(time.time())


def format_latencies(seconds: list[float]) -> str:
    return f"median {format_milliseconds(median(seconds))}, slowest {format_milliseconds(max(seconds))}"


def measure_start_times(desktop: VirtualDesktop, monitor: BusMonitor) -> list[float]:
    seconds = []
    for _ in range(RUN_COUNT + 1):
        start_time, app = time.time(), desktop.start_app()
        seconds.append(monitor.measure_delay("RegisterStatusNotifierItem", start_time))
        app.kill()
        app.wait()
    return seconds[1:]  # The first run also compiles the modules.


def measure_idle_cost(pid: int) -> str:
    time.sleep(12)  # longer than the idle refresh interval
    process = psutil.Process(pid)

    def count_wakeups() -> int:
        return sum(sum(psutil.Process(thread.id).num_ctx_switches()) for thread in process.threads())

    initial_count = count_wakeups()
    time.sleep(IDLE_SECONDS)
    memory = process.memory_full_info()
    size = f"{memory.rss / 2**20:.0f} MiB resident, {memory.pss / 2**20:.0f} MiB proportional"
    return f"{size}; {count_wakeups() - initial_count} wake-ups in {IDLE_SECONDS} s"


def measure_checkpoint_latency(harness: BenchmarkHarness, monitor: BusMonitor):
    icon_delays, notification_delays = [], []
    with closing(GoalHarness(harness, harness.project, {}).launch()) as goal:
        for number in range(RUN_COUNT):
            time.sleep(2.5)  # longer than the burst interval of notifications
            goal.get_model("solo").respond_and_wait(call_tool("Checkpoint", question=f"Question {number}?"))
            checkpoint = goal.wait_for_checkpoint()
            icon_delays.append(monitor.measure_delay("NewIcon", checkpoint.created_at))
            notification_delays.append(monitor.measure_delay("Notify", checkpoint.created_at))
            goal.answer_checkpoint(checkpoint)
        harness.clear()
    yield "Checkpoint raised to new icon", format_latencies(icon_delays)
    yield "Checkpoint raised to notification", format_latencies(notification_delays)


def open_and_close_window(desktop: VirtualDesktop, keys: list[str]) -> None:
    """Open the window, press `keys` in it, and close it."""
    desktop.start_app().wait()
    desktop.wait_for_active_window("Lidloop")
    for key in keys:
        desktop.press_keys(key)
        time.sleep(0.3)
    desktop.press_keys("ctrl+w")
    wait_until(lambda: not desktop.find_window_id("Lidloop"))


def main() -> None:
    with run_broker() as harness, VirtualDesktop(harness.environment) as desktop:
        desktop.start_status_notifier_tray()
        desktop.start_dunst()
        desktop.skip_welcome()
        monitor = BusMonitor(desktop)
        rows = [("Command to icon in the tray", format_latencies(measure_start_times(desktop, monitor)))]
        app = desktop.start_app()
        rows.append(("Idle, after starting", measure_idle_cost(app.pid)))
        rows += measure_checkpoint_latency(harness, monitor)
        rows.append(("Idle, after notifications", measure_idle_cost(app.pid)))
        open_and_close_window(desktop, [])
        rows.append(("Idle, after the window too", measure_idle_cost(app.pid)))
        with closing(
            GoalHarness(harness, make_project(harness.directory / "solved", FILES), SOLVE).launch()
        ) as goal:
            goal.wait_for_state("done")
        open_and_close_window(desktop, ["End", *(f"ctrl+{number}" for number in range(1, 10))])
        rows.append(("Idle, after every tab of a goal too", measure_idle_cost(app.pid)))
        print_table(["Measure", "Result"], rows)


if __name__ == "__main__":
    main()
