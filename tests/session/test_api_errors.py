"""The agent loop's handling of each kind of request failure."""

import pytest

from lidloop.protocol import control
from tests.mock_api.script import MockHttpError, MockOutage, call_tool, emit_text, vary_by_attempt
from tests.support.broker import BrokerHarness
from tests.support.goals import FINISH, FIX, GoalHarness
from tests.support.isolation import create_isolated_environment
from tests.support.team import TEAM, assign_task

APPEND_LINE = call_tool("Bash", command="echo once >> count.txt; cat count.txt")


@pytest.mark.parametrize(
    "fault",
    [
        *map(MockHttpError, (408, 409, 429, 500, 502, 504, 529)),
        *map(MockOutage, ("cut", "empty", "portal")),
        *(
            APPEND_LINE.with_options(stream_fault=stream_fault, events_before_fault=event_count)
            for stream_fault, event_count in [
                ("error", 0),
                ("error", -1),
                ("cut", 5),
                ("early_end", -1),
                ("early_end", 99),
            ]
        ),
        APPEND_LINE.with_options(stream_fault="bad_json"),
        APPEND_LINE.with_options(stream_fault="bad_utf8"),
    ],
    ids=lambda fault: str(
        getattr(fault, "status", None) or getattr(fault, "kind", None) or fault.stream_fault
    ),
)
def test_transient_fault_repeats_the_request_and_runs_no_call_twice(launch_goal, fault):
    goal = launch_goal()
    solo = goal.get_model("solo")
    failed_request = solo.request
    solo.respond_once(fault)
    assert solo.request.messages == failed_request.messages
    assert solo.respond_and_wait(APPEND_LINE).result.text == "once"
    assert goal.get_detail().spent.tokens >= goal.server.usage.tokens
    assert goal.broker.call(control.ClaimNotifications()) == []


def test_outage_shows_as_waiting_costs_nothing_and_ends_automatically(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.respond_once(MockHttpError(529, "Overloaded"))
    detail = goal.wait_for_state("waiting", "api")
    assert "Overloaded" in detail.detail
    assert detail.spent.tokens == 0
    solo.set_default_response(FIX + FINISH)
    goal.wait_for_state("done")


def test_idle_stream_times_out_and_is_retried(tmp_path, project):
    broker = BrokerHarness(create_isolated_environment(tmp_path) | {"LIDLOOP_STREAM_IDLE_TIMEOUT": "0.2"})
    goal = GoalHarness(
        broker,
        project,
        {
            "solo": vary_by_attempt(
                MockOutage("silent"), FIX.with_options(stream_fault="silent"), FIX + FINISH
            )
        },
    )
    try:
        broker.start()
        goal.launch().wait_for_state("done")
    finally:
        broker.close()
        goal.close()
    assert [request.step for request in goal.server.requests[:3]] == [0, 0, 0]


def test_rate_limit_delays_every_session(launch_goal):
    goal = launch_goal(team=TEAM)
    coordinator, developer = goal.get_model("coordinator"), assign_task(goal)
    developer.respond_once(MockHttpError(429, retry_after=3600, error_code="ramp_limit_exceeded"))
    coordinator.set_default_response(lambda request: call_tool("Note", text=f"Step {request.step}"))
    goal.wait_for_state("waiting", "api")
    assert len(developer.requests) == 1


def test_retry_waits_for_retry_after(launch_goal):
    solo = launch_goal().get_model("solo")
    limited_request = solo.request
    solo.respond_once(MockHttpError(429, retry_after=0.5))
    assert solo.request.received_at - limited_request.received_at >= 0.5


@pytest.mark.parametrize(
    "fault",
    [
        MockHttpError(400, "Your credit balance is too low to access the API."),
        MockHttpError(400, "You have reached your specified API usage limits."),
        MockHttpError(402, "There is a problem with billing."),
        MockHttpError(403, "This key may not use that model."),
        MockHttpError(429, "The cap is reached.", error_code="enforced_spend_limit_reached"),
        MockHttpError(429, "The cap is reached.", error_code="contract_spend_limit_reached"),
    ],
)
def test_account_error_pauses_immediately_with_the_servers_message(launch_goal, fault):
    goal = launch_goal({"solo": vary_by_attempt(fault, FIX + FINISH)})
    assert fault.message in goal.wait_for_state("paused", "account").detail
    assert len(goal.server.requests) == 1
    assert [notification.kind for notification in goal.broker.call(control.ClaimNotifications())] == [
        "paused"
    ]
    goal.send_request(control.Resume)
    goal.wait_for_state("done")


def test_revoked_key_pauses_the_goal_and_login_resumes_it(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    assert solo.request.step == 0
    goal.server.key = "another-made-up-key"
    solo.send_response(FIX)
    assert "lidloop login" in goal.wait_for_state("paused", "account").detail
    goal.broker.call(control.Login(goal.server.url, goal.server.key))
    solo.send_response(FINISH)
    goal.wait_for_state("done")


@pytest.mark.parametrize(
    ("fault", "state"),
    [
        (MockHttpError(400, "Something is malformed"), ("paused", "rejected")),
        (MockHttpError(404, "No such model"), ("paused", "account")),
    ],
)
def test_invalid_request_is_not_retried_and_the_work_is_kept(launch_goal, fault, state):
    goal = launch_goal({"solo": [FIX, vary_by_attempt(fault, FINISH)]})
    assert fault.message in goal.wait_for_state(*state).detail
    assert len(goal.server.requests) == 2
    assert goal.read_result_file("answer.txt") == "42\n"
    goal.send_request(control.Resume)
    goal.wait_for_state("done")


@pytest.mark.parametrize(
    "fault", [MockHttpError(400, "prompt is too long: 9 tokens > 8 maximum"), MockHttpError(413)]
)
def test_oversized_request_is_compacted_and_retried(launch_goal, fault):
    goal = launch_goal({"summary": None})
    solo = goal.get_model("solo")
    for start in range(4):
        solo.call_expecting_success("Bash", command=f"seq {start} 6000")
    oversized_request = solo.request
    solo.respond_once(fault)
    summarizer = goal.get_model("solo:summary")
    assert summarizer.request.tokens < oversized_request.tokens
    summarizer.send_response(emit_text("I counted."))
    assert "I counted." in solo.request
    assert solo.request.tokens < oversized_request.tokens / 2


def test_thinking_is_removed_after_a_signature_error(launch_goal):
    solo = launch_goal().get_model("solo")
    solo.respond_and_wait(FIX)
    solo.respond_once(
        MockHttpError(400, "Invalid `signature` in `thinking` block: it is bound to a different conversation")
    )
    request = solo.respond_and_wait(APPEND_LINE)
    assert [len(message.blocks) for message in request.messages if message.role == "assistant"] == [1, 2]
