"""Splits a unified diff into chunks that are small enough to display quickly, and highlights them."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from PySide6.QtGui import QSyntaxHighlighter, QTextCharFormat, QTextDocument

from lidloop_desktop.ui import theme

FILE_HEADER_PREFIX = "diff --git "
_CHUNK_PATTERN = re.compile(r"(?:.{1,500}\n?|\n){1,2000}")  # 2,000 lines, counting each 500 characters as one
_TONES_BY_PREFIX: dict[str, theme.Tone] = {"+": "success", "-": "error", "@": "accent"}


class DiffChunk(NamedTuple):
    """The diff of one file, or one part of it. The line counts are those of the whole file."""

    path: str
    part_number: int  # starts at 1
    part_count: int
    added_count: int
    removed_count: int
    text: str


def split_diff(diff: str) -> Iterator[DiffChunk]:
    start = 0
    while start < len(diff):
        end = diff.find(f"\n{FILE_HEADER_PREFIX}", start) + 1 or len(diff)
        hunks_start = max(diff.find("\n@@", start, end), start)
        added_count, removed_count = diff.count("\n+", hunks_start, end), diff.count("\n-", hunks_start, end)
        parts = [match[0] for match in _CHUNK_PATTERN.finditer(diff, start, end)]
        path = _parse_path(parts[0])
        for part_number, text in enumerate(parts, 1):
            yield DiffChunk(path, part_number, len(parts), added_count, removed_count, text)
        start = end


def _parse_path(file_diff: str) -> str:
    """Return the new path from the header of `file_diff`.

    A path can contain " b/", so the header is split at its midpoint. Its halves differ only for a rename.
    """
    if rename := re.search(r"\nrename to (.*)", file_diff):
        return rename[1].strip('"')
    both_paths = file_diff.partition("\n")[0].removeprefix(FILE_HEADER_PREFIX)
    return both_paths[len(both_paths) // 2 + 1 :].strip('"').removeprefix("b/")


class DiffHighlighter(QSyntaxHighlighter):
    """Colors the file headers, hunk headers, added lines and removed lines of a diff."""

    def __init__(self, document: QTextDocument) -> None:
        super().__init__(document)
        self._formats: dict[theme.Tone, QTextCharFormat] = {}
        for tone in ("muted", *_TONES_BY_PREFIX.values()):
            char_format = self._formats[tone] = QTextCharFormat()
            char_format.setForeground(theme.get_color(tone))
            if tone in ("success", "error"):
                char_format.setBackground(theme.get_tint(tone))

    def highlightBlock(self, text: str) -> None:
        continues_header = self.previousBlockState() == 1 and not text.startswith("@@")
        is_header = text.startswith(FILE_HEADER_PREFIX) or continues_header
        self.setCurrentBlockState(int(is_header))
        if tone := "muted" if is_header else _TONES_BY_PREFIX.get(text[:1]):
            self.setFormat(0, self.currentBlock().length(), self._formats[tone])
