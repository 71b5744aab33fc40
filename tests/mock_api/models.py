"""The models that the mock API lists, and the settings that each accepts."""

import re
from typing import Any

from tests.mock_api.schema import RequestBody, RequestValidationError

CURRENT_MODELS = ("claude-fable-5-2", "claude-opus-5-6", "claude-sonnet-5-6", "claude-haiku-5-5")
MAX_OUTPUT_TOKENS = 128_000
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_FIRST_VERSION_WITHOUT_SAMPLING = "2026-10-21"


def describe_model(model: str, context_tokens: int) -> dict[str, Any]:
    """Return the Models API entry of `model`."""
    line, version = _parse_model_id(model)
    supported = {"supported": True}
    thinking_types = {
        "adaptive": {"supported": version >= (4, 6)},
        "enabled": {"supported": version < (4, 7)},
    }
    return {
        "type": "model",
        "id": model,
        "display_name": model,
        "line": line,
        "lifecycle": "active",
        "created_at": "2026-01-01T00:00:00Z",
        "max_input_tokens": context_tokens,
        "max_tokens": MAX_OUTPUT_TOKENS,
        "capabilities": line
        and {
            "thinking": supported | {"types": thinking_types},
            "effort": supported | dict.fromkeys(_EFFORTS, supported),
        },
    }


def is_thinking_enabled(body: RequestBody) -> bool:
    """Return whether the response starts with a thinking block."""
    default_type = "adaptive" if _parse_model_id(body.model)[1] >= (5, 0) else "disabled"
    return bool(body.thinking.get("type", default_type) != "disabled")


def validate_settings(body: RequestBody, api_version: str) -> None:
    line, version = _parse_model_id(body.model)
    thinking = body.thinking.get("type")
    always_thinks = line == "fable" or (line != "haiku" and version >= (5, 5))
    if body.max_tokens is not None and not 0 <= body.max_tokens <= MAX_OUTPUT_TOKENS:
        raise RequestValidationError(f"max_tokens: must be between 0 and {MAX_OUTPUT_TOKENS}")
    if (
        api_version >= _FIRST_VERSION_WITHOUT_SAMPLING
        and (body.temperature, body.top_p, body.top_k) != (None,) * 3
    ):
        raise RequestValidationError("temperature, top_p and top_k are not supported")
    if body.output_config.get("effort", "medium") not in _EFFORTS:
        raise RequestValidationError(f"output_config.effort: must be one of {', '.join(_EFFORTS)}")
    if line and (
        (thinking == "enabled" and version >= (4, 7))
        or (thinking == "adaptive" and version <= (4, 5))
        or (thinking == "disabled" and always_thinks)
    ):
        raise RequestValidationError(f"thinking.type: {thinking!r} is not supported for this model")
    if always_thinks and body.tool_choice.get("type") in ("any", "tool"):
        raise RequestValidationError("tool_choice: only auto and none are supported for this model")


def _parse_model_id(model: str) -> tuple[str | None, tuple[int, int]]:
    match = re.match(r"claude-([a-z]+)-(\d+)(?:-(\d\d?)\b)?", model)
    return (match[1], (int(match[2]), int(match[3] or 0))) if match else (None, (0, 0))
