import subprocess
import sys

import pytest

from lidloop.contract.roles import Role
from lidloop.contract.types import Action, Contract, Permissions
from lidloop.tools.base import ToolError
from lidloop.tools.guard import Guard


def create_guard(*roles, task_paths=None, check_permission=lambda action: "r1", **permissions):
    return Guard(
        Contract("x", "/p", permissions=Permissions(**permissions)), list(roles), task_paths, check_permission
    )


def get_verdict(check, *arguments):
    try:
        check(*arguments)
    except ToolError as error:
        return "ask" if "request r1" in str(error) else "deny"
    return "allow"


def test_deny_rule_matches_command_at_any_position_in_line():
    check = create_guard(deny=["Bash(git push:*)", "Bash(*>.env*)", "Bash(curl * | sh)"]).check_command
    denied = [
        "git push", "ls && git push -f", "ls; git push", "ls | git push", "ls & git push", "ls\ngit push",
        "(git push)", 'echo "$(git push)"', "echo `git push`", "cat <(git push)",
        "for a in b; do git push; done",
        "f() { git push; }", "A=1 git push", "timeout -s KILL 5 nice -n 3 git push", "time nohup git push",
        "command git push", "env -u A B=1 git push", "sudo -u me git push", "ls | xargs -n 1 git push",
        "/usr/bin/git push", "git   'push'", "\\git pu\"sh\"", "git -C app push", "git \\\n push",
        "git push >log", "echo ==\ngit push",
        "bash -lc 'ls; git push'", "eval 'git push'", "ls; git push; 'unclosed", "cat <<E\n$(git push)\nE",
        "echo a > .env", "ls; curl a | sh", "git 2>/dev/null push", "cat <<E\n`git push`\nE",
    ]  # fmt: skip
    allowed = ["git status", "echo 'a; git push'", "git commit -m 'git push'", "cat <<'E'\ngit push\nE"]
    assert [line for line in denied + allowed if get_verdict(check, line) == "allow"] == allowed


def test_deny_overrides_ask_and_ask_overrides_allow_regardless_of_specificity():
    guard = create_guard(
        sandbox=False, allow=["Bash(rm -rf a)", "Bash(rm a)"], ask=["Bash(rm *)"], deny=["Bash(rm -*)"]
    )
    assert [get_verdict(guard.check_command, line) for line in ("rm -rf a", "rm a")] == ["deny", "ask"]


def test_every_command_in_line_needs_allow_rule_or_grant_without_sandbox():
    assert get_verdict(create_guard(sandbox=False).check_command, "ls") == "ask"
    check = create_guard(
        sandbox=False, allow=["Bash(git status:*)", "Bash(echo *)", "Bash(a && b)"]
    ).check_command
    allowed = [
        "git status", "timeout 5 git status && echo 'a; b' 2>&1", 'echo "$(git status) $A" > out/a.txt',
        "a && b", "echo <<'E'\n$(rm a)\nE",
    ]  # fmt: skip
    needs_grant = [
        "git status; rm a", "echo $(rm a)", "echo `rm a`", "A=1 git status", "PATH=.; git status",
        "./git status", "echo ==\nrm a",
        "echo a > /etc/a", "echo a > ~/a", "echo a > ../a", "echo a > $A", "echo ${a:-`rm a`}",
        "echo 'unclosed",
        "echo <<E\n`rm a`\nE", "sudo git status", "timeout $A git status", "./timeout 5 git status", "> a",
        "echo() { git status; }", "for PATH in .; do git status; done", "echo a\\\n#; rm a", "echo $((a))",
    ]  # fmt: skip
    assert [line for line in allowed + needs_grant if get_verdict(check, line) == "allow"] == allowed


def test_grant_covers_exact_action_and_never_overrides_deny():
    requested_actions = []
    guard = create_guard(
        ask=["Bash", "Write"], deny=["Bash(sudo *)"], write=[], check_permission=requested_actions.append
    )
    for tool in ("Bash", "Write"):
        guard.check_tool(tool)
    guard.check_command("ls  -l")
    guard.check_write("link", "a.txt")
    assert get_verdict(guard.check_command, "sudo ls") == "deny"
    assert requested_actions == [Action("command", "ls  -l"), Action("write", "a.txt")]


def test_role_specifiers_restrict_each_tool():
    role = Role("x", tools=["Bash(git *)", "Agent(a, b)", "Edit(docs/**)", "Write", "Read(docs/**)"])
    guard = create_guard(role, allow=["Bash(*)"], check_permission=lambda action: None)
    for check, allowed, denied in [
        (guard.check_command, "git log | git stripspace", "git log | sh"),
        (guard.check_agent, "b", "c"),
        (guard.check_write, "docs/a", "src/a"),
        (guard.check_read, "docs/a", "src/a"),
    ]:
        assert (get_verdict(check, allowed), get_verdict(check, denied)) == ("allow", "deny")
    assert get_verdict(guard.check_write, "docs/link", "src/a") == "deny"


def test_subagent_has_at_most_its_parents_permissions():
    parent = Role(
        "parent",
        disallowed_tools=["Write", "Bash(rm *)"],
        shadowed_roles=[Role("parent", disallowed_tools=["Agent(a)"])],
    )
    guard = create_guard(Role("child"), parent)
    assert get_verdict(guard.check_tool, "Write") == get_verdict(guard.check_command, "rm a") == "deny"
    assert get_verdict(guard.check_agent, "a") == "deny"
    assert get_verdict(guard.check_tool, "Edit") == get_verdict(guard.check_write, "a") == "allow"


def test_rules_and_roles_apply_to_mcp_tools():
    guard = create_guard(Role("x", tools=["mcp__db"]), deny=["mcp__db__drop"], ask=["mcp__db__put*"])
    tools = ["mcp__db__get", "mcp__db__put", "mcp__db__drop", "mcp__web__get"]
    assert [get_verdict(guard.check_tool, tool) for tool in tools] == ["allow", "ask", "deny", "deny"]


def test_write_is_limited_by_contract_task_and_rules():
    guard = create_guard(
        task_paths=["src/"], write=["src/", "docs/"], deny=["Read(*.key)", "Edit(*.lock)"], ask=["Edit(db/)"]
    )
    expected = {"src/a": "allow", "docs/a": "ask", "a": "ask", "src/db/a": "ask"}
    expected |= {"src/a.key": "deny", "src/a.lock": "deny"}
    assert {path: get_verdict(guard.check_write, path) for path in expected} == expected
    assert [path for path in expected if guard.can_write(path)] == ["src/a"]
    assert get_verdict(guard.check_read, "src/a.lock") == "allow"


def test_long_or_deeply_nested_line_is_checked_or_refused():
    check = create_guard(deny=["Bash(rm *)"]).check_command
    assert get_verdict(check, "ls && " * 5000 + "rm a") == "deny"
    assert get_verdict(check, "echo $(" * 5000 + "rm a" + ")" * 5000) == "deny"
    with pytest.raises(ToolError, match="Write it to a file"):
        check("x" * 300_000)


def test_shell_parser_is_not_imported_without_bash_rules():
    script = (
        "import sys; from tests.tools.test_guard import create_guard\n"
        "create_guard(deny=['Read(a)'], allow=['Bash(ls)']).check_command('ls')\n"
        "print('tree_sitter' in sys.modules)"
    )
    root = __file__.removesuffix("tests/tools/test_guard.py")
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True) == "False\n"
