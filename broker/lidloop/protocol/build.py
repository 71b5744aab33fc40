"""Identification of the installed code, so that a client can detect a broker that runs other code."""

import os
import sys
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from lidloop._version import __version__
from lidloop.host.paths import is_bundled


@cache
def get_build_id() -> str:
    """Return the version plus a checksum of the installed code, such as `0.1.0+1a2b3c4d`.

    The checksum covers the name and size of each module. Reading the contents would slow every command, and
    modification times differ between two installations of the same code.
    """
    if is_bundled():  # a bundle's executable contains all modules
        modules = [("bundle", Path(sys.executable).stat().st_size)]
    else:
        modules = sorted(_list_module_sizes(str(Path(__file__).parents[1])))
    return f"{__version__}+{zlib.crc32(repr(modules).encode()):08x}"


def _list_module_sizes(directory: str) -> Iterator[tuple[str, int]]:
    for entry in os.scandir(directory):
        if entry.name.startswith((".", "__pycache__")):
            continue
        if entry.name.endswith(".py"):
            yield entry.name, entry.stat().st_size
        elif entry.is_dir():
            yield from _list_module_sizes(entry.path)
