import pytest

from lidloop.utils.text import sanitize_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\x1b[2Jgone", r"\x1b[2Jgone"),
        ("rm -rf /\rls", r"rm -rf /\rls"),
        ("\x9b0m", r"\x9b0m"),
        ("a\u202eb", r"a\u202eb"),
        ("a\U000e0041", r"a\U000e0041"),
        ("\udc80", r"\udc80"),
        ("one\r\ntwo", "one\ntwo"),
    ],
)
def test_control_and_invisible_characters_are_escaped(text, expected):
    assert sanitize_text(text) == expected


def test_ordinary_text_in_any_script_is_unchanged():
    text = "naïve 日本語 \U0001f469\u200d\U0001f4bb\n\t<b>&"
    assert sanitize_text(text) == text


def test_single_line_mode_replaces_newlines_and_tabs():
    assert sanitize_text("a\nb\tc", multiline=False) == "a b c"


@pytest.mark.parametrize("text", ["x" * 11, "\x1b" * 4, "\r\n" * 11])
def test_truncated_text_is_marked_and_within_the_limit(text):
    sanitized = sanitize_text(text, 10)
    assert (len(sanitized), sanitized[-1]) == (10, "…")


def test_text_at_the_limit_is_not_truncated():
    assert sanitize_text("x" * 10, 10) == "x" * 10
