import json
from pathlib import Path

import pytest

from lidloop.contract.rules import (
    Rule,
    add_user_rules,
    describe_ignored_rules,
    get_denied_read_patterns,
    parse_rule,
    parse_rule_list,
)
from lidloop.contract.types import Contract, Permissions
from lidloop.errors import ErrorCode
from tests.support.errors import raises_error

SAMPLES = Path(__file__).parents[3] / "shared/samples/permissions.json"


@pytest.mark.parametrize(
    ("rule", "matching", "non_matching"),
    [
        ("Bash(git push:*)", ["git push", "git push -f"], ["git pushy", "git"]),
        ("Bash(git push *)", ["git push", "git push -f"], ["git pushy"]),
        ("\uff22ash(git\u00a0push *)", ["git push"], ["git"]),
        ("Bash(ls*)", ["ls", "lsof -i"], ["als"]),
        ("Bash(npm test)", ["npm test"], ["npm test -u"]),
        ("Bash(git * main)", ["git push origin main"], ["git push origin main2"]),
        ("bash(ls [a]?)", ["ls [a]?"], ["ls ab"]),
    ],
)
def test_bash_rules_match_as_in_claude_code(rule, matching, non_matching):
    assert [line for line in matching + non_matching if parse_rule(rule).matches_command(line)] == matching


@pytest.mark.parametrize(
    ("pattern", "matching", "non_matching"),
    [
        (".env", [".env", "a/.env", "/elsewhere/.env"], [".envy"]),
        ("./.env", [".env"], ["a/.env"]),
        ("/src/**", ["src/a"], ["a/src/b", "/src/a"]),
        ("//etc/*", ["/etc/a"], ["etc/a"]),
        ("//p/*/app/a", ["a"], ["b"]),
        ("/p/[1]/app/a", ["a"], ["b"]),
        ("../data/**", ["/p/[1]/data/a"], ["data/a"]),
    ],
)
def test_path_rules_match_as_in_claude_code(pattern, matching, non_matching):
    assert [
        path for path in matching + non_matching if Rule("Read", pattern).matches_path(path, "/p/[1]/app")
    ] == matching


def test_home_relative_rule_matches_a_project_in_the_home_directory():
    rule = Rule("Read", "~/app/keys/**")
    assert rule.matches_path("keys/a", str(Path.home() / "app"))
    assert not rule.matches_path("keys/a", "/app")


def test_mcp_server_rule_matches_only_that_servers_tools():
    for text in ["mcp__db", "mcp__db__*", "mcp__db__query"]:
        assert parse_rule(text).matches_tool("mcp__db__query")
        assert not parse_rule(text).matches_tool("mcp__dbx__query")


def test_rule_string_is_split_only_outside_parentheses():
    assert parse_rule_list("Read Agent(a, b),Bash (git *), ") == ["Read", "Agent(a, b)", "Bash (git *)"]
    assert parse_rule_list(['Bash(echo ":)" x)']) == ['Bash(echo ":)" x)']


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the public samples")
def test_every_public_rule_is_parsed_or_listed_as_ignored():
    files = [entry["permissions"] for entry in json.loads(SAMPLES.read_text())]
    texts = {text for file in files for key in ("allow", "ask", "deny") for text in file.get(key, [])}
    unsupported_prefixes = ("Web", "Notebook", "SlashCommand", "Bash(for", "Bash(do ", "Bash(done)")
    assert len(texts) > 200
    for text in texts:
        assert parse_rule_list([text]) == [text]
        if text.startswith(unsupported_prefixes) or text.endswith(":*"):
            assert describe_ignored_rules([text])[0].startswith(f"{text}: ")
        elif (rule := parse_rule(text)).tool == "Bash" and rule.specifier:
            assert rule.matches_command(rule.specifier.replace(":*", " x").replace("*", "x"))
            assert not rule.matches_command("something else")


def write_settings(directory, name="settings.json", **permissions):
    (directory / ".claude").mkdir(parents=True, exist_ok=True)
    (directory / ".claude" / name).write_text(json.dumps({"permissions": permissions}), encoding="utf-8-sig")


def test_claude_code_settings_add_only_restrictions(tmp_path):
    write_settings(Path.home(), deny=["Bash(sudo *)", "WebFetch"], allow=["Bash(*)"])
    write_settings(tmp_path, ask=["Bash(rm *)"], allow=["Bash(*)"], defaultMode="bypassPermissions")
    write_settings(tmp_path, "settings.local.json", deny=["Read(a)", "Edit:*"], additionalDirectories=["/"])
    contract, notes = add_user_rules(Contract("x", str(tmp_path), permissions=Permissions(deny=["Agent"])))
    assert contract.permissions == Permissions(ask=["Bash(rm *)"], deny=["Agent", "Bash(sudo *)", "Read(a)"])
    assert [note.split(": ")[0] for note in notes] == ["WebFetch", "Edit:*"]
    assert add_user_rules(contract)[0] == contract


def test_repository_root_rules_apply_to_a_subdirectory_project(tmp_path):
    (tmp_path / ".git").mkdir()
    write_settings(tmp_path, deny=["Read(./app/keys/**)", "Read(*.pem)", "Read(/keys/**)"])
    contract, _ = add_user_rules(Contract("x", str(tmp_path / "app")))
    assert get_denied_read_patterns(contract) == (
        ["/keys/**", "*.pem"],
        [f"{tmp_path}/app/keys/**", f"{tmp_path}/keys/**"],
    )


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ('{"permissions": {"deny": ["Bash"],}}', ErrorCode.INVALID_FILE),
        ('{"permissions": {"deny": [1]}}', ErrorCode.INVALID_VALUE),
    ],
)
def test_invalid_settings_file_raises_instead_of_dropping_its_rules(tmp_path, text, code):
    write_settings(tmp_path)
    (tmp_path / ".claude/settings.json").write_text(text)
    with raises_error(code, r"settings\.json"):
        add_user_rules(Contract("x", str(tmp_path)))
