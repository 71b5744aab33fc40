"""Parsers of the model server's HTTP settings. The values may hold secrets, so no error quotes them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from urllib.parse import urlsplit

from lidloop.contract import values
from lidloop.contract.errors import InvalidValueError

_HEADER_LINE = re.compile(r"([\w!#$%&'*+.^`|~-]+)[ \t]*:[ \t]*([\t -~]*)", re.ASCII)


def split_header(line: str) -> tuple[str, str] | None:
    """Return the name and value of `Name: value`, or None if `line` is not a valid header."""
    match = _HEADER_LINE.fullmatch(line.strip())
    return (match[1], match[2]) if match else None


def normalize_proxy_url(text: str) -> str | None:
    """Return `text` with a scheme, or None if it is not the address of an HTTP or HTTPS proxy."""
    url = text if "://" in text else f"http://{text}"
    with suppress(ValueError):
        proxy = urlsplit(url)
        if proxy.scheme in ("http", "https") and proxy.hostname and proxy.port != 0 and " " not in url:
            return url
    return None


def parse_headers(value: object) -> tuple[tuple[str, str], ...]:
    """Parse a table of names and values, or `Name: value` lines in an array or a string."""
    if isinstance(value, Mapping):
        lines = [f"{name}: {text}" if isinstance(text, str | int) else "" for name, text in value.items()]
    elif isinstance(value, list):
        lines = list(map(str, value))
    else:
        lines = list(filter(str.strip, str(value).splitlines()))
    headers = list(map(split_header, lines))
    if None in headers:
        raise InvalidValueError(
            f"Entry {headers.index(None) + 1} is not a valid HTTP header.",
            'Write them like {X-Team = "search"}, in ASCII.',
        )
    return tuple(filter(None, headers))


def parse_proxy_url(value: object) -> str | None:
    text = values.parse_text(value)
    if text and not normalize_proxy_url(text):
        raise InvalidValueError(
            "The value is not the URL of an HTTP or HTTPS proxy.", 'Write it like "http://HOST:PORT".'
        )
    return normalize_proxy_url(text)


def parse_workspace_id(value: object) -> str | None:
    text = values.parse_text(value)
    if not re.fullmatch(r"[\w-]*", text, re.ASCII):
        raise InvalidValueError(
            "The value is not a workspace id.", "Copy the id (wrkspc_…) from the Console, not the name."
        )
    return text or None
