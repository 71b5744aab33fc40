"""Terminal output. Every line is sanitized, because most contain text from a model or a peer."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from typing import IO, Any
lazy import json
lazy from textwrap import wrap

import click
import msgspec

from lidloop.utils.text import format_single_line, sanitize_text

EXIT_DETACHED = 130  # the exit code after Ctrl-C, as in a shell; 0 would tell a script that the goal is done

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class CommandError(click.ClickException):
    """A failed command. Click prints its message and exits with `exit_code`."""

    def show(self, file: IO[Any] | None = None) -> None:
        print_lines(f"lidloop: {self.message}", to_stderr=True)


def print_lines(*lines: str, to_stderr: bool = False) -> None:
    if lines:
        print(sanitize_text("\n".join(lines)), file=sys.stderr if to_stderr else sys.stdout, flush=True)


def print_json(value: object) -> None:
    write_json(msgspec.json.encode(value) + b"\n")


def write_json(encoded: bytes) -> None:
    """Print `encoded` as ASCII, because JSON may contain terminal controls and Unicode line separators."""
    text = encoded.decode()
    if not text.isascii():
        text = re.sub(r"[^\x00-\x7f]+", lambda match: json.dumps(match[0])[1:-1], text)
    print(text, end="", flush=True)


def format_hanging_indent(prefix: str, text: str, indent: str = "") -> str:
    """Return `prefix` and `text`, with later lines indented so that they cannot imitate Lidloop's output."""
    indent = indent or " " * len(prefix)
    lines = text.rstrip().split("\n")
    if width := get_terminal_width():
        # A line that the terminal wraps would continue in column 0, without `indent`.
        available_width = max(width - len(indent) - 2, 20)
        first_indent = " " * (len(prefix) - len(indent))
        lines = [
            part
            for index, line in enumerate(map(sanitize_text, lines))
            for part in wrap(
                line, available_width, initial_indent="" if index else first_indent, break_on_hyphens=False
            )
            or [""]
        ]
        lines[0] = lines[0].removeprefix(first_indent)
    return prefix + f"\n{indent}".join(lines)


def format_quote(text: str) -> str:
    """Return `text` with a quote marker on each line, and no line wrapped or stripped."""
    return "  | " + text.removesuffix("\n").replace("\n", "\n  | ")


@cache
def get_terminal_width() -> int:
    """Return the column count, or 0 if standard output is not a terminal."""
    return os.get_terminal_size().columns if sys.stdout.isatty() else 0


def format_section(title: str, lines: Sequence[str]) -> list[str]:
    return ["", title, *(format_hanging_indent("  ", line) for line in lines)] if lines else []


def format_table(rows: Iterable[Sequence[str]]) -> list[str]:
    """Align `rows` in columns. The last column may contain any text, and is truncated to fit the line."""
    rows = list(rows)
    widths = [max(map(len, column)) + 2 for column in list(zip(*rows, strict=True))[:-1]]
    available_width = max(get_terminal_width() - sum(widths) - 5, 20) if get_terminal_width() else 200
    return [
        (
            "".join(map(str.ljust, row, widths, strict=False)) + format_single_line(row[-1], available_width)
        ).rstrip()
        for row in rows
    ]
