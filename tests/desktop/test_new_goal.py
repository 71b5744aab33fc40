import json
import os
import tomllib

import pytest

from lidloop.contract.types import BudgetAmounts
from lidloop.protocol import control
from lidloop.protocol.records import Goal
from lidloop_desktop.dialogs.account import ApiKeyPanel
from lidloop_desktop.dialogs.estimate import format_budget_estimate
from tests.desktop.ui_driver import VIETNAMESE_TEXT, fill_form, find_window, get_visible_text
from tests.mock_api.script import call_tool
from tests.support.projects import CHECK, write_files


def open_form(controller, **values):
    controller.open_new_goal()
    return fill_form("New goal", **values)


@pytest.fixture
def start_mock_api(prepare_goal, monkeypatch):
    """A function that starts a mock API server with `scripts`, and makes the app use it."""
    return lambda scripts=None: monkeypatch.setenv("ANTHROPIC_BASE_URL", prepare_goal(scripts).server.url)


def wait_for_launch(ui, broker):
    [goal] = ui.wait_until(lambda: broker.call(control.ListGoals()).goals)
    return broker.call(control.GetGoal(goal.id))


def test_the_form_launches_its_contract_and_then_discards_the_draft(
    ui, controller, broker, project, start_mock_api
):
    start_mock_api()
    dialog = open_form(
        controller,
        folder=project,
        outcome=VIETNAMESE_TEXT,
        constraints="One\n\nTwo",
        done__checks=CHECK,
        budget__cost="5 USD",
        team__developers="Auto",
    )
    ui.click_button(dialog, "Start goal")
    contract = wait_for_launch(ui, broker).contract
    assert (contract.outcome, contract.constraints, contract.budget.cost) == (
        VIETNAMESE_TEXT,
        ["One", "Two"],
        5,
    )
    assert contract.team.developers == "auto"
    ui.wait_for_text(ui.wait_for_window("Lidloop"), VIETNAMESE_TEXT)
    ui.wait_until(lambda: not find_window("New goal"))
    assert open_form(controller).binding.get_table() == {"folder": str(project)}


def test_a_missing_api_key_is_requested_in_the_form(ui, controller, project, start_mock_api, monkeypatch):
    start_mock_api()
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    dialog = open_form(controller, folder=project, outcome="It works", done__checks=CHECK)
    ui.click_button(dialog, "Start goal")
    assert ui.wait_until(lambda: dialog.findChild(ApiKeyPanel))
    assert "no API key" in get_visible_text(dialog)
    assert "lidloop login" not in get_visible_text(dialog)


def test_an_error_in_a_collapsed_field_is_shown_below_that_field(ui, controller, project):
    dialog = open_form(
        controller, folder=project, outcome="It works", done__checks="true", done__timeout="30"
    )
    ui.click_button(dialog, "Start goal")
    error_label = dialog.binding.fields_by_key["done.timeout"].error_label
    assert error_label.isVisible()
    assert "has no unit" in error_label.text()


def test_preflight_shows_its_progress_and_a_failure_keeps_the_draft(
    ui, controller, project, start_mock_api, tmp_path
):
    start_mock_api()
    os.mkfifo(fifo := tmp_path / "fifo")
    check = f"cat {fifo}; no-such-program"
    dialog = open_form(
        controller, folder=project, outcome="It works", done__checks=check, permissions__read=str(fifo)
    )
    expected_table = dialog.binding.get_table()
    ui.wait_for_text(dialog, "Read outside")
    ui.click_button(dialog, "Start goal")
    ui.wait_until(lambda: get_visible_text(dialog).count(check) == 2)
    fifo.write_text("")
    ui.wait_for_text(dialog, "not found")
    dialog.close()
    ui.wait_until(lambda: not find_window("New goal"))
    assert open_form(controller).binding.get_table() == expected_table


