"""Reads requirements from Python's manifests and lock files, without running any of them."""

import ast
import configparser
import re
from collections.abc import Iterator
from typing import Any

import tomlkit
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from lidloop.workspace.dependencies.ecosystems.base import Files, get_list, get_table, parse_toml, select_keys

LOCK_NAMES = ("uv.lock", "poetry.lock")
SETUP_KEYWORDS = ("install_requires", "extras_require", "tests_require")
PROJECT_KEYS = ("name", "version", "requires-python")
UV_KEYS = (
    "conflicts", "default-groups", "constraint-dependencies", "override-dependencies", "dev-dependencies",
    "environments", "required-environments", "exclude-newer", "index", "prerelease", "resolution",
    "workspace",
)  # fmt: skip
POETRY_KEYS = ("name", "version", "source", "extras", "dependencies", "dev-dependencies", "group")
EXTERNAL_SOURCE_KEYS = frozenset({"git", "path", "file"})

type Requirements = dict[str, set[str]]
"""Requirement strings, by the `uv sync` option that selects them. That of the defaults is empty."""


def read_requirements(files: Files) -> Requirements:
    requirements: Requirements = {}
    for path, content in files.items():
        for option, text in _list_requirements(path, content):
            requirements.setdefault(option, set()).add(text.strip())
    return requirements


def read_build_requirements(files: Files) -> list[str]:
    return list(
        map(str, get_list(get_table(parse_toml(files.get("pyproject.toml")), "build-system"), "requires"))
    )


def read_locked_packages(files: Files) -> list[dict[str, Any]]:
    return [
        get_table(entry) for name in LOCK_NAMES for entry in get_list(parse_toml(files.get(name)), "package")
    ]


def read_pins(files: Files) -> set[str]:
    """Return "name==version" for each locked package that comes from a registry."""
    return {
        f"{package.get('name')}=={package.get('version')}"
        for package in read_locked_packages(files)
        if "registry" in (source := get_table(package, "source"))
        or source.get("type", "") == "legacy"
        or not source
    }


def get_package_name(requirement: str) -> str:
    match = re.match(r"[A-Za-z0-9][\w.-]*", requirement)
    return canonicalize_name(match[0]) if match else ""


def is_from_registry(requirement: str) -> bool:
    try:
        parsed = Requirement(requirement)
    except InvalidRequirement:
        return False
    return parsed.url is None and not parsed.name.endswith((".whl", ".gz", ".zip", ".txt"))


def sanitize_pyproject(content: bytes) -> bytes:
    """Keep the registry dependencies. The result has no build backend, dynamic metadata or plugin."""
    document = parse_toml(content)
    project, uv, poetry = (
        get_table(document, *keys) for keys in (["project"], ["tool", "uv"], ["tool", "poetry"])
    )
    sanitized = select_keys(document, ["dependency-groups"])
    tools = {"uv": select_keys(uv, (*UV_KEYS, "sources"))}
    if project:
        sanitized["project"] = {"version": "0"} | select_keys(
            project, (*PROJECT_KEYS, "dependencies", "optional-dependencies")
        )
    if poetry:
        tools["poetry"] = select_keys(poetry, POETRY_KEYS) | {"package-mode": False}
    return tomlkit.dumps(_remove_external_sources(sanitized | {"tool": tools})).encode()


def _remove_external_sources(value: Any) -> Any:
    def is_external(item: object) -> bool:
        if isinstance(item, dict):  # an index has a URL too, but also a name
            keys = {key for key, field in item.items() if isinstance(field, str)}
            return bool(keys & EXTERNAL_SOURCE_KEYS) or ("url" in keys and "name" not in keys)
        return isinstance(item, str) and bool(re.match(r"[\w.\[\], -]+@|[./]", item))

    if isinstance(value, list):
        return [_remove_external_sources(item) for item in value if not is_external(item)]
    if isinstance(value, dict):
        return {key: _remove_external_sources(item) for key, item in value.items() if not is_external(item)}
    return value


def _list_requirements(path: str, content: bytes) -> Iterator[tuple[str, str]]:
    text = content.decode(
        "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace"
    )
    if path.endswith("pyproject.toml"):
        yield from _list_pyproject_requirements(parse_toml(content), is_member="/" in path)
    elif path == "setup.py":
        yield from (("", requirement) for requirement in _list_setup_script_requirements(text))
    elif path not in LOCK_NAMES:
        lines = _read_setup_config(text) if path == "setup.cfg" else text.replace("\\\n", " ")
        for line in lines.splitlines():
            requirement = re.sub(r"(^|\s)(#|--hash).*", "", line).strip()
            if requirement and not requirement.startswith(("-", ".", "file:")):
                yield "", requirement


def _list_pyproject_requirements(document: dict[str, Any], *, is_member: bool) -> Iterator[tuple[str, str]]:
    project = get_table(document, "project")
    sections = [
        ("", get_list(project, "dependencies")),
        ("", get_list(get_table(document, "tool", "uv"), "dev-dependencies")),
    ]
    for option, table in (
        ("--extra", get_table(project, "optional-dependencies")),
        ("--group", get_table(document, "dependency-groups")),
    ):
        sections += [(f"{option}={name}", get_list(table, name)) for name in table]
    own_name = get_package_name(str(project.get("name", "")))
    for option, entries in sections:
        for entry in entries:
            if isinstance(entry, str) and get_package_name(entry) != own_name:
                yield "--all-packages" if is_member else option, entry


def _read_setup_config(text: str) -> str:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(text)
    except configparser.Error as error:
        raise ValueError(str(error)) from error
    extras = parser["options.extras_require"].values() if parser.has_section("options.extras_require") else []
    return "\n".join([parser.get("options", "install_requires", fallback=""), *extras])


def _list_setup_script_requirements(text: str) -> Iterator[str]:
    """Yield the strings in the lists that `setup` gets as requirements, directly or through a variable."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:
        return
    values = [node.value for node in nodes if isinstance(node, ast.keyword) and node.arg in SETUP_KEYWORDS]
    names = {node.id for value in values for node in ast.walk(value) if isinstance(node, ast.Name)}
    values += [
        node.value
        for node in nodes
        if isinstance(node, ast.Assign)
        and any(getattr(target, "id", None) in names for target in node.targets)
    ]
    for node in (node for value in values for node in ast.walk(value)):
        if isinstance(node, ast.List | ast.Tuple):
            yield from (
                item.value
                for item in node.elts
                if isinstance(item, ast.Constant) and isinstance(item.value, str)
            )
