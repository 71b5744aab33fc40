"""Notifications and answers through the real ntfy server."""

import json
import re
import sqlite3
from contextlib import closing

import pytest

from lidloop.errors import ErrorCode
from lidloop.protocol.phone import ConnectPhone, DisconnectPhone, GetPhoneStatus
from lidloop.server.phone.buttons import BUTTON_LIFETIME_SECONDS, ButtonStore, CheckpointAnswer
from lidloop.server.phone.settings import build_settings
from lidloop.store.database import Database
from tests.mock_api.script import call_tool
from tests.support.errors import raises_error
from tests.support.goals import FIX, SOLVE, WAIT
from tests.support.ntfy import NtfyServer, Phone
from tests.support.polling import wait_until


@pytest.fixture
def ntfy(tmp_path, broker):
    server = NtfyServer(tmp_path)
    yield server
    broker.call(DisconnectPhone())
    server.stop()


@pytest.fixture
def phone(broker, ntfy):
    return Phone(broker.call(ConnectPhone(ntfy.start().url, {})).subscribe_url)


def open_checkpoint(goal, phone, question, **arguments):
    goal.get_model("solo").call_expecting_success("Checkpoint", question=question, **arguments)
    return phone.wait_for_message(question)


def get_answers(goal):
    return {checkpoint.question: checkpoint.state for checkpoint in goal.get_detail().checkpoints}


def drain_replies(goal, phone):
    """Return after the broker has handled every earlier reply, which it does in order."""
    question = f"Marker {len(get_answers(goal))}?"
    phone.press_button(open_checkpoint(goal, phone, question), "Deny")
    wait_until(lambda: get_answers(goal)[question] == "denied")


def test_connect_prints_the_topic_and_what_is_sent_and_remove_disconnects(broker, ntfy):
    assert broker.call(GetPhoneStatus()).subscribe_url is None
    output = broker.run_cli("connect", "ntfy", "--server", ntfy.start().url).stdout
    [subscribe_url] = re.findall(rf"{ntfy.url}/\S+", output)
    assert "leave this machine" in output
    Phone(subscribe_url).wait_for_message("Lidloop is connected")
    assert (broker.home / "data/ntfy.json").stat().st_mode & 0o777 == 0o600
    repeated = broker.run_cli("connect", "ntfy", "--server", ntfy.url, "--json")
    assert json.loads(repeated.stdout)["subscribe_url"] == subscribe_url

    broker.run_cli("connect", "ntfy", "--remove").check_returncode()
    assert broker.call(GetPhoneStatus()).subscribe_url is None
    assert not (broker.home / "data/ntfy.json").exists()


def test_button_answers_its_checkpoint_and_no_secret_reaches_a_model_or_a_log(broker, phone, launch_goal):
    goal = launch_goal()
    message = open_checkpoint(goal, phone, "Which name?", options=["Old", "New"])
    assert goal.id in message["title"] and "project" in message["title"]
    phone.press_button(message, "2. New")
    [checkpoint] = goal.wait_until(
        lambda detail: [item for item in detail.checkpoints if item.state != "open"]
    )
    assert (checkpoint.state, checkpoint.option) == ("approved", 2)
    wait_until(lambda: any(event["event"] == "message_clear" for event in phone.list_events()))

    solo = goal.get_model("solo")
    solo.call_tool("Bash", command=f"env; cat {broker.home}/data/ntfy.json")
    visible_text = repr(goal.get_events()) + broker.read_new_log()
    assert "Traceback" not in visible_text
    action = message["actions"][0]
    for secret in (message["topic"], action["url"].rpartition("/")[2], action["body"]):
        assert secret not in visible_text and secret not in solo.request


def test_forged_token_and_second_button_change_nothing(phone, launch_goal):
    goal = launch_goal()
    first, second = (open_checkpoint(goal, phone, question) for question in ("First?", "Second?"))
    token = second["actions"][0]["body"]
    for forged_token in (token[:-1], token + "x", token.swapcase(), goal.get_detail().checkpoints[1].id, "{"):
        phone.press_button(second, "Approve", forged_token)
    phone.press_button(first, "Deny")
    phone.press_button(first, "Approve")
    drain_replies(goal, phone)
    assert [get_answers(goal)[question] for question in ("First?", "Second?")] == ["denied", "open"]


