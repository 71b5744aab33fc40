"""Checks each action of a session against its roles, its task and the contract's permission rules."""

from collections.abc import Callable, Iterator

from lidloop.contract.patterns import match_path
from lidloop.contract.roles import Role
from lidloop.contract.rules import READ_TOOLS, WRITE_TOOLS, Rule, parse_valid_rules
from lidloop.contract.shell_parser import MAX_COMMAND_LENGTH, ParsedCommandLine, parse_command_line
from lidloop.contract.types import Action, Contract, PermissionCheck
from lidloop.tools.base import ToolError
from lidloop.utils.text import truncate_middle
from lidloop_resources import render_prompt

# An `ask` rule for these tools is approved for each command or path, so the user sees the exact action.
_TOOLS_APPROVED_PER_CALL = ("Bash", "Read", *WRITE_TOOLS)


class Guard:
    """The permission checks of one session. Each `check_*` method raises `ToolError` to refuse an action.

    `deny` takes precedence over `ask`, and `ask` over `allow`. No grant overrides a role or a `deny` rule.
    Paths are relative to the project directory, or absolute if outside it. `real_path` is `path` with
    symlinks resolved.
    """

    def __init__(
        self,
        contract: Contract,
        roles: list[Role],
        task_paths: list[str] | None,
        check_permission: PermissionCheck,
    ) -> None:
        self.project_directory = contract.project_directory
        self._permissions = contract.permissions
        self._roles = list(_flatten_roles(roles))
        self._task_paths = task_paths
        self._check_permission = check_permission
        self._allow_rules = parse_valid_rules(contract.permissions.allow)
        self._ask_rules = parse_valid_rules(contract.permissions.ask)
        self._deny_rules = parse_valid_rules(contract.permissions.deny)
        # In a role, a bare `Edit` removes only that tool, but `Edit(docs/**)` also applies to Write.
        for role in self._roles:
            self._deny_rules += [rule for rule in parse_valid_rules(role.disallowed_tools) if rule.specifier]
        self._role_allowlists = [
            parse_valid_rules(role.tools) for role in self._roles if role.tools is not None
        ]

    @property
    def is_sandboxed(self) -> bool:
        return self._permissions.sandbox

    def is_tool_available(self, tool: str) -> bool:
        is_denied = any(rule.matches_tool(tool) and not rule.specifier for rule in self._deny_rules)
        return not is_denied and all(role.allows_tool(tool) for role in self._roles)

    def check_tool(self, tool: str) -> None:
        if not self.is_tool_available(tool):
            raise ToolError(render_prompt("tools.tool_unavailable", tool=tool))
        ask_rules = (rule for rule in self._ask_rules if rule.matches_tool(tool) and not rule.specifier)
        if tool not in _TOOLS_APPROVED_PER_CALL and (rule := next(ask_rules, None)):
            self._require_grant(Action("tool", tool), _format_ask_reason(rule))

    def check_agent(self, role: str) -> None:
        def matches(rule: Rule) -> bool:
            return rule.matches_agent(role)

        _check_deny_rules(_select_rules(self._deny_rules, "Agent"), matches)
        for allowlist in self._get_role_restrictions("Agent"):
            if not any(map(matches, allowlist)):
                raise _create_role_error(allowlist)
        ask_rules = (rule for rule in _select_rules(self._ask_rules, "Agent") if rule.specifier)
        if rule := next(filter(matches, ask_rules), None):
            self._require_grant(Action("tool", f"Agent({role})"), _format_ask_reason(rule))

    def check_command(self, command: str) -> None:
        deny_rules, ask_rules = (
            _select_rules(self._deny_rules, "Bash"),
            _select_rules(self._ask_rules, "Bash"),
        )
        allow_rules = [] if self.is_sandboxed else _select_rules(self._allow_rules, "Bash")
        restrictions = self._get_role_restrictions("Bash")
        if len(command) > MAX_COMMAND_LENGTH:
            raise ToolError(render_prompt("tools.command_too_long", max_length=MAX_COMMAND_LENGTH))
        has_rules = deny_rules or ask_rules or allow_rules or restrictions
        parsed = parse_command_line(command) if has_rules else ParsedCommandLine()

        def matches(rule: Rule) -> bool:
            return any(map(rule.matches_command, parsed.match_candidates))

        _check_deny_rules(deny_rules, matches)
        for allowlist in restrictions:
            if not _is_command_allowed(allowlist, command, parsed):
                raise _create_role_error(allowlist)
        if rule := next(filter(matches, ask_rules), None):
            self._require_grant(Action("command", command), _format_ask_reason(rule))
        elif not self.is_sandboxed and not _is_command_allowed(allow_rules, command, parsed):
            self._require_grant(Action("command", command), render_prompt("tools.reason_no_sandbox"))

    def check_read(self, path: str, real_path: str | None = None, *, needs_grant: bool = False) -> None:
        """Check a read. `needs_grant` means that `path` is outside the project and `permissions.read`."""
        paths = {path, real_path or path}
        self._check_path_rules(paths, READ_TOOLS)
        reason = self._get_ask_reason(paths, ("Read",))
        if not reason and needs_grant:
            reason = render_prompt("tools.reason_unreadable")
        if reason:
            self._require_grant(Action("read", real_path or path), reason)

    def check_search(self, path: str, real_path: str, *, needs_grant: bool = False) -> None:
        """Check the root of a search. The caller checks each file in the results with `can_read`."""
        rules = _select_path_rules(self._deny_rules, READ_TOOLS)
        _check_deny_rules(rules, self._create_path_matcher({path, real_path}))
        if needs_grant:
            self._require_grant(Action("read", real_path), render_prompt("tools.reason_unreadable"))

    def check_write(self, path: str, real_path: str | None = None) -> None:
        paths = {path, real_path or path}
        self._check_path_rules(paths, WRITE_TOOLS)
        if reason := self._get_write_grant_reason(paths):
            self._require_grant(Action("write", real_path or path), reason)

    def can_read(self, path: str) -> bool:
        """Return whether `path` is readable without a grant. This records no permission request."""
        return self._is_path_permitted(path, READ_TOOLS) and not self._get_ask_reason({path}, ("Read",))

    def can_write(self, path: str) -> bool:
        """Return whether `path` is writable without a grant. This records no permission request."""
        return self._is_path_permitted(path, WRITE_TOOLS) and not self._get_write_grant_reason({path})

    def _is_path_permitted(self, path: str, tools: tuple[str, ...]) -> bool:
        try:
            self._check_path_rules({path}, tools)
        except ToolError:
            return False
        return True

    def _check_path_rules(self, paths: set[str], tools: tuple[str, ...]) -> None:
        """Refuse if any of `paths` is denied or outside a role's allowlist. Denied reads also deny writes."""
        deny_rules = _select_path_rules(self._deny_rules, (*READ_TOOLS, *tools))
        _check_deny_rules(deny_rules, self._create_path_matcher(paths))
        for allowlist in self._get_role_restrictions(*tools):
            if not all(any(map(self._create_path_matcher({path}), allowlist)) for path in paths):
                raise _create_role_error(allowlist)

    def _get_write_grant_reason(self, paths: set[str]) -> str | None:
        project_paths = [path for path in paths if not path.startswith("/")]
        if not all(match_path(self._permissions.write, path) for path in project_paths):
            patterns = ", ".join(self._permissions.write) or "nothing"
            return render_prompt("tools.reason_outside_contract", patterns=patterns)
        if self._task_paths and not all(match_path(self._task_paths, path) for path in project_paths):
            return render_prompt("tools.reason_outside_task", patterns=", ".join(self._task_paths))
        return self._get_ask_reason(paths, WRITE_TOOLS)

    def _get_ask_reason(self, paths: set[str], tools: tuple[str, ...]) -> str | None:
        rule = next(filter(self._create_path_matcher(paths), _select_rules(self._ask_rules, *tools)), None)
        return rule and _format_ask_reason(rule)

    def _create_path_matcher(self, paths: set[str]) -> Callable[[Rule], bool]:
        return lambda rule: any(rule.matches_path(path, self.project_directory) for path in paths)

    def _get_role_restrictions(self, *tools: str) -> list[list[Rule]]:
        """Return an allowlist for each role that lists `tools` only with specifiers, as in `Bash(ls)`."""
        restrictions = []
        for role_rules in self._role_allowlists:
            rules = _select_rules(role_rules, *tools)
            bare_rules = [rule for rule in rules if not rule.specifier]
            allowlist = [
                rule
                for rule in rules
                if rule.specifier and not any(bare_rule.matches_tool(rule.tool) for bare_rule in bare_rules)
            ]
            if allowlist:
                restrictions.append(allowlist)
        return restrictions

    def _require_grant(self, action: Action, reason: str) -> None:
        if (request_id := self._check_permission(action)) is not None:
            raise ToolError(render_prompt("tools.needs_grant", reason=reason, request=request_id))


