"""Parsers for single values in goal files, config.toml and role files.

Each parser returns the normalized value or raises `LidloopError`. The caller adds the key to the error.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lidloop.contract.amounts import parse_tokens
from lidloop.contract.errors import InvalidValueError, LimitExceededError
from lidloop.contract.files import normalize_key
from lidloop.contract.patterns import validate_pattern

type ValueParser = Callable[[Any], Any]

MAX_TEXT_LENGTH = 100_000
MAX_LIST_LENGTH = 2_000
MAX_PATH_LENGTH = 1_000
MIN_WINDOW_TOKENS = 1_000


def parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise InvalidValueError(f"{str(value)[:80]} is not a string.", "Write text in quotes.")
    if len(value) > MAX_TEXT_LENGTH:
        raise LimitExceededError(
            f"The text has {len(value):,} characters, and the limit is {MAX_TEXT_LENGTH:,}.",
            "Move the details to a file in the project.",
        )
    if re.search("[\0\ud800-\udfff]", value):
        raise InvalidValueError("The text contains a NUL or bytes that are not UTF-8.", "Remove them.")
    return value.strip()


def parse_optional_text(value: object) -> str | None:
    return parse_text(value) or None


def parse_text_list(value: object) -> list[str]:
    """Parse a list of strings, dropping blank entries. A single string is a list with one entry."""
    entries = value if isinstance(value, list) else [value]
    if len(entries) > MAX_LIST_LENGTH:
        raise LimitExceededError(
            f"The list has {len(entries):,} entries, and the limit is {MAX_LIST_LENGTH:,}.", "Shorten it."
        )
    return [entry for entry in map(parse_text, entries) if entry]


def parse_word_list(value: object) -> list[str]:
    """Parse a list of strings, and split each at commas and whitespace."""
    return [word for entry in parse_text_list(value) for word in entry.replace(",", " ").split()]


def parse_paths(value: object) -> list[str]:
    if isinstance(value, str) and re.search(r"[,;\n]", value.strip()):
        raise InvalidValueError(
            f'"{value}" could be one path or several.', 'Write a list, like ["src/", "docs/"].'
        )
    paths = parse_text_list(value)
    for path in paths:
        if len(path) > MAX_PATH_LENGTH:
            raise LimitExceededError(
                f"The path {path[:40]}… has {len(path):,} characters, and the limit is {MAX_PATH_LENGTH:,}.",
                "Shorten it.",
            )
    return paths


def resolve_path(path: str, base: Path) -> str:
    """Resolve `path` against `base`, expanding `~` and symbolic links. An unknown `~name` stays literal."""
    return os.path.realpath(base / os.path.expanduser(path))  # noqa: PTH111


def parse_patterns(value: object) -> list[str]:
    patterns = parse_paths(value)
    for pattern in patterns:
        if pattern.startswith(("~/", "//")) or ".." in pattern.split("/"):
            raise InvalidValueError(
                f'"{pattern}" is outside the project.', "Write it relative to the project directory."
            )
        if re.search(r"\{.*,.*\}", pattern):
            raise InvalidValueError(
                f'"{pattern}" has braces, which .gitignore syntax does not expand.', "List each pattern."
            )
        if re.search(r"\w\\[\w*]", pattern):
            raise InvalidValueError(f'"{pattern}" has a backslash.', 'Separate directories with "/".')
        validate_pattern(pattern)
    return patterns


def parse_hosts(value: object) -> list[str]:
    hosts = [word.lower() for word in parse_word_list(value)]
    for host in hosts:
        match = re.fullmatch(r"((?:\*\.)?[\w-]+(?:\.[\w-]+)*|\[[0-9a-f:.]+\])(?::(\d{1,5}))?", host)
        if not match or not 0 < int(match[2] or 1) < 65536:
            raise InvalidValueError(f'"{host}" is not a host.', 'Write "example.com" or "example.com:8443".')
        if not match[2] and re.fullmatch(r"(.*\.)?localhost|127(\.\d+)+|\[::1\]|0\.0\.0\.0", match[1]):
            raise InvalidValueError(
                f'"{host}" would expose every service on this machine.', f'Add a port, as in "{host}:5432".'
            )
    return hosts


def parse_url(value: object) -> str | None:
    """Parse an HTTP or HTTPS URL. A blank string is None."""
    url = parse_text(value)
    if re.match(r"[^/]*//[^/]*@", url):  # The URL is stored and appears in messages.
        raise InvalidValueError(
            "The URL contains a user name or a password.", "Remove it, and set the key with `lidloop login`."
        )
    if url and not re.fullmatch(r"https?://[^\s/]\S*", url, re.IGNORECASE):
        raise InvalidValueError(f'"{url}" is not a URL.', 'Write it like "http://127.0.0.1:8080".')
    return url or None


def parse_boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise InvalidValueError(f'"{word[:80]}" is not a boolean.', "Write true or false.")
    return word in ("true", "yes", "on")


def parse_model_name(value: object) -> str | None:
    """Return a model alias in lowercase, a model id unchanged, or None to inherit the model."""
    name = parse_text(value)
    if name.lower() in ("", "inherit"):
        return None
    return name.lower() if name.lower() in ("fable", "opus", "sonnet", "haiku") else name


def parse_window(value: object) -> int:
    token_count = parse_tokens(value)
    if token_count < MIN_WINDOW_TOKENS:
        raise InvalidValueError(
            f"A window of {token_count} tokens is below the minimum of {MIN_WINDOW_TOKENS:,}.",
            f'Did you mean "{token_count}k"?',
        )
    return token_count


def make_integer_parser(minimum: int, maximum: int) -> Callable[[object], int]:
    def parse_integer(value: object) -> int:
        match = re.fullmatch(r"(\d{1,9})(\.0)?", str(value).strip())
        if not match or not minimum <= int(match[1]) <= maximum:
            raise InvalidValueError(
                f'"{value}" is not allowed.', f"Write an integer from {minimum} to {maximum}."
            )
        return int(match[1])

    return parse_integer


def make_developer_count_parser(maximum: int) -> ValueParser:
    parse_integer = make_integer_parser(0, maximum)

    def parse_developer_count(value: object) -> int | str:
        if str(value).strip().lower() == "auto":
            return "auto"
        try:
            return parse_integer(value)
        except InvalidValueError:
            remedy = f'Write "auto", or an integer from 0 to {maximum}.'
            raise InvalidValueError(f'"{value}" is not allowed.', remedy) from None

    return parse_developer_count


def make_choice_parser(*choices: str) -> Callable[[object], str]:
    def parse_choice(value: object) -> str:
        choice = normalize_key(parse_text(value))
        if choice not in choices:
            raise InvalidValueError(f'"{value}" is not allowed.', f"Write one of: {', '.join(choices)}.")
        return choice

    return parse_choice


def make_choice_list_parser(*choices: str) -> Callable[[object], list[str]]:
    return lambda value: list(map(make_choice_parser(*choices), parse_word_list(value)))
