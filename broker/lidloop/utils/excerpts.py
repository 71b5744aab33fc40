"""Selects the lines of a command's output that explain its failure."""

import re
from collections.abc import Iterator
from itertools import chain, islice

DEFAULT_MAX_CHARACTERS = 4000
MAX_LINE_LENGTH = 400
MAX_MATCHED_LINES = 200
SUMMARY_LINE_COUNT = 5
# The offsets of the lines that are shown around a failing line, in order of relevance.
CONTEXT_OFFSETS = (1, 2, -1, 3, 4, -2, 5, 6, -3, *range(7, 16))
_OMISSION_MARKER_LENGTH = 28

_FAILURE = re.compile(
    r"\b(?:FAIL(?:ED|URE|URES)?|ERROR|Failed|Traceback|panicked|\w*(?:Error|Exception)(?=:| \[))\b"
    r"|\berror(?:\[\w+\]| TS\d+)?:|^\s*(?:not ok\b|E {3}|panic:|[✕✖✗✘×●] |\d+\) )|\*\*\* "  # noqa: RUF001
    r"|^\S+:\d+:\d+: (?!warning|note)|^\s+\d+:\d+\s+error\b|\b[1-9]\d* (?:failed|failing)\b"
    r"|undefined reference|Segmentation fault|command not found|Assertion\b.*\bfailed"
)
_POSSIBLE_FAILURE = re.compile(
    r"\b(?:errors?|fail\w*|fatal|denied|refused|cannot|not found|no such|expected|mismatch|timed out)\b",
    re.IGNORECASE,
)
_SUCCESS = re.compile(
    r"\b(?:PASS(?:ED)?|XFAIL|SKIPPED)\b|^\s*(?:ok\b|[✓✔√]|=== RUN|# Subtest)|\.\.\. ok$|\b0 (?:failed|errors)"
)


def extract_failing_lines(output: str, max_characters: int = DEFAULT_MAX_CHARACTERS) -> str:
    """Return `output` if it fits `max_characters`, and otherwise its failures, their context and its end."""
    if len(output) <= max_characters:
        return output
    line_length = min(MAX_LINE_LENGTH, max_characters // 2)
    lines = [_shorten_line(line, line_length) for line in output.rstrip().split("\n")]
    selected: set[int] = set()
    remaining = max_characters - _OMISSION_MARKER_LENGTH
    for index in _rank_lines(lines):
        if index in selected or not 0 <= index < len(lines):
            continue
        neighbor_count = (index - 1 in selected) + (index + 1 in selected)
        remaining -= len(lines[index]) + 1 + (1 - neighbor_count) * _OMISSION_MARKER_LENGTH
        if remaining < 0:
            break
        selected.add(index)
    parts, next_index = [], 0
    for index in [*sorted(selected), len(lines)]:
        if index > next_index:
            parts.append(f"[{index - next_index} lines omitted]")
        parts += lines[index : index + 1]
        next_index = index + 1
    return "\n".join(parts)


def _rank_lines(lines: list[str]) -> Iterator[int]:
    """Yield indexes into `lines`, most relevant first. Some are repeated or out of range."""
    failures = _find_lines(lines, _FAILURE) or _find_lines(lines, _POSSIBLE_FAILURE)
    last_lines = range(len(lines) - 1, -1, -1)
    first_failure = [index + offset for index in failures[:1] for offset in (0, *CONTEXT_OFFSETS[:6])]
    context = (index + offset for offset in CONTEXT_OFFSETS for index in failures)
    remainder = () if failures else last_lines
    return chain(first_failure, last_lines[:SUMMARY_LINE_COUNT], failures, context, remainder)


def _find_lines(lines: list[str], pattern: re.Pattern[str]) -> list[int]:
    """Return the index of the first occurrence of each line that matches `pattern` and reports no success."""
    first_indexes = {line: index for index, line in reversed(list(enumerate(lines)))}
    matches = (
        index
        for index, line in enumerate(lines)
        if first_indexes[line] == index and pattern.search(line) and not _SUCCESS.search(line)
    )
    return list(islice(matches, MAX_MATCHED_LINES))


def _shorten_line(line: str, max_length: int) -> str:
    """Return the text that a terminal would show last for `line`, with at most `max_length` characters."""
    line = line.rstrip("\r").rpartition("\r")[2]
    return line if len(line) <= max_length else f"{line[: max_length // 2]}…{line[1 - max_length // 2 :]}"
