"""Serializes an edited JSON document so that its unchanged values keep their original text."""

import json
import re
from typing import Any

import msgspec


def rewrite_json(old_text: str, new_value: dict[str, Any]) -> str:
    """Return `new_value` as JSON. Only containers that changed are reformatted, with `old_text`'s indent."""
    old_document = old_text.strip()
    indent_match = re.search(r"\n([ \t]+)\S", old_text)
    new_text = _render_value(
        old_document or "null", new_value, indent_match[1] if indent_match else "  ", "\n"
    )
    return new_text + (old_text[len(old_text.rstrip()) :] if old_document else "\n")


def _render_value(old_text: str, new_value: Any, indent: str, line_break: str) -> str:
    """`line_break` is a newline followed by the indentation of the value's own level."""
    old_value = json.loads(old_text)
    if old_value == new_value and type(old_value) is type(new_value):
        return old_text
    if not new_value or not isinstance(new_value, dict | list):
        return _encode_json(new_value)
    inner_break = line_break + indent

    def render_child(old_child: msgspec.Raw | None, new_child: Any) -> str:
        return _render_value(bytes(old_child or b"null").decode(), new_child, indent, inner_break)

    if isinstance(new_value, dict):
        brackets = "{}"
        old_members = msgspec.json.decode(
            old_text if isinstance(old_value, dict) else brackets, type=dict[str, msgspec.Raw]
        )
        children = [
            f"{_encode_json(key)}: {render_child(old_members.get(key), value)}"
            for key, value in new_value.items()
        ]
    else:
        brackets = "[]"
        old_items = msgspec.json.decode(
            old_text if isinstance(old_value, list) else brackets, type=list[msgspec.Raw]
        )
        old_items_by_json = {_encode_json(json.loads(bytes(item))): item for item in old_items}
        children = [render_child(old_items_by_json.get(_encode_json(value)), value) for value in new_value]
    return brackets[0] + inner_break + f",{inner_break}".join(children) + line_break + brackets[1]


def _encode_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
