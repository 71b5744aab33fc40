"""The `ModelClient` for servers that implement the Messages API.

Importing the SDK takes seconds, so the broker imports this module on a thread while it serves requests.
"""

import asyncio
import json
import logging
import os
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import quote

import aiohttp
import anthropic
import httpx2
from msgspec import Struct, field

from lidloop.errors import ErrorCode, LidloopError
from lidloop.model.anthropic_format import (
    MalformedResponseError,
    StreamDecoder,
    parse_payload,
)
from lidloop.model.anthropic_request import (
    AnthropicEncoder,
    EncodedRequest,
    Feature,
    FeatureNegotiator,
    encode_count_request,
    encode_stream_request,
)
from lidloop.model.client import DEFAULT_MAX_OUTPUT_TOKENS, ModelLimits
from lidloop.model.connection import ConnectionSettings
from lidloop.model.errors import (
    AccountError,
    InvalidRequestError,
    ModelConnectionError,
    ModelError,
    ModelUnavailableError,
    ThinkingSignatureError,
    TransientModelError,
    UnexpectedPeerError,
)
from lidloop.model.http_errors import (
    CERTIFICATE_REMEDY,
    PROXY_REMEDY,
    classify_http_error,
    create_non_api_error,
)
from lidloop.model.prices import MODEL_ALIASES, ModelInfo
from lidloop.model.request import ModelRequest, Prompt, RequestBuffer, RequestPrefix
from lidloop.model.response import ModelResponse, UsageMeter
from lidloop.model.retry import RetryScheduler
from lidloop.utils.tasks import BackgroundTasks, CancelSignal, ScopeCancelledError

STREAM_IDLE_TIMEOUT_SECONDS = float(os.environ.get("LIDLOOP_STREAM_IDLE_TIMEOUT", 180))
MAX_TIMEOUT_MULTIPLIER = 4
CONNECT_TIMEOUT_SECONDS = 5
LOOKUP_TIMEOUT_SECONDS = 5

_GATEWAY_TIMEOUT_STATUSES = (504, 524)  # the model behind the gateway may have run
_NETWORK_ERRORS = (httpx2.RequestError, aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
_CONNECT_ERRORS = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)
_SYSTEM_TLS_CONTEXT = httpx2.create_ssl_context(trust_env=False)  # shared, because loading it is slow

logger = logging.getLogger(__name__)


class _TokenCount(Struct):
    input_tokens: int


class _ModelEntry(Struct):
    max_input_tokens: int | None = None
    max_tokens: int | None = None
    capabilities: Any = None


class _LlamaSettings(Struct):
    n_ctx: int | None = None


class _LlamaProperties(Struct):
    default_generation_settings: _LlamaSettings = field(default_factory=_LlamaSettings)


