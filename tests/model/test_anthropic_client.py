"""The Anthropic client's connections, and its classification of failures."""

import asyncio
import socket

import pytest

from lidloop.errors import ErrorCode
from lidloop.model import anthropic_client
from lidloop.model.anthropic_client import AnthropicClient
from lidloop.model.anthropic_request import AnthropicEncoder
from lidloop.model.connection import ConnectionSettings, NetworkSettings
from lidloop.model.errors import AccountError, ModelConnectionError, TransientModelError, UnexpectedPeerError
from lidloop.model.request import ModelRequest, RequestBuffer, RequestPrefix, RequestPurpose
from lidloop.model.response import UsageMeter
from tests.mock_api.script import MockHttpError, MockOutage, emit_text
from tests.mock_api.server import MockApiServer
from tests.model.tls import serve_tls
from tests.support.errors import raises_error
from tests.support.isolation import API_KEY


@pytest.fixture
def server():
    with MockApiServer(emit_text("Hello back")) as server:
        yield server


def build_prompt(text="Hello"):
    buffer = RequestBuffer(AnthropicEncoder(), RequestPrefix("claude-sonnet-5-6", "Be brief.", []))
    return buffer.build_standalone_prompt(text)


async def request_text(url, text="Hello", meter=None, **network):
    client = AnthropicClient(ConnectionSettings(url, API_KEY, NetworkSettings(**network)))
    request = ModelRequest(build_prompt(text), 100, "goal/solo", 0, RequestPurpose.STEP)
    try:
        return (await client.stream_response(request, meter or UsageMeter())).content.get_text()
    finally:
        client.close_idle_connections()
        await asyncio.sleep(0)  # start the task that closes them


async def get_transient_error(url, text="Hello"):
    with pytest.raises(TransientModelError) as raised:
        await request_text(url, text)
    return raised.value


async def test_https_requires_a_trusted_certificate(server, tmp_path):
    async with serve_tls(server, tmp_path) as url:
        with pytest.raises(UnexpectedPeerError, match=r"certificate .* is not trusted"):
            await request_text(url)
        assert not server.requests
        assert await request_text(url, ca_file=str(tmp_path / "cert.pem")) == "Hello back"


def test_missing_certificate_file_is_named_in_the_error(tmp_path):
    network = NetworkSettings(ca_file=str(tmp_path / "missing.pem"))
    with raises_error(ErrorCode.INVALID_VALUE, "SSL_CERT_FILE.*missing.pem"):
        AnthropicClient(ConnectionSettings("https://localhost", API_KEY, network))


async def test_configured_proxy_is_used_with_its_credentials(server):
    with MockApiServer(emit_text("Through the proxy")) as proxy:
        proxy_url = proxy.url.replace("://", "://user:password@")
        assert await request_text(server.url, proxy_url=proxy_url) == "Through the proxy"
    assert proxy.requests[0].headers["proxy-authorization"] == "Basic dXNlcjpwYXNzd29yZA=="
    assert not server.requests


async def test_proxy_in_the_process_environment_is_ignored(server, monkeypatch):
    with MockApiServer(emit_text("Through the proxy")) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert await request_text(server.url) == "Hello back"


@pytest.mark.parametrize("status", [302, 307, 308])
async def test_redirect_is_not_followed(server, status):
    with MockApiServer(MockHttpError(status, location=f"{server.url}/v1/messages")) as redirecting_server:
        assert str(status) in str(await get_transient_error(redirecting_server.url))
    assert not server.requests


async def test_secrets_that_the_server_echoes_are_redacted(server):
    server.script = MockHttpError(403, f"Neither {API_KEY} nor gateway-token-1 may use feature-2027-01")
    headers = (("X-Gateway", "Bearer gateway-token-1"), ("anthropic-beta", "feature-2027-01"))
    with pytest.raises(AccountError) as raised:
        await request_text(server.url, headers=headers)
    assert str(raised.value).endswith("Neither [redacted] nor [redacted] may use feature-2027-01")


@pytest.mark.parametrize("error_type", [KeyError, TypeError, ValueError, AssertionError])
async def test_bug_while_streaming_is_not_translated_to_a_transient_error(server, error_type):
    def raise_error():
        raise error_type("bug")

    with pytest.raises(error_type, match="bug"):
        await request_text(server.url, meter=UsageMeter(raise_error))


async def test_refused_connection_is_a_connection_error():
    with socket.socket() as unbound_listener:
        unbound_listener.bind(("127.0.0.1", 0))
        error = await get_transient_error(f"http://127.0.0.1:{unbound_listener.getsockname()[1]}")
    assert isinstance(error, ModelConnectionError)


async def test_disconnect_is_not_a_connection_error_because_the_server_was_reached(server):
    server.script = MockOutage("cut")
    assert not isinstance(await get_transient_error(server.url), ModelConnectionError)


async def test_idle_stream_times_out(server, monkeypatch):
    monkeypatch.setattr(anthropic_client, "STREAM_IDLE_TIMEOUT_SECONDS", 0.3)
    server.script = emit_text("One two three").with_options(stream_fault="silent", events_before_fault=1)
    assert f"{server.url} for 0.3 s" in str(await get_transient_error(server.url))


async def test_unread_upload_times_out(monkeypatch):
    monkeypatch.setattr(anthropic_client, "STREAM_IDLE_TIMEOUT_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        assert f"{url} for 0.3 s" in str(await get_transient_error(url, "x" * 30_000_000))


async def test_system_wake_during_name_resolution_fails_the_request_without_cancelling_the_caller(server):
    is_resolving = asyncio.Event()

    async def resolve_forever(*_, **__):
        is_resolving.set()
        await asyncio.Event().wait()

    asyncio.get_running_loop().getaddrinfo = resolve_forever
    client = AnthropicClient(ConnectionSettings(f"http://localhost:{server.port}", API_KEY))
    count_task = asyncio.create_task(client.count_tokens(build_prompt()))
    await is_resolving.wait()
    client.handle_system_wake()
    assert await count_task is None
