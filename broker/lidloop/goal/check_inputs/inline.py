"""Check inputs inside source files: Rust test items, documentation tests and suppression comments."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

type Spans = dict[tuple[str, int], slice]
"""Regions of a file, by the name of their item and the number of earlier items with that name."""

_RUST_TOKEN = re.compile(
    r"""(?P<attribute>\#\[\s*(?:cfg\(\s*(?:all\(\s*)?test\b|(?:\w+::)*(?:test|rstest|test_case)\b))"""
    r"""|//[^\n]*|/\*.*?\*/|\bb?r(?P<hashes>\#*)".*?"(?P=hashes)|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'|[][(){};]""",
    re.DOTALL,
)
_RUST_ITEM_NAME = re.compile(
    r"\b(?:mod|fn|struct|enum|trait|impl|use|const|static|type|macro_rules!) +[\w:]+"
)
_RUST_DOC_COMMENT = re.compile(r"(?:^[ \t]*//[/!].*\n)+", re.MULTILINE)
_PYTHON_DOCSTRING = re.compile(
    r"""^[ \t]*(?:async )?(?:def|class) (\w+)|("{3}|'{3})(?s:.*?)\2""", re.MULTILINE
)
_EXAMPLE = re.compile(r"```(?s:.*?)```|>>>.*(?:\n[ \t]*[^\s\"'].*)*")

# Each suppression is a comment or an attribute, so a file remains valid without it.
_SUPPRESSION = re.compile(
    r"[ \t]{0,2}(?:#\s*(?:(?:ruff|flake8): *)?(?:noqa|nosec|type: *ignore"
    r"|(?:pyright|ty|pyrefly|mypy): |pylint: *disable"
    r"|pragma: *no ?(?:cover|branch)|fmt: *(?:off|skip)|shellcheck disable|rubocop:disable).*"
    r"|//\s*(?:eslint-disable|@ts-(?:ignore|nocheck|expect-error)|(?:biome|prettier)-ignore|nolint|lint:ignore).*"
    r"|/\*\s*(?:eslint|@ts-|(?:istanbul|c8|v8) ignore|node:coverage).*?\*/"
    r"|#!?\[(?:allow|expect)\(.*\)\]|#\s*pragma (?:GCC|clang) diagnostic ignored.*|@SuppressWarnings\(.*\))",
    re.IGNORECASE,
)
_FILE_SUPPRESSION = re.compile(
    r"^#\s*(?:(?:ruff|flake8): *noqa|mypy: |type: *ignore|pylint: *disable)|@ts-nocheck"
    r"|^/\*\s*eslint-disable\s|^#!\[allow\(|ignore file",
    re.IGNORECASE | re.MULTILINE,
)


def replace_inline_tests(path: str, text: str, source: str) -> str:
    """Return the source file `text` with the inline tests of `source`."""
    if path.endswith(".py") and ">>>" in source:
        return _replace_examples(text, _find_docstrings(text), source, _find_docstrings(source))
    if not path.endswith(".rs"):
        return text
    text = _replace_examples(text, _find_doc_comments(text), source, _find_doc_comments(source))
    spans, source_spans = _index_spans(_find_rust_tests(text)), _index_spans(_find_rust_tests(source))
    replacements = [
        (span, source[source_spans[key]] if key in source_spans else "") for key, span in spans.items()
    ]
    missing_items = [f"\n{source[span]}\n" for key, span in source_spans.items() if key not in spans]
    return _replace_spans(text, replacements) + "".join(missing_items)


def remove_added_suppressions(text: str, original: str) -> str:
    """Return `text` without the suppression comments that it has in addition to those of `original`."""
    added = _count_suppressions(text) - _count_suppressions(original)
    if not added:
        return text
    original_lines = set(original.split("\n"))
    return "\n".join(
        line
        if line in original_lines
        else _SUPPRESSION.sub(lambda match: "" if " ".join(match[0].split()) in added else match[0], line)
        for line in text.split("\n")
    )


def adds_file_suppression(text: str, original: str) -> bool:
    """Return whether `text` turns off a linter or a type checker for the whole file, unlike `original`."""
    return len(_FILE_SUPPRESSION.findall(text)) > len(_FILE_SUPPRESSION.findall(original))


def _count_suppressions(text: str) -> Counter[str]:
    return Counter(" ".join(match.split()) for match in _SUPPRESSION.findall(text))


def _find_rust_tests(text: str) -> Iterator[tuple[str, slice]]:
    """Yield each outermost item that has a test attribute, with all of its attributes."""
    start, depth = None, 0
    for token in _RUST_TOKEN.finditer(text):
        if token["attribute"]:
            if start is None:
                start, depth = _find_first_attribute(text, token.start()), 0
            depth += token["attribute"].count("(") + 1
        elif start is not None and token[0] in "[](){};":
            depth += (token[0] in "[({") - (token[0] in "])}")
            if depth < 0:  # the attribute was on a field or an expression
                start = None
            elif depth == 0 and token[0] in "};":
                end = token.end() + text.startswith(";", token.end())
                name = _RUST_ITEM_NAME.search(text, start, end)
                yield name[0] if name else "", slice(start, end)
                start = None


def _find_first_attribute(text: str, offset: int) -> int:
    """Return the offset of the first of the consecutive attributes that end with the one at `offset`."""
    window_start = max(offset - 500, 0)
    match = re.search(r"(?:#\[[^\]\n]*\]\s*)+\Z", text[window_start:offset])
    return window_start + match.start() if match else offset


def _find_doc_comments(text: str) -> Iterator[tuple[str, slice]]:
    for match in _RUST_DOC_COMMENT.finditer(text):
        name = None if "//!" in match[0] else _RUST_ITEM_NAME.search(text, match.end(), match.end() + 500)
        yield name[0] if name else "", slice(*match.span())


def _find_docstrings(text: str) -> Iterator[tuple[str, slice]]:
    name = ""
    for match in _PYTHON_DOCSTRING.finditer(text):
        if match[1]:
            name = match[1]
        else:
            yield name, slice(*match.span())


def _replace_examples(
    text: str,
    comments: Iterable[tuple[str, slice]],
    source: str,
    source_comments: Iterable[tuple[str, slice]],
) -> str:
    """Replace each of `comments` that lacks an example of the corresponding comment in `source`."""
    spans = _index_spans(comments)
    replacements = [
        (spans[key], source[span])
        for key, span in _index_spans(source_comments).items()
        if key in spans and set(_EXAMPLE.findall(source[span])) - set(_EXAMPLE.findall(text[spans[key]]))
    ]
    return _replace_spans(text, replacements)


def _index_spans(named_spans: Iterable[tuple[str, slice]]) -> Spans:
    counts = Counter[str]()
    spans = {}
    for name, span in named_spans:
        spans[name, counts[name]] = span
        counts[name] += 1
    return spans


def _replace_spans(text: str, replacements: list[tuple[slice, str]]) -> str:
    parts, offset = [], 0
    for span, replacement in sorted(replacements, key=lambda entry: entry[0].start):
        parts += [text[offset : span.start], replacement]
        offset = span.stop
    return "".join([*parts, text[offset:]])
