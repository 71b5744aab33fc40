"""Accounts, gateways and networks for which a request needs more than a key, and refusals."""

import asyncio

import pytest

from lidloop.errors import ErrorCode
from lidloop.model.retry import MAX_UNEXPECTED_ATTEMPTS
from lidloop.protocol import control
from lidloop.protocol.launch_requests import Amend
from tests.mock_api.billing import MockRawError
from tests.mock_api.script import MockHttpError, MockOutage, call_tool, emit_text, vary_by_attempt
from tests.model.tls import serve_tls
from tests.orchestration.test_model_clients import find_files_containing
from tests.support.errors import raises_error
from tests.support.goals import FINISH, FIX, OUTCOME, SOLVE
from tests.support.isolation import API_KEY

SOLO_OPUS = {"developers": 0, "model": "opus"}


def test_organization_key_needs_a_workspace_at_login_and_in_a_goal(broker, prepare_goal):
    goal = prepare_goal(SOLVE)
    goal.server.account.workspace_id = "wrkspc_1"
    with raises_error(ErrorCode.API_KEY_INVALID, "model.workspace"):
        broker.call(control.Login(goal.server.url, API_KEY))
    assert "model.workspace" in goal.launch().wait_for_state("paused", "account").remedy
    broker.write_config("[model]\nworkspace = 'wrkspc_2'\n")
    with raises_error(ErrorCode.API_KEY_INVALID, "model.workspace"):
        broker.call(control.Login(goal.server.url, API_KEY))
    broker.write_config("[model]\nworkspace = 'wrkspc_1'\nheaders = {X-Team = 'search'}\n")
    broker.call(control.Login(goal.server.url, API_KEY))
    goal.wait_for_state("done")
    assert goal.server.requests[0].headers["x-team"] == "search"


def test_login_rejects_a_key_without_credit_and_a_plans_sign_in_token(broker, prepare_goal):
    server = prepare_goal().server
    server.account.has_credit = False
    with raises_error(ErrorCode.API_KEY_INVALID, "Add credit"):
        broker.call(control.Login(server.url, API_KEY))
    with raises_error(ErrorCode.API_KEY_INVALID, "sign-in token"):
        broker.call(control.Login(server.url, "sk-ant-oat01-made-up"))


def test_zero_retention_organization_continues_with_the_model_that_the_remedy_names(prepare_goal):
    goal = prepare_goal(SOLVE)
    goal.server.account.has_zero_retention = True
    remedy = goal.launch(team=SOLO_OPUS).wait_for_state("paused", "account").remedy
    assert f"lidloop amend {goal.id} --model claude-opus-5-5" in remedy
    goal.send_request(Amend, {"team": {"model": "claude-opus-5-5"}})
    goal.send_request(control.Resume)
    goal.wait_for_state("done")


def test_auth_token_is_used_as_the_key_and_is_not_stored(broker, prepare_goal):
    token = "made-up-auth-token"
    goal = prepare_goal(SOLVE, key=token).launch({"ANTHROPIC_API_KEY": "", "ANTHROPIC_AUTH_TOKEN": token})
    goal.wait_for_state("done")
    assert find_files_containing(broker.home, token) == []


async def test_untrusted_certificate_pauses_the_goal_until_ca_file_is_set(broker, prepare_goal, tmp_path):
    def run_goal(url):
        detail = goal.launch({"ANTHROPIC_BASE_URL": url}).wait_for_state("paused", "account")
        assert "SSL_CERT_FILE" in detail.remedy
        assert detail.spent.tokens == 0
        broker.write_config(f"[model]\nca_file = '{tmp_path}/cert.pem'\n")
        goal.send_request(control.Resume)
        goal.wait_for_state("done")

    goal = prepare_goal(SOLVE)
    async with serve_tls(goal.server, tmp_path) as url:
        await asyncio.to_thread(run_goal, url)


@pytest.mark.parametrize(
    ("answer", "expected_text", "attempt_count"),
    [
        (MockRawError(402, body={"error": {"code": 402, "message": "Top up"}}), "Top up", 1),
        (MockHttpError(307, location="http://127.0.0.1:9/login"), "redirects to", MAX_UNEXPECTED_ATTEMPTS),
        (MockOutage("portal"), "web page", MAX_UNEXPECTED_ATTEMPTS),
    ],
)
def test_permanent_error_pauses_the_goal_at_no_cost(launch_goal, answer, expected_text, attempt_count):
    goal = launch_goal({"solo": answer})
    detail = goal.wait_for_state("paused", "account")
    assert expected_text in detail.cause
    assert (len(goal.server.requests), detail.spent.tokens) == (attempt_count, 0)


def test_portal_is_retried_for_longer_once_a_request_has_succeeded(launch_goal):
    portals = [MockOutage("portal")] * MAX_UNEXPECTED_ATTEMPTS
    launch_goal({"solo": [FIX, vary_by_attempt(*portals, FINISH)]}).wait_for_state("done")


def test_filtered_output_is_retried_and_arguments_in_json_text_are_decoded(launch_goal):
    filtered = MockHttpError(400, "Output blocked by content filtering policy")
    question = call_tool("Checkpoint", question="Which?", options='["a", "b"]')
    goal = launch_goal({"solo": [vary_by_attempt(filtered, question), call_tool("Wait")]})
    assert goal.wait_for_checkpoint().options == ["a", "b"]


@pytest.mark.parametrize("later_step_count", [0, 1])
def test_goal_continues_after_a_refusal_without_the_declined_turn(launch_goal, later_step_count):
    def script(request):
        if request.step > later_step_count + 1 and "TRIGGER" in request:
            return emit_text("No").with_options(stop="refusal")
        commands = ["echo kept | tr a-z A-Z", "echo trigger | tr a-z A-Z", *["true"] * later_step_count]
        return call_tool("Bash", command=commands[request.step]) if commands[request.step :] else FIX + FINISH

    goal = launch_goal({"solo": script})
    for _ in range(later_step_count + 1):
        detail = goal.wait_for_state("paused", "stalled")
        assert "cyber" in detail.cause
        assert f"lidloop amend {goal.id} --model" in detail.remedy
        goal.send_request(control.Resume)
    goal.wait_for_state("done")
    request = [request for request in goal.server.requests if request.session == "solo"][-1]
    assert OUTCOME in request
    assert ("KEPT" in request) == (later_step_count == 0)
