"""Recognizes dependency changes that can replace an installed package, such as the test runner."""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from lidloop.goal.check_inputs.changes import FileChange

NODE_INSTALL_SCRIPTS = frozenset({"preinstall", "install", "postinstall", "prepare"})

# A specifier with a slash or a protocol is a path, a URL, a repository, a patch or another package.
_EXTERNAL_SPECIFIER = re.compile(r"^(?!workspace:|catalog:).*:|/|^\.|\.(?:tgz|tar|gz)$")
_NPM_LOCK_REDIRECT = re.compile(r'"link": *true|"resolved": *"(?!https?://)')
_LOCAL_PROTOCOL = re.compile(r"(?<![\w-])(?:file|link|portal):\S")
_ADDED_LINE_PATTERNS = {
    "go.mod": re.compile(r"=> *\S*/"),
    "package-lock.json": _NPM_LOCK_REDIRECT,
    "npm-shrinkwrap.json": _NPM_LOCK_REDIRECT,
    "pnpm-lock.yaml": _LOCAL_PROTOCOL,
    "yarn.lock": _LOCAL_PROTOCOL,
    "pnpm-workspace.yaml": re.compile(r"(?<![\w-])(?:file|link|npm|github):\S|\.patch\b|pnpmfile|: *.?\.+/"),
}


def has_dependency_redirect(file: FileChange) -> bool:
    """Return whether `file` makes a package manager install or run other code than a registry's package."""
    name = PurePosixPath(file.path).name
    if pattern := _ADDED_LINE_PATTERNS.get(name):
        return any(map(pattern.search, file.list_added_lines()))
    if name not in ("package.json", "Cargo.toml"):
        return False
    old, new = ((text or "").removeprefix("\ufeff") for text in (file.old, file.new))
    try:
        if name == "Cargo.toml":
            return _has_cargo_redirect(tomllib.loads(old), tomllib.loads(new))
        return _has_node_redirect(json.loads(old or "{}"), json.loads(new or "{}"))
    except ValueError, TypeError, AttributeError, RecursionError:
        return False  # `manifests.replace_check_keys` handles a manifest that cannot be parsed


def _has_node_redirect(old: dict[str, Any], new: dict[str, Any]) -> bool:
    # A new workspace package can run a script during installation, or provide the runner's executable.
    if not old and (new.get("bin") or not NODE_INSTALL_SCRIPTS.isdisjoint(new.get("scripts", {}))):
        return True
    return any(
        specifier != old.get(key, {}).get(package) and _EXTERNAL_SPECIFIER.search(str(specifier))
        for key in new
        if key.lower().endswith("dependencies") and isinstance(new[key], dict)
        for package, specifier in new[key].items()
    )


def _has_cargo_redirect(old: dict[str, Any], new: dict[str, Any]) -> bool:
    old_sources = dict(_list_cargo_sources(old))
    return any(
        any(source) and source != old_sources.get(name, source) for name, source in _list_cargo_sources(new)
    )


def _list_cargo_sources(manifest: dict[str, Any]) -> Iterator[tuple[tuple[str, str], list[object]]]:
    """Yield the table and name of each dependency, with the values that select its source."""
    for table in (manifest, manifest.get("workspace", {}), *manifest.get("target", {}).values()):
        for key in ("dependencies", "dev-dependencies", "build-dependencies"):
            for name, value in table.get(key, {}).items():
                options = value if isinstance(value, dict) else {}
                yield (key, name), [options.get(option) for option in ("path", "git", "package")]
