"""The amend dialog, the offer of grants in it and in the New goal dialog, and a queued goal's buttons."""

from lidloop.protocol import control
from tests.desktop.ui_driver import fill_form, find_window, get_visible_text
from tests.support.projects import CHECK, write_files


def test_the_dialog_drops_a_check_and_grants_what_the_new_one_needs(ui, controller, launch_goal, project):
    write_files(project, {".env": "TOKEN=made-up\n"})
    goal = launch_goal(done={"checks": [CHECK, "false"]})
    overview = ui.open_tab(controller, goal.id, "Overview")
    ui.click_button(overview, "Amend…")
    dialog = fill_form("Amend goal", done__checks="cat .env", team__developers="many")
    dialog.check_boxes[1].setChecked(False)
    ui.click_button(dialog, "Amend")
    ui.wait_for_text(dialog, 'Write "auto", or an integer from 0 to 64.')
    fill_form("Amend goal", team__developers=None)
    ui.click_button(dialog, "Amend")
    ui.wait_for_text(dialog, "Use the secret .env")
    assert goal.get_detail().amendments == []
    ui.click_button(dialog, "Grant and amend")
    ui.wait_until(lambda: not find_window("Amend goal"))
    contract = goal.get_detail().contract
    assert (contract.done.checks, contract.permissions.secrets) == ([CHECK, "cat .env"], [".env"])
    ui.wait_for_text(overview, "cat .env")


def test_a_new_goal_keeps_the_default_grants_and_its_checks_are_suggested_next(
    ui, controller, broker, project, prepare_goal, monkeypatch
):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", prepare_goal().server.url)
    broker.write_config('permissions.secrets = ["DEFAULT_TOKEN"]')
    write_files(project, {".env": "TOKEN=made-up\n"})
    controller.open_new_goal()
    dialog = fill_form("New goal", folder=project, outcome="It works", done__checks="cat .env")
    ui.wait_for_text(dialog, "DEFAULT_TOKEN")
    ui.click_button(dialog, "Start goal")
    ui.wait_for_text(dialog, "Use the secret .env")
    assert "No such file" in get_visible_text(dialog)
    ui.click_button(dialog, "Grant and start")
    ui.wait_until(lambda: not find_window("New goal"))
    [goal] = broker.call(control.ListGoals()).goals
    assert broker.call(control.GetGoal(goal.id)).contract.permissions.secrets == ["DEFAULT_TOKEN", ".env"]
    controller.open_new_goal()
    dialog = fill_form("New goal", folder=project)
    ui.wait_for_text(dialog, f"last goal, {goal.id}")
    assert dialog.form.checks_field.get_value() == ["cat .env"]


def test_a_queued_goal_can_be_moved_to_the_front(ui, controller, broker, launch_goal):
    broker.write_config("limits.parallel_goals = 1")
    _, _, last = (launch_goal() for _ in range(3))
    window = controller.show_window(last.id)
    ui.wait_for_text(window, "Queued")
    ui.click_button(window, "Move to front")
    ui.wait_until(lambda: last.get_detail().queue_position == 1)
