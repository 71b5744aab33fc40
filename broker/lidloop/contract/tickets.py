"""Tickets: Markdown or plain text that becomes the outcome of a goal."""

import os
import re
from pathlib import Path

from lidloop.contract.errors import InvalidFileError, locate_errors
from lidloop.contract.files import find_closest_match, normalize_key, read_text
from lidloop.contract.frontmatter import split_frontmatter
from lidloop.contract.values import parse_text
from lidloop.errors import ErrorCode, LidloopError

TICKET_SUFFIXES = (".md", ".markdown", ".mdown", ".mkd", ".mdx", ".txt", ".text", ".rst")
GOAL_FILE_SUFFIX = ".toml"
ISSUE_URL_PATTERN = re.compile(r"(https?://[^/\s]+/[\w.-]+/[\w.-]+/issues/[0-9]+)/?(?:[?#]\S*)?")

_HEADER = re.compile(r"-{3,}[^\S\n]*\n(?=\s*[\w\"'#][^\n]*[:\n])(?P<fields>.*?)^-{3,}[^\S\n]*$", re.S | re.M)
_COLOR_CODE = re.compile(r"\x1b\[[0-9;]*m")  # in text that was piped or copied from a terminal
_LEADING_COMMENTS = re.compile(r"(?:<!--.*?-->\s*)*", re.DOTALL)
_ATX_HEADING = re.compile(r"#{1,6}[^\S\n]+(?P<title>[^\n]*)")
_SETEXT_HEADING = re.compile(r"(?P<title>[^\n]+)\n(?:=+|-{2,})[^\S\n]*$", re.MULTILINE)


def read_ticket(path: Path) -> str:
    """Return the outcome that the ticket at `path` states."""
    text = read_text(path)
    with locate_errors(source=path):
        return parse_ticket(text)


def parse_ticket(text: str) -> str:
    """Return `text` with its title first. Comments and a header above the title move to the end."""
    text = re.sub(r"\r\n?", "\n", parse_text(_COLOR_CODE.sub("", text.removeprefix("\ufeff"))))
    title, header = "", ""
    if match := _HEADER.match(text):
        title, header, text = (
            _find_header_title(match[0]),
            match["fields"].strip(),
            text[match.end() :].strip(),
        )
    comments = _LEADING_COMMENTS.match(text)
    assert comments
    text = text[comments.end() :]
    if heading := _ATX_HEADING.match(text) or _SETEXT_HEADING.match(text):
        heading_title = re.sub(r" #+$", "", " ".join(heading["title"].split()))
        if not title or title == heading_title:
            title, text = heading_title, text[heading.end() :].lstrip("\n")
    if not (title or text):
        raise InvalidFileError("The ticket has no text.", "Write what must be true when the goal is done.")
    return "\n\n".join(filter(None, (title, text, comments[0].strip(), header)))


def is_file_argument(argument: str) -> bool:
    """Return whether `argument` of `run` names a file, and raise if it looks like one that is missing.

    An outcome may end in a file's name too: "Tidy pyproject.toml".
    """
    if "\n" in argument or "\0" in argument or not argument.strip():
        return False
    first_word, *other_words = argument.split()
    has_suffix = argument.lower().endswith((*TICKET_SUFFIXES, GOAL_FILE_SUFFIX))
    path = Path(os.path.expanduser(argument))  # noqa: PTH111 (an unknown ~name stays literal)
    if os.path.lexists(path) and (has_suffix or not other_words):
        return True
    if other_words:
        is_path = has_suffix and "/" in first_word and not Path(first_word).suffix
    else:
        is_path = bool(re.search(r"[/\\]|\.[A-Za-z]\w{0,9}$", argument))
    similar_name = _find_similar_name(path, cutoff=0.6 if is_path else 0.9) if is_path or has_suffix else None
    # "Fix README.md" is an outcome, however similar it is to the name of the file that it mentions.
    if is_path or (similar_name and " " in similar_name):
        suggestion = f"Did you mean {path.parent / similar_name}? " if similar_name else ""
        raise LidloopError(
            f"The file {argument[:300]} does not exist.",
            code=ErrorCode.NOT_FOUND,
            remedy=f"{suggestion}If this is the outcome and not a path, write it as a sentence.",
        )
    return False


def _find_header_title(header: str) -> str:
    try:
        fields, _ = split_frontmatter(header)
    except LidloopError:  # the header stays in the outcome, so nothing is lost
        return ""
    titles = (value for key, value in fields if normalize_key(key) == "title" and isinstance(value, str))
    return " ".join(next(titles, "").split())


def _find_similar_name(path: Path, cutoff: float) -> str | None:
    try:
        return find_closest_match(path.name, os.listdir(path.parent), cutoff)  # noqa: PTH208
    except OSError:
        return None
