"""Optional request features: their use where a server accepts them, and the fallback where it does not."""

import pytest

from lidloop.protocol import control
from tests.mock_api.script import MockHttpError, call_tool, emit_text, report_verdicts
from tests.support.goals import FINISH, FIX

LONG_TEXT = "".join(f"line {number}\n" for number in range(26_000))
LONG_WRITE = call_tool("Write", file_path="long.txt", content=LONG_TEXT)


def has_eager_input(request):
    return b'"eager_input_streaming":true' in bytes(request.body.tools)


def test_request_sets_effort_and_output_limit_and_streams_tool_input(launch_goal):
    request = launch_goal().get_model("solo").request
    assert (request.effort, request.body.max_tokens, has_eager_input(request)) == ("medium", 64_000, True)


def test_progress_note_is_logged(launch_goal):
    goal = launch_goal()
    goal.get_model("solo").respond_and_wait(FIX.with_options(progress_note="The answer is off by one."))
    assert [event.text for event in goal.get_events("say")] == ["The answer is off by one."]


def test_truncated_response_is_resumed_and_its_output_is_billed_once(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    request = solo.respond_and_wait(emit_text("Two changes.") + FIX + LONG_WRITE)
    assert [result.is_error for result in request.results] == [False, False]
    assert request.get_tool_calls("Write")[0][0].input["content"] == LONG_TEXT
    assert ["token" in request.body.resumption for request in goal.server.requests[:2]] == [False, True]
    assert 64_000 < goal.server.usage.output < 1.1 * len(LONG_TEXT) / 3.5
    # The long response starts a background summary, which the server bills before the broker records it.
    goal.wait_until(lambda detail: detail.spent.tokens == goal.server.usage.tokens)


def test_correction_discards_a_truncated_response(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    first_request = solo.request
    goal.send_request(control.AddCorrection, "Write no long file.")
    solo.respond_once(LONG_WRITE)
    request = solo.wait_for_request_after(first_request)
    assert "Write no long file." in request
    assert not any("token" in request.body.resumption for request in goal.server.requests)


@pytest.mark.parametrize(
    ("is_rejected", "message", "keeps_effort"),
    [
        (lambda request: "anthropic-beta" in request.headers, "Bad request", False),
        (lambda request: request.body.resumption, "resumption: Extra inputs are not permitted", True),
        (has_eager_input, "tools.0.eager_input_streaming: Extra inputs are not permitted", True),
    ],
)
def test_gateway_that_rejects_a_feature_gets_it_once_per_model(
    launch_goal, is_rejected, message, keeps_effort
):
    def reject_features(entry):
        return lambda request: MockHttpError(400, message) if is_rejected(request) else entry(request)

    solve = reject_features(lambda request: [FIX, FINISH][request.step])
    goal = launch_goal(
        {"solo": solve, "verifier-*": reject_features(report_verdicts)},
        team={"developers": 0, "model": "sonnet"},
    )
    goal.wait_for_state("done")
    requests = goal.server.requests
    assert [bool(is_rejected(request)) for request in requests] == [True, False, False, False]
    assert (requests[-1].effort == "medium") == keeps_effort
    assert goal.get_detail().spent.tokens == goal.server.usage.tokens


def test_server_that_lists_no_capabilities_gets_no_optional_feature(broker, launch_goal):
    broker.write_config("[model]\nprice = {input = 0, output = 0}\n")
    request = launch_goal(team={"developers": 0, "model": "local"}).get_model("solo").request
    assert "anthropic-beta" not in request.headers
    assert not (request.body.thinking or request.body.output_config or request.body.resumption)
    assert not has_eager_input(request)
