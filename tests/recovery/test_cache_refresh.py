"""The prompt cache during long commands and waits, on a simulated clock."""

from tests.mock_api.script import call_tool
from tests.recovery.simulated_host import requires_suspend
from tests.recovery.simulated_time import SimulatedClock
from tests.support.goals import FIX

pytestmark = requires_suspend


def count_refreshes(goal):
    return sum(request.purpose == "refresh" for request in goal.server.requests)


def test_cache_is_refreshed_only_while_that_is_cheaper_than_a_miss(broker, launch_goal, latch):
    goal = launch_goal(permissions=latch.permissions, budget={"time": "9h"})
    solo, clock = goal.get_model("solo"), SimulatedClock(broker)

    def wait_and_get_usage(response, seconds):
        """Return the usage of the first step after a wait that a message ends after `seconds`."""
        solo.send_response(response)
        goal.wait_for_idle_sessions("solo")
        clock.advance(goal.server, seconds)
        assert broker.run_cli("send", f"{goal.id}/solo", "Continue.", "--as", "ada").returncode == 0
        request = solo.request
        solo.call_expecting_success("Note", text=f"Step {request.step}")
        return request.usage

    first_request = solo.request
    solo.send_response(call_tool("Bash", command=latch.command, timeout=900_000))
    with latch.wait_for_start():
        clock.advance(goal.server, 600)
    request = solo.request
    solo.respond_and_wait(FIX)
    assert (count_refreshes(goal), request.usage.cache_read) == (2, first_request.tokens)

    assert wait_and_get_usage(call_tool("Wait", seconds=900), 360).cache_read > first_request.tokens
    assert count_refreshes(goal) == 3
    assert wait_and_get_usage(call_tool("Wait", seconds=3 * 3600), 360).cache_read == 0
    solo.call_expecting_success("Checkpoint", question="Is 42 correct?")
    assert wait_and_get_usage(call_tool("Wait"), 360).cache_read == 0
    assert count_refreshes(goal) == 3
    assert goal.get_detail().spent.tokens == goal.server.usage.tokens
    assert "refresh" in broker.run_cli("cost", goal.id).stdout
