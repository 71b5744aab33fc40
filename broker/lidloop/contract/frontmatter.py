"""Parsing of a Markdown role file's header.

Many published headers are not valid YAML and still restrict tools, so an invalid header is parsed by field.
"""

import re

lazy import yaml

from lidloop.contract.errors import InvalidFileError, LimitExceededError
from lidloop.contract.files import normalize_key

MAX_HEADER_LENGTH = 64_000

type Fields = list[tuple[str, object]]
"""Key-value pairs. They are not a dict, so that a duplicate key can be detected."""

_FENCE = re.compile(r"^-{3,}[^\S\n]*$", re.MULTILINE)
_FIELD_START = re.compile(r"""([^\S\n]*)["']?([A-Za-z][\w -]{0,40}?)["']?\s*[:=](.*)""")


def split_frontmatter(text: str) -> tuple[Fields, str]:
    """Return the header's fields, whose values are strings or lists, and the body."""
    preamble, *sections = _FENCE.split(text, maxsplit=2)
    if preamble.strip() or len(sections) < 2:
        raise InvalidFileError("The file has no header.", "Begin it with a header between two lines of ---.")
    header, body = sections
    if len(header) > MAX_HEADER_LENGTH:
        raise LimitExceededError(
            f"The header has {len(header):,} characters, and the limit is {MAX_HEADER_LENGTH:,}.",
            "Shorten it.",
        )
    fields = _parse_yaml(header)
    return _parse_each_field(header) if fields is None else fields, body.strip()


def _parse_yaml(text: str) -> Fields | None:
    """Return None if `text` is not a valid YAML mapping."""
    try:
        # BaseLoader constructs only strings, lists and mappings, so `name: no` does not become False.
        loader = yaml.BaseLoader(text)
        node = loader.get_single_node()
        if not isinstance(node, yaml.MappingNode):
            return None
        return [(str(key.value), loader.construct_object(value, deep=True)) for key, value in node.value]
    except yaml.YAMLError, RecursionError:
        return None


def _parse_each_field(header: str) -> Fields:
    """Parse each field separately, so that a syntax error in the description cannot drop a restriction."""
    raw_fields: list[tuple[str, list[str]]] = []
    for line in header.expandtabs(2).split("\n"):
        match = _FIELD_START.fullmatch(line)
        if match and (not match[1] or normalize_key(match[2]).endswith("tools")):
            raw_fields.append((match[2], [match[3].strip()]))
        elif raw_fields:
            raw_fields[-1][1].append(line)
        elif line.strip() and not line.lstrip().startswith("#"):
            raise InvalidFileError(
                f'The header line "{line.strip()[:80]}" does not begin with a key.', "Write it as key: value."
            )
    return [(key, _parse_field_value(key, "\n".join(lines))) for key, lines in raw_fields]


def _parse_field_value(key: str, text: str) -> object:
    if fields := _parse_yaml(f"value: {text}"):
        return fields[0][1] if len(fields) == 1 else text
    if normalize_key(key).endswith("tools") and re.search(r"""^\s*["'\[{-]|\n\s*\S""", text):
        raise InvalidFileError(f"The value of {key} cannot be parsed.", f"Write it like: {key}: Read, Grep")
    return text.strip()
