"""The Activity and Sessions tabs, which load their content in pages."""

import pytest
from msgspec.structs import replace
from PySide6.QtCore import Qt

from lidloop.protocol import control
from lidloop_desktop.window.tabs import activity, sessions
from tests.desktop.ui_driver import get_visible_text
from tests.mock_api.script import call_tool, emit_text
from tests.support.goals import FINISH, FIX, WAIT


def build_note_calls(count):
    return [call_tool("Note", text=f"Fact number {number}.") for number in range(count)]


def get_listed_events(goal):
    return [event for event in goal.get_events() if event.kind != "activity"]


def wait_for_scroll_to_end(ui, view):
    scroll_bar = view.verticalScrollBar()
    ui.wait_until(lambda: 0 < scroll_bar.value() == scroll_bar.maximum())


def test_the_log_opens_at_its_end_loads_older_pages_and_is_searched_in_full(
    ui, controller, launch_goal, monkeypatch
):
    monkeypatch.setattr(activity, "PAGE_SIZE", 40)
    goal = launch_goal({"solo": [*build_note_calls(30), FIX, FINISH, WAIT]})
    goal.wait_for_state("done")
    tab = ui.open_tab(controller, goal.id, "Activity")
    expected_events = get_listed_events(goal)
    assert ui.wait_until(lambda: tab.model.events)[-1] == expected_events[-1]
    assert len(tab.model.events) <= 40
    wait_for_scroll_to_end(ui, tab.view)
    ui.wait_until(lambda: tab.view.scrollToTop() or len(tab.model.events) >= len(expected_events))
    assert tab.model.events == expected_events
    ui.qtbot.mouseClick(tab.view.viewport(), Qt.MouseButton.LeftButton)
    assert tab.model.events[tab.view.currentIndex().row()].text in get_visible_text(tab)
    search_input = tab.window().page.search_input
    search_input.setText("NUMBER 7.")
    ui.qtbot.keyClick(search_input, Qt.Key.Key_Return)
    assert all("number 7." in event.text for event in ui.wait_until(lambda: tab.model.events))


def test_a_short_page_is_not_treated_as_the_end_of_the_log(ui, controller, launch_goal, monkeypatch):
    """The broker shortens a page that has much text. This test limits every page to three events."""
    send_request = controller.broker.send_blocking_request

    def send_with_short_pages(request, **options):
        return send_request(
            replace(request, limit=3) if isinstance(request, control.GetEvents) else request, **options
        )

    monkeypatch.setattr(controller.broker, "send_blocking_request", send_with_short_pages)
    goal = launch_goal()
    goal.get_model("solo").respond_and_wait(build_note_calls(1)[0])
    tab = ui.open_tab(controller, goal.id, "Activity")
    ui.wait_until(lambda: tab.model.events)
    goal.get_model("solo").set_default_response(FIX + FINISH)
    goal.wait_for_event("notice")
    assert ui.wait_until(lambda: tab.model.events == get_listed_events(goal))


@pytest.mark.parametrize("tab_name", ["Activity", "Sessions"])
def test_a_view_that_follows_many_pages_discards_the_oldest(
    ui, controller, launch_goal, monkeypatch, tab_name
):
    monkeypatch.setattr(activity, "PAGE_SIZE", 10)
    monkeypatch.setattr(sessions, "PAGE_SIZE", 6)
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.respond_and_wait(call_tool("Note", text="The oldest."))
    tab = ui.open_tab(controller, goal.id, tab_name)

    def get_loaded_text():
        return str(tab.model.events) if tab_name == "Activity" else tab.conversation.toPlainText()

    ui.wait_until(lambda: "The oldest." in get_loaded_text())
    for note_call in build_note_calls(35):
        solo.respond_and_wait(note_call)
    ui.wait_until(lambda: "Fact number 34." in get_loaded_text())
    solo.respond_and_wait(call_tool("Note", text="The newest."))
    ui.wait_until(lambda: "The newest." in get_loaded_text() and "The oldest." not in get_loaded_text())


def test_a_transcript_follows_new_turns_and_loads_older_pages(ui, controller, launch_goal, monkeypatch):
    monkeypatch.setattr(sessions, "PAGE_SIZE", 20)
    goal = launch_goal()
    for note_call in build_note_calls(15):
        goal.get_model("solo").respond_and_wait(note_call)
    tab = ui.open_tab(controller, goal.id, "Sessions")
    ui.wait_for_text(tab, "Fact number 14.")
    assert "Fact number 0." not in get_visible_text(tab)
    goal.get_model("solo").respond_and_wait(emit_text("New text.") + FIX)
    ui.wait_for_text(tab, "New text.")
    wait_for_scroll_to_end(ui, tab.conversation)
    tab.conversation.verticalScrollBar().setValue(0)
    ui.wait_for_text(tab, "Fact number 0.")
    text = tab.conversation.toPlainText()
    assert text.index("Fact number 0.") < text.index("Fact number 14.") < text.index("New text.")


def test_a_transcript_of_long_turns_opens_at_its_end_and_keeps_both_ends_of_each(ui, controller, launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.respond_and_wait(emit_text("word " * 8001 + "last") + call_tool("Bash", command="seq 100000 102000"))
    tab = ui.open_tab(controller, goal.id, "Sessions")
    ui.wait_for_text(tab, "\n102000")
    assert all(text in get_visible_text(tab) for text in ("word last", "100001", "not shown here"))
    assert "101000" not in get_visible_text(tab)
    for marker in ("first marker", "second marker"):
        wait_for_scroll_to_end(ui, tab.conversation)
        solo.respond_and_wait(emit_text("word " * 8001 + marker) + FIX)
        ui.wait_for_text(tab, marker)
