"""Permission rules in Claude Code's syntax: `Tool` or `Tool(specifier)`."""

import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from msgspec import structs

from lidloop.contract import values
from lidloop.contract.errors import InvalidValueError, locate_errors
from lidloop.contract.files import find_closest_match, read_json
from lidloop.contract.patterns import match_path, validate_pattern
from lidloop.contract.types import Contract
from lidloop.errors import LidloopError

READ_TOOLS = ("Read", "Glob", "Grep")
WRITE_TOOLS = ("Write", "Edit")
WORK_TOOLS = (*READ_TOOLS, *WRITE_TOOLS, "Bash", "TaskStop", "Agent")
TEAM_TOOLS = (
    "SendMessage", "ListAgents", "Wait", "Note", "History",
    "Plan", "Delegate", "Assign", "Verify", "Resolve", "Checkpoint", "Finish", "Report",
)  # fmt: skip

_CANONICAL_TOOL_NAMES = {name.lower(): name for name in (*WORK_TOOLS, *TEAM_TOOLS)} | {
    "task": "Agent",
    "multiedit": "Edit",
    "killshell": "TaskStop",
    "killbash": "TaskStop",
}
_SIMILAR_FOREIGN_TOOLS = ("TaskList", "TaskOutput")  # Claude Code's tools, not misspellings of TaskStop
_SHELL_KEYWORDS = ("for", "do", "done", "if", "then", "elif", "else", "fi", "while", "until", "case", "esac")


class Rule(NamedTuple):
    """A parsed rule. `tool` is a built-in tool's name or a pattern such as "mcp__github__*"."""

    tool: str
    specifier: str | None = None

    def __str__(self) -> str:
        return f"{self.tool}({self.specifier})" if self.specifier else self.tool

    def matches_tool(self, tool: str) -> bool:
        if self.tool.startswith("mcp__") and tool.startswith(f"{self.tool}__"):
            return True
        return _match_wildcard(self.tool, tool)

    def matches_command(self, command: str) -> bool:
        pattern = self.specifier or "*"
        if pattern.endswith((":*", " *")):
            return _match_wildcard(pattern[:-2], command) or _match_wildcard(f"{pattern[:-2]} *", command)
        return _match_wildcard(pattern, command)

    def matches_path(self, path: str, project_directory: str) -> bool:
        """Match `path`, which is relative to `project_directory`, or absolute if it is outside."""
        pattern = self.specifier
        if pattern is None:
            return True
        if absolute_patterns := self.get_absolute_patterns(project_directory):
            return match_path(absolute_patterns, os.path.normpath(Path(project_directory, path)))
        is_unanchored = pattern.startswith("**/") or "/" not in pattern.rstrip("/")
        return (is_unanchored or not path.startswith("/")) and match_path([pattern], path)

    def get_absolute_patterns(self, project_directory: str) -> list[str]:
        """Return the specifier as patterns anchored at "/", or [] if it is relative to the project."""
        pattern = self.specifier or ""
        if pattern.startswith("~/"):
            return [_escape_path(home) + pattern[1:] for home in {Path.home(), Path.home().resolve()}]
        if pattern.startswith("../"):
            return [os.path.normpath(f"{_escape_path(Path(project_directory))}/{pattern}")]
        # The syntax requires "//" for an absolute path, but one that starts with the project is unambiguous.
        if pattern.startswith(f"{project_directory}/"):
            return [_escape_path(Path(project_directory)) + pattern.removeprefix(project_directory)]
        return [pattern[1:]] if pattern.startswith("//") else []

    def matches_agent(self, role: str) -> bool:
        patterns = (self.specifier or "*").split(",")
        return any(_match_wildcard(pattern.strip().lower(), role.lower()) for pattern in patterns)


class InvalidRule(NamedTuple):
    """A rule that cannot be applied. `is_mistake` is set if it was evidently meant for a built-in tool."""

    reason: str
    is_mistake: bool = False


