"""Changes a file's text without changing what Read does not show: encoding, BOM and line endings."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE

from lidloop.tools.base import ToolError
from lidloop_resources import render_prompt

# A tool result shows the "<" of text that resembles a broker tag as "&lt;".
_ESCAPED_TAG = re.compile(rb"&lt;([\W_]{0,32}lidloop)", re.IGNORECASE)


def encode_text(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise ToolError(render_prompt("tools.invalid_character")) from error


def reject_binary(name: str, data: bytes) -> None:
    if b"\0" in data or data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        raise ToolError(render_prompt("tools.binary_file", path=name))


def match_format(name: str, old_data: bytes, new_data: bytes) -> bytes:
    """Give `new_data` the BOM and line endings of `old_data`. Raise `ToolError` if that loses information."""
    reject_binary(name, old_data)
    if not _is_utf8(old_data):
        raise ToolError(render_prompt("tools.write_not_utf8", path=name))
    for match in _ESCAPED_TAG.finditer(new_data):
        if match[0] not in old_data and b"<" + match[1] in old_data:
            raise ToolError(render_prompt("tools.write_escaped_tag", path=name))
    if b"\r" in old_data:
        if not old_data.count(b"\r") == old_data.count(b"\r\n") == old_data.count(b"\n"):
            raise ToolError(render_prompt("tools.write_mixed_line_endings", path=name))
        new_data = _convert_to_crlf(new_data)
    return BOM_UTF8 + new_data.removeprefix(BOM_UTF8) if old_data.startswith(BOM_UTF8) else new_data


def count_matches(name: str, data: bytes, old: bytes, new: bytes) -> int:
    """Count the occurrences of `old`. Raise `ToolError` if replacing them with `new` could corrupt `data`."""
    reject_binary(name, data)
    if not _is_utf8(data) and not _is_safe_in_any_encoding(data, old, new):
        raise ToolError(render_prompt("tools.edit_not_utf8", path=name))
    return (data.replace(b"\r\n", b"\n") if _ignores_line_endings(data, old) else data).count(old)


def replace_matches(data: bytes, old: bytes, new: bytes) -> bytes:
    """Replace every `old` with `new`, which takes the line ending of the line on which the match starts."""
    if not _ignores_line_endings(data, old):
        return data.replace(old, new)
    new_lf, new_crlf = new.replace(b"\r\n", b"\n"), _convert_to_crlf(new)
    if data.count(b"\n") == data.count(b"\r\n"):
        return data.replace(_convert_to_crlf(old), new_crlf)
    line_end = -1

    def get_replacement(match: re.Match[bytes]) -> bytes:
        nonlocal line_end
        if line_end < match.start():
            index = data.find(b"\n", match.start())
            line_end = index if index >= 0 else len(data)
        return new_crlf if data[line_end - 1 : line_end] == b"\r" else new_lf

    return re.sub(b"\r?\n".join(map(re.escape, old.split(b"\n"))), get_replacement, data)


def _ignores_line_endings(data: bytes, old: bytes) -> bool:
    """Read shows CRLF as LF, so an LF in `old` matches either, unless `old` has an explicit CR."""
    return b"\r\n" in data and b"\r" not in old


def _convert_to_crlf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def _is_safe_in_any_encoding(data: bytes, old: bytes, new: bytes) -> bool:
    # In multibyte encodings such as Shift JIS, a character's second byte can equal an ASCII letter or digit.
    may_split_character = old[0] >= ord("0") and re.search(b"[\x80-\xff]" + re.escape(old), data)
    return (old + new).isascii() and not may_split_character


def _is_utf8(data: bytes) -> bool:
    try:
        data.decode()
    except UnicodeDecodeError:
        return False
    return True
