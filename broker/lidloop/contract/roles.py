"""Roles: a session's prompt, model and tools, either built in or from the user's and the project's files."""

import os
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field, structs

from lidloop.contract import values
from lidloop.contract.errors import (
    InvalidFileError,
    InvalidValueError,
    LimitExceededError,
    UnknownKeyError,
    locate_errors,
)
from lidloop.contract.files import MAX_FILE_BYTES, find_closest_match, normalize_key, read_json, read_text
from lidloop.contract.frontmatter import Fields, split_frontmatter
from lidloop.contract.rules import (
    TEAM_TOOLS,
    describe_ignored_rules,
    get_project_directories,
    parse_restriction_list,
    parse_rule_list,
    parse_valid_rules,
)
from lidloop.errors import ErrorCode, LidloopError
from lidloop_resources import RESOURCE_DIRECTORY

BUILT_IN_SOURCE = "built in"
MAX_DIRECTORY_ENTRIES = 2_000


class Role(Struct, frozen=True):
    """A parsed role definition. It is stored with each goal, so the `name` of a field must never change."""

    name: str = field(name="name")
    description: str = field(default="", name="description")
    prompt: str = field(default="", name="prompt")
    model: str | None = field(default=None, name="model")  # None inherits the model
    effort: str | None = field(default=None, name="effort")
    max_turns: int | None = field(default=None, name="max_turns")
    window: int | None = field(default=None, name="window")
    color: str | None = field(default=None, name="color")
    tools: list[str] | None = field(default=None, name="tools")  # unparsed rules; None allows every tool
    disallowed_tools: list[str] = field(default_factory=list, name="disallowed")
    source: str = field(default=BUILT_IN_SOURCE, name="source")
    ignored_entries: list[str] = field(default_factory=list, name="ignored")
    # Lower-priority definitions with the same name. Their tool restrictions also apply.
    shadowed_roles: list[Role] = field(default_factory=list, name="within")

    def allows_tool(self, tool: str) -> bool:
        """Return whether the role may call `tool` with some arguments. Team tools are always allowed."""
        if tool in TEAM_TOOLS:
            return True
        disallowed_rules = parse_valid_rules(self.disallowed_tools)
        if any(rule.matches_tool(tool) and not rule.specifier for rule in disallowed_rules):
            return False
        is_listed = self.tools is None or any(
            rule.matches_tool(tool) for rule in parse_valid_rules(self.tools)
        )
        return is_listed and all(role.allows_tool(tool) for role in self.shadowed_roles)


class InvalidRole(Struct, frozen=True):
    """A role definition that was rejected, with its file and the error message."""

    name: str = field(name="name")
    source: str = field(name="source")
    reason: str = field(name="reason")


type RoleEntry = Role | InvalidRole


class RoleRegistry(Struct, frozen=True):
    """The roles that are available to a goal, and the definitions that were rejected."""

    by_name: dict[str, Role] = field(name="found")
    invalid_roles: list[InvalidRole] = field(name="refused")

    def get_role(self, name: str) -> Role:
        """Return the role `name`, ignoring letter case. Raise `LidloopError` if it is unknown or invalid."""
        key = name.strip().lower()
        if role := next((role for role in self.by_name.values() if role.name.lower() == key), None):
            return role
        if invalid := next((entry for entry in self.invalid_roles if entry.name.lower() == key), None):
            raise InvalidFileError(f"The role {name} in {invalid.source} cannot be used.", invalid.reason)
        raise LidloopError(
            f'There is no role "{name}".',
            code=ErrorCode.NOT_FOUND,
            remedy=f"The roles are: {', '.join(self.by_name)}.",
        )


def load_roles(project_directory: Path, config_directory: Path) -> RoleRegistry:
    """Load the built-in roles and the role files. For each name, the first definition takes precedence.

    An invalid definition makes its name unavailable, because a fallback could have more permissions.
    """
    user_directories = [config_directory / "roles", Path.home() / ".claude/agents"]
    user_entries = _read_directories(user_directories, read_role_file)
    repository_root = get_project_directories(project_directory.resolve())[0]
    link_roots = [repository_root, *(Path(os.path.realpath(directory)) for directory in user_directories)]
    project_entries = _read_directories(
        [project_directory / ".lidloop/roles", project_directory / ".claude/agents"],
        partial(_read_project_role_file, link_roots),
    )
    roles = dict(_load_built_in_roles())
    for key in {**project_entries, **user_entries}:
        entries = [*project_entries.get(key, []), *user_entries.get(key, [])]
        definitions = [entry for entry in entries if isinstance(entry, Role)]
        if len(definitions) == len(entries):
            roles[key] = _merge_definitions(definitions, roles.get(key))
        else:
            roles.pop(key, None)
    all_entries = [entry for group in (*project_entries.values(), *user_entries.values()) for entry in group]
    return RoleRegistry(
        {role.name: role for role in roles.values()},
        [entry for entry in all_entries if isinstance(entry, InvalidRole)],
    )