@lru_cache(maxsize=4096)
def parse_rule(text: str) -> Rule | InvalidRule:
    match = re.fullmatch(r"([\w.*-]+) *(?:\((.*)\))?", text, re.DOTALL)
    if not match:
        starts_with_tool_name = re.split(r"\W", text)[0].lower() in _CANONICAL_TOOL_NAMES
        return InvalidRule("it is not of the form Tool or Tool(specifier)", starts_with_tool_name)
    # A pasted rule can contain full-width letters or no-break spaces, with which it would never match.
    name, specifier = normalize("NFKC", match[1]), (match[2] or "*").replace("\u00a0", " ").strip()
    tool = _CANONICAL_TOOL_NAMES.get(name.lower(), name)
    if tool not in _CANONICAL_TOOL_NAMES.values() and tool != "*" and not tool.startswith("mcp__"):
        suggestion = None if name in _SIMILAR_FOREIGN_TOOLS else find_closest_match(name, WORK_TOOLS, 0.75)
        hint = f" (did you mean {suggestion}?)" if suggestion else ""
        return InvalidRule(f"there is no tool {name}{hint}", is_mistake=bool(suggestion))
    if match[2] is not None and not match[2].strip():
        return InvalidRule("its specifier is empty", is_mistake=True)
    if specifier == "*":
        return Rule(tool)
    return _check_specifier(tool, specifier) or Rule(tool, specifier)


def parse_valid_rules(texts: Iterable[str]) -> list[Rule]:
    """Parse `texts`, skipping invalid rules."""
    return [rule for rule in map(parse_rule, texts) if isinstance(rule, Rule)]


def describe_ignored_rules(texts: Iterable[str]) -> list[str]:
    """Return "rule: reason" for each invalid rule in `texts`."""
    return [f"{text}: {rule.reason}" for text in texts if isinstance(rule := parse_rule(text), InvalidRule)]


def parse_rule_list(value: object) -> list[str]:
    """Parse a list of rules, or one string of rules that are separated by commas or spaces."""
    return [rule for entry in values.parse_text_list(value) for rule in _split_rules(entry)]


def parse_restriction_list(value: object) -> list[str]:
    """Parse like `parse_rule_list`, but reject a mistyped rule, because ignoring it would allow an action."""
    texts = parse_rule_list(value)
    for text in texts:
        if isinstance(rule := parse_rule(text), InvalidRule) and rule.is_mistake:
            raise InvalidValueError(f'"{text}" cannot be applied: {rule.reason}.', "Fix or remove it.")
    return texts


def add_user_rules(contract: Contract) -> tuple[Contract, list[str]]:
    """Add the `deny` and `ask` rules of Claude Code's settings files, but never their `allow` rules.

    Return the new contract and a description of each rule that is ignored.
    """
    permissions = contract.permissions
    restrictions = {"ask": list(permissions.ask), "deny": list(permissions.deny)}
    ignored_rules = describe_ignored_rules([*permissions.allow, *permissions.ask, *permissions.deny])
    project_directory = Path(contract.project_directory)
    settings_files = [Path.home() / ".claude/settings.json"]
    for directory in get_project_directories(project_directory):
        settings_files += [directory / ".claude/settings.json", directory / ".claude/settings.local.json"]
    for path in filter(os.path.exists, dict.fromkeys(settings_files)):
        base_directory = path.parent.parent
        for key, texts in _read_settings_rules(path).items():
            ignored_rules += [f"{description} ({path})" for description in describe_ignored_rules(texts)]
            valid_texts = [text for text in texts if isinstance(parse_rule(text), Rule)]
            if base_directory not in (project_directory, Path.home()):
                valid_texts = [_anchor_rule(text, base_directory) for text in valid_texts]
            restrictions[key] += valid_texts
    ask, deny = (list(dict.fromkeys(restrictions[key])) for key in ("ask", "deny"))
    permissions = structs.replace(permissions, ask=ask, deny=deny)
    return structs.replace(contract, permissions=permissions), ignored_rules


