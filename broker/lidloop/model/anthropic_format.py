"""The JSON of the Messages API: stream events and error responses."""

import json
from collections import defaultdict
from typing import Any

import msgspec
from msgspec import Struct

from lidloop.model.content import THINKING_BLOCK_TYPES, Content, replace_surrogates
from lidloop.model.errors import TransientModelError
from lidloop.model.http_errors import create_non_api_error
from lidloop.model.prices import Usage
from lidloop.model.request import PartialResponse
from lidloop.model.response import ModelResponse, Refusal, StopReason, UsageMeter

_STOP_REASONS = {
    "end_turn": StopReason.END_TURN,
    "stop_sequence": StopReason.END_TURN,
    "tool_use": StopReason.TOOL_USE,
    "pause_turn": StopReason.PAUSE_TURN,
    "max_tokens": StopReason.MAX_TOKENS,
    "server_timeout": StopReason.MAX_TOKENS,
    "model_context_window_exceeded": StopReason.CONTEXT_WINDOW_EXCEEDED,
    "refusal": StopReason.REFUSAL,
}
# For each type of delta, the key that holds its text. The block has the same key, except for tool arguments.
_DELTA_KEYS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


class MalformedResponseError(TransientModelError):
    """The server's data does not have the structure that the Messages API specifies."""


def parse_payload[T](payload: object, payload_type: type[T]) -> T:
    """Validate decoded JSON from the server. Unknown keys are ignored."""
    try:
        return msgspec.convert(payload, payload_type, strict=False)
    except msgspec.ValidationError as error:
        raise MalformedResponseError(f"the response is not from the Messages API ({error})") from error


class _Tagged(Struct):
    type: str


class _CacheCreation(Struct):
    ephemeral_1h_input_tokens: int | None = None


class _ReportedUsage(Struct):
    input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    cache_read_input_tokens: int = 0
    output_tokens: int = 0
    inference_geo: str = ""
    cache_creation: _CacheCreation = msgspec.field(default_factory=_CacheCreation)


class _Message(Struct):
    usage: dict[str, Any] | None = None


class _MessageStart(Struct):
    message: _Message


class _BlockStart(Struct):
    index: int
    content_block: dict[str, Any]


class _BlockFields(Struct):
    """The fields of a block that deltas extend, which are also the fields of a delta."""

    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    partial_json: str = ""


class _BlockDelta(Struct):
    index: int
    delta: _BlockFields


class _BlockStop(Struct):
    index: int = 0
    incomplete: bool | None = None


class _Resumption(Struct):
    token: str | None = None


class _StopDetails(Struct):
    category: str | None = None
    explanation: str | None = None
    resumption: _Resumption | None = None


class _Stop(Struct):
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


class _MessageDelta(_Message, kw_only=True):
    delta: _Stop = msgspec.field(default_factory=_Stop)


class _ToolUse(Struct):
    id: str
    name: str