def read_role_file(path: Path) -> list[RoleEntry]:
    """Return each role that the Markdown or JSON file defines, or an `InvalidRole` in its place."""
    try:
        definitions = (
            _read_json_roles(path) if path.suffix.lower() == ".json" else [_read_markdown_role(path)]
        )
    except LidloopError as error:
        return [InvalidRole(name, str(path), str(error)) for name in _guess_role_names(path)]
    return [_parse_role_entry(name, fields, str(path)) for name, fields in definitions]


def _merge_definitions(definitions: list[Role], built_in_role: Role | None) -> Role:
    """Combine the definitions of one name, which are in order of precedence."""
    role, *shadowed_roles = definitions
    if built_in_role:
        role = structs.replace(role, name=built_in_role.name, prompt=role.prompt or built_in_role.prompt)
    notes = [
        f"{shadowed.source}: it has the same name, so only its tool restrictions apply"
        for shadowed in shadowed_roles
    ]
    return structs.replace(role, shadowed_roles=shadowed_roles, ignored_entries=role.ignored_entries + notes)


def _read_project_role_file(link_roots: list[Path], path: Path) -> list[RoleEntry]:
    """Read a project's role file, unless it links to a file of another type or outside `link_roots`.

    The file is read outside the sandbox and sent to the model, so such a link could leak a secret.
    """
    real_path = Path(os.path.realpath(path))
    if real_path.suffix.lower() == path.suffix.lower() and any(map(real_path.is_relative_to, link_roots)):
        return read_role_file(path)
    reason = f"It links to {real_path}, which is not a role file of this project. Replace the link."
    return [InvalidRole(path.stem, str(path), reason)]


@cache
def _load_built_in_roles() -> dict[str, Role]:
    paths = sorted(RESOURCE_DIRECTORY.glob("roles/*.md"))
    return {path.stem: _parse_role(*_read_markdown_role(path), BUILT_IN_SOURCE) for path in paths}


def _read_directories(
    directories: list[Path], read_file: Callable[[Path], list[RoleEntry]]
) -> dict[str, list[RoleEntry]]:
    """Map each lowercase role name to its definitions in the first of `directories` that has any."""
    entries: dict[str, list[RoleEntry]] = {}
    for directory in directories:
        directory_entries: dict[str, list[RoleEntry]] = {}
        for path in _find_role_files(directory):
            for entry in read_file(path):
                directory_entries.setdefault(entry.name.lower(), []).append(entry)
        entries |= {key: group for key, group in directory_entries.items() if key not in entries}
    return entries


def _find_role_files(directory: Path) -> list[Path]:
    def handle_error(error: OSError) -> None:
        if isinstance(error, PermissionError):
            raise LidloopError(
                f"Cannot read the roles in {error.filename}: {error.strerror}.",
                code=ErrorCode.IO_ERROR,
                remedy="Check the directory's permissions.",
            )

    paths: list[Path] = []
    visited_directories = set()
    for parent, subdirectories, file_names in os.walk(directory, onerror=handle_error, followlinks=True):
        if (real_parent := os.path.realpath(parent)) in visited_directories:
            subdirectories.clear()
            continue
        visited_directories.add(real_parent)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        paths += [
            Path(parent, name) for name in sorted(file_names) if re.fullmatch(r"(?i)[^.].*\.(md|json)", name)
        ]
        if len(paths) + len(visited_directories) > MAX_DIRECTORY_ENTRIES:
            raise LimitExceededError(
                f"{directory} contains more than {MAX_DIRECTORY_ENTRIES:,} role files and directories.",
                "Move some of them elsewhere.",
            )
    return paths


def _read_markdown_role(path: Path) -> tuple[str, Fields]:
    """Return the default name and the fields of the role."""
    fields, body = split_frontmatter(read_text(path))
    return path.stem, [*fields, ("prompt", body)] if body else fields


def _read_json_roles(path: Path) -> list[tuple[str, Fields]]:
    """Return the default name and the fields of each role."""
    document = read_json(path)
    remedy = 'Write one role with a "name", or an object that maps names to roles that each have a "prompt".'
    if not document:
        raise InvalidFileError("The file is empty.", remedy)
    if all(isinstance(entry, dict) for entry in document.values()):
        for name, entry in document.items():
            if "prompt" not in map(normalize_key, entry):
                raise InvalidFileError(f'The entry "{name[:100]}" has no "prompt".', remedy)
        return [(name, list(entry.items())) for name, entry in document.items()]
    if "name" not in map(normalize_key, document):
        raise InvalidFileError('The role has no "name".', remedy)
    return [(path.stem, list(document.items()))]


