import shutil

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QAbstractItemView, QLineEdit, QPlainTextEdit, QPushButton, QTabBar

from lidloop import Peer
from lidloop.errors import ErrorCode
from lidloop.protocol import control
from lidloop.protocol.peers import Peers
from lidloop_desktop.actions import EXTERNAL_PEERS_PAGE, HOME_PAGE
from lidloop_desktop.window.goal import TAB_CLASSES
from lidloop_desktop.window.widgets.chart import SleepInterval, TimeSeriesChart
from lidloop_desktop.window.widgets.composer import Composer
from lidloop_desktop.window.widgets.message_graph import MAX_NODES, MessageGraph, ThreadEdge
from tests.desktop.ui_driver import ESCAPED_TEXT, UNSAFE_TEXT, VIETNAMESE_TEXT, find_window, get_visible_text
from tests.mock_api.script import call_tool, emit_text, report_verdicts
from tests.support.errors import raises_error
from tests.support.goals import FINISH, OUTCOME, SOLVE, WAIT
from tests.support.projects import CHECK


def test_every_tab_shows_unsafe_text_escaped(ui, controller, launch_goal):
    steps = [
        emit_text(UNSAFE_TEXT)
        + call_tool("Plan", text=UNSAFE_TEXT)
        + call_tool("Read", file_path="answer.txt"),
        call_tool("Write", file_path="answer.txt", content=f"42\n{UNSAFE_TEXT}\n{'x' * 20_000}\n"),
        FINISH,
        WAIT,
    ]
    goal = launch_goal({"solo": steps}, outcome=UNSAFE_TEXT)
    goal.wait_for_state("done")
    for name in TAB_CLASSES:
        tab = ui.open_tab(controller, goal.id, name)
        if name in ("Overview", "Plan", "Sessions", "Evidence", "Changes", "Report"):
            ui.wait_for_text(tab, ESCAPED_TEXT)
        assert not {"\x1b", "\u202e"} & set(get_visible_text(tab.window()))
        assert not tab.grab().isNull()


def test_the_tab_key_reaches_every_control(ui, controller, launch_goal):
    goal = launch_goal()
    goal.get_model("solo").call_expecting_success("Checkpoint", question="Continue?")
    control_types = (QPushButton, QLineEdit, QAbstractItemView, QPlainTextEdit, QTabBar)
    for name in TAB_CLASSES:
        window = ui.open_tab(controller, goal.id, name).window()
        ui.wait_until(window.isActiveWindow)
        focused_widgets = set()
        for _ in range(40):
            ui.qtbot.keyClick(window.focusWidget(), Qt.Key.Key_Tab)
            focused_widgets.add(window.focusWidget())
        widgets = {widget for control_type in control_types for widget in window.findChildren(control_type)}
        assert {widget for widget in widgets if widget.isVisible() and widget.isEnabled()} <= focused_widgets


def test_a_correction_draft_survives_a_page_change_and_can_be_added_and_withdrawn(
    ui, controller, launch_goal
):
    goal = launch_goal()
    ui.open_tab(controller, goal.id, "Overview").findChild(Composer).editor.setPlainText(VIETNAMESE_TEXT)
    controller.show_window(HOME_PAGE)
    tab = ui.open_tab(controller, goal.id, "Overview")
    ui.click_button(tab, "Add")
    ui.click_button(tab, "Withdraw")
    ui.wait_until(lambda: goal.get_detail().corrections[0].withdrawn)
    assert [correction.text for correction in goal.get_detail().corrections] == [VIETNAMESE_TEXT]
    assert not tab.findChild(Composer).editor.toPlainText()


def test_an_unsent_checkpoint_note_survives_a_refresh(ui, controller, launch_goal):
    goal = launch_goal()
    goal.get_model("solo").call_expecting_success("Checkpoint", question="Continue?")
    tab = ui.open_tab(controller, goal.id, "Overview")
    ui.wait_until(lambda: tab.findChild(QLineEdit)).setText("Unsent note")
    goal.get_model("solo").send_response(emit_text("New model text.") + WAIT)
    ui.wait_for_text(tab, "New model text.")
    ui.click_button(tab, "Deny")
    ui.wait_until(lambda: goal.get_detail().checkpoints[0].note == "Unsent note")


def test_a_goal_over_budget_shows_the_cause_without_cli_commands_and_can_be_extended(
    ui, controller, launch_goal
):
    expensive_response = call_tool("Note", text="Expensive.").with_options(hidden_tokens=12_000)
    goal = launch_goal(
        {"solo": lambda request: expensive_response + call_tool("Note", text=str(request.step))},
        budget={"cost": "$1"},
    )
    detail = goal.wait_for_state("paused", "budget")
    assert "lidloop extend" in detail.detail
    window = controller.show_window(HOME_PAGE)
    ui.wait_for_text(window, detail.cause)
    assert "lidloop extend" not in get_visible_text(window)
    ui.wait_for_text(ui.open_tab(controller, goal.id, "Overview"), detail.cause)
    assert "lidloop extend" not in get_visible_text(window)
    ui.click_button(window, "Extend budget…")
    ui.click_button(find_window("Extend budget"), "Extend and resume")
    ui.wait_until(lambda: goal.get_detail().budget.cost == 1.5)


def test_a_done_goal_with_an_unverified_criterion_is_labeled_as_not_proven(ui, controller, launch_goal):
    scripts = SOLVE | {"verifier-*": lambda request: report_verdicts(request, criterion_1="unverified")}
    goal = launch_goal(scripts, done={"checks": [CHECK], "criteria": ["The README explains the answer"]})
    goal.answer_checkpoint(goal.wait_for_checkpoint())
    goal.wait_for_state("done")
    ui.wait_for_text(controller.show_window(HOME_PAGE), "Done, 1 not proven")
    tab = ui.open_tab(controller, goal.id, "Overview")
    [line] = [line for line in get_visible_text(tab).splitlines() if line.startswith("Not proven:")]
    assert "The README explains the answer" in line


