"""Rebuilds the Python extensions that a clean checkout leaves out because a result changes their sources."""

from collections.abc import Sequence
from pathlib import PurePosixPath
from shlex import quote

from lidloop.workspace.build_products import EXTENSION_NAME_PATTERN
from lidloop.workspace.git.repository import Change
from lidloop.workspace.git.working_tree import list_ancestors
from lidloop.workspace.layout import Layout

_EDITABLE_INSTALL = "python -m pip install --no-deps -e . || uv pip install --no-deps --reinstall -e ."
# By manifest, in order of precedence.
BUILD_COMMANDS = {
    "setup.py": f"python setup.py build_ext --inplace || {_EDITABLE_INSTALL}",
    "pyproject.toml": _EDITABLE_INSTALL,
}


def list_rebuild_commands(layout: Layout, changes: Sequence[Change]) -> list[str]:
    """Return a command for each package with a stale extension. Call this after the checkout."""
    if layout.contract.setup:  # `setup` is the user's own way to build
        return []
    products = layout.create_product_finder(changes).find_products(layout.goal_directory / "carried")
    extensions = (path for path in products if EXTENSION_NAME_PATTERN.fullmatch(PurePosixPath(path).name))
    return list(dict.fromkeys(filter(None, (_find_build_command(layout, path) for path in extensions))))


def _find_build_command(layout: Layout, extension: str) -> str | None:
    for directory in reversed(["", *list_ancestors(extension)]):
        for manifest, command in BUILD_COMMANDS.items():
            if extension.endswith(".so") and (layout.tree / directory / manifest).is_file():
                return f"cd {quote(str(layout.sandbox_repository_root / directory))} && {{ {command}; }}"
    return None
