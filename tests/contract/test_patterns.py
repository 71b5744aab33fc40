import pytest

from lidloop.contract.patterns import match_path
from lidloop.errors import ErrorCode
from tests.support.errors import raises_error


@pytest.mark.parametrize(
    ("patterns", "matching_path", "other_path"),
    [
        (["tests/"], "app/tests/a.py", "tests.py"),
        (["./src"], "src/a.py", "app/src/a.py"),
        (["src/**", "!./src/keep.py"], "src/a/b.py", "src/keep.py"),
        (["*.md"], "docs/.hé llo.md", "a.mdx"),
        ([".", "!*.lock"], ".hidden", "uv.lock"),
    ],
)
def test_patterns_follow_gitignore(patterns, matching_path, other_path):
    assert match_path(patterns, matching_path)
    assert not match_path(patterns, other_path)


def test_empty_pattern_list_matches_nothing():
    assert not match_path([], "a")


def test_invalid_pattern_is_rejected():
    with raises_error(ErrorCode.INVALID_VALUE, "not a valid pattern"):
        match_path(["a\\"], "a")
