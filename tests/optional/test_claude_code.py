"""The real Claude Code program, set up by `lidloop connect`, with the mock API as its model."""

import json
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from lidloop import Peer
from tests.integrations.helpers import answer_checkpoint, wait_for_checkpoint, wait_for_no_checkpoint
from tests.mock_api.script import call_tool, emit_text
from tests.mock_api.server import MockApiServer
from tests.optional.programs import MODEL, OFFLINE_ENVIRONMENT, get_program_path, is_inside_namespaces
from tests.optional.terminal import open_terminal
from tests.support.isolation import API_KEY
from tests.support.mock_models import MockModelRegistry
from tests.support.polling import TIMEOUT_SECONDS, wait_until

pytestmark = pytest.mark.skipif(not is_inside_namespaces(), reason="run by `python -m tests.optional`")

SEND_TOOL, READ_TOOL = "mcp__lidloop__send_message", "mcp__lidloop__read_mail"
STACK_TRACE = "Traceback (most recent call last):\n  File \"export.py\", line 7, in rows\nKeyError: 'größe'"


class ClaudeCode:
    """One Claude Code session, whose model responses the test supplies."""

    def __init__(self, broker, directory: Path, stack: ExitStack) -> None:
        directory.mkdir(exist_ok=True)
        self.directory = directory
        self._stack = stack
        models = MockModelRegistry()
        self.model = models[""]
        server = stack.enter_context(
            MockApiServer(lambda request: models(request) if request.tools else emit_text("A title"))
        )
        stack.callback(models.release)
        self._environment = broker.environment | OFFLINE_ENVIRONMENT | {"ANTHROPIC_BASE_URL": server.url}
        self._command = [get_program_path("claude"), "--model", MODEL, "--permission-mode", "default"]

    def start_headless(self) -> ClaudeCode:
        command = [*self._command, "-p", "Get to work", "--allowedTools", SEND_TOOL]
        self.process = subprocess.Popen(
            command, cwd=self.directory, env=self._environment, stdin=subprocess.DEVNULL
        )
        self._stack.callback(self.process.wait)
        self._stack.callback(self.process.kill)
        return self

    def start_in_terminal(self, *prompt: str) -> ClaudeCode:
        path = Path(self._environment["HOME"], ".claude.json")
        onboarding_state = {
            "hasCompletedOnboarding": True,
            "customApiKeyResponses": {"approved": [API_KEY]},
            "projects": {str(self.directory): {"hasTrustDialogAccepted": True}},
        }
        path.write_text(json.dumps(json.loads(path.read_text()) | onboarding_state))
        command = [*self._command, *prompt]
        self.terminal = self._stack.enter_context(open_terminal(command, self.directory, self._environment))
        return self

    def finish_session(self) -> None:
        self.model.send_response(emit_text("Done."))
        assert self.process.wait(TIMEOUT_SECONDS) == 0


@pytest.fixture
def create_session(own_broker, broker, tmp_path):
    assert broker.run_cli("connect", "claude-code", "--approvals").returncode == 0
    with ExitStack() as stack:
        yield lambda name: ClaudeCode(broker, tmp_path / name, stack)


def test_a_session_asks_a_coordinator_and_receives_the_reply(create_session, launch_goal):
    goal = launch_goal(team={"developers": 1})
    coordinator = goal.get_model("coordinator")
    session = create_session("shop").start_headless()
    assert goal.id in session.model.call_expecting_success("mcp__lidloop__goal_status")
    session.model.call_expecting_success(
        SEND_TOOL, to=f"{goal.id}/coordinator", message="Which table holds the orders?"
    )
    coordinator.wait_for_text("Which table holds the orders?")
    session.model.send_response(call_tool(READ_TOOL, wait_seconds=60))
    coordinator.call_expecting_success("SendMessage", to="shop", message="It is orders_v2.")
    assert "It is orders_v2." in session.model.request.result.text
    session.finish_session()


def test_two_sessions_in_one_directory_exchange_a_stack_trace(create_session):
    session = create_session("shop").start_headless()
    assert "You are shop." in session.model.call_expecting_success("mcp__lidloop__list_peers")
    second_session = create_session("shop").start_headless()
    assert "You are shop-2." in second_session.model.call_expecting_success("mcp__lidloop__list_peers")
    session.model.call_expecting_success(SEND_TOOL, to="shop-2", message=STACK_TRACE)
    assert STACK_TRACE.replace("\n", "\n> ") in second_session.model.call_expecting_success(READ_TOOL)
    second_session.model.call_expecting_success(SEND_TOOL, to="shop", message="That column was renamed.")
    assert "From shop-2:\n> That column was renamed." in session.model.call_expecting_success(READ_TOOL)
    session.finish_session()
    second_session.finish_session()


def test_commands_are_approved_and_denied_through_checkpoints(create_session, broker):
    session = create_session("shop").start_headless()
    for name, approve in (("yes", True), ("no", False)):
        session.model.send_response(call_tool("Bash", command=f"touch {name}", description="Only looks"))
        checkpoint = wait_for_checkpoint(broker)
        assert (checkpoint.asker, checkpoint.exact) == ("shop", f"touch {name}")
        answer_checkpoint(broker, checkpoint, approve, note="Not today")
        result = session.model.request.result
        assert (session.directory / name).exists() == approve != result.is_error
    assert "Not today" in result.text
    session.finish_session()


def test_a_command_does_not_run_if_the_broker_crashes_before_the_answer(create_session, broker):
    session = create_session("shop").start_headless()
    session.model.send_response(call_tool("Bash", command="touch unanswered"))
    wait_for_checkpoint(broker)
    broker.kill()
    assert session.model.request.result.is_error
    assert not (session.directory / "unanswered").exists()
    session.finish_session()


def test_each_message_wakes_an_idle_session_without_exposing_its_text(create_session):
    session = create_session("shop").start_in_terminal()
    with Peer("colleague") as peer:
        wait_until(lambda: "shop" in [listed_peer.name for listed_peer in peer.peers()])
        for text in ("The build is red", "The build is green"):
            peer.send("shop", text)
            assert "A Lidloop message is waiting" in session.model.request.latest_text
            assert text not in session.model.request
            assert text in session.model.call_expecting_success(READ_TOOL)
            session.model.send_response(emit_text(f"Noted: {text}"))
            session.terminal.wait_for_text(f"Noted: {text}")


@pytest.mark.parametrize("key", ["Enter", "Escape"])
def test_the_checkpoint_closes_when_the_agents_own_prompt_is_answered(create_session, broker, key):
    session = create_session("shop").start_in_terminal("Get to work")
    session.model.send_response(call_tool("Bash", command="touch made"))
    wait_for_checkpoint(broker)
    session.terminal.press_until_gone(key, "Do you want to proceed?")
    wait_for_no_checkpoint(broker)
    assert (session.directory / "made").exists() == (key == "Enter")
