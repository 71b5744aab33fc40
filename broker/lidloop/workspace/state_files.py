"""Small JSON files that are replaced atomically."""

from pathlib import Path

import msgspec

from lidloop.utils.files import write_file_atomically


def save_state(path: Path, value: object) -> None:
    write_file_atomically(path, msgspec.json.encode(value))


def load_state[T](path: Path, value_type: type[T]) -> T | None:
    """Return the decoded content of `path`, or None if the file does not exist."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=value_type)
    except FileNotFoundError:
        return None
