"""The real Codex program, set up by `lidloop connect`, with the test as its model."""

import json
import queue
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lidloop import Peer
from tests.integrations.helpers import answer_checkpoint, wait_for_checkpoint
from tests.optional.programs import get_program_path, is_inside_namespaces
from tests.optional.terminal import open_terminal
from tests.support.polling import TIMEOUT_SECONDS, wait_until

pytestmark = pytest.mark.skipif(not is_inside_namespaces(), reason="run by `python -m tests.optional`")

CODEX_PROMPT_TEXT = "Would you like to run"
CONFIG = """model = "mock"
model_provider = "mock"
approval_policy = "on-request"
sandbox_mode = "read-only"
check_for_update_on_startup = false

[model_providers.mock]
name = "Mock"
base_url = "http://127.0.0.1:{port}/v1"

[projects."{directory}"]
trust_level = "trusted"
"""


class MockResponsesApi(ThreadingHTTPServer):
    """The subset of the Responses API that makes Codex call a tool."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), ResponsesHandler)
        self.requests, self.responses = queue.Queue(), queue.Queue()
        self._call_count = 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def call_tool(self, tool: str, arguments: dict, **fields: str) -> None:
        self._call_count += 1
        call = {"type": "function_call", "call_id": f"call_{self._call_count}", "name": tool}
        self.responses.put(call | {"arguments": json.dumps(arguments)} | fields)

    def wait_for_result(self) -> str:
        while (last_input := self.requests.get(timeout=TIMEOUT_SECONDS)["input"][-1]).get(
            "call_id"
        ) != f"call_{self._call_count}":
            pass
        return str(last_input["output"])

    def call_lidloop_tool(self, tool: str, **arguments) -> None:
        self.call_tool(tool, arguments, namespace="mcp__lidloop")


class ResponsesHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not request.get("tools"):
            return self.send_error(400)  # such as a request for the thread's title
        self.server.requests.put(request)
        events = [
            {"type": "response.output_item.done", "item": self.server.responses.get()},
            {"type": "response.completed", "response": {"id": "response"}},
        ]
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode())
        return None


def test_codex_exchanges_messages_and_its_commands_are_approved_denied_or_left_to_its_prompt(
    own_broker, broker, project
):
    with ExitStack() as stack, MockResponsesApi() as model, Peer("colleague") as peer:
        stack.callback(model.shutdown)
        config = Path.home() / ".codex/config.toml"
        config.parent.mkdir()
        config.write_text(CONFIG.format(port=model.server_port, directory=project))
        assert broker.run_cli("connect", "codex", "--approvals").returncode == 0
        terminal = stack.enter_context(
            open_terminal([get_program_path("codex")], project, broker.environment)
        )
        terminal.wait_for_text("Trust all and continue")
        terminal.press_until_gone("2", "\u203a 1. Review hooks")
        terminal.press_until_gone("Enter", "Trust all and continue")
        wait_until(lambda: "project" in [listed_peer.name for listed_peer in peer.peers()])
        terminal.run_tmux("send-keys", "Get to work")
        terminal.wait_for_text("Get to work")
        wait_until(lambda: model.requests.qsize() or terminal.run_tmux("send-keys", "Enter"))

        peer.send("project", "The build is red")
        model.call_lidloop_tool("read_mail")
        assert "The build is red" in model.wait_for_result()
        model.call_lidloop_tool("send_message", to="colleague", message="I am on it")
        assert peer.receive(TIMEOUT_SECONDS).text == "I am on it"

        for name, approve in (("yes", True), ("no", False)):
            escalation = {"sandbox_permissions": "require_escalated", "justification": "Only looks"}
            model.call_tool("exec_command", {"cmd": f"touch {name}"} | escalation)
            checkpoint = wait_for_checkpoint(broker)
            assert (checkpoint.asker, checkpoint.exact) == ("project", f"touch {name}")
            answer_checkpoint(broker, checkpoint, approve, note="Not today")
            assert ("Not today" in model.wait_for_result()) != approve
            assert (project / name).exists() == approve

        model.call_tool("exec_command", {"cmd": "touch unanswered"} | escalation)
        wait_for_checkpoint(broker)
        assert CODEX_PROMPT_TEXT not in terminal.get_text()
        broker.kill()
        terminal.wait_for_text(CODEX_PROMPT_TEXT)
        assert not (project / "unanswered").exists()
