"""Sanitizing and truncation of text from a user, a model or a peer."""

import re

lazy from lidloop_resources import render_prompt

# Control characters except tab and newline, line separators, bidirectional controls, invisible spaces, tag
# characters and lone surrogates. The joiners that emoji and many scripts need are not matched.
_UNSAFE_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff"
    r"\U000e0000-\U000e007f]"
)
_OMISSION_MARKER_BYTES = 40


def sanitize_text(text: str, max_length: int | None = None, multiline: bool = True) -> str:
    """Escape the characters that a terminal or label would interpret or hide: ESC becomes `\\x1b`.

    The result has at most `max_length` characters, and is a single line unless `multiline` is true.
    """
    if max_length is not None:
        text = text[: 2 * max_length + 2]  # still longer than max_length if it is all CRLF
    text = _UNSAFE_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
    if not multiline:
        text = text.replace("\n", " ").replace("\t", " ")
    return text if max_length is None or len(text) <= max_length else text[: max_length - 1] + "…"


def format_single_line(text: str, max_length: int = 100) -> str:
    """Return the sanitized start of `text`, with each run of whitespace collapsed to one space."""
    return sanitize_text(" ".join(text[: max_length * 4].split()), max_length, multiline=False)


def truncate_middle(text: str, max_bytes: int) -> str:
    """Replace the middle of `text` with an omission marker if its UTF-8 size exceeds `max_bytes`."""
    data = text.encode(errors="replace")
    return text if len(data) <= max_bytes else join_head_and_tail(data, data, len(data), max_bytes)


def join_head_and_tail(
    head: bytes, tail: bytes, total_bytes: int, max_bytes: int, errors: str = "ignore"
) -> str:
    """Fit the two ends of `total_bytes` of UTF-8 into `max_bytes`, with an omission marker between them."""
    end_size = max(max_bytes - _OMISSION_MARKER_BYTES, 2) // 2
    marker = render_prompt("workspace.cut", count=total_bytes - 2 * end_size)
    return f"{head[:end_size].decode(errors=errors)}\n{marker}\n{tail[-end_size:].decode(errors=errors)}"


def format_list(names: list[str], max_count: int = 20, separator: str = ", ") -> str:
    """Join the first `max_count` of `names`, and append the number that were omitted."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return (separator.join(names[:max_count]) or "nothing") + suffix
