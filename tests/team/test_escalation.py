"""Escalation of effort and model after failures."""

from lidloop.protocol import control
from tests.mock_api.script import MockHttpError, call_tool
from tests.support.goals import FINISH, FIX

SONNET, OPUS = "claude-sonnet-5-6", "claude-opus-5-6"
READ = call_tool("Read", file_path="answer.txt")


def fail_gate(solo, answer):
    """Finish with the wrong `answer`, and return the next request."""
    solo.call_expecting_success("Bash", command=f"echo {answer} > answer.txt")
    return solo.respond_and_wait(FINISH)


def get_level(request):
    return request.body.model, request.effort


def test_gate_failures_raise_the_effort_and_then_the_model(broker, launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    levels = [get_level(solo.request), *(get_level(fail_gate(solo, answer)) for answer in (1, 2, 3))]
    assert levels == [(SONNET, "medium"), (SONNET, "high"), (OPUS, "high"), (OPUS, "xhigh")]
    assert len(goal.get_events("escalation")) == 3
    report = broker.run_cli("cost", goal.id).stdout
    assert "solo: effort raised from medium to high after a failure at the done gate" in report
    assert f"solo: model changed from {SONNET} to {OPUS}" in report
    assert goal.get_detail().spent.tokens == goal.server.usage.tokens


def test_named_model_is_kept_and_per_message_effort_keeps_the_cache_across_a_resume(launch_goal):
    goal = launch_goal(team={"developers": 0, "model": "claude-sonnet-5-5"})
    solo = goal.get_model("solo")
    requests = [fail_gate(solo, 1), fail_gate(solo, 2)]
    assert list(map(get_level, requests)) == [("claude-sonnet-5-5", "high"), ("claude-sonnet-5-5", "xhigh")]
    goal.send_request(control.Pause)
    goal.send_request(control.Resume)
    resent_request = solo.wait_for_request_after(requests[-1])
    assert solo.respond_and_wait(READ).effort == "xhigh"
    assert requests[0].usage.cache_read > solo.requests[0].tokens
    assert resent_request.usage.cache_read > requests[0].tokens


def test_model_without_per_message_effort_gets_the_top_level_effort(launch_goal):
    solo = launch_goal(team={"developers": 0, "model": "claude-sonnet-4-6"}).get_model("solo")
    assert fail_gate(solo, 1).body.output_config == {"effort": "high"}


def test_stall_warning_raises_the_effort(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    efforts = [solo.respond_and_wait(READ).effort for _ in range(4)]
    assert efforts == ["medium", "medium", "medium", "high"]
    assert "a stall warning" in goal.get_events("escalation")[0].text


def test_model_is_not_raised_beyond_the_budget(launch_goal):
    solo = launch_goal(budget={"cost": "$1.50"}).get_model("solo")
    assert [get_level(fail_gate(solo, answer)) for answer in (1, 2)] == [(SONNET, "high"), (SONNET, "xhigh")]


def test_model_that_the_account_cannot_use_is_replaced_by_the_previous_one(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    fail_gate(solo, 1)
    opus_request = fail_gate(solo, 41)
    solo.respond_once(MockHttpError(404, f"model: {OPUS}"))
    assert solo.wait_for_request_after(opus_request).body.model == SONNET
    solo.respond_and_wait(FIX)
    solo.send_response(FINISH)
    goal.wait_for_state("done")
