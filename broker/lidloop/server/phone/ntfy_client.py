"""The HTTP client for an ntfy server. Its errors never contain a topic or a token."""

import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import Struct
lazy import aiohttp

from lidloop.errors import ErrorCode, LidloopError
from lidloop.protocol.phone import ACCESS_TOKEN_VARIABLE
from lidloop.server.phone.settings import REPLY_TOPIC_PREFIX, NtfySettings

CONNECT_TIMEOUT_SECONDS = 15
READ_TIMEOUT_SECONDS = 120  # the server sends a keepalive every 45 s
MAX_RECEIPT_BYTES = 64 * 1024


class NtfyAction(Struct, tag_field="action", tag="http"):
    """A button that sends `body` to `url`."""

    label: str
    url: str
    body: str
    clear: bool = True


class NtfyMessage(Struct):
    """A notification. A later one with the same `sequence_id` replaces it on the phone."""

    title: str
    message: str
    sequence_id: str
    actions: list[NtfyAction] = []


class NtfyEvent(Struct):
    """A line of a subscription, or the receipt for a message. `time` is the server's, in seconds."""

    event: str
    time: int
    message: str = ""


class NtfyError(LidloopError):
    """A failed request to the ntfy server. `status` is its HTTP status, if it answered."""

    def __init__(self, message: str, remedy: str, status: int | None = None) -> None:
        super().__init__(message, code=ErrorCode.PHONE_SERVER_FAILED, remedy=remedy)
        self.status = status


class NtfyClient:
    """Publishes to the topic of `settings`, and reads its reply topic."""

    def __init__(self, settings: NtfySettings) -> None:
        self._settings = settings

    async def publish_message(self, message: NtfyMessage) -> None:
        body = msgspec.json.encode(msgspec.to_builtins(message) | {"topic": self._settings.topic})
        async with self._open_response("POST", f"{self._settings.url}/", data=body) as response:
            # A captive portal or another web server also answers 200.
            msgspec.json.decode(await response.content.read(MAX_RECEIPT_BYTES), type=NtfyEvent)

    async def clear_message(self, sequence_id: str) -> None:
        """Dismiss a notification on the phone. A server that does not support this is not an error."""
        try:
            async with self._open_response("PUT", f"{self._settings.subscribe_url}/{sequence_id}/clear"):
                pass
        except NtfyError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    async def check_reply_topic(self) -> None:
        """Raise unless a button, which has no access token, can publish a reply that this client can read."""
        try:
            async with self._open_response("POST", self._settings.reply_url, anonymous=True, data=b"test"):
                pass
        except NtfyError as error:
            if error.status not in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                raise
            raise NtfyError(
                f"The buttons would not work: {self._settings.url} rejects anonymous replies.",
                f"On the server, run `ntfy access everyone '{REPLY_TOPIC_PREFIX}*' write-only`.",
            ) from None
        async for _ in self.read_replies(follow=False):
            pass

    async def read_replies(self, *, follow: bool) -> AsyncIterator[NtfyEvent]:
        """Yield every reply that the server has cached, and with `follow` also each new one."""
        parameters = {"since": "all"} | ({} if follow else {"poll": "1"})
        async with self._open_response(
            "GET", f"{self._settings.reply_url}/json", params=parameters
        ) as response:
            async for line in response.content:
                if (event := msgspec.json.decode(line, type=NtfyEvent)).event == "message":
                    yield event

    @cached_property
    def _tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self._settings.ca_file, capath=self._settings.ca_directory)

    @asynccontextmanager
    async def _open_response(
        self, method: str, url: str, *, anonymous: bool = False, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        settings = self._settings
        timeout = aiohttp.ClientTimeout(connect=CONNECT_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS)
        if settings.access_token and not anonymous:
            options["headers"] = {"Authorization": f"Bearer {settings.access_token}"}
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, proxy=settings.proxy_url) as session,
                session.request(
                    method, url, ssl=self._tls_context, allow_redirects=False, **options
                ) as response,
            ):
                if response.status != HTTPStatus.OK:
                    raise _create_status_error(settings.url, response.status)
                yield response
        except msgspec.DecodeError, aiohttp.http.HttpProcessingError:
            raise NtfyError(f"{settings.url} did not answer as an ntfy server.", "Check the URL.") from None
        except (aiohttp.ClientError, OSError) as error:  # its text may contain the request's URL
            raise NtfyError(
                f"{settings.url} cannot be reached ({type(error).__name__}).",
                "Check the URL and the network. For a private certificate authority, set SSL_CERT_FILE.",
            ) from None


def _create_status_error(url: str, status: int) -> NtfyError:
    remedy = "Check the URL, and the server's limits."
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        remedy = (
            f"Set {ACCESS_TOKEN_VARIABLE} to a token that may read and write `lidloop-*`, and connect again."
        )
    return NtfyError(f"{url} answered with HTTP status {status}.", remedy, status)