class StreamDecoder:
    """Assembles a `ModelResponse` from stream events, and records their usage in `meter`.

    `partial_response` is the start of the response, if the stream continues one.
    """

    def __init__(self, meter: UsageMeter, partial_response: PartialResponse | None = None) -> None:
        self._earlier_content = partial_response.content if partial_response else Content()
        self._remaining_replay_size = partial_response.incomplete_size if partial_response else 0
        self._incomplete_size = 0
        self._meter = meter
        self._is_complete = False
        self._stop = _Stop()
        self._usage_fields: dict[str, Any] = {}
        self._blocks: dict[int, dict[str, Any]] = {}
        self._fragments: dict[int, defaultdict[str, list[str]]] = {}

    def add_event(self, event: object) -> None:
        """Raise `MalformedResponseError` if `event` is invalid. An event of an unknown type is ignored."""
        output_size = 0
        match parse_payload(event, _Tagged).type:
            case "content_block_delta":
                output_size = self._extend_block(parse_payload(event, _BlockDelta))
            case "content_block_start":
                self._start_block(parse_payload(event, _BlockStart))
            case "content_block_stop" if (stop := parse_payload(event, _BlockStop)).incomplete:
                self._discard_block(stop.index)
            case "message_start":
                self._meter.record_start(self._merge_usage(parse_payload(event, _MessageStart).message))
            case "message_delta":
                message = parse_payload(event, _MessageDelta)
                self._stop = message.delta if message.delta.stop_reason else self._stop
                self._record_later_usage(message)
            case "message_stop":
                self._is_complete = True
                self._record_later_usage(parse_payload(event, _Message))
        self._meter.record_event(output_size)

    def build_response(self) -> ModelResponse:
        """Raise `TransientModelError` if the stream ended before `message_stop`."""
        if not self._is_complete:
            if not self._meter.has_started:
                raise create_non_api_error("the response is not from the Messages API")
            raise TransientModelError("the stream ended before the response was complete")
        stop_reason = _STOP_REASONS.get(self._stop.stop_reason or "", StopReason.UNKNOWN)
        details = self._stop.stop_details or _StopDetails()
        if stop_reason is StopReason.REFUSAL:
            return ModelResponse(stop_reason, refusal=Refusal(details.category, details.explanation))
        is_truncated = stop_reason is StopReason.MAX_TOKENS
        token = details.resumption.token if is_truncated and details.resumption else None
        if not (stop_reason.has_content or token):
            return ModelResponse(stop_reason)
        try:
            blocks = self._join_fragments()
            if token:
                partial_response = PartialResponse(_encode_blocks(blocks), token, self._incomplete_size)
                return ModelResponse(stop_reason, partial_response=partial_response)
            return ModelResponse(stop_reason, _encode_blocks(_remove_invalid_blocks(blocks)))
        except json.JSONDecodeError, msgspec.DecodeError, RecursionError:
            return ModelResponse(StopReason.INVALID_TOOL_ARGUMENTS)

    def _start_block(self, event: _BlockStart) -> None:
        block = {key: value for key, value in event.content_block.items() if value is not None}
        if parse_payload(block, _BlockFields).type == "tool_use":
            parse_payload(block, _ToolUse)
        self._blocks[event.index] = block
        self._fragments[event.index] = defaultdict(list)

    def _discard_block(self, index: int) -> None:
        if self._blocks.pop(index, None):
            self._incomplete_size = sum(
                len(part) for parts in self._fragments[index].values() for part in parts
            )

    def _extend_block(self, event: _BlockDelta) -> int:
        if (key := _DELTA_KEYS.get(event.delta.type)) is None:
            return 0
        if event.index not in self._fragments:
            raise MalformedResponseError(f"the stream has a delta for the unknown block {event.index}")
        fragment: str = getattr(event.delta, key)
        self._fragments[event.index][key].append(fragment)
        replayed_size = min(self._remaining_replay_size, len(fragment))
        self._remaining_replay_size -= replayed_size
        return 0 if key == "signature" else len(fragment[replayed_size:].encode(errors="replace"))

    def _record_later_usage(self, message: _Message) -> None:
        usage = self._merge_usage(message)
        has_final_count = self._stop.stop_reason is not None and "output_tokens" in (message.usage or {})
        self._meter.record_usage(usage, is_final=self._meter.is_final or has_final_count)

    def _merge_usage(self, message: _Message) -> Usage:
        """Counts are cumulative. A later event omits those that did not change, or has zero for them."""
        self._usage_fields |= {key: value for key, value in (message.usage or {}).items() if value}
        usage = parse_payload(self._usage_fields, _ReportedUsage)
        write_1h_tokens = usage.cache_creation.ephemeral_1h_input_tokens or 0
        return Usage(
            input_tokens=max(usage.input_tokens, 0),
            cache_write_5m_tokens=max(usage.cache_creation_input_tokens - write_1h_tokens, 0),
            cache_write_1h_tokens=max(write_1h_tokens, 0),
            cache_read_tokens=max(usage.cache_read_input_tokens, 0),
            output_tokens=max(usage.output_tokens, 0),
            is_us_only=usage.inference_geo == "us",
        )

    def _join_fragments(self) -> list[dict[str, Any]]:
        blocks: list[dict[str, Any]] = msgspec.json.decode(self._earlier_content.encoded)
        for index, start in self._blocks.items():
            fragments = self._fragments[index]
            block = start | {key: start.get(key, "") + "".join(parts) for key, parts in fragments.items()}
            if block["type"] == "tool_use":
                arguments = block.pop("partial_json", "") or json.dumps(block.get("input", {}))
                value = json.loads(arguments)
                if isinstance(value, str):  # some gateways encode the arguments twice
                    value = json.loads(value)
                block["input"] = msgspec.convert(value, dict[str, Any])
            blocks.append(block)
        return blocks


def _remove_invalid_blocks(blocks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return `blocks` without what the API rejects in a request: blank text and final thinking."""
    blocks = [block for block in blocks if block["type"] != "text" or block.get("text", "").strip()]
    while blocks and blocks[-1]["type"] in THINKING_BLOCK_TYPES:
        blocks.pop()
    return blocks


def _encode_blocks(blocks: list[dict[str, Any]]) -> Content:
    # Only the standard library accepts lone surrogates, and only msgspec rejects NaN.
    text = replace_surrogates(json.dumps(blocks, ensure_ascii=False))
    return Content(msgspec.json.encode(msgspec.json.decode(text)))
