"""Converts a goal's report, which uses only headings, bullets and escapes of Markdown, to terminal text."""

import re

from lidloop.cli.output import format_hanging_indent


def format_report(markdown: str) -> list[str]:
    lines: list[str] = []
    is_after_heading = False
    for line in markdown.splitlines():
        marker, text = re.split(r"(?<=^# )|(?<=^## )|(?<=^- )|^(?!#+ |- )", line, maxsplit=1)
        text = re.sub(r"\\(.)", r"\1", text)
        if marker == "## ":
            lines.append(text)
        elif line:
            lines.append(format_hanging_indent({"# ": "Goal: ", "- ": "  - "}.get(marker, "  "), text))
        elif not is_after_heading:
            lines.append("")
        is_after_heading = marker == "## "
    return lines
