"""Reading of small user-edited text, TOML and JSON files, and lenient matching of their keys."""

import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any
lazy from difflib import get_close_matches

from lidloop.contract.errors import InvalidFileError, LimitExceededError
from lidloop.errors import ErrorCode, LidloopError

MAX_FILE_BYTES = 1 << 20


def read_text(path: Path) -> str:
    """Read a UTF-8 file, dropping a byte order mark and converting all line endings to newlines."""
    try:
        if path.exists() and not path.is_file():
            raise InvalidFileError(f"{path} is not a regular file.", "Give the path of a text file.")
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise LimitExceededError(
                f"{path} has {size:,} bytes, which is larger than the limit of 1 MiB.", "Shorten the file."
            )
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise LidloopError(
            f"Cannot read {path}: {error.strerror}.",
            code=ErrorCode.IO_ERROR,
            remedy="Check the path and the file's permissions.",
        ) from error
    except UnicodeDecodeError as error:
        raise InvalidFileError(f"{path} is not UTF-8 text.", "Save it with the UTF-8 encoding.") from error


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = _find_error_line(text, str(error))
        raise InvalidFileError(
            f"{path} is not valid TOML: {error}. The line is `{line.strip()[:200]}`.",
            _suggest_toml_fix(line, str(error)),
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. An empty file is an empty object, and conflicting duplicate keys are rejected."""
    try:
        document = json.loads(read_text(path).strip() or "{}", object_pairs_hook=_build_json_object)
    except (ValueError, RecursionError) as error:
        raise InvalidFileError(f"{path} is not valid JSON: {error}.", "Fix the file.") from error
    if not isinstance(document, dict):
        raise InvalidFileError(f"{path} does not contain a JSON object.", "Write one object, in braces.")
    return document


def normalize_key(key: str) -> str:
    """Return `key` in lowercase and without word separators."""
    return re.sub(r"[-_\s]", "", key).lower()


def find_closest_match(word: str, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    """Return the choice most similar to `word`, if its similarity ratio is at least `cutoff`."""
    choices_by_key = {normalize_key(choice): choice for choice in choices}
    matches = get_close_matches(normalize_key(word[:100]), choices_by_key, 1, cutoff)
    return choices_by_key[matches[0]] if matches else None


def _build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table and table[key] != value:
            raise ValueError(f'"{key}" is given twice, with different values')
        table[key] = value
    return table


def _find_error_line(text: str, parser_message: str) -> str:
    """Return the line of `text` that `parser_message` refers to, or else the last line."""
    match = re.search(r"at line (\d+)", parser_message)
    return text.split("\n")[int(match[1]) - 1] if match else text.rstrip().rpartition("\n")[2]


def _suggest_toml_fix(line: str, parser_message: str) -> str:
    if re.search("[\u201c\u201d\u201e\u2018\u2019]", line):
        return 'Replace the curly quotes with straight quotes (").'
    if re.search(r"[\u00a0\u200b\ufeff]", line):
        return "Retype the line: it contains an invisible character, such as a no-break space."
    if line.startswith("```"):
        return "Remove the Markdown fence around the file's content."
    if "\\" in line:
        return "Put text that contains backslashes in single quotes."
    if "overwrite" in parser_message or "twice" in parser_message:
        return "Define each key and table only once."
    return 'Write key = "text", with true, false and plain numbers unquoted.'
