"""Keys, headers, proxies and certificates apply only to the server that they came with."""

import asyncio
import os
from unittest.mock import patch

import pytest

from lidloop.contract.config_file import ConfigFile
from lidloop.errors import ErrorCode
from lidloop.goal.credentials import CredentialStore
from lidloop.host import paths
from lidloop.orchestration.model_clients import ModelClientPool
from lidloop.protocol import control, peers
from lidloop.protocol.client import Client
from tests.mock_api.script import MockHttpError, call_tool
from tests.mock_api.server import MockApiServer
from tests.model.tls import serve_tls
from tests.support.errors import raises_error
from tests.support.goals import FINISH, FIX, SOLVE
from tests.support.isolation import API_KEY
from tests.support.polling import wait_until
from tests.support.projects import CHECK

TOKEN = "made-up-gateway-token"
HEADERS = {"ANTHROPIC_CUSTOM_HEADERS": f"X-Gateway-Token: {TOKEN}"}
DRAFT = call_tool("Draft", constraints=[], checks=["true"], criteria=[])


@pytest.fixture
def other_server():
    """A second server, which also serves as an HTTP proxy: it answers the requests that it receives."""
    with MockApiServer(FIX + FINISH) as server:
        yield server


def build_proxy_variables(proxy_url):
    return {"http_proxy": proxy_url, "no_proxy": ""}


def restart_broker(broker, variables):
    """Restart the supervisor with extra `variables`. Like a reboot, this erases the secrets in memory."""
    original_environment = broker.environment
    broker.stop()
    broker.environment = original_environment | variables
    broker.start()
    broker.environment = original_environment


