"""Path patterns in .gitignore syntax."""

from functools import lru_cache

lazy from pathspec import GitIgnoreSpec

from lidloop.contract.errors import InvalidValueError


def match_path(patterns: list[str], path: str) -> bool:
    """Return whether the project-relative `path` matches. Raise `LidloopError` for an invalid pattern."""
    return patterns == ["**"] or (bool(patterns) and _compile_patterns(tuple(patterns)).match_file(path))


def validate_pattern(pattern: str) -> None:
    match_path([pattern], "")


@lru_cache(maxsize=1024)
def _compile_patterns(patterns: tuple[str, ...]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(map(_anchor_pattern, patterns), backend="simple")
    except Exception as error:  # pathspec raises the exceptions of `re` as well as its own.
        raise InvalidValueError(
            f"{', '.join(patterns)} is not a valid pattern: {error}.", "Use .gitignore syntax."
        ) from error


def _anchor_pattern(pattern: str) -> str:
    """Anchor "./src" and "." at the project directory. In git they would match nothing."""
    negation, body = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
    if body in (".", "./", "/"):
        return f"{negation}**"
    return negation + (body[1:] if body.startswith("./") else body)
