import json
import subprocess
import sys

import pytest

from lidloop.host import supervisor
from tests.integrations.helpers import answer_checkpoint, wait_for_checkpoint, wait_for_no_checkpoint

HOOK_COMMAND = [sys.executable, "-m", "lidloop", "hook"]
COMMAND = "rm -rf build\ngit push --force"
HOOK_INPUT = {
    "cwd": "/code/shop",
    "tool_name": "Bash",
    "tool_input": {"command": COMMAND, "description": "Looks"},
}


def start_process(*command, hook_input=HOOK_INPUT):
    hook = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with hook.stdin:
        hook.stdin.write(hook_input if isinstance(hook_input, str) else json.dumps(hook_input))
    return hook


def start_approval_hook(wait="60", hook_input=HOOK_INPUT):
    return start_process(*HOOK_COMMAND, "approve", "--wait", wait, hook_input=hook_input)


def read_output(hook):
    with hook:
        text = hook.stdout.read()
    assert hook.returncode == 0
    return text


@pytest.mark.parametrize(
    ("approve", "expected_decision"),
    [
        (True, {"behavior": "allow"}),
        (False, {"behavior": "deny", "message": "The user denied this in Lidloop. Use a branch"}),
    ],
)
def test_the_checkpoint_shows_the_exact_command_and_the_hook_prints_the_decision(
    broker, approve, expected_decision
):
    hook = start_approval_hook()
    checkpoint = wait_for_checkpoint(broker)
    assert (checkpoint.asker, checkpoint.exact) == ("shop", COMMAND)
    answer_checkpoint(broker, checkpoint, approve, note="Use a branch")
    expected_output = {"hookEventName": "PermissionRequest", "decision": expected_decision}
    assert json.loads(read_output(hook)) == {"hookSpecificOutput": expected_output}


def test_the_checkpoint_shows_the_other_parameters_of_a_command(broker):
    hook = start_approval_hook(
        hook_input=HOOK_INPUT | {"tool_input": {"command": "ls", "dangerouslyDisableSandbox": True}}
    )
    assert "dangerouslyDisableSandbox" in wait_for_checkpoint(broker).exact
    hook.terminate()
    assert read_output(hook) == ""
    wait_for_no_checkpoint(broker)


def test_a_timeout_prints_nothing_and_closes_the_checkpoint(broker):
    assert read_output(start_approval_hook(wait="0.2")) == ""
    wait_for_no_checkpoint(broker)


def test_without_a_broker_the_hook_prints_nothing_and_starts_none():
    assert read_output(start_approval_hook()) == ""
    assert not supervisor.is_broker_running()


def test_a_broker_crash_prints_nothing_and_closes_the_checkpoint(own_broker, broker):
    hook = start_approval_hook()
    wait_for_checkpoint(broker)
    broker.kill()
    assert read_output(hook) == ""
    wait_for_no_checkpoint(broker)


@pytest.mark.parametrize("hook_input", ["{", "[]", HOOK_INPUT | {"tool_name": "AskUserQuestion"}])
def test_invalid_input_and_dialog_tools_print_nothing(broker, hook_input):
    assert read_output(start_approval_hook(wait="600", hook_input=hook_input)) == ""


@pytest.mark.parametrize("event", [HOOK_INPUT, {"hook_event_name": "Stop"}])
def test_the_settle_hook_closes_the_checkpoint_after_the_call_or_the_turn(broker, event):
    hook = start_approval_hook(wait="600")
    wait_for_checkpoint(broker)
    read_output(start_process(*HOOK_COMMAND, "settle", hook_input=event))
    assert read_output(hook) == ""
    wait_for_no_checkpoint(broker)


def test_the_checkpoint_closes_when_the_agent_is_killed(broker):
    agent = start_process("sh", "-c", '"$@"; exit', "agent", *HOOK_COMMAND, "approve", "--wait", "600")
    wait_for_checkpoint(broker)
    with agent:
        agent.kill()
        assert agent.stdout.read() == ""
    wait_for_no_checkpoint(broker)
