"""A model whose responses the test supplies, one step at a time.

    solo = goal.get_model("solo")
    assert "41" in solo.call_tool("Bash", command="cat answer.txt").text
    solo.send_response(call_tool("Finish", status="done", summary="It is 42"))

A session's request blocks until the test responds.
"""

import threading

from tests.mock_api.request import MockRequest
from tests.mock_api.schema import ToolResult
from tests.mock_api.script import MockAnswer, MockOutage, ScriptEntry, call_tool, resolve_entry
from tests.support.polling import TIMEOUT_SECONDS


class MockModel:
    """One session's model. Responses are keyed by step, so a retried request gets the same response."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.requests: list[MockRequest] = []
        self._changed = threading.Condition()
        self._responses_by_step: dict[int, ScriptEntry] = {}
        self._responses_by_request: dict[MockRequest, MockAnswer] = {}
        self._default_response: ScriptEntry | None = None

    @property
    def request(self) -> MockRequest:
        """The pending request. Blocks until there is one."""
        return self.wait_for_request_after(None)

    def wait_for_request_after(self, dropped: MockRequest | None) -> MockRequest:
        """Wait for a pending request other than `dropped`, which a pause or a crash interrupted."""
        with self._changed:
            arrived = self._changed.wait_for(
                lambda: self.has_pending_request and self.requests[-1] is not dropped, TIMEOUT_SECONDS
            )
            assert arrived, f"{self.name} sent no request after {self.requests[-1:]}"
            return self.requests[-1]

    @property
    def has_pending_request(self) -> bool:
        return bool(self.requests) and self._get_response(self.requests[-1]) is None

    def send_response(self, entry: ScriptEntry) -> None:
        """Respond to the pending request."""
        with self._changed:
            self._responses_by_step[self.request.step] = entry
            self._changed.notify_all()

    def respond_and_wait(self, entry: ScriptEntry) -> MockRequest:
        """Respond to the pending request, and return the next step's request."""
        self.send_response(entry)
        return self.request

    def call_tool(self, tool: str, /, **arguments) -> ToolResult:
        return self.respond_and_wait(call_tool(tool, **arguments)).result

    def call_expecting_success(self, tool: str, /, **arguments) -> str:
        """Call `tool`, assert that it succeeded, and return its output."""
        result = self.call_tool(tool, **arguments)
        assert not result.is_error, result.text
        return result.text

    def call_expecting_error(self, tool: str, /, **arguments) -> str:
        """Call `tool`, assert that it failed, and return its output."""
        result = self.call_tool(tool, **arguments)
        assert result.is_error, result.text
        return result.text

    def write_file(self, path: str, content: str) -> str:
        """Read `path` if it exists, as Write requires, and replace its content."""
        self.call_tool("Read", file_path=path)
        return self.call_expecting_success("Write", file_path=path, content=content)

    def wait_for_text(self, text: str) -> MockRequest:
        """Call Wait until the session's request contains `text`."""
        while text not in self.request:
            self.send_response(call_tool("Wait"))
        return self.request

    def respond_once(self, answer: MockAnswer) -> None:
        """Respond to the pending request but not to its retries, to inject a single fault."""
        with self._changed:
            self._responses_by_request[self.request] = answer
            self._changed.notify_all()

    def set_default_response(self, entry: ScriptEntry) -> None:
        """Use `entry` for every request that has no other response."""
        with self._changed:
            self._default_response = entry
            self._changed.notify_all()

    def __call__(self, request: MockRequest) -> MockAnswer:
        with self._changed:
            self.requests.append(request)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._get_response(request) is not None)
            entry = self._get_response(request)
        return resolve_entry(entry, request)

    def _get_response(self, request: MockRequest) -> ScriptEntry | None:
        return (
            self._responses_by_request.get(request)
            or self._responses_by_step.get(request.step)
            or self._default_response
        )


class MockModelRegistry:
    """A script with one `MockModel` per session, and one named `<session>:summary` for its summaries."""

    def __init__(self) -> None:
        self._models: dict[str, MockModel] = {}

    def __getitem__(self, name: str) -> MockModel:
        return self._models.setdefault(name, MockModel(name))

    def __call__(self, request: MockRequest) -> MockAnswer:
        return self[request.session + (":summary" if request.purpose == "summary" else "")](request)

    def release(self) -> None:
        for model in list(self._models.values()):
            model.set_default_response(MockOutage("cut"))