def test_action_cannot_be_approved_and_its_command_is_not_sent(phone, launch_goal):
    goal = launch_goal(permissions={"ask": ["Bash(touch:*)"]})
    goal.get_model("solo").call_expecting_error("Bash", command="touch private-name")
    request_id = goal.get_events("refusal")[0].data["request"]
    message = open_checkpoint(goal, phone, "May I?", request=request_id)
    assert [action["label"] for action in message["actions"]] == ["Deny"]
    assert "private-name" not in json.dumps(phone.list_events())


def test_budget_is_extended_once_per_button(phone, launch_goal):
    goal = launch_goal({"solo": [FIX, WAIT]}, budget={"tokens": 100})
    first = phone.wait_for_message("Budget hit")
    phone.press_button(first, "Extend by half")
    phone.wait_for_message("Budget hit", 2)
    assert goal.get_detail().budget.tokens == 150

    phone.press_button(first, "Extend by half")
    drain_replies(launch_goal(), phone)
    assert goal.get_detail().budget.tokens == 150


def test_answer_given_while_the_broker_is_down_counts_unless_expired(own_broker, phone, launch_goal):
    question = call_tool("Checkpoint", question="In time?") + call_tool("Checkpoint", question="Too late?")
    goal = launch_goal({"solo": [question, WAIT]})
    timely, late = phone.wait_for_message("In time?"), phone.wait_for_message("Too late?")
    own_broker.stop()
    with closing(sqlite3.connect(own_broker.home / "data/store.db")) as connection, connection:
        connection.execute(
            "UPDATE records SET body = json_set(body, '$.expires_at', 1)"
            " WHERE kind = 'phone_button' AND json_extract(body, '$.sequence_id') = ?",
            [late["sequence_id"]],
        )
    phone.press_button(late, "Approve")
    phone.press_button(timely, "Approve")
    own_broker.start()
    wait_until(lambda: get_answers(goal)["In time?"] == "approved")
    assert get_answers(goal)["Too late?"] == "open"


def test_token_is_judged_by_the_time_of_the_press(tmp_path):
    with closing(Database(tmp_path / "store.db")) as database:
        buttons = ButtonStore(database)
        token = buttons.issue_token("c1", CheckpointAnswer("c1", True, None))
        [button] = buttons.list_buttons()
        assert buttons.find_button(token, button.expires_at - BUTTON_LIFETIME_SECONDS / 2) == button
        assert buttons.find_button(token, button.expires_at + 1) is None
        assert token not in repr(button)


def test_notification_is_delivered_after_a_server_outage(broker, ntfy, phone, launch_goal):
    ntfy.stop()
    launch_goal(SOLVE).wait_for_state("done")
    error = wait_until(lambda: broker.call(GetPhoneStatus()).error)
    assert ntfy.url in error and "lidloop-" not in error + broker.log_file.read_text()
    ntfy.start()
    phone.wait_for_message("Goal done")


def test_private_server_needs_a_token_that_never_appears_in_a_button(broker, ntfy, launch_goal):
    ntfy.start(private=True)
    with raises_error(ErrorCode.PHONE_SERVER_FAILED, "NTFY_TOKEN"):
        broker.call(ConnectPhone(ntfy.url, {}))
    ntfy.run_command("user", "add", "--role=admin", "owner")
    access_token = re.search(r"tk_\w+", ntfy.run_command("token", "add", "owner"))[0]
    request = ConnectPhone(ntfy.url, {"NTFY_TOKEN": access_token})
    with raises_error(ErrorCode.PHONE_SERVER_FAILED, "ntfy access everyone"):
        broker.call(request)
    assert broker.call(GetPhoneStatus()).subscribe_url is None

    ntfy.run_command("access", "everyone", "lidloop-reply-*", "write-only")
    phone = Phone(broker.call(request).subscribe_url, access_token)
    drain_replies(launch_goal(), phone)
    assert access_token not in json.dumps(phone.list_events())


def test_access_token_and_topics_stay_with_their_server():
    first = build_settings("http://127.0.0.1:1/", {"NTFY_TOKEN": "made-up"}, None)
    assert build_settings(None, {}, first) == first
    second = build_settings("http://127.0.0.1:2", {}, first)
    assert second.access_token == "" and second.topic != first.topic
    assert build_settings(None, {"NTFY_TOKEN": "made-up"}, None).access_token == ""
