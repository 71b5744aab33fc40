"""The user actions that `tray_bulk` measures. Each step prints its duration, longest UI freeze and memory.

A freeze is the time between two timeouts of a 1 ms timer on the UI thread. Memory includes the test helpers.
"""

import json
import re
import sys
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from PySide6.QtCore import QPoint, Qt, QTimer
from PySide6.QtGui import QTextCursor
from PySide6.QtWidgets import QApplication

from lidloop_desktop.app import create_application
from lidloop_desktop.controller import AppController
from lidloop_desktop.tray import TrayIcon
from tests.desktop.ui_driver import create_standalone_driver

SCROLL_PAGE_COUNT = 1000
OBSERVATION_MS = 4000

ui = create_standalone_driver()


@contextmanager
def measure_step(title: str):
    timeout_times = [start_time := time.perf_counter()]
    timer = QTimer(interval=1, timerType=Qt.TimerType.PreciseTimer)
    timer.timeout.connect(lambda: timeout_times.append(time.perf_counter()))
    timer.start()
    yield
    QApplication.processEvents()
    elapsed_seconds = time.perf_counter() - start_time
    ui.qtbot.wait(150)  # for deferred work, such as painting
    timer.stop()
    freeze_seconds = max(later - earlier for earlier, later in pairwise(timeout_times))
    status = Path("/proc/self/status").read_text()
    sizes_mib = [int(re.search(rf"{name}:\s*(\d+)", status)[1]) / 1024 for name in ("VmHWM", "VmRSS")]
    durations = [f"{seconds * 1000:.0f} ms" for seconds in (elapsed_seconds, freeze_seconds)]
    print(json.dumps([title, *durations, *(f"{size:.0f} MiB" for size in sizes_mib)]))


def search_text(tab, text: str) -> None:
    search_input = tab.window().page.search_input
    search_input.setText(text)
    search_input.returnPressed.emit()


def scroll_up(view, page_count: int) -> None:
    scroll_bar = view.verticalScrollBar()
    for _ in range(page_count):
        ui.wait_until(scroll_bar.value)  # At the top, wait for the older page.
        scroll_bar.setValue(scroll_bar.value() - scroll_bar.pageStep())
        view.viewport().repaint()
        QApplication.processEvents()


def measure_changes(controller: AppController, goal_id: str) -> None:
    with measure_step("Open its checkpoint"):
        dialog = ui.open_checkpoint(controller, controller.broker.overview.checkpoints[0])
        ui.wait_until(dialog.isActiveWindow)
    ui.click_button(dialog, "Approve")
    ui.wait_until(lambda: controller.broker.get_goal(goal_id).state == "done")
    with measure_step("Open the window on Changes"):
        tab = ui.open_tab(controller, goal_id, "Changes")
        ui.wait_until(lambda: tab.diff_viewer.blockCount() > 1)
    with measure_step("Search the diff"):
        search_text(tab, "Line 24999")
        assert tab.diff_viewer.textCursor().selectedText() == "Line 24999"
    with measure_step("Go to its end"):
        tab.file_list.setCurrentRow(tab.file_list.count() - 1)
        tab.diff_viewer.moveCursor(QTextCursor.MoveOperation.End)
    with measure_step("Apply"):
        ui.click_button(tab, "Apply to my working tree")
        ui.wait_until(tab.status_label.text)


def measure_transcript(controller: AppController, goal_id: str) -> None:
    with measure_step("Open the window on Sessions"):
        tab = ui.open_tab(controller, goal_id, "Sessions")
        ui.wait_until(lambda: tab.conversation.blockCount() > 1)
    ui.wait_for_text(tab, "echo the end")
    with measure_step("Page back 100 screens"):
        scroll_up(tab.conversation, 100)
    with measure_step("Open Activity, and a response in it"):
        tab = ui.open_tab(controller, goal_id, "Activity")
        longest_event = max(ui.wait_until(lambda: tab.model.events), key=lambda event: len(event.text))
        tab.view.setCurrentIndex(tab.model.index(tab.model.events.index(longest_event)))
    ui.wait_for_text(tab, longest_event.text[:1000])


def measure_team(controller: AppController, goal_id: str) -> None:
    with measure_step("Open the window on Messages"):
        browser = ui.open_tab(controller, goal_id, "Messages").thread_browser
        ui.wait_until(lambda: len(browser.thread_list.rows) >= 64)
    with measure_step("Open Plan"):
        ui.wait_for_text(ui.open_tab(controller, goal_id, "Plan"), "Part 63")
    with measure_step("Open Spend"):
        ui.wait_for_text(ui.open_tab(controller, goal_id, "Spend"), "cheaper row")


def measure_goal_list(controller: AppController, _: str) -> None:
    with measure_step("Build and open the menu"):
        menu = TrayIcon(controller, controller).menu
        menu.popup(QPoint(100, 100))
    menu.close()
    with measure_step("Open the window on Home"):
        ui.wait_until(controller.show_window().isActiveWindow)
    with measure_step(f"Watch for {OBSERVATION_MS // 1000} s"):
        ui.qtbot.wait(OBSERVATION_MS)


def measure_event_log(controller: AppController, goal_id: str) -> None:
    with measure_step("Open the window on Activity"):
        tab = ui.open_tab(controller, goal_id, "Activity")
        ui.wait_until(lambda: tab.model.events)
    with measure_step(f"Page back {SCROLL_PAGE_COUNT:,} screens"):
        scroll_up(tab.view, SCROLL_PAGE_COUNT)
    with measure_step("Filter to tool calls"):
        tab.filter_input.setCurrentText("Tool calls")
        ui.wait_until(lambda: tab.model.events)
    with measure_step("Search the whole log without a match"):
        search_text(tab, "absent")
        ui.wait_for_text(tab, "No event contains")


SCENARIOS = {
    "changes": measure_changes,
    "transcript": measure_transcript,
    "team": measure_team,
    "goal_list": measure_goal_list,
    "event_log": measure_event_log,
}


def main(scenario: str, goal_id: str) -> None:
    app, controller = create_application()
    controller.broker.start()
    ui.wait_until(lambda: controller.broker.overview.goals)
    SCENARIOS[scenario](controller, goal_id)
    with measure_step("Close the window"):
        app.closeAllWindows()
    app.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])
