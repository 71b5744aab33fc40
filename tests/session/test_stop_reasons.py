"""The agent loop's handling of each stop reason."""

import pytest

from lidloop.protocol import control
from tests.mock_api.script import MockResponse, call_tool, emit_text, emit_thinking
from tests.support.goals import FIX

READ = call_tool("Read", file_path="answer.txt")


@pytest.fixture
def goal(launch_goal):
    return launch_goal()


@pytest.fixture
def solo(goal):
    return goal.get_model("solo")


def test_all_calls_are_answered_in_one_message_and_thinking_is_resent_unchanged(solo):
    request = solo.respond_and_wait(
        emit_thinking("Three at once ✓") + READ + call_tool("Glob", pattern="*.md") + call_tool("UnknownTool")
    )
    _, response, results = request.messages
    assert response.blocks[0].thinking == "Three at once ✓"
    assert {block.tool_use_id for block in results.blocks} == {block.id for block in response.blocks[1:]}
    assert sorted(result.is_error for result in request.results) == [False, False, True]


@pytest.mark.parametrize("stop", ["end_turn", "stop_sequence", "pause_turn"])
def test_response_without_calls_is_stored_and_the_session_continues(solo, stop):
    request = solo.respond_and_wait(emit_text("So far so good.").with_options(stop=stop))
    assert "So far so good." in request
    assert "<lidloop:broker>" in request.latest_user_text


@pytest.mark.parametrize(
    ("response", "advice"),
    [
        (MockResponse(), "empty"),
        (emit_thinking("Only a thought"), "empty"),
        (emit_text(" \n"), "empty"),
        (FIX.with_options(stream_fault="bad_input"), "not a JSON object"),
        (FIX.with_options(stop="schema_enforcement_failed"), ""),
        (FIX.with_options(stop="a_reason_from_the_future"), ""),
    ],
)
def test_incomplete_response_is_discarded_and_none_of_its_calls_runs(solo, response, advice):
    solo.respond_once(response)
    assert [message.role for message in solo.request.messages] == ["user"]
    assert advice in solo.request.latest_user_text
    assert "41" in solo.respond_and_wait(READ).result.text


def test_response_truncated_without_a_token_runs_no_call_and_raises_the_limit(goal, solo):
    long_response = FIX + call_tool("Write", file_path="long.txt", content="x" * 250_000)
    first_request = solo.request
    solo.respond_once(long_response.with_options(stop="max_tokens"))  # it gets no resumption token
    assert solo.request.body.max_tokens > first_request.body.max_tokens
    assert "cut off" in solo.request.latest_user_text
    assert "41" in solo.respond_and_wait(READ).result.text
    assert not solo.respond_and_wait(long_response).result.is_error
    assert goal.get_detail().spent.tokens == goal.server.usage.tokens


def test_refusal_is_charged_runs_no_call_and_is_not_retried_until_a_resume(goal, solo):
    solo.respond_once(FIX.with_options(stop="refusal"))
    detail = goal.wait_for_state("paused")
    assert "declined" in detail.detail
    assert (len(solo.requests), detail.spent.tokens) == (1, goal.server.usage.tokens)
    goal.send_request(control.Resume)
    assert "41" in solo.respond_and_wait(READ).result.text


def test_response_that_exceeds_the_window_is_discarded_and_triggers_compaction(goal, solo):
    for start in range(4):
        solo.call_expecting_success("Bash", command=f"seq {start} 6000")
    full_request = solo.request
    solo.respond_once(FIX.with_options(stop="model_context_window_exceeded"))
    assert solo.request.tokens < full_request.tokens
    assert "41" in solo.respond_and_wait(READ).result.text
    assert len(goal.get_events("compaction")) == 1


@pytest.mark.parametrize("output", [r"\xff\xfe", r"\xed\xa0\x80", r"a\x00b", " ", ""])
def test_no_command_output_makes_the_next_request_invalid(solo, output):
    assert solo.call_expecting_success("Bash", command=f"printf '{output}'").strip()
    assert solo.call_expecting_error("Bash", command=f"printf '{output}'; false").strip()


def test_call_with_unknown_parameters_gets_the_valid_names(solo):
    assert "file_path, offset, limit" in solo.call_expecting_error("Read", path="answer.txt")


def test_calls_above_the_limit_are_not_run_and_each_gets_a_result(solo):
    many_calls = sum((call_tool("Note", text=f"Note {number}") for number in range(70)), MockResponse())
    assert [result.is_error for result in solo.respond_and_wait(many_calls).results] == [False] * 64 + [
        True
    ] * 6
