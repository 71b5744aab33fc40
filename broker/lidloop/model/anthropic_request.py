"""Request bodies of the Messages API, and the optional features that a server may reject."""

import re
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec

from lidloop.model.content import Content, replace_surrogates
from lidloop.model.errors import ModelError, ThinkingSignatureError
from lidloop.model.request import DEFAULT_EFFORT, ModelRequest, Prompt, RequestPrefix, RequestPurpose, Role

_EAGER_INPUT_FIELD = b',"eager_input_streaming":true'
_EFFORT_MESSAGE = b']},{"role":"system","output_config":{"effort":%b},"content":['
# The models that write progress notes as thinking blocks.
_PROGRESS_NOTE_MODELS = re.compile(r"claude-(opus|sonnet|fable|mythos)-(5-[1-9]|[6-9])")


class Feature(Enum):
    """An optional part of a request. A request without it is still valid, but costs more or shows less."""

    MESSAGE_EFFORT = auto()  # changes the effort without invalidating the prompt cache
    EFFORT = auto()
    PROGRESS_NOTES = auto()
    RESUMPTION = auto()
    EAGER_INPUT = auto()


_BETA_NAMES = {
    Feature.MESSAGE_EFFORT: "mid-conversation-output-config-2026-07-01",
    Feature.PROGRESS_NOTES: "thinking-display-updates-2026-08-18",
    Feature.RESUMPTION: "resumption-2026-10-08",
}
# The words by which an error message identifies a feature, most specific first.
_ERROR_PATTERNS = {
    Feature.MESSAGE_EFFORT: r"effort|output.config|role\W+system",
    Feature.EFFORT: r"effort|output.config",
    Feature.PROGRESS_NOTES: r"thinking.display|thinking\.(type|adaptive)",
    Feature.RESUMPTION: r"resumption",
    Feature.EAGER_INPUT: r"eager_input_streaming",
}


class EncodedRequest(NamedTuple):
    """The body and the headers of a request."""

    body: bytes
    headers: dict[str, str]


class AnthropicEncoder:
    """The `RequestEncoder` of the Messages API. The last message stays open until a body is built."""

    def encode_prefix(self, prefix: RequestPrefix, *, use_cache: bool) -> bytes:
        ttl = {"ttl": "1h"} if prefix.uses_long_cache else {}
        cache_control = {"cache_control": {"type": "ephemeral", **ttl}} if use_cache else {}
        tool_options = {"eager_input_streaming": True} if prefix.streams_tool_input else {}
        fields = {
            "model": prefix.model,
            **cache_control,
            "tools": [definition | tool_options for definition in prefix.tool_definitions],
            "system": [{"type": "text", "text": replace_surrogates(prefix.system_prompt), **cache_control}],
        }
        return msgspec.json.encode(fields)[1:-1] + b',"messages":['

    def encode_turn(self, role: Role, content: Content, previous_role: Role | None) -> bytes:
        blocks = content.encoded[1:-1]
        if role == previous_role:
            return b"," + blocks
        return b'%b{"role":"%b","content":[%b' % (b"]}," if previous_role else b"", role.encode(), blocks)


