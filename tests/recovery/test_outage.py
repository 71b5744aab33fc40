"""Recovery from API errors and outages."""

from lidloop.protocol import control
from tests.mock_api.script import MockHttpError, MockOutage, call_tool
from tests.recovery.simulated_host import SECONDS_PER_HOUR, requires_suspend
from tests.support.goals import FINISH, FIX, SOLVE, WAIT


@requires_suspend
def test_sessions_resume_once_after_a_rate_limit_and_a_paused_goal_stays_paused(broker, launch_goal):
    team_goal, paused_goal = launch_goal(team={"developers": 2}), launch_goal()
    lead, first_developer, second_developer = (
        team_goal.get_model(name) for name in ("coordinator", "t1", "t2")
    )
    for title in ("One", "Two"):
        lead.call_expecting_success("Assign", title=title, instructions="Look around")
    lead.send_response(WAIT)
    assert second_developer.request
    for model in (first_developer, paused_goal.get_model("solo")):
        model.respond_once(MockHttpError(429, retry_after=2 * SECONDS_PER_HOUR))
    paused_goal.wait_for_state("waiting", "api")
    paused_goal.send_request(control.Pause)
    second_developer.send_response(
        call_tool("Bash", command="true")
    )  # it got no 429, but shares the rate limit
    team_goal.wait_for_state("waiting", "api")
    broker.suspend(SECONDS_PER_HOUR)
    team_goal.wait_for_event("sleep")
    assert (len(first_developer.requests), len(second_developer.requests)) == (1, 1)

    broker.suspend(SECONDS_PER_HOUR)
    assert (first_developer.request.step, second_developer.request.step) == (0, 1)
    for model in (first_developer, second_developer):
        model.call_expecting_success("Bash", command="echo again")
    assert [
        [request.step for request in model.requests] for model in (first_developer, second_developer)
    ] == [[0, 0, 1], [0, 1, 2]]
    assert (paused_goal.get_detail().state, len(paused_goal.server.requests)) == ("paused", 1)


def test_a_broken_response_is_discarded_and_requested_again(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    side_effect_call = call_tool("Bash", command="touch ran")
    faults = [
        MockHttpError(529),
        MockOutage("cut"),
        side_effect_call.with_options(stream_fault="cut", events_before_fault=-1),
    ]
    for fault in [*faults, side_effect_call.with_options(stream_fault="error", events_before_fault=-1)]:
        solo.respond_once(fault)
    assert "ran" not in solo.call_expecting_success("Bash", command="ls")
    assert [request.step for request in solo.requests] == [0, 0, 0, 0, 0, 1]
    assert ("waiting", "api") in [
        (event.data["state"], event.data["reason"]) for event in goal.get_events("state")
    ]
    goal.wait_for_state("running")


@requires_suspend
def test_a_long_outage_notifies_the_user_and_spends_nothing(broker, launch_goal):
    goal = launch_goal({"solo": MockHttpError(529)})
    goal.wait_for_state("waiting", "api")
    assert goal.get_events("notice") == []
    broker.advance_clock(SECONDS_PER_HOUR)
    assert goal.wait_for_event("notice").data["kind"] == "outage"
    assert (goal.get_detail().reason, goal.get_detail().spent.tokens) == ("api", 0)


def test_an_invalid_key_pauses_the_goal_and_login_resumes_it(broker, launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    assert solo.request
    goal.server.key = "the-new-made-up-key"
    solo.set_default_response([FIX, FINISH, WAIT])
    assert "lidloop login" in goal.wait_for_state("paused", "account").detail
    assert [notification.kind for notification in broker.call(control.ClaimNotifications())] == ["paused"]
    broker.call(control.Login(goal.server.url, goal.server.key))
    goal.wait_for_state("done")


def test_exhausted_credit_pauses_only_the_affected_goal(launch_goal):
    goal, other_goal = launch_goal(), launch_goal()
    goal.get_model("solo").respond_once(
        MockHttpError(400, "Your credit balance is too low to access the API")
    )
    assert "credit" in goal.wait_for_state("paused", "account").detail
    goal.send_request(control.Resume)
    for resumed_goal in (goal, other_goal):
        resumed_goal.get_model("solo").set_default_response(SOLVE["solo"])
        resumed_goal.wait_for_state("done")
