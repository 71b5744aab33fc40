"""The daily limit on all goals together, and the property that no bill exceeds a limit."""

import json
import random
from contextlib import closing

import pytest

from lidloop.errors import ErrorCode
from lidloop.protocol import control, spend
from tests.goal.test_budget import calculate_list_cost, spend_tokens
from tests.mock_api.billing import US_ONLY_MULTIPLIER, USAGE_REPORTS, add_metering
from tests.mock_api.script import MockHttpError, MockOutage, call_tool
from tests.mock_api.server import MockApiServer
from tests.support.broker import BrokerHarness
from tests.support.errors import raises_error
from tests.support.goals import FINISH, FIX
from tests.support.isolation import create_isolated_environment

HIDDEN_TOKENS_PER_SECOND = 20_000
DRAFT = call_tool("Draft", constraints=[], checks='["true"]', criteria=[])


@pytest.fixture
def own_broker(tmp_path_factory):
    """A broker that assumes the mock API's output rate, which is far above a real model's."""
    variables = {"LIDLOOP_MAX_OUTPUT_RATE": str(HIDDEN_TOKENS_PER_SECOND * 1.25)}
    with closing(
        BrokerHarness(create_isolated_environment(tmp_path_factory.mktemp("own")) | variables)
    ) as broker:
        yield broker.start()


def create_misreporting_script(seed, inference_geo):
    """Return a script that spends without end, with random faults in its streams and its usage reports."""
    rng = random.Random(seed)

    def script(request):
        response = add_metering(
            call_tool("Note", text=f"{request.step} " + f"{rng.random()} " * rng.randrange(1, 40)),
            report=rng.choice(("exact", *USAGE_REPORTS)),
            inference_geo=inference_geo,
            hidden_tokens=rng.choice([0, 300, 1500, 3000]),
            hidden_tokens_per_second=HIDDEN_TOKENS_PER_SECOND,
            stream_fault=rng.choice([None, None, None, "cut", "error", "early_end"]),
            events_before_fault=rng.choice([1, 4, -1]),
        )
        return rng.choices([response, MockHttpError(529), MockOutage("cut")], [20, 1, 1])[0]

    return script


def calculate_bill(goal, inference_geo):
    for request in goal.server.requests:
        assert request.finished.wait(60)
    cost = sum(calculate_list_cost(request.body.model, request.usage) for request in goal.server.requests)
    return cost * (US_ONLY_MULTIPLIER if inference_geo == "us" else 1)


@pytest.mark.parametrize("seed", range(2))
def test_servers_bill_stays_within_every_budget_and_the_daily_limit(own_broker, prepare_goal, seed):
    rng = random.Random(seed)
    daily_limit = round(rng.uniform(0.8, 1.2), 2)
    own_broker.call(spend.SetDailyLimit(daily_limit))
    geos = {}
    for index in range(3):
        geo = rng.choice(["us", "global"])
        script = create_misreporting_script(f"{seed} {index}", geo)
        goal = prepare_goal({"solo": script}, bytes_per_token=rng.choice([1.2, 3.5, 5]))
        budget = {"tokens": rng.randrange(60_000, 150_000), "cost": round(rng.uniform(0.6, 1), 2)}
        geos[goal.launch(budget=budget, team={"developers": 0, "model": rng.choice(["opus", "sonnet"])})] = (
            geo
        )
    goal = next(iter(geos))  # a later goal may find the daily limit already reached
    goal.wait_for_event("spend")
    if seed % 2:
        own_broker.kill()
    elif goal.send_request(control.Pause).reason == "user":
        goal.send_request(control.Resume)
    for limit in daily_limit, 100:
        details = [goal.wait_for_state("paused", "budget") for goal in geos]
        bills = [calculate_bill(goal, geo) for goal, geo in geos.items()]
        for goal, detail, bill in zip(geos, details, bills, strict=True):
            assert bill <= detail.spent.cost + 1e-9 <= detail.budget.cost
            assert goal.server.usage.tokens <= detail.spent.tokens <= detail.budget.tokens
        status = own_broker.call(spend.GetDailyLimit())
        assert 0 < sum(bills) <= status.spent + 1e-9 <= limit
        assert any(detail.daily_limit for detail in details) == (limit == daily_limit)
        own_broker.call(spend.SetDailyLimit(100))


def test_daily_limit_survives_removal_and_restart_and_is_raised_with_the_cli(
    own_broker, launch_goal, project
):
    own_broker.write_config("[limits]\ndaily_cost = '$0.30'\n")
    first_goal = launch_goal({"solo": spend_tokens})
    detail = first_goal.wait_for_state("paused", "budget")
    assert (detail.daily_limit, detail.remedy) == (0.3, spend.DAILY_LIMIT_REMEDY)
    notifications = own_broker.call(control.ClaimNotifications())
    assert [(notification.kind, notification.daily_limit) for notification in notifications] == [
        ("budget_near", 0.3),
        ("budget", 0.3),
    ]
    with raises_error(ErrorCode.INVALID_STATE, "--daily-limit"):
        first_goal.send_request(control.Extend)
    first_goal.send_request(control.Remove, force=True)
    own_broker.kill()

    second_goal = launch_goal({"solo": FIX + FINISH})
    assert second_goal.wait_for_state("paused", "budget").daily_limit == 0.3
    assert not second_goal.server.requests
    with MockApiServer(DRAFT) as server:
        shell = own_broker.environment | {"ANTHROPIC_BASE_URL": server.url}
        draft_request = control.DraftContract(str(project), "It works", shell)
        with raises_error(ErrorCode.LIMIT_EXCEEDED, "daily limit"):
            own_broker.call(draft_request)
        assert not server.requests

        assert str(project) in own_broker.run_cli("cost", "--daily-limit", "$5").stdout
        goal_costs = detail.spent.cost + second_goal.wait_for_state("done").spent.cost
        draft = own_broker.call(draft_request)
    assert (draft.checks, draft.cost > 0) == (["true"], True)
    report = json.loads(own_broker.run_cli("cost", "--json").stdout)
    spent = pytest.approx(goal_costs + draft.cost)
    assert report["daily_limit"] == {"spent": spent, "limit": 5, "is_default": False}
    assert report["by_project"] == [{"project": str(project), "day": spent, "week": spent, "month": spent}]


def test_budget_and_window_hold_when_the_server_reports_zero_usage(launch_goal):
    def script(request):
        return add_metering(call_tool("Bash", command=f"seq {request.step} 1500"), report="zero")

    goal = launch_goal({"solo": script}, budget={"cost": 1}, compaction={"window": "30k"})
    goal.wait_for_state("paused", "budget")
    assert 0.1 < calculate_bill(goal, "global") <= 1
    assert goal.get_events("compaction")
    assert max(request.tokens for request in goal.server.requests) <= 30_000
