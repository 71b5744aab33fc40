"""The mock API server, which validates each request and answers it with a script."""

import contextlib
import dataclasses
import socket
import threading
import time
import traceback
from typing import Self
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from tests.mock_api import features, models
from tests.mock_api.account import MockAccount
from tests.mock_api.cache import CacheEntries, PromptCache
from tests.mock_api.connection import Connection
from tests.mock_api.generation import generate_response
from tests.mock_api.request import MockRequest
from tests.mock_api.schema import RequestBody, RequestValidationError, Thinking, Usage
from tests.mock_api.script import (
    MockAnswer,
    MockHttpError,
    MockOutage,
    MockResponse,
    ScriptEntry,
    emit_text,
    emit_thinking,
    resolve_entry,
)
from tests.mock_api.validation import ConversationValidator, Prefix, decode_json

MAX_BODY_BYTES = 128 * 2**20
_MAX_CACHED_VALIDATORS = 64


class MockApiServer:
    """Serves `script` on a loopback port, on its own threads. `script`, `key` and `context` may be changed.

    If `key` is set, any other key gets a 401. `context` is every model's window in tokens.
    Without `record`, `requests` stays empty, so that memory does not grow with a long run.
    """

    def __init__(
        self,
        script: ScriptEntry,
        *,
        key: str | None = None,
        context: int = 1_000_000,
        bytes_per_token: float = 3.5,
        record: bool = True,
        port: int = 0,
    ) -> None:
        self.script = script
        self.key = key
        self.context = context
        self.account = MockAccount()
        self.requests: list[MockRequest] = []
        self.rejections: list[str] = []  # each malformed request, and each exception in the script
        self.usage = Usage()
        self._bytes_per_token = bytes_per_token
        self._record = record
        self._clock_offset = 0.0
        self._cache = PromptCache(self._get_time)
        self._resumptions = features.ResumptionRegistry()
        self._validators: dict[tuple[object, ...], ConversationValidator] = {}
        self._lock = threading.Lock()
        self._clients: set[socket.socket] = set()
        self._closed = False
        self._listener = socket.create_server(("127.0.0.1", port), backlog=256)
        self._accept_thread = threading.Thread(target=self._accept_connections, daemon=True)
        self.port: int = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self) -> Self:
        self._accept_thread.start()
        return self

    def close(self) -> None:
        if self._accept_thread.is_alive():
            self._closed = True
            # Closing a listener does not wake `accept` on every system; a connection does.
            socket.create_connection(("127.0.0.1", self.port)).close()
            self._accept_thread.join()
        self._listener.close()
        for client in list(self._clients):
            with contextlib.suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def expire_cache(self) -> None:
        with self._lock:
            self._cache.clear()

    def advance_clock(self, seconds: float) -> None:
        """Add `seconds` to the time by which cache entries expire."""
        self._clock_offset += seconds

    def _get_time(self) -> float:
        return time.monotonic() + self._clock_offset

    def _accept_connections(self) -> None:
        while True:
            client, _ = self._listener.accept()
            if self._closed:
                return client.close()
            self._clients.add(client)
            threading.Thread(target=self._serve_connection, args=[client], daemon=True).start()

    def _serve_connection(self, client: socket.socket) -> None:
        with client:
            Connection(client, self._serve_request)
        self._clients.discard(client)

    def _serve_request(self, connection: Connection) -> None:
        data = connection.read_body()
        received_at = time.monotonic()
        headers = {name.lower(): value for name, value in connection.headers.items()}
        request_key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
        if self.key is not None and request_key != self.key:
            return connection.send_error_response(MockHttpError(401, "invalid x-api-key"))
        if account_error := self.account.check_headers(headers, connection.command == "POST"):
            return connection.send_error_response(account_error)
        try:
            match connection.command, urlsplit(connection.path).path.split("/")[1:]:
                case "POST", ["v1", "messages"]:
                    self._send_answer(connection, *self._admit_request(data, headers, received_at))
                case "POST", ["v1", "messages", "count_tokens"]:
                    connection.send_json(
                        {"input_tokens": self._parse_request(data, headers, received_at)[0].tokens}
                    )
                case "GET", ["v1", "models"]:
                    entries = [models.describe_model(model, self.context) for model in models.CURRENT_MODELS]
                    page_bounds = {"first_id": models.CURRENT_MODELS[0], "last_id": models.CURRENT_MODELS[-1]}
                    connection.send_json({"data": entries, "has_more": False} | page_bounds)
                case "GET", ["v1", "models", model]:
                    connection.send_json(models.describe_model(unquote(model), self.context))
                case _:
                    connection.send_error_response(MockHttpError(404, "Not found"))
        except RequestValidationError as error:
            self.rejections.append(f"{headers.get('lidloop-session', 'request')}: {error}")
            connection.send_error_response(MockHttpError(error.status, str(error)))

    def _parse_request(
        self, data: bytes, headers: dict[str, str], received_at: float
    ) -> tuple[MockRequest, Prefix]:
        if len(data) > MAX_BODY_BYTES:
            raise RequestValidationError("Request exceeds the maximum size", 413)
        body: RequestBody = decode_json(data, RequestBody, "body")
        models.validate_settings(body, headers.get("anthropic-version", ""))
        address = headers.get("lidloop-session", "")
        with self._lock:
            key = (address, bytes(body.system), bytes(body.tools), *map(bytes, body.messages[:1]))
            validator = self._validators.pop(key, None) or ConversationValidator(body, self._bytes_per_token)
            self._validators[key] = validator
            if len(self._validators) > _MAX_CACHED_VALIDATORS:
                del self._validators[next(iter(self._validators))]
            end = validator.validate_messages(body.messages, "token" in body.resumption)
            messages = validator.messages.copy()
        features.validate_features(body, messages, headers)
        if (
            end.has_unbound_thinking
            and not (address and features.has_unsupported_effort(body.model, messages))
            and body.thinking.get("block_binding", {}).get("prefix_mismatch_behavior") != "drop_block"
        ):
            raise RequestValidationError(
                "Invalid `signature` in `thinking` block: it is bound to a different conversation"
            )
        goal, _, session = address.rpartition("/")
        step = headers.get("lidloop-step") or sum(message.role == "assistant" for message in messages)
        request = MockRequest(
            goal=goal,
            session=session,
            step=int(step),
            purpose=headers.get("lidloop-purpose", "step"),
            # Raw parts would keep every request's whole body in memory.
            body=replace(body, messages=[], system=body.system.copy(), tools=body.tools.copy()),
            headers=headers,
            system="\n".join(block.text for block in validator.system),
            tools=[tool.name for tool in validator.tools],
            messages=messages,
            tokens=end.token_count,
            received_at=received_at,
        )
        return request, end

    def _admit_request(
        self, data: bytes, headers: dict[str, str], received_at: float
    ) -> tuple[MockRequest, Prefix, Usage, CacheEntries]:
        request, end = self._parse_request(data, headers, received_at)
        if request.body.max_tokens is None:
            raise RequestValidationError("max_tokens: Field required")
        if request.tokens > self.context:
            raise RequestValidationError(
                f"prompt is too long: {request.tokens} tokens > {self.context} maximum"
            )
        with self._lock:
            prompt_usage, entries = self._cache.look_up_prompt(request.body, end)
        if self._record:
            self.requests.append(request)
        return request, end, prompt_usage, entries

    def _send_answer(
        self,
        connection: Connection,
        request: MockRequest,
        end: Prefix,
        prompt_usage: Usage,
        entries: CacheEntries,
    ) -> None:
        started_at = self._get_time()
        try:
            answer = self._run_script(request)
            if connection.is_client_disconnected():
                return
            if isinstance(answer, MockHttpError):
                connection.send_error_response(answer)
            elif isinstance(answer, MockOutage):
                connection.send_outage(answer)
            else:
                with self._lock:
                    self._cache.write_entries(entries, started_at)
                self._send_response(connection, request, end, prompt_usage, answer)
        finally:
            request.finished.set()

    def _run_script(self, request: MockRequest) -> MockAnswer:
        if account_error := self.account.check_model(request.body.model):
            return account_error
        if request.session and features.has_unsupported_effort(request.body.model, request.messages):
            return MockHttpError(400, "output_config.effort: this model does not support per-turn effort")
        if request.purpose == "refresh":
            return emit_text("This is truncated at max_tokens.")
        if paused_turn := self._resumptions.find_turn(request.body, request.messages):
            return paused_turn.response
        try:
            return resolve_entry(self.script, request)
        except Exception as error:
            raise RequestValidationError(f"The script failed: {traceback.format_exc()}") from error

    def _send_response(
        self,
        connection: Connection,
        request: MockRequest,
        end: Prefix,
        prompt_usage: Usage,
        response: MockResponse,
    ) -> None:
        body = request.body
        response = features.apply_thinking_display(body, response)
        paused_turn = self._resumptions.find_turn(body, request.messages)
        replayed_tokens = paused_turn.generated_tokens if paused_turn else 0
        prompt_usage += Usage(input=replayed_tokens)
        if (
            response.blocks
            and not paused_turn
            and not isinstance(response.blocks[0], Thinking)
            and models.is_thinking_enabled(body)
        ):
            response = response.with_options(blocks=emit_thinking().blocks + response.blocks)
        limit = min(
            (body.max_tokens or 0, "max_tokens"),
            (self.context - request.tokens, "model_context_window_exceeded"),
        )
        generation = generate_response(
            response, body.model, end, prompt_usage, limit, self._bytes_per_token, replayed_tokens
        )
        if token := self._resumptions.pause_turn(body, response, generation, paused_turn):
            generation = dataclasses.replace(generation, resumption_token=token)

        def bill_output(output: int) -> None:
            if generation.stop_reason == "refusal" and not generation.usage.output:  # free in its category
                return
            with self._lock:
                usage = replace(generation.usage, output=output)
                self.usage += Usage(output=output - request.usage.output) if request.answered_at else usage
                request.usage, request.answered_at = usage, time.monotonic()

        if body.stream:
            connection.send_stream(generation, response, bill_output)
        else:
            bill_output(generation.usage.output)
            connection.send_json(generation.build_message())
