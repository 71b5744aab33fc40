"""Arguments that a server sends as JSON text."""

import pytest

from lidloop.tools.arguments import decode_json_arguments

ARRAY = {"type": "array", "items": {"type": "object"}}


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        (ARRAY, '[{"a": 1}]', [{"a": 1}]),
        (ARRAY, ['{"a": 1}'], [{"a": 1}]),
        ({"anyOf": [ARRAY, {"type": "null"}]}, "[]", []),
        (ARRAY, "[broken", "[broken"),
        (ARRAY, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "[1]", "[1]"),
        ({"type": ["string", "array"]}, "[1]", "[1]"),
        ({}, "[1]", "[1]"),
    ],
)
def test_text_is_decoded_only_where_the_schema_expects_that_container(schema, value, expected):
    assert decode_json_arguments({"name": value}, {"properties": {"name": schema}}) == {"name": expected}
