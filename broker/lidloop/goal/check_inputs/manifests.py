"""Separates the keys of a manifest that configure checks from those that describe the package."""

import json
import re
from collections.abc import Callable, MutableMapping
from pathlib import PurePosixPath
from typing import Any

lazy import tomlkit

type Table = MutableMapping[str, Any]

# Every other table under `tool` in pyproject.toml is assumed to configure a check.
PACKAGING_TOOLS = frozenset({
    "poetry", "uv", "setuptools", "setuptools_scm", "flit", "hatch", "pdm", "maturin", "scikit-build", "pixi",
})  # fmt: skip
CHECK_KEYS = {
    "pyproject.toml": (
        "tool.hatch.envs", "tool.pdm.scripts", "tool.pixi.tasks", "tool.poetry.plugins.pytest11",
        "project.entry-points.pytest11", "tool.uv.sources", "tool.uv.override-dependencies",
    ),
    "package.json": (
        "scripts", "config", "wireit", "jest", "mocha", "ava", "tap", "vitest", "c8", "nyc", "tsd", "xo",
        "standard", "eslintConfig", "eslintIgnore", "prettier", "stylelint", "babel", "workspaces",
        "overrides", "resolutions", "pnpm",
    ),
    "composer.json": ("scripts",),
    "Cargo.toml": (
        "test", "lints", "profile", "lib.test", "lib.doctest", "lib.harness", "package.autotests",
        "workspace.default-members", "workspace.exclude", "workspace.lints", "patch", "replace",
    ),
}  # fmt: skip
MANIFEST_NAMES = frozenset({*CHECK_KEYS, "setup.cfg"})

_INI_SECTION = re.compile(r"^(?=\[)", re.MULTILINE)
_PACKAGING_SECTION = re.compile(r"\[(?:metadata|options|bdist|sdist|egg_info)")


def replace_check_keys(path: str, text: str, source: str) -> str:
    """Return the manifest `text` with the check-related keys of `source`.

    If either cannot be parsed, the whole manifest counts as check-related.
    """
    name = PurePosixPath(path).name
    if name == "setup.cfg":
        return _replace_ini_sections(text, source)
    parse: Callable[[str], Table] = json.loads if name.endswith(".json") else tomlkit.parse
    try:
        table, source_table = (
            parse(value.removeprefix("\ufeff") or _get_empty(name)) for value in (text, source)
        )
        tools = {*table.get("tool", {}), *source_table.get("tool", {})} - PACKAGING_TOOLS
        keys = [*(key.split(".") for key in CHECK_KEYS[name]), *(["tool", tool] for tool in sorted(tools))]
        if not sum(_copy_key(source_table, table, key) for key in keys):
            return text
        if table == source_table:
            return source
        if name.endswith(".toml"):
            return tomlkit.dumps(table)
    except ValueError, TypeError, AttributeError, RecursionError, tomlkit.exceptions.TOMLKitError:
        return source
    indent = re.search(r"^[ \t]+", text, re.MULTILINE)
    return json.dumps(table, indent=indent[0] if indent else None, ensure_ascii=False) + "\n"


def _get_empty(name: str) -> str:
    return "{}" if name.endswith(".json") else ""


def _copy_key(source: Table, target: Table, key: list[str]) -> bool:
    """Make the nested `key` of `target` equal to that of `source`. Return whether they differed."""
    value = _get_value(source, key)
    if value == _get_value(target, key):
        return False
    for name in key[:-1]:
        if name not in target:
            target[name] = {}
        target = target[name]
    if value is None:
        del target[key[-1]]
    else:
        target[key[-1]] = value
    return True


def _get_value(table: Any, key: list[str]) -> Any:
    for name in key:
        table = None if table is None else table.get(name)
    return table


def _replace_ini_sections(text: str, source: str) -> str:
    sections, source_sections = _INI_SECTION.split(text), _INI_SECTION.split(source)
    check_sections, source_check_sections = (
        [section.strip() for section in group[1:] if not _PACKAGING_SECTION.match(section)]
        for group in (sections, source_sections)
    )
    if check_sections == source_check_sections:
        return text
    packaging_sections = [section.strip() for section in sections if _PACKAGING_SECTION.match(section)]
    return "\n\n".join([*packaging_sections, *source_check_sections]) + "\n"