def get_denied_read_patterns(contract: Contract) -> tuple[list[str], list[str]]:
    """Return the paths that Read rules deny, as project-relative and as absolute .gitignore patterns."""
    relative_patterns: list[str] = []
    absolute_patterns: list[str] = []
    project_prefix = _escape_path(Path(contract.project_directory))
    for rule in parse_valid_rules(contract.permissions.deny):
        if rule.tool not in READ_TOOLS or not rule.specifier:
            continue
        if patterns := rule.get_absolute_patterns(contract.project_directory):
            absolute_patterns += patterns
            relative_patterns += [
                pattern.removeprefix(project_prefix)
                for pattern in patterns
                if pattern.startswith(f"{project_prefix}/")
            ]
        else:
            relative_patterns.append(re.sub(r"^\./", "/", rule.specifier))
    return relative_patterns, absolute_patterns


def get_project_directories(project_directory: Path) -> list[Path]:
    """Return the directories from the repository root down to `project_directory`, inclusive."""
    ancestors = [parent for parent in project_directory.parents if not Path.home().is_relative_to(parent)]
    directories = [project_directory, *ancestors]
    root_index = next((index for index, path in enumerate(directories) if os.path.lexists(path / ".git")), 0)
    return directories[root_index::-1]


def _read_settings_rules(path: Path) -> dict[str, list[str]]:
    """Read the `ask` and `deny` rules. An invalid file raises, because skipping it would drop its rules."""
    table = read_json(path).get("permissions") or {}
    with locate_errors(field="permissions", source=path):
        if not isinstance(table, dict):
            raise InvalidValueError(
                f"{str(table)[:80]} is not a JSON object.", 'Write it like {"deny": ["Bash(git push:*)"]}.'
            )
        return {key: parse_rule_list(table.get(key) or []) for key in ("ask", "deny")}


def _anchor_rule(text: str, base_directory: Path) -> str:
    """Make the path of a rule absolute. The rule comes from `base_directory`, an ancestor of the project."""
    [rule] = parse_valid_rules([text])
    pattern = rule.specifier or ""
    is_path_rule = rule.tool in (*READ_TOOLS, *WRITE_TOOLS)
    if not is_path_rule or "/" not in pattern[:-1] or pattern.startswith(("//", "~/")):
        return text
    return f"{rule.tool}(/{_escape_path(base_directory)}/{pattern.removeprefix('./').lstrip('/')})"


def _check_specifier(tool: str, specifier: str) -> InvalidRule | None:
    if tool in (*READ_TOOLS, *WRITE_TOOLS):
        if specifier.startswith("!"):
            return InvalidRule("negated patterns are not supported")
        try:
            validate_pattern(specifier)
        except LidloopError:
            return InvalidRule("its path is not a valid .gitignore pattern", is_mistake=True)
    elif tool == "Bash":
        if re.split(r"[ :]", specifier)[0] in _SHELL_KEYWORDS:
            return InvalidRule("it begins with a shell keyword, not a command")
    elif tool != "Agent":
        return InvalidRule(f"{tool} takes no specifier", is_mistake=True)
    return None


def _split_rules(text: str) -> list[str]:
    """Split `text` at commas and spaces outside parentheses. With unbalanced parentheses it is one rule."""
    rules, start, depth = [], 0, 0
    for match in re.finditer(r"[()]|[,;\s]+", text):
        if match[0] in "()":
            depth += 1 if match[0] == "(" else -1
        elif depth == 0 and not text.startswith("(", match.end()):
            rules.append(text[start : match.start()])
            start = match.end()
    return [text] if depth else [rule for rule in [*rules, text[start:]] if rule]


def _match_wildcard(pattern: str, text: str) -> bool:
    """Match `text` against `pattern`, in which `*` is the only special character."""
    return fnmatchcase(text, re.sub(r"[\[?]", r"[\g<0>]", pattern))


def _escape_path(path: Path) -> str:
    """Escape the characters of `path` that are special in a .gitignore pattern."""
    return re.sub(r"[\[\]*?\\]", r"\\\g<0>", str(path))
