"""Converts an MCP tool's input schema into one that the Messages API accepts.

One invalid keyword fails every request of a session, so only keywords known to be valid are kept. That can
only loosen a schema, and the server validates its own input.
"""

import re
from typing import Any

MAX_DEPTH = 24

_JSON_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_VALUE_TYPES_BY_KEYWORD: dict[str, tuple[type, ...]] = {
    "description": (str,),
    "enum": (list,),
    "const": (str, int, float, bool),
    "default": (str, int, float, bool, list),
    "minimum": (int, float),
    "maximum": (int, float),
    "additionalProperties": (bool,),
}
_PARAMETER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_LOCAL_REFERENCE = re.compile(r"#/(?:\$defs|definitions)/([\w.-]+)")


def sanitize_schema(schema: dict[str, Any]) -> dict[str, Any]:
    definitions = _coerce_dict(schema.get("definitions")) | _coerce_dict(schema.get("$defs"))
    root = _filter_keywords(schema, definitions, 0)
    if "$ref" in root:
        root = _filter_keywords(definitions[root["$ref"].removeprefix("#/$defs/")], definitions, 0)
    # The API rejects `anyOf` and `allOf` at the root, so merge the properties of all branches.
    properties: dict[str, Any] = {}
    for branch in (*root.get("anyOf", ()), *root.get("allOf", ()), root):
        properties |= branch.get("properties", {})
    properties = {
        name: subschema for name, subschema in properties.items() if _PARAMETER_NAME.fullmatch(name)
    }
    sanitized: dict[str, Any] = {"type": "object", "properties": properties}
    if required := [name for name in root.get("required", ()) if name in properties]:
        sanitized["required"] = required
    if definitions:
        sanitized["$defs"] = {
            name: _filter_keywords(subschema, definitions, 1) for name, subschema in definitions.items()
        }
    return sanitized


def _filter_keywords(schema: object, definitions: dict[str, Any], depth: int) -> dict[str, Any]:
    if not isinstance(schema, dict) or depth > MAX_DEPTH:
        return {}
    filtered = {
        key: value for key, value in schema.items() if type(value) in _VALUE_TYPES_BY_KEYWORD.get(key, ())
    }
    if "patternProperties" in schema:
        filtered.pop("additionalProperties", None)
    declared_type = schema.get("type")
    if types := [
        name for name in _JSON_TYPES if name == declared_type or name in _coerce_list(declared_type)
    ]:
        filtered["type"] = types[0] if len(types) == 1 else types
    if (reference := _LOCAL_REFERENCE.fullmatch(str(schema.get("$ref")))) and reference[1] in definitions:
        filtered["$ref"] = f"#/$defs/{reference[1]}"
    if properties := _coerce_dict(schema.get("properties")):
        filtered["properties"] = {
            name: _filter_keywords(subschema, definitions, depth + 1)
            for name, subschema in properties.items()
        }
    if required := [name for name in properties if name in _coerce_list(schema.get("required"))]:
        filtered["required"] = required
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            filtered[key] = _filter_keywords(schema[key], definitions, depth + 1)
    for key, output_key in (("allOf", "allOf"), ("oneOf", "anyOf"), ("anyOf", "anyOf")):
        if branches := _coerce_list(schema.get(key)):
            filtered[output_key] = [_filter_keywords(branch, definitions, depth + 1) for branch in branches]
    return filtered


def _coerce_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _coerce_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
