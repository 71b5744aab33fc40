"""Error responses of the API, gateways and proxies, through the real client."""

import asyncio
from contextlib import closing

import pytest

from lidloop.model import errors
from lidloop.model.response import UsageMeter
from tests.mock_api.billing import MockRawError
from tests.mock_api.server import MockApiServer
from tests.model.test_anthropic_client import request_text

TOO_LONG = "input length and `max_tokens` exceed context limit: 190000 + 64000 > 200000"
WEB_PAGE = "<html><body><h1>Access denied</h1></body></html>"


@pytest.fixture(scope="module")
def server():
    with MockApiServer([]) as server:
        yield server


@pytest.mark.parametrize(
    ("status", "body", "error_type", "expected_text"),
    [
        (402, {"error": {"code": 402, "message": "Top up"}}, errors.AccountError, "Top up"),
        (200, {"error": {"code": 402, "message": "Top up"}}, errors.AccountError, "Top up"),
        (200, {"error": {"message": "Tools are unsupported"}}, errors.UnexpectedPeerError, "unsupported"),
        (200, {"error": {"type": "overloaded_error"}}, errors.TransientModelError, "overloaded"),
        (200, {"error": {"type": "timeout_error"}}, errors.TransientModelError, "timeout"),
        (401, {"detail": "Bad token"}, errors.AccountError, "Bad token"),
        (401, "Unauthorized", errors.AccountError, "Unauthorized"),
        (401, "", errors.AccountError, "no message"),
        (403, [{"error": {"message": "Denied"}}], errors.AccountError, "Denied"),
        (400, {"error": "Budget has been exceeded!"}, errors.AccountError, "Budget"),
        (429, {"error": {"message": "Sorry", "code": "insufficient_quota"}}, errors.AccountError, "Sorry"),
        (500, {"message": "Insufficient balance"}, errors.AccountError, "balance"),
        (400, {"error": {"message": TOO_LONG}}, errors.ContextOverflowError, "190000"),
        (400, {"message": "Input is too long for requested model."}, errors.ContextOverflowError, "Input"),
        (
            400,
            {"error": {"message": "No", "code": "context_length_exceeded"}},
            errors.ContextOverflowError,
            "No",
        ),
        (500, {"error": "Your input exceeds the context window"}, errors.ContextOverflowError, "window"),
        (413, WEB_PAGE, errors.ContextOverflowError, "413"),
        (429, {"error": "Too many input tokens per minute"}, errors.TransientModelError, "minute"),
        (502, WEB_PAGE, errors.TransientModelError, "Access denied"),
        (403, WEB_PAGE, errors.UnexpectedPeerError, "Access denied"),
        (200, WEB_PAGE, errors.UnexpectedPeerError, "web page"),
        (407, "", errors.UnexpectedPeerError, "proxy"),
        (404, {"detail": "Not Found"}, errors.ModelUnavailableError, "Not Found"),
        (400, {"error": "Output blocked by content filtering policy"}, errors.ContentFilterError, "blocked"),
        (422, {"detail": [{"msg": "Extra\x1b field"}]}, errors.InvalidRequestError, "field"),
    ],
)
async def test_error_is_classified_with_the_servers_message_and_is_not_billed(
    server, status, body, error_type, expected_text
):
    server.script, meter = MockRawError(status, body=body), UsageMeter()
    with pytest.raises(errors.ModelError, match=expected_text) as raised:
        await request_text(server.url, meter=meter)
    assert type(raised.value) is error_type
    assert str(raised.value).isprintable()
    assert not meter.may_be_billed


async def test_gateway_timeout_may_be_billed(server):
    server.script, meter = MockRawError(504), UsageMeter()
    with pytest.raises(errors.TransientModelError):
        await request_text(server.url, meter=meter)
    assert meter.may_be_billed


@pytest.mark.parametrize(
    ("status", "error_type"),
    [
        (403, errors.UnexpectedPeerError),
        (407, errors.UnexpectedPeerError),
        (503, errors.ModelConnectionError),
    ],
)
async def test_proxys_refusal_of_connect_is_permanent_unless_it_is_a_server_error(server, status, error_type):
    async def refuse_connect(reader, writer):
        with closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % status)

    meter = UsageMeter()
    with closing(await asyncio.start_server(refuse_connect, "127.0.0.1", 0)) as proxy:
        proxy_url = f"http://user:made-up-password@127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        with pytest.raises(error_type) as raised:
            await request_text(f"https://127.0.0.1:{server.port}", meter=meter, proxy_url=proxy_url)
    assert "made-up-password" not in str(raised.value)
    assert not meter.may_be_billed
