"""Errors for invalid user input, and a way to add the input's location to them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lidloop.errors import ErrorCode, LidloopError


class InvalidValueError(LidloopError):
    """A value in a goal file, configuration file or role file is invalid."""

    def __init__(self, message: str, remedy: str, *, field: str = "") -> None:
        super().__init__(message, code=ErrorCode.INVALID_VALUE, remedy=remedy, field=field)


class InvalidFileError(LidloopError):
    """A file's encoding, syntax or structure is invalid."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message, code=ErrorCode.INVALID_FILE, remedy=remedy)


class UnknownKeyError(LidloopError):
    """A table or role header has a key that is not in its schema."""

    def __init__(self, remedy: str, *, field: str) -> None:
        super().__init__("The key is unknown.", code=ErrorCode.UNKNOWN_KEY, remedy=remedy, field=field)


class LimitExceededError(LidloopError):
    """A file, string or list is larger than its limit."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message, code=ErrorCode.LIMIT_EXCEEDED, remedy=remedy)


@contextmanager
def locate_errors(*, field: str = "", source: Path | None = None) -> Iterator[None]:
    """Add a location to any `LidloopError`: the file `source`, and `field` before the error's own field."""
    try:
        yield
    except LidloopError as error:
        dotted_key = ".".join(filter(None, (field, error.field)))
        raise error.with_location(field=dotted_key, source=str(source) if source else None) from error