def _guess_role_names(path: Path) -> list[str]:
    """Return the names of the roles that an unparsable file appears to define."""
    try:
        content = path.read_bytes() if path.is_file() and path.stat().st_size < 16 * MAX_FILE_BYTES else b""
    except OSError:
        content = b""
    # Dropping NUL and non-ASCII bytes leaves the ASCII text of any common encoding, including UTF-16.
    text = content.replace(b"\0", b"").decode("ascii", errors="ignore")
    names = re.findall(r"""(?im)(?:^|[{,"']) {0,8}name["']? ?[:=] {0,8}["']?([^"'\r\n,#]{1,100})""", text)[:1]
    if path.suffix.lower() == ".json":
        names += re.findall(r"""["']([^"'\n]{1,100})["']\s{0,8}:\s{0,8}\{""", text)
    return list(dict.fromkeys(name.strip() for name in names)) or [path.stem]


def _parse_allowed_tools(value: object) -> list[str] | None:
    if str(value).strip().lower() in ("all", "all tools"):
        return None
    if isinstance(value, str) and not value.strip():
        raise InvalidValueError(
            "A blank value could mean all tools or none.", "Write [] for none, or omit the key for all."
        )
    return parse_rule_list(value)


# For each key of a role file, the stored key of the `Role` field and the value parser.
_FIELDS_BY_FILE_KEY: dict[str, tuple[str, values.ValueParser]] = {
    "name": ("name", values.parse_text),
    "description": ("description", lambda value: " ".join(values.parse_text_list(value))),
    "prompt": ("prompt", values.parse_text),
    "tools": ("tools", _parse_allowed_tools),
    "allowedTools": ("tools", _parse_allowed_tools),
    "disallowedTools": ("disallowed", parse_restriction_list),
    "model": ("model", values.parse_model_name),
    "effort": ("effort", values.make_choice_parser("low", "medium", "high", "xhigh", "max")),
    "maxTurns": ("max_turns", values.make_integer_parser(1, 1_000_000)),
    "autoCompactWindow": ("window", values.parse_window),
    "color": ("color", values.parse_optional_text),
}


def _parse_role_entry(default_name: str, fields: Fields, source: str) -> RoleEntry:
    try:
        return _parse_role(default_name, fields, source)
    except LidloopError as error:
        names = (value for key, value in fields if normalize_key(key) == "name" and isinstance(value, str))
        return InvalidRole(next(names, "").strip() or default_name, source, str(error))


def _parse_role(default_name: str, fields: Fields, source: str) -> Role:
    canonical_keys = {normalize_key(key): key for key in _FIELDS_BY_FILE_KEY}
    parsed: dict[str, Any] = {}
    unknown_keys = []
    for raw_key, raw_value in fields:
        if (key := canonical_keys.get(normalize_key(raw_key))) is None:
            _reject_misspelled_key(raw_key)
            unknown_keys.append(raw_key)
        elif raw_value is not None:
            stored_key, parse_value = _FIELDS_BY_FILE_KEY[key]
            with locate_errors(field=raw_key):
                value = parse_value(raw_value)
            if parsed.setdefault(stored_key, value) != value:
                raise InvalidValueError(f"{raw_key} is given twice, with different values.", "Remove one.")
    name = parsed.get("name") or default_name
    if not re.fullmatch(r"[^\x00-\x1f]{1,100}", name):
        raise InvalidValueError(
            f"The name {name[:100]!r} is invalid.", "Use one line of 1 to 100 characters."
        )
    role = msgspec.convert({**parsed, "name": name, "source": source}, Role)
    ignored_rules = describe_ignored_rules([*(role.tools or []), *role.disallowed_tools])
    return structs.replace(role, ignored_entries=list(dict.fromkeys(unknown_keys + ignored_rules)))


def _reject_misspelled_key(key: str) -> None:
    """Raise if the unknown `key` looks like a restriction. Keys of other programs are common and ignored."""
    suggestion = find_closest_match(
        key, ("name", "tools", "allowedTools", "disallowedTools", "maxTurns"), 0.8
    )
    if re.fullmatch(r"(den|block|forbid|exclude|disable|restrict|ban)\w*tools?", normalize_key(key)):
        suggestion = "disallowedTools"
    elif re.match(r"(?i)(dis)?(allowed)?[-_ ]?tools\s*[:=]", key):
        suggestion = "a space after the colon"
    if suggestion:
        raise UnknownKeyError(f"Did you mean {suggestion}?", field=key)