def test_a_click_on_a_graph_edge_opens_its_thread(ui, controller, launch_goal):
    goal = launch_goal(team={"developers": 2})
    for name in ("t1", "t2"):
        goal.get_model("coordinator").call_expecting_success(
            "Assign", title=f"Task {name}", instructions="Work"
        )
        goal.get_model(name).call_expecting_success(
            "SendMessage", to="coordinator", message=f"Hello from {name}"
        )
    ui.wait_for_text(ui.open_tab(controller, goal.id, "Plan"), "Task t2")
    browser = ui.open_tab(controller, goal.id, "Messages").thread_browser
    ui.wait_for_text(browser, "Hello from t1")
    positions = browser.graph.get_node_positions()
    midpoint = (positions[f"{goal.id}/coordinator"] + positions[f"{goal.id}/t2"]) / 2
    ui.qtbot.mouseClick(browser.graph, Qt.MouseButton.LeftButton, pos=midpoint.toPoint())
    ui.wait_for_text(browser, "Hello from t2")
    assert "Hello from t1" not in get_visible_text(browser)


def test_an_external_peer_can_be_messaged_and_muted(ui, controller, broker):
    with Peer("editor") as editor, Peer("builder") as builder, Peer("archive"):
        builder.send("archive", "The first thread")
        editor.send("builder", "The second thread")
        page = controller.show_window(EXTERNAL_PEERS_PAGE).page
        ui.wait_for_text(page, "The first thread")
        page.peer_list.select_key("builder")
        ui.wait_until(lambda: page.peer_list.select_key("editor") or page.peer_list.current_key == "editor")
        ui.wait_for_text(page, "The second thread")
        page.findChild(Composer).editor.setPlainText(UNSAFE_TEXT)
        ui.click_button(page, "Send")
        ui.wait_for_text(page, ESCAPED_TEXT)
        message = editor.receive(0)
        assert (message.sender, message.text) == ("user", UNSAFE_TEXT)
        ui.click_button(page, "Mute")
        ui.wait_until(
            lambda: any((peer.name, peer.state) == ("editor", "muted") for peer in broker.call(Peers()))
        )
        ui.click_button(page, "Unmute")
        ui.wait_until(lambda: all(peer.state != "muted" for peer in broker.call(Peers())))


def test_home_reports_a_goal_that_ended_while_the_window_was_closed_once(ui, controller, launch_goal):
    def close_when_active(window):
        ui.wait_until(window.isActiveWindow)
        window.close()
        ui.wait_until(lambda: not find_window("Lidloop"))

    close_when_active(controller.show_window())
    launch_goal(SOLVE).wait_for_state("done")
    ui.wait_until(lambda: [goal.state for goal in controller.broker.overview.goals] == ["done"])
    ui.wait_for_text(window := controller.show_window(), "While you were away")
    assert "1 goal done, for $0.0" in get_visible_text(window)
    assert OUTCOME in get_visible_text(window)
    close_when_active(window)
    assert "While you were away" not in get_visible_text(controller.show_window())


def test_a_deleted_goal_is_removed_from_the_window(ui, controller, launch_goal):
    goal = launch_goal()
    goal.send_request(control.Stop)
    window = ui.open_tab(controller, goal.id, "Overview").window()
    ui.click_button(window, "Delete…")
    ui.click_button(find_window("Delete goal"), "Delete")
    ui.wait_for_text(window, "No goal is running")


def test_deleting_the_only_copy_of_a_result_needs_a_second_confirmation(
    ui, controller, broker, launch_goal, project
):
    shutil.rmtree(project / ".git")
    goal = launch_goal(SOLVE)
    result_location = goal.wait_for_state("done").result_location
    window = ui.open_tab(controller, goal.id, "Overview").window()
    assert result_location
    ui.wait_for_text(window, result_location)
    with raises_error(ErrorCode.UNDELIVERED_WORK) as refusal:
        goal.send_request(control.Remove)
    for answer in ("Cancel", "Delete permanently"):
        ui.click_button(window, "Delete…")
        ui.click_button(find_window("Delete goal"), "Delete")
        dialog = ui.wait_for_window("Delete the only copy of this work")
        assert refusal.value.message in get_visible_text(dialog).replace("\u200b", "")
        assert dialog.focusWidget().text() == "Cancel"
        assert "+42" in goal.send_request(control.GetDiff)
        ui.click_button(dialog, answer)
    ui.wait_for_text(window, "No goal is running")
    assert broker.call(control.ListGoals()).goals == []


def test_a_graph_over_the_node_limit_includes_the_selected_thread(ui):
    edges = [ThreadEdge(("g/coordinator", f"g/t{number}"), 1, 0) for number in range(40)]
    graph = MessageGraph(str, print)
    graph.set_data([], set(), edges, edges[-1].key)
    assert len(graph.get_node_positions()) == MAX_NODES
    assert "g/t39" in graph.get_node_positions()


def test_a_chart_removes_sleep_from_its_time_axis(ui):
    chart = TimeSeriesChart("Cost", "budget", str)
    chart.set_data({"": [(0, 1), (10, 2), (28_830, 3)]}, 5, [SleepInterval(28_820, 28_800)])
    assert [chart.get_awake_time(timestamp) for timestamp in (10, 28_820, 28_830)] == [10, 20, 30]
    assert not chart.grab().isNull()
