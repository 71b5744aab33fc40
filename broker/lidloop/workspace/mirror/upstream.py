"""Downloads from a registry, through the launching shell's proxy and with its certificates."""

import ssl
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urljoin

import aiohttp

from lidloop.errors import LidloopError
from lidloop.model.connection import parse_network_settings, select_network_variables
from lidloop.sandbox.hosts import get_url_endpoint
from lidloop.workspace.mirror.store import ResponseHead, ResponseStore

MAX_BODY_BYTES = 4 << 30
MAX_REDIRECTS = 5
READ_TIMEOUT_SECONDS = 60
STORED_STATUSES = frozenset({200, 301, 302, 303, 307, 308, 404, 410})
STORED_HEADERS = ("Content-Type", "Location")


class UpstreamError(Exception):
    """The registry did not deliver a response that can be recorded."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status


class RegistryClient:
    """Sends GET requests, and records their responses in `store`."""

    def __init__(self, store: ResponseStore, environment: Mapping[str, str], trusted_pem: bytes) -> None:
        self._store = store
        self._network_variables = select_network_variables(environment)
        context = ssl.create_default_context(capath=self._network_variables.get("SSL_CERT_DIR") or None)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # as in package managers; company roots often fail it
        with suppress(ssl.SSLError, ValueError):
            context.load_verify_locations(cadata=trusted_pem.decode("ascii", errors="ignore"))
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=context, limit=32),
            timeout=aiohttp.ClientTimeout(sock_connect=READ_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def record_response(self, url: str, headers: Mapping[str, str]) -> None:
        """Record the response for `url`. Raise `UpstreamError` if there is none to record."""
        try:
            await self._download(url, dict(headers))
        except aiohttp.ClientHttpProxyError as error:  # its text has the proxy's URL, with any password
            raise UpstreamError(f"the proxy answered with HTTP status {error.status}") from error
        except (aiohttp.ClientError, LidloopError, OSError, ValueError) as error:
            raise UpstreamError(str(error) or type(error).__name__) from error

    async def close(self) -> None:
        await self._session.close()

    async def _download(self, url: str, headers: dict[str, str]) -> None:
        """Follow a redirect to another host, which sandboxes cannot reach. Record any other redirect."""
        location = url
        for _ in range(MAX_REDIRECTS):
            proxy_url = parse_network_settings(location, self._network_variables).proxy_url
            async with self._session.get(
                location, headers=headers, proxy=proxy_url, allow_redirects=False
            ) as response:
                if response.status not in STORED_STATUSES:
                    raise UpstreamError(f"HTTP status {response.status}", response.status)
                target = urljoin(location, response.headers.get("Location", ""))
                if response.status // 100 != 3 or (
                    get_url_endpoint(target) == get_url_endpoint(url) and location == url
                ):
                    return await self._save_response(url, headers.get("accept", ""), response)
            location = target
            headers.pop("authorization", None)
        raise UpstreamError(f"more than {MAX_REDIRECTS} redirects")

    async def _save_response(self, url: str, accept: str, response: aiohttp.ClientResponse) -> None:
        headers = {name: response.headers[name] for name in STORED_HEADERS if name in response.headers}
        file = self._store.create_temporary_file(url, ResponseHead(response.status, headers))
        try:
            await _append_body(response, file)
            self._store.commit_file(file, url, accept)
        finally:
            file.unlink(missing_ok=True)


async def _append_body(response: aiohttp.ClientResponse, file: Path) -> None:
    with file.open("ab") as stream:
        async for chunk in response.content.iter_any():
            stream.write(chunk)
            if stream.tell() > MAX_BODY_BYTES:
                raise UpstreamError(f"the response exceeds {MAX_BODY_BYTES >> 30} GiB")