def _flatten_roles(roles: list[Role]) -> Iterator[Role]:
    for role in roles:
        yield role
        yield from _flatten_roles(role.shadowed_roles)


def _select_rules(rules: list[Rule], *tools: str) -> list[Rule]:
    return [rule for rule in rules if rule.tool in tools or rule.tool == "*"]


def _select_path_rules(rules: list[Rule], tools: tuple[str, ...]) -> list[Rule]:
    """Select the rules about paths. Bare `Read` and `Edit` match every path; other bare names match none."""
    return [rule for rule in _select_rules(rules, *tools) if rule.specifier or rule.tool in ("Read", "Edit")]


def _check_deny_rules(rules: list[Rule], matches: Callable[[Rule], bool]) -> None:
    if rule := next(filter(matches, rules), None):
        raise ToolError(render_prompt("tools.denied_by_rule", rule=rule))


def _is_command_allowed(rules: list[Rule], command: str, parsed: ParsedCommandLine) -> bool:
    """Return whether a rule equals `command`, or every simple command in it matches some rule."""
    literal_commands = (rule.specifier for rule in rules if "*" not in (rule.specifier or "*"))
    if command.strip() in literal_commands or any(not rule.specifier for rule in rules):
        return True
    matched = (
        any(rule.matches_command(variant) for rule in rules for variant in variants)
        for variants in parsed.commands
    )
    return parsed.is_fully_parsed and bool(parsed.commands) and all(matched)


def _format_ask_reason(rule: Rule) -> str:
    return render_prompt("tools.reason_ask_rule", rule=rule)


def _create_role_error(allowlist: list[Rule]) -> ToolError:
    rules = truncate_middle(", ".join(map(str, allowlist)), 1000)
    return ToolError(render_prompt("tools.denied_by_role", rules=rules))
