"""Makes a copy of a Python virtual environment work at another path."""

import re
from collections.abc import Iterable
from itertools import product
from pathlib import Path

# The files of a virtual environment that contain its own path or the project's.
PATH_DEPENDENT_FILES = (
    "bin/*",
    "pyvenv.cfg",
    *(f"lib/*/site-packages/{pattern}" for pattern in ("*.pth", "*.egg-link", "_*editable*.py")),
)


def relocate_environments(environments: Iterable[Path], old_roots: Iterable[Path], new_root: Path) -> None:
    """Replace `old_roots` with `new_root` in `environments`. A `*` in an old root matches any name."""
    patterns = (re.escape(bytes(root)).replace(rb"\*", rb"[^/]+") for root in old_roots)
    old_root = re.compile(rb"(?:%b)(?![\w.-])" % b"|".join(patterns))
    for environment, pattern in product(environments, PATH_DEPENDENT_FILES):
        for file in environment.glob(pattern):
            if file.resolve() == file and file.is_file() and b"\0" not in (content := file.read_bytes()):
                file.write_bytes(old_root.sub(lambda _: bytes(new_root), content))