class FeatureNegotiator:
    """Tracks which features one server accepts for one model.

    `capabilities` is from the model's Models API entry. A server that lists none gets no beta.
    """

    def __init__(self, model_id: str = "", capabilities: dict[str, Any] | None = None) -> None:
        self._enabled = {Feature.EAGER_INPUT}  # a prefix has it only if the server listed capabilities
        self._accepted: set[Feature] = set()
        if not capabilities:
            return
        self._enabled.add(Feature.RESUMPTION)
        if isinstance(effort := capabilities.get("effort"), dict) and effort.get("supported"):
            self._enabled |= {Feature.EFFORT, Feature.MESSAGE_EFFORT}
        if _PROGRESS_NOTE_MODELS.match(model_id):
            self._enabled.add(Feature.PROGRESS_NOTES)

    def is_enabled(self, feature: Feature) -> bool:
        return feature in self._enabled

    def select_features(self, prompt: Prompt) -> set[Feature]:
        """Return the enabled features that apply to `prompt`."""
        features = self._enabled.copy()
        if not prompt.effort_changes:
            features.discard(Feature.MESSAGE_EFFORT)
        if not prompt.prefix.streams_tool_input:
            features.discard(Feature.EAGER_INPUT)
        return features

    def find_rejected_features(self, features: set[Feature], error: ModelError) -> set[Feature]:
        """Return those of `features` that may have caused `error`."""
        untested = features - self._accepted
        if isinstance(error, ThinkingSignatureError):  # an earlier broker may have sent no effort message
            return untested & {Feature.MESSAGE_EFFORT}
        for feature, pattern in _ERROR_PATTERNS.items():
            if feature in untested and re.search(pattern, str(error)):
                return {feature}
        return untested

    def record_success(self, accepted: set[Feature], rejected: set[Feature]) -> None:
        """Record that a request succeeded with `accepted`, after it had failed with `rejected` as well."""
        self._accepted |= accepted
        self._enabled -= rejected | ({Feature.MESSAGE_EFFORT} if Feature.EFFORT in rejected else set())


def encode_stream_request(request: ModelRequest, features: set[Feature]) -> EncodedRequest:
    prompt = request.prompt
    fields: dict[str, Any] = {"max_tokens": request.max_output_tokens, "stream": True}
    parts = _encode_conversation(prompt, features)
    effort = prompt.prefix.effort or (DEFAULT_EFFORT if Feature.EFFORT in features else None)
    if prompt.effort_changes and Feature.EFFORT in features and Feature.MESSAGE_EFFORT not in features:
        effort = prompt.effort_changes[-1].effort
    if effort:
        fields["output_config"] = {"effort": effort}
    if Feature.PROGRESS_NOTES in features:
        fields["thinking"] = {"type": "adaptive", "display": "updates"}
    if partial := prompt.partial_response:
        fields["resumption"] = {"type": "enabled", "token": partial.token}
        if not partial.content.is_empty:
            parts.append(AnthropicEncoder().encode_turn(Role.ASSISTANT, partial.content, Role.USER))
    elif Feature.RESUMPTION in features and request.purpose is RequestPurpose.STEP:
        fields["resumption"] = {"type": "enabled"}
    headers = {
        "Lidloop-Session": request.address,
        "Lidloop-Step": str(request.step),
        "Lidloop-Purpose": request.purpose.value,
    }
    body = b"".join((msgspec.json.encode(fields)[:-1], b",", *parts, b"]}]}"))
    return EncodedRequest(body, headers | _build_beta_header(features))


def encode_count_request(prompt: Prompt, features: set[Feature]) -> EncodedRequest:
    """Encode the tools and turns as `encode_stream_request` does, because thinking is signed against them."""
    body = b"".join((b"{", *_encode_conversation(prompt, features), b"]}]}"))
    return EncodedRequest(body, _build_beta_header(features & {Feature.MESSAGE_EFFORT}))


def _encode_conversation(prompt: Prompt, features: set[Feature]) -> list[bytes | bytearray]:
    encoded_prefix, *turns = prompt.parts
    if prompt.prefix.streams_tool_input and Feature.EAGER_INPUT not in features:
        encoded_prefix = encoded_prefix.replace(_EAGER_INPUT_FIELD, b"")
    return [
        encoded_prefix,
        *(_insert_effort_messages(prompt) if Feature.MESSAGE_EFFORT in features else turns),
    ]


def _build_beta_header(features: set[Feature]) -> dict[str, str]:
    betas = [name for feature, name in _BETA_NAMES.items() if feature in features]
    return {"anthropic-beta": ",".join(betas)} if betas else {}


def _insert_effort_messages(prompt: Prompt) -> list[bytes | bytearray]:
    """Return the encoded turns, with a system message at each change of effort."""
    turns, start_offset = b"".join(prompt.parts[1:]), 0
    parts: list[bytes | bytearray] = []
    for offset, effort in prompt.effort_changes:
        parts += [turns[start_offset:offset], _EFFORT_MESSAGE % msgspec.json.encode(effort)]
        start_offset = offset
    return [*parts, turns[start_offset:]]
