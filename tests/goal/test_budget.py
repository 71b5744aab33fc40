"""No request is sent that could exceed the budget, by the model server's own count."""

import random
from collections import Counter

import genai_prices
import pytest
from msgspec.structs import replace

from lidloop.errors import ErrorCode
from lidloop.protocol import control
from tests.mock_api.script import MockHttpError, MockOutage, call_tool, emit_text
from tests.support.errors import raises_error
from tests.support.goals import FINISH, FIX, SOLVE
from tests.support.polling import wait_until
from tests.support.team import TEAM

THREE_TASKS = [
    sum(
        (call_tool("Assign", title=f"Task {index}", instructions="Work") for index in range(3)),
        emit_text("Go."),
    ),
    call_tool("Wait", seconds=3600),
]


def calculate_list_cost(model, usage):
    counts = genai_prices.Usage(
        input_tokens=usage.prompt,
        cache_write_tokens=usage.cache_write + usage.cache_write_1h,
        cache_write_1h_tokens=usage.cache_write_1h,
        cache_read_tokens=usage.cache_read,
        output_tokens=usage.output,
    )
    return float(genai_prices.calc_price(counts, model, provider_id="anthropic").total_price)


def calculate_custom_cost(usage, price):
    prompt = usage.input + usage.cache_read + 1.25 * usage.cache_write + 2 * usage.cache_write_1h
    return (prompt * price[0] + usage.output * price[1]) / 1e6


def spend_tokens(request):
    return call_tool("Note", text=f"Step {request.step}").with_options(hidden_tokens=5000)


def create_faulty_script(seed):
    """Return a script that spends as much as it can, with random stream and server faults."""
    rng = random.Random(seed)

    def script(request):
        if request.session == "coordinator" and request.step < 3:
            return call_tool("Assign", title=f"Task {request.step}", instructions="Spend")
        response = rng.choices(
            [
                call_tool("Bash", command=f"seq {request.step} {rng.randrange(5000)}"),
                call_tool("Note", text=f"{rng.random()} " * 30),
                call_tool("Agent", description="Spend", prompt=f"Spend {rng.random()}"),
                emit_text("Short."),
            ],
            [4, 4, 1, 20 * (request.purpose == "summary" or "." in request.session)],
        )[0].with_options(hidden_tokens=rng.choice([0, 0, 300, 3000, 3000, 10**6]))
        interrupted = response.with_options(
            hidden_tokens=0, stream_fault=rng.choice(["cut", "error", "early_end"]), events_before_fault=-1
        )
        return rng.choices([response, interrupted, MockHttpError(529), MockOutage("cut")], [20, 2, 1, 1])[0]

    return script


def run_some_requests(goal, rng):
    """Let the goal make a few requests, and return whether its budget is exhausted."""
    if goal.get_detail().reason in ("user", "stalled"):
        goal.send_request(control.Resume)
    target_count = len(goal.get_events("spend")) + rng.randrange(3, 12)
    goal.wait_until(
        lambda current: current.state == "paused" or len(goal.get_events("spend")) >= target_count
    )
    goal.server.expire_cache()
    return goal.get_detail().reason == "budget"


def launch_random_goal(prepare_goal, seed):
    rng = random.Random(seed)
    price = rng.choice([None, (rng.uniform(0.1, 20), rng.uniform(0.1, 100))])
    goal = prepare_goal({"*": create_faulty_script(seed)}, bytes_per_token=rng.choice([1.2, 2, 3.5, 5]))
    if price:
        goal.broker.write_config(f"[model]\nprice = {{input = {price[0]}, output = {price[1]}}}\n")
    goal.launch(
        team={
            "developers": rng.choice([0, 3, 3]),
            "model": rng.choice(["opus", "sonnet", "haiku", "fable"]),
        },
        budget={"tokens": rng.randrange(80_000, 250_000), "cost": round(rng.uniform(0.5, 4), 2)},
        compaction={"window": rng.choice(["30k", "150k"])},
    )
    return goal, rng, (lambda _, usage: calculate_custom_cost(usage, price)) if price else calculate_list_cost


def iterate_billed_usage(goal):
    """Yield the model and usage of each request, as the server counted it. A cancelled one has no output.

    The broker estimates that output from the elapsed time, and the mock API generates any amount instantly.
    """
    spends = [event.data for event in goal.get_events("spend")]
    settled = Counter(spend["tokens"] for spend in spends if not spend["estimate"])
    reported_count, cancelled_count = settled.total(), 0
    for request in goal.server.requests:
        usage = request.usage
        settled[usage.tokens] -= 1
        if usage.output > 1000 and settled[usage.tokens] < 0:
            usage, cancelled_count = replace(usage, output=0), cancelled_count + 1
        yield request.body.model, usage
    assert (
        cancelled_count
        <= sum(spend.requests for spend in goal.send_request(control.GetCost).by_model) - reported_count
    )


def assert_within_budget(goal, calculate_cost):
    detail, billed = goal.get_detail(), list(iterate_billed_usage(goal))
    assert max(sum(usage.tokens for _, usage in billed), detail.spent.tokens) <= detail.budget.tokens
    assert max(sum(calculate_cost(*bill) for bill in billed), detail.spent.cost) <= detail.budget.cost


