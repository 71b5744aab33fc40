import re

import pytest
from jsonschema import Draft202012Validator

from lidloop.tools.mcp.schema import sanitize_schema
from lidloop.tools.mcp.servers import format_tool_name

STRING_SCHEMA = {"type": "string"}


def test_valid_schema_is_unchanged():
    schema = {
        "type": "object",
        "properties": {
            "tags": {"type": "array", "items": {"$ref": "#/$defs/Tag"}, "description": "Tags"},
            "limit": {"type": ["integer", "null"], "minimum": 1, "default": 5},
        },
        "required": ["tags"],
        "$defs": {"Tag": {"type": "string", "enum": ["a", "b"]}},
    }
    assert sanitize_schema(schema) == schema


def test_root_level_branches_become_optional_parameters():
    branches = [{"properties": {name: STRING_SCHEMA}, "required": [name]} for name in ("id", "url")]
    assert sanitize_schema({"oneOf": branches}) == {
        "type": "object",
        "properties": {"id": STRING_SCHEMA, "url": STRING_SCHEMA},
    }


def test_root_level_reference_is_resolved():
    schema = {"$ref": "#/definitions/Input", "definitions": {"Input": {"properties": {"id": STRING_SCHEMA}}}}
    assert sanitize_schema(schema)["properties"] == {"id": STRING_SCHEMA}


@pytest.mark.parametrize(
    "invalid_schema",
    [
        {"type": "any", "nullable": True, "x-order": 1},
        {"required": True, "exclusiveMinimum": True, "minimum": "0"},
        {"items": [STRING_SCHEMA], "anyOf": [], "properties": []},
        {"$ref": "https://example.invalid/schema.json"},
        {"$ref": "#/$defs/Missing"},
        "string",
    ],
)
def test_keywords_that_api_rejects_are_dropped(invalid_schema):
    schema = sanitize_schema(
        {"properties": {"a": invalid_schema, "bad name[]": STRING_SCHEMA}, "required": ["bad name[]"]}
    )
    assert schema == {"type": "object", "properties": {"a": {}}}
    Draft202012Validator.check_schema(schema)


def test_nesting_beyond_depth_limit_is_truncated():
    schema = STRING_SCHEMA
    for _ in range(5000):
        schema = {"properties": {"a": schema}}
    assert str(sanitize_schema(schema)).count("properties") < 30


def test_tool_names_are_valid_and_long_names_stay_distinct():
    names = {format_tool_name("my docs", "é" * 70 + suffix) for suffix in "ab"}
    assert len(names) == 2
    assert all(re.fullmatch(r"mcp__my_docs__[\w-]{50}", name, re.ASCII) for name in names)
