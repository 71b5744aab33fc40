"""Repair of tool arguments that a server has encoded loosely."""

from contextlib import suppress
from typing import Any

import msgspec

_CONTAINER_TYPES = {"array": list, "object": dict}


def decode_json_arguments(value: Any, schema: object) -> Any:
    """Decode each string in `value` that is the JSON of the array or object that `schema` expects there."""
    if not isinstance(schema, dict):
        return value
    types = _get_allowed_types(schema)
    if isinstance(value, str) and "string" not in types:
        with suppress(msgspec.DecodeError, RecursionError):
            decoded = msgspec.json.decode(value)
            if any(name in types and isinstance(decoded, kind) for name, kind in _CONTAINER_TYPES.items()):
                value = decoded
    if isinstance(value, list):
        return [decode_json_arguments(item, schema.get("items")) for item in value]
    if isinstance(value, dict) and isinstance(properties := schema.get("properties"), dict):
        return {name: decode_json_arguments(item, properties.get(name)) for name, item in value.items()}
    return value


def _get_allowed_types(schema: dict[str, Any]) -> list[object]:
    if isinstance(branches := schema.get("anyOf"), list):
        return [
            name for branch in branches if isinstance(branch, dict) for name in _get_allowed_types(branch)
        ]
    declared_type = schema.get("type")
    return declared_type if isinstance(declared_type, list) else [declared_type]
