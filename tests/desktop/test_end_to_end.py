"""The real program on a real X server, operated with the mouse and the keyboard."""

import pytest

from lidloop.host.dbus import Service
from lidloop.protocol import control
from tests.desktop.ui_driver import ESCAPED_TEXT, UNSAFE_TEXT
from tests.desktop.virtual_desktop import STATUS_NOTIFIER_WATCHER, VirtualDesktop
from tests.mock_api.script import call_tool
from tests.support.goals import FINISH, FIX, WAIT
from tests.support.isolation import API_KEY
from tests.support.polling import wait_until
from tests.support.projects import CHECK


@pytest.fixture
def desktop(own_broker):
    with VirtualDesktop(own_broker.environment) as desktop:
        yield desktop
        desktop.take_screenshot().save(desktop.home / "last.png")  # for diagnosing a failure
        assert "Traceback" not in desktop.log_path.read_text()


def wait_for_menu_labels(desktop):
    """Wait for the icon in the StatusNotifier tray, and return the labels of its D-Bus menu."""
    [item_address] = wait_until(
        lambda: desktop.get_property(STATUS_NOTIFIER_WATCHER, "RegisteredStatusNotifierItems")
    )
    menu = Service(item_address.partition("/")[0], "/MenuBar", "com.canonical.dbusmenu")

    def get_labels():
        _, (_, _, children) = desktop.bus.call_method(menu, "GetLayout", "iias", 0, 1, [])
        return [properties["label"][1] for _, (_, properties, _) in children if "label" in properties]

    return wait_until(get_labels)


def test_a_goal_is_launched_approved_extended_and_completed(desktop, broker, prepare_goal, project):
    goal = prepare_goal()
    desktop.environment["ANTHROPIC_BASE_URL"] = goal.server.url
    del desktop.environment["ANTHROPIC_API_KEY"]
    broker.write_config("[team]\ndevelopers = 0")
    desktop.start_keyring()
    desktop.start_xembed_tray()
    desktop.start_dunst()
    desktop.start_app()

    desktop.wait_for_active_window("Welcome to Lidloop")
    desktop.type_text(API_KEY)
    desktop.press_keys("Return")
    wait_until(lambda: desktop.load_api_key(goal.server.url) == API_KEY)
    desktop.press_keys("Escape")

    desktop.press_keys_in_tray_menu("Down Return")
    desktop.wait_for_active_window("New goal")
    desktop.type_text(f"{project}\t\t\t\t\t{CHECK}\t\t\t\t$1")
    desktop.press_keys("shift+Tab " * 7)
    desktop.set_keyboard_layout("vn")
    desktop.press_keys("S dead_hook uhorn a space l dead_tilde ocircumflex i")
    desktop.press_keys("ctrl+Return")
    desktop.wait_for_active_window("Lidloop")
    desktop.press_keys("ctrl+w")
    goal.id = broker.call(control.ListGoals()).goals[0].id
    assert (goal.get_detail().outcome, goal.get_detail().budget.cost) == ("Sửa lỗi", 1)

    solo = goal.get_model("solo")
    solo.call_expecting_success("Checkpoint", question="From the menu?")
    wait_until(desktop.count_notifications)
    desktop.press_keys_in_tray_menu("Down Right Return")
    goal.wait_until(lambda detail: detail.checkpoints[0].state == "approved")
    wait_until(lambda: not desktop.count_notifications())

    solo.call_expecting_success("Checkpoint", question="From the notification?")
    desktop.click_notification_button("Approve")
    goal.wait_until(lambda detail: detail.checkpoints[1].state == "approved")

    solo.set_default_response(
        lambda request: call_tool("Note", text=f"Note {request.step}").with_options(hidden_tokens=12_000)
    )
    goal.wait_for_state("paused", "budget")
    solo.set_default_response(FIX + FINISH)
    desktop.click_notification_button("Extend by half")
    assert goal.wait_for_state("done").budget.cost == 1.5
    wait_until(lambda: goal.get_events("notice")[-1].text in desktop.close_and_list_notifications())
    assert goal.read_result_file("answer.txt") == "42\n"


def test_without_a_tray_the_window_opens_and_a_later_tray_gets_the_icon(desktop, broker, launch_goal):
    launch_goal({"solo": [call_tool("Checkpoint", question=UNSAFE_TEXT), WAIT]}).wait_for_checkpoint()
    app = desktop.start_app()
    desktop.wait_for_active_window("Welcome to Lidloop")
    desktop.press_keys("Escape")
    desktop.wait_for_active_window("Lidloop")

    desktop.start_status_notifier_tray()
    # In a D-Bus menu, one underscore marks an access key and two are a literal underscore.
    assert "_\u200b" + ESCAPED_TEXT.replace("_", "__") in wait_for_menu_labels(desktop)

    desktop.press_keys("alt+F4")
    wait_until(lambda: not desktop.find_window_id("Lidloop"))
    assert desktop.start_app().wait() == 0
    desktop.wait_for_active_window("Lidloop")
    assert app.poll() is None


def test_without_a_tray_closing_the_window_quits_the_app_and_goals_continue(desktop, broker, launch_goal):
    goal = launch_goal()
    desktop.start_dunst()
    app = desktop.start_app()
    desktop.wait_for_active_window("Welcome to Lidloop")
    goal.get_model("solo").call_expecting_success("Checkpoint", question="Will these buttons still work?")
    wait_until(desktop.count_notifications)
    for title in ("Welcome to Lidloop", "Lidloop"):
        desktop.wait_for_active_window(title)
        desktop.press_keys("ctrl+w")
    assert app.wait() == 0
    assert goal.get_detail().state == "running"
    wait_until(lambda: not desktop.count_notifications())


def test_a_start_at_login_opens_no_window_and_lists_an_earlier_checkpoint(desktop, broker, launch_goal):
    goal = launch_goal({"solo": [call_tool("Checkpoint", question="Still there?"), WAIT]})
    desktop.skip_welcome()
    first_app = desktop.start_app()
    wait_until(lambda: desktop.find_window_id("Lidloop notification"))
    first_app.kill()
    first_app.wait()
    wait_until(lambda: not desktop.find_window_id("Lidloop"))

    desktop.start_app("--at-login")
    launch_goal({"solo": [call_tool("Checkpoint", question="Is the app up?"), WAIT]})
    wait_until(lambda: desktop.find_window_id("Lidloop notification"))
    assert not desktop.find_window_id("Lidloop")
    desktop.start_status_notifier_tray()
    question = goal.wait_for_checkpoint().question
    assert any(label.endswith(question) for label in wait_for_menu_labels(desktop))


def test_the_idle_app_imports_no_window_or_dialog(desktop, broker):
    desktop.skip_welcome()
    desktop.environment["PYTHONVERBOSE"] = "1"
    desktop.start_status_notifier_tray()
    desktop.start_app("--at-login")
    assert "No goal is running" in wait_for_menu_labels(desktop)
    import_log = desktop.log_path.read_text()
    assert "import 'lidloop_desktop.tray'" in import_log
    assert "import 'lidloop_desktop.window" not in import_log
    assert "import 'lidloop_desktop.dialogs" not in import_log