class AnthropicClient:
    """Sends requests to the server in `settings`, and to no other: redirects are not followed.

    The SDK adds the ANTHROPIC_CUSTOM_HEADERS of this process to every client and has no option against it,
    so the broker removes its ANTHROPIC_* variables at start-up.
    """

    def __init__(self, settings: ConnectionSettings) -> None:
        self.encoder = AnthropicEncoder()
        self.retry_scheduler = RetryScheduler()
        self._settings = settings
        self._tls_context = _load_tls_context(settings)
        self._sdk_client: anthropic.AsyncAnthropic | None = None
        self._wake_signal = CancelSignal()
        self._close_tasks = BackgroundTasks()
        self._timeout_multiplier = 1
        self._in_flight_count = 0
        self._closes_when_idle = False
        self._limits: dict[str, ModelLimits] = {}
        self._negotiators: dict[str, FeatureNegotiator] = {}

    async def stream_response(self, request: ModelRequest, meter: UsageMeter) -> ModelResponse:
        """A rejection is not billed, so a rejected request is repeated without its untested features."""
        negotiator = self._negotiators.setdefault(request.prompt.prefix.model, FeatureNegotiator())
        features = negotiator.select_features(request.prompt)
        rejected: set[Feature] = set()
        while True:
            try:
                response = await self._read_stream(request, features, meter)
            except (InvalidRequestError, ThinkingSignatureError) as error:
                if meter.has_started or not (causes := negotiator.find_rejected_features(features, error)):
                    raise
                features, rejected = features - causes, rejected | causes
            else:
                negotiator.record_success(features, rejected)
                return response

    async def _read_stream(
        self, request: ModelRequest, features: set[Feature], meter: UsageMeter
    ) -> ModelResponse:
        meter.record_attempt()
        decoder = StreamDecoder(meter, request.prompt.partial_response)
        started_at = time.monotonic()
        async with (
            self._open_request(meter) as sdk_client,
            await self._post_stream(sdk_client, encode_stream_request(request, features)) as events,
        ):
            await self._reject_non_stream(events.response, meter)
            async for event in events:
                decoder.add_event(event)
        response = decoder.build_response()
        if time.monotonic() - started_at < STREAM_IDLE_TIMEOUT_SECONDS:
            self._timeout_multiplier = 1
        return response

    async def count_tokens(self, prompt: Prompt) -> int | None:
        with suppress(ModelError):
            return await self._request_token_count(prompt)
        return None

    async def get_limits(self, model: ModelInfo) -> ModelLimits:
        if model.id not in self._limits:
            with suppress(TransientModelError, AccountError):
                entry = await self._get_resource(f"/v1/models/{quote(model.id, safe='')}", _ModelEntry)
                context_tokens = entry.max_input_tokens
                if not context_tokens:  # llama.cpp reports it at another path
                    properties = await self._get_resource("/props", _LlamaProperties)
                    context_tokens = properties.default_generation_settings.n_ctx
                capabilities = entry.capabilities if isinstance(entry.capabilities, dict) else None
                self._negotiators[model.id] = FeatureNegotiator(model.id, capabilities)
                self._limits[model.id] = ModelLimits(
                    context_tokens or model.context_tokens,
                    entry.max_tokens or DEFAULT_MAX_OUTPUT_TOKENS,
                    has_capabilities=bool(capabilities),
                    supports_effort=self._negotiators[model.id].is_enabled(Feature.EFFORT),
                )
        return self._limits.get(model.id, ModelLimits(model.context_tokens))

    async def validate_credentials(self) -> None:
        with suppress(ModelUnavailableError):  # a gateway need not list its models
            async with self._open_request() as sdk_client:
                payload = await sdk_client.get(
                    "/v1/models", cast_to=object, options={"timeout": LOOKUP_TIMEOUT_SECONDS}
                )
            parse_payload(payload, dict)
        # The list may be public, and needs neither credit nor a workspace. Counting tokens is free.
        buffer = RequestBuffer(
            self.encoder, RequestPrefix(MODEL_ALIASES["sonnet"], "Test", []), use_cache=False
        )
        try:
            await self._request_token_count(buffer.build_standalone_prompt("Test"))
        except AccountError as error:
            if not isinstance(error, ModelUnavailableError) and "model" not in str(error).lower():
                raise
        except ModelError:
            pass  # a gateway need not count tokens

    def close_idle_connections(self) -> None:
        self._closes_when_idle = self._in_flight_count > 0
        if not self._closes_when_idle:
            self._discard_sdk_client()

    def handle_system_wake(self) -> None:
        self.retry_scheduler.handle_system_wake()
        self._wake_signal.cancel()
        self._discard_sdk_client()

    async def _request_token_count(self, prompt: Prompt) -> int:
        negotiator = self._negotiators.get(prompt.prefix.model) or FeatureNegotiator()
        encoded = encode_count_request(prompt, negotiator.select_features(prompt))
        async with self._open_request() as sdk_client:
            payload = await sdk_client.post(
                "/v1/messages/count_tokens",
                cast_to=object,
                content=encoded.body,
                options={"headers": encoded.headers, "timeout": LOOKUP_TIMEOUT_SECONDS},
            )
        return parse_payload(payload, _TokenCount).input_tokens

    async def _reject_non_stream(self, response: httpx2.Response, meter: UsageMeter) -> None:
        """Raise if a 200 response is a web page, or JSON such as a gateway's error."""
        content_type = response.headers.get("content-type", "").lower()
        if content_type.startswith("text/html"):
            meter.record_rejection()
            raise create_non_api_error("the response is a web page, and not from the Messages API")
        if content_type.startswith("application/json"):
            body = json.loads(await response.aread())
            if not (isinstance(body, dict) and body.get("error")):
                raise create_non_api_error("the server does not stream its responses")
            meter.record_rejection()
            raise self._handle_error_response(response, body)

    async def _post_stream(
        self, sdk_client: anthropic.AsyncAnthropic, request: EncodedRequest
    ) -> anthropic.AsyncStream[object]:
        """Post the encoded prompt. The SDK's typed methods would copy and encode the history at each step."""
        timeout_seconds = STREAM_IDLE_TIMEOUT_SECONDS * self._timeout_multiplier
        try:
            async with asyncio.timeout(timeout_seconds):  # the read timeout starts only after the upload
                return await sdk_client.post(
                    f"{self._settings.url}/v1/messages",
                    cast_to=object,
                    content=request.body,
                    stream=True,
                    stream_cls=anthropic.AsyncStream[object],
                    options={
                        "headers": request.headers,
                        "timeout": anthropic.Timeout(timeout_seconds, connect=CONNECT_TIMEOUT_SECONDS),
                    },
                )
        except TimeoutError:
            raise self._handle_idle_timeout() from None

    async def _get_resource[T](self, path: str, payload_type: type[T]) -> T:
        """GET `path`. A server that does not implement it gives the defaults of `payload_type`."""
        payload: object = {}
        with suppress(InvalidRequestError, ModelUnavailableError, UnexpectedPeerError):
            async with self._open_request() as sdk_client:
                payload = await sdk_client.get(
                    path, cast_to=object, options={"timeout": LOOKUP_TIMEOUT_SECONDS}
                )
        return parse_payload(payload, payload_type)

    @asynccontextmanager
    async def _open_request(self, meter: UsageMeter | None = None) -> AsyncIterator[anthropic.AsyncAnthropic]:
        """Provide the SDK client for one request, and translate server and network errors to `ModelError`.

        `meter` records a failure that shows that no model received the request.
        """
        self._sdk_client = self._sdk_client or self._create_sdk_client()
        self._in_flight_count += 1
        try:
            async with self._wake_signal.open_scope():
                yield self._sdk_client
        except anthropic.APIStatusError as error:
            if meter and error.status_code not in _GATEWAY_TIMEOUT_STATUSES:
                meter.record_rejection()
            raise self._handle_error_response(error.response, error.body) from None
        except anthropic.APIConnectionError as error:
            if not isinstance(error.__cause__, _NETWORK_ERRORS):
                raise  # the SDK wraps every exception that occurs while it sends, including bugs
            raise self._handle_network_error(error.__cause__, meter) from None
        except httpx2.RequestError as error:  # the SDK does not wrap an error in `aread`
            raise self._handle_network_error(error, meter) from None
        except ScopeCancelledError:
            raise TransientModelError("the request was interrupted by system sleep") from None
        except (json.JSONDecodeError, UnicodeDecodeError) as error:
            logger.warning("%s sent data that is not valid JSON: %s", self._settings.url, error)
            raise MalformedResponseError(f"the response is not valid JSON ({error})") from None
        finally:
            self._in_flight_count -= 1
            if self._closes_when_idle:
                self.close_idle_connections()

    def _handle_error_response(self, response: httpx2.Response, body: object) -> ModelError:
        model_error = classify_http_error(
            response.status_code, body, response.headers, self._settings.redact_secrets
        )
        if isinstance(model_error, TransientModelError) and model_error.retry_after_seconds:
            self.retry_scheduler.record_rate_limit(model_error.retry_after_seconds)
        return model_error

    def _handle_network_error(self, error: Exception, meter: UsageMeter | None) -> TransientModelError:
        url, cause = self._settings.url, error.__cause__ or error
        if isinstance(cause, aiohttp.SocketTimeoutError):
            return self._handle_idle_timeout()
        message = f"no connection to {url} ({type(cause).__name__})"
        if not isinstance(cause, _CONNECT_ERRORS):
            return TransientModelError(message)
        if meter:
            meter.record_rejection()
        match cause:
            case aiohttp.ClientConnectorCertificateError(certificate_error=certificate_error):
                reason = getattr(certificate_error, "verify_message", certificate_error)
                return UnexpectedPeerError(
                    f"the certificate of {url} is not trusted ({reason})", CERTIFICATE_REMEDY
                )
            case aiohttp.ClientSSLError():
                return create_non_api_error(f"the TLS handshake with {url} failed ({cause.os_error})")
            case aiohttp.ClientHttpProxyError(status=status) if status < 500 or status == 501:
                return UnexpectedPeerError(f"the proxy refused to connect to {url} ({status})", PROXY_REMEDY)
        return ModelConnectionError(message)

    def _handle_idle_timeout(self) -> TransientModelError:
        """Double the idle timeout for the next attempt, in case the server is only slow."""
        timeout_seconds = STREAM_IDLE_TIMEOUT_SECONDS * self._timeout_multiplier
        self._timeout_multiplier = min(self._timeout_multiplier * 2, MAX_TIMEOUT_MULTIPLIER)
        return TransientModelError(f"no data received from {self._settings.url} for {timeout_seconds:g} s")

    def _discard_sdk_client(self) -> None:
        if self._sdk_client:
            self._close_tasks.start(self._sdk_client.close())  # this can block forever on unsent data
            self._sdk_client = None

    def _create_sdk_client(self) -> anthropic.AsyncAnthropic:
        network = self._settings.network
        # With aiohttp a streamed token takes half the CPU time of the SDK's default transport.
        http_client = anthropic.DefaultAioHttpClient(
            follow_redirects=False, trust_env=False, proxy=network.proxy_url, verify=self._tls_context
        )
        return anthropic.AsyncAnthropic(
            api_key=self._settings.api_key,
            base_url=self._settings.url,
            default_headers=dict(network.headers),
            max_retries=0,
            open_telemetry=False,
            http_client=http_client,
        )


def _load_tls_context(settings: ConnectionSettings) -> ssl.SSLContext:
    network = settings.network
    uses_tls = any(url.lower().startswith("https:") for url in (settings.url, network.proxy_url or ""))
    if not (uses_tls and (network.ca_file or network.ca_directory or network.extra_ca_file)):
        return _SYSTEM_TLS_CONTEXT
    source = f"SSL_CERT_FILE ({network.ca_file})"
    try:
        context = ssl.create_default_context(cafile=network.ca_file, capath=network.ca_directory)
        if network.extra_ca_file:
            source = f"`model.ca_file` ({network.extra_ca_file})"
            context.load_verify_locations(network.extra_ca_file)
    except OSError as error:
        raise LidloopError(
            f"{source} cannot be loaded: {error}.",
            code=ErrorCode.INVALID_VALUE,
            remedy="Set it to a file of PEM certificates, or unset it.",
        ) from error
    return context