@pytest.mark.parametrize("seed", range(8))
def test_spend_stays_within_the_budget_under_random_prices_faults_and_pauses(prepare_goal, seed):
    goal, rng, calculate_cost = launch_random_goal(prepare_goal, seed)
    for _ in range(2):
        while not run_some_requests(goal, rng):
            goal.send_request(control.Pause)
        assert_within_budget(goal, calculate_cost)
        goal.send_request(control.Extend)


def test_a_request_interrupted_by_a_crash_is_charged_and_spend_is_not_reset(own_broker, launch_goal):
    goal = launch_goal(budget={"tokens": "60k"})
    solo = goal.get_model("solo")
    solo.respond_and_wait(spend_tokens)
    solo.respond_once(spend_tokens(solo.request).with_options(stream_fault="silent", events_before_fault=-1))
    wait_until(lambda: solo.requests[-1].answered_at)
    own_broker.kill()
    solo.set_default_response(spend_tokens)
    detail = goal.wait_for_state("paused", "budget")
    assert goal.server.usage.tokens <= detail.spent.tokens <= 60_000


def test_spend_stays_within_the_budget_across_crashes(own_broker, prepare_goal):
    goal, rng, calculate_cost = launch_random_goal(prepare_goal, seed=101)
    goal.send_request(control.Extend, tokens=200_000, cost=3)
    for _ in range(2):
        run_some_requests(goal, rng)
        own_broker.kill()
    while not run_some_requests(goal, rng):
        pass
    assert_within_budget(goal, calculate_cost)


def test_recorded_spend_equals_the_usage_that_the_server_billed(launch_goal):
    goal = launch_goal(SOLVE)
    spent = goal.wait_for_state("done").spent
    assert spent.tokens == goal.server.usage.tokens
    assert spent.cost == pytest.approx(
        sum(calculate_list_cost(request.body.model, request.usage) for request in goal.server.requests)
    )


@pytest.mark.parametrize(("budget", "flag"), [({"tokens": "40k"}, "--tokens"), ({"cost": "$0.30"}, "--cost")])
def test_the_first_limit_reached_pauses_the_goal_until_it_is_extended(launch_goal, budget, flag):
    goal = launch_goal(
        {"solo": lambda request: FIX + FINISH if "Enough" in request else spend_tokens(request)},
        budget=budget,
    )
    detail = goal.wait_for_state("paused", "budget")
    assert flag in detail.remedy
    assert detail.detail == f"{detail.cause} {detail.remedy}"
    assert "lidloop" not in detail.cause
    assert max(detail.spent.tokens / detail.budget.tokens, detail.spent.cost / detail.budget.cost) > 0.75
    [notification] = goal.broker.call(control.ClaimNotifications())
    assert (notification.kind, notification.body) == ("budget", f"{detail.outcome}\n{detail.detail}")
    assert notification.body_without_remedy == f"{detail.outcome}\n{detail.cause}"
    with raises_error(ErrorCode.INVALID_STATE, match="lidloop extend"):
        goal.send_request(control.Resume)
    goal.send_request(control.AddCorrection, "Enough")
    goal.send_request(control.Extend)
    goal.wait_for_state("done")


def test_the_time_budget_pauses_a_goal_whose_command_hangs(launch_goal):
    goal = launch_goal({"solo": call_tool("Bash", command="tail -f /dev/null")}, budget={"time": "1s"})
    detail = goal.wait_for_state("paused", "budget")
    assert "--time" in detail.detail
    assert detail.spent.seconds == 1


def test_requests_are_serialized_when_the_budget_cannot_cover_them_concurrently(launch_goal):
    scripts = {"coordinator": THREE_TASKS, "t?": [FIX, emit_text("Done.")]}
    goal = launch_goal(scripts, team=TEAM, budget={"tokens": "40k"})
    detail = goal.wait_until(
        lambda current: [task.state for task in current.tasks] == ["handed_over"] * 3 and current
    )
    assert detail.state != "paused"


def test_concurrent_responses_cannot_exceed_the_budget_in_total(launch_goal):
    # Three responses of the minimum share, 16,000 tokens each, would exceed this budget with their prompts.
    goal = launch_goal({"coordinator": THREE_TASKS}, team=TEAM, budget={"tokens": "50k"})
    developers = [goal.get_model(name) for name in ("t1", "t2", "t3")]
    wait_until(lambda: sum(developer.has_pending_request for developer in developers) >= 2)
    for developer in developers:
        developer.set_default_response(emit_text("At length").with_options(hidden_tokens=10**6))
    goal.wait_for_state("paused", "budget")
    assert 38_500 < goal.server.usage.tokens <= 50_000


def test_interrupted_streams_are_charged_as_estimates_and_not_as_their_reservations(launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    for _ in range(3):
        solo.respond_once(FIX.with_options(stream_fault="cut", events_before_fault=-2))
    solo.respond_once(MockOutage("cut"))
    solo.respond_and_wait(FIX)
    assert [event.data["estimate"] for event in goal.get_events("spend")] == [True, True, True, True, False]
    # The request that got no response is charged at one token for each byte of its prompt.
    assert goal.get_detail().spent.tokens < goal.server.usage.tokens + 4 * solo.requests[0].tokens + 5000