def find_files_containing(directory, text):
    return [path for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_brokers_headers_proxy_and_token_do_not_reach_another_server(own_broker, launch_goal, other_server):
    variables = HEADERS | build_proxy_variables(other_server.url) | {"ANTHROPIC_AUTH_TOKEN": TOKEN}
    restart_broker(own_broker, variables)
    goal = launch_goal(SOLVE)
    goal.wait_for_state("done")
    assert goal.server.requests
    assert not any(TOKEN in str(request.headers) for request in goal.server.requests)
    assert not other_server.requests


def test_launching_shells_headers_survive_a_crash_and_are_never_stored(own_broker, launch_goal):
    restart_broker(own_broker, {"ANTHROPIC_LOG": "debug"})
    goal = launch_goal(environment=HEADERS)
    solo = goal.get_model("solo")
    dropped_request = solo.request
    own_broker.kill()
    assert solo.wait_for_request_after(dropped_request).headers["x-gateway-token"] == TOKEN
    assert TOKEN not in solo.call_expecting_success("Bash", command="env")
    solo.respond_once(MockHttpError(403, f"The token {TOKEN} has expired"))
    goal.wait_for_state("paused", "account")
    own_broker.stop()
    assert find_files_containing(own_broker.home, TOKEN) == []
    own_broker.start()


def test_goals_on_one_server_do_not_share_headers(prepare_goal):
    first_goal = prepare_goal().launch(HEADERS)
    assert first_goal.get_model("solo").request.headers["x-gateway-token"] == TOKEN
    second_goal = prepare_goal().launch(first_goal.environment)
    requests = first_goal.server.requests
    first_goal.get_model("solo").set_default_response(FIX + FINISH)
    second_goal.wait_for_state("done")
    second_requests = [request for request in requests if request.goal == second_goal.id]
    assert second_requests
    assert not any("x-gateway-token" in request.headers for request in second_requests)


def test_resume_changes_the_proxy_only_from_a_shell_that_sets_it_for_the_same_server(
    prepare_goal, other_server
):
    goal = prepare_goal()
    other_server.script = MockHttpError(403)
    goal.launch(build_proxy_variables(other_server.url)).wait_for_state("paused", "account")
    for environment in goal.environment, {"ANTHROPIC_BASE_URL": other_server.url, "HTTP_PROXY": ""}:
        goal.send_request(control.Resume, environment)
        goal.wait_for_state("paused", "account")
    assert (len(other_server.requests), len(goal.server.requests)) == (3, 0)
    goal.send_request(control.Resume, goal.environment | {"HTTP_PROXY": ""})
    assert goal.get_model("solo").request.step == 0


def test_after_a_reboot_the_brokers_settings_apply_to_the_brokers_own_server(own_broker, launch_goal):
    goal = launch_goal()
    solo = goal.get_model("solo")
    dropped_request = solo.request
    restart_broker(own_broker, goal.environment | HEADERS)
    assert solo.wait_for_request_after(dropped_request).headers["x-gateway-token"] == TOKEN


def test_proposed_goal_uses_the_approvers_proxy_and_not_the_proposers_settings(
    broker, prepare_goal, project, other_server
):
    goal = prepare_goal()
    table = {"outcome": "It is 42", "done": {"checks": [CHECK]}, "team": {"developers": 0}}
    with Client(paths.peers_endpoint()) as proposer:
        checkpoint = proposer.call(peers.Propose("editor", table, str(project), HEADERS))
    goal.answer_checkpoint(checkpoint, environment=goal.environment | build_proxy_variables(other_server.url))
    request = wait_until(lambda: other_server.requests)[0]
    assert "x-gateway-token" not in request.headers
    assert not goal.server.requests


def test_launch_with_an_invalid_header_is_rejected(prepare_goal):
    with raises_error(ErrorCode.INVALID_VALUE, "ANTHROPIC_CUSTOM_HEADERS"):
        prepare_goal().launch({"ANTHROPIC_CUSTOM_HEADERS": TOKEN})


async def test_certificate_file_comes_from_the_shell_and_not_from_the_broker(
    own_broker, other_server, tmp_path
):
    async with serve_tls(other_server, tmp_path) as url:
        certificate = {"SSL_CERT_FILE": str(tmp_path / "cert.pem")}
        restart_broker(own_broker, certificate)
        shell = {"ANTHROPIC_BASE_URL": url}
        with raises_error(ErrorCode.MODEL_REQUEST_FAILED, "certificate .* is not trusted"):
            await asyncio.to_thread(own_broker.call, control.Login(url, API_KEY, shell))
        await asyncio.to_thread(own_broker.call, control.Login(url, API_KEY, shell | certificate))


def test_draft_uses_the_shells_key_and_headers_in_preference_to_a_login(own_broker, project):
    with MockApiServer(DRAFT) as server:
        own_broker.call(control.Login(server.url, "made-up-login-key"))
        shell = own_broker.environment | {"ANTHROPIC_BASE_URL": server.url} | HEADERS
        for environment in shell, shell | {"ANTHROPIC_API_KEY": ""}:
            request = control.DraftContract(
                outcome="It works", project_directory=str(project), environment=environment
            )
            assert own_broker.call(request).checks == ["true"]
    assert [
        (request.headers["authorization"], request.headers["x-gateway-token"]) for request in server.requests
    ] == [
        (f"Bearer {API_KEY}", TOKEN),
        ("Bearer made-up-login-key", TOKEN),
    ]


@pytest.fixture
def restore_environment():
    """Undo the removal of ANTHROPIC_* variables by `CredentialStore`."""
    with patch.dict(os.environ):
        yield


async def test_pool_keeps_a_client_only_while_a_goal_uses_it(restore_environment, other_server):
    credentials = CredentialStore(ConfigFile(paths.get_config_path()))
    pool, url = ModelClientPool(credentials), other_server.url
    other_server.key = API_KEY
    with raises_error(ErrorCode.API_KEY_INVALID):
        await pool.login(url, "made-up-wrong-key", {})
    await pool.login(url, API_KEY, {})
    assert len(pool) == 0
    assert await pool.connect_goal("first", url) is await pool.connect_goal("second", url)
    credentials.delete_goal_secrets("first")
    assert len(pool) == 1
    credentials.delete_goal_secrets("second")
    assert len(pool) == 0


async def test_brokers_key_does_not_follow_a_change_of_base_url(restore_environment, other_server):
    del os.environ["ANTHROPIC_BASE_URL"]
    credentials = CredentialStore(ConfigFile(paths.get_config_path()))
    assert credentials.get_broker_environment()["ANTHROPIC_API_KEY"] == API_KEY
    config_path = paths.get_config_path()
    config_path.parent.mkdir(parents=True, exist_ok=True)
    config_path.write_text(f'[model]\nbase_url = "{other_server.url}"\n')
    assert "ANTHROPIC_API_KEY" not in credentials.get_broker_environment()
    with raises_error(ErrorCode.API_KEY_MISSING):
        await credentials.resolve_goal_connection("goal", other_server.url, is_launch=False)