def test_checks_are_suggested_but_never_replace_the_users_text(ui, controller, project, tmp_path):
    write_files(tmp_path, {"project/Cargo.toml": "", "other/go.mod": ""})
    dialog = open_form(controller, folder=project)
    checks_field = dialog.form.checks_field
    ui.wait_until(lambda: checks_field.get_editor_value() == ["cargo test"])
    checks_field.set_editor_value("cargo test --all")
    dialog.form.project_field.set_editor_value(tmp_path / "other")
    ui.wait_until(lambda: "Suggested" not in get_visible_text(dialog))
    assert checks_field.get_editor_value() == ["cargo test --all"]


def test_an_opened_goal_file_shows_its_grants_and_is_saved_unchanged(controller, project):
    table = {
        "outcome": "It works",
        "folder": ".",
        "setup": ["make \\\n  deps"],
        "done": {"checks": "true", "protect": ["spec/"]},
        "permissions": {"network": ["example.com"], "deny": [], "sandbox": False},
    }
    lines = [f"{key} = {json.dumps(value)}" for key, value in table.items() if not isinstance(value, dict)]
    for section in ("done", "permissions"):
        lines += [f"{section}.{key} = {json.dumps(value)}" for key, value in table[section].items()]
    (project / "goal.toml").write_text("\n".join(lines))
    dialog = open_form(controller)
    dialog.open_file(project / "goal.toml")
    assert "Reach these hosts: example.com" in get_visible_text(dialog)
    assert "no sandbox" in get_visible_text(dialog)
    dialog.save_file(project / "saved.toml")
    assert tomllib.loads((project / "saved.toml").read_text()) == table


def test_a_grant_that_was_not_shown_blocks_the_first_launch_attempt(
    ui, controller, broker, project, start_mock_api
):
    start_mock_api()
    dialog = open_form(controller, folder=project, outcome="It works", done__checks=CHECK)
    broker.write_config('[permissions]\nnetwork = ["example.com"]')
    ui.click_button(dialog, "Start goal")
    assert "Reach these hosts: example.com" in get_visible_text(dialog)
    assert "Read what this goal would be allowed to do" in get_visible_text(dialog)
    ui.click_button(dialog, "Start goal")
    assert wait_for_launch(ui, broker).contract.permissions.network == ["example.com"]


def test_an_invalid_goal_file_is_rejected_and_the_form_is_unchanged(controller, project):
    (project / "goal.toml").write_text('outcome = "x"\n[budget]\ncots = 5')
    dialog = open_form(controller, outcome="Mine")
    dialog.open_file(project / "goal.toml")
    assert "Did you mean budget.cost?" in get_visible_text(dialog)
    assert dialog.form.outcome_field.get_editor_value() == "Mine"


def test_a_drafted_contract_is_appended_to_the_users_text(ui, controller, project, start_mock_api):
    start_mock_api(
        {"draft": call_tool("Propose", constraints=["Keep the README"], checks=["true"], criteria=[])}
    )
    dialog = open_form(controller, folder=project, outcome="It works", constraints="Mine")
    ui.click_button(dialog, "Draft for me")
    ui.wait_for_text(dialog, "A model wrote these")
    assert dialog.form.constraints_field.get_editor_value() == ["Mine", "Keep the README"]
    assert dialog.form.checks_field.get_editor_value() == ["true"]


def test_the_estimate_uses_the_spend_rate_of_past_goals_if_there_are_any():
    budget = BudgetAmounts(7200, 5_000_000, 20)
    past_goal = Goal(
        id="g",
        state="done",
        outcome="",
        project_directory="",
        spent=BudgetAmounts(3600, 1000, 40),
        budget=budget,
        created_at=0,
        changed_at=0,
    )
    assert "rough guess" in format_budget_estimate(budget, 3, [])
    estimate = format_budget_estimate(budget, 3, [past_goal])
    assert "money may last about 30m, at the rate of your past goals" in estimate
