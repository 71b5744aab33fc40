import json
import os
import shlex
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from lidloop.cli.app import app

STATE_JSON = """{
    "theme": "d\\u00e4rk",
    "numbers": [1.50, 2e3],
    "mcpServers": {
        "docs": {"command": "docs-server", "args": ["--über"]}
    }
}"""
SETTINGS_JSON = """{
\t"permissions": {
\t\t"allow": [
\t\t\t"Bash(ls:*)"
\t\t],
\t\t"deny": []
\t},
\t"hooks": {
\t\t"Stop": [
\t\t\t{ "hooks": [{ "type": "command", "command": "say done" }] }
\t\t]
\t}
}
"""
CODEX_TOML = """# My settings
model = "some-model"  # the usual

[mcp_servers.docs]
command   = 'docs-server'

[profiles.quick]
model = "other"
"""


def run_connect(*arguments, code=0):
    result = CliRunner().invoke(app, ["connect", *arguments])
    assert result.exit_code == code, result.output
    return result.output


def write_home_file(name, text):
    path = Path.home() / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def get_hook_commands(path, event):
    groups = json.loads(path.read_text()).get("hooks", {}).get(event, [])
    return [hook["command"] for group in groups for hook in group["hooks"]]


def test_claude_code_connect_prints_a_diff_and_remove_restores_the_exact_bytes():
    state_path, settings = (
        write_home_file(".claude.json", STATE_JSON),
        write_home_file(".claude/settings.json", SETTINGS_JSON),
    )
    output = run_connect("claude-code", "--approvals")
    assert '+        "lidloop": {' in output
    assert str(settings) in output
    assert json.loads(state_path.read_text())["mcpServers"]["lidloop"]["args"][-1] == "mcp"
    assert '"docs": {"command": "docs-server", "args": ["--über"]}' in state_path.read_text()
    assert get_hook_commands(settings, "Stop")[0] == "say done"
    assert get_hook_commands(settings, "PermissionRequest")
    run_connect("claude-code", "--remove")
    assert (state_path.read_text(), settings.read_text()) == (STATE_JSON, SETTINGS_JSON)


@pytest.mark.parametrize("config", [CODEX_TOML, 'model = "m"\n', "", 'mcp_servers.docs.command = "d"\n'])
def test_codex_connect_and_remove_restore_the_exact_bytes(config):
    path = write_home_file(".codex/config.toml", config)
    run_connect("codex")
    table = tomllib.loads(path.read_text())
    assert table["mcp_servers"].pop("lidloop")["env"] == {"LIDLOOP_HOME": os.environ["LIDLOOP_HOME"]}
    assert table == {"mcp_servers": {}} | tomllib.loads(config)
    assert not path.with_name("hooks.json").exists()
    run_connect("codex", "--remove")
    assert path.read_text() == config


@pytest.mark.parametrize("agent", ["claude-code", "codex"])
def test_connect_is_idempotent_and_keeps_approvals_unless_told_otherwise(agent):
    hooks = Path.home() / (".codex/hooks.json" if agent == "codex" else ".claude/settings.json")
    run_connect(agent, "--approvals")
    assert run_connect(agent, "--approvals") == run_connect(agent) == "Nothing to change.\n"
    assert len(get_hook_commands(hooks, "PermissionRequest")) == 1
    run_connect(agent, "--no-approvals")
    assert get_hook_commands(hooks, "PermissionRequest") == []


def test_approval_hooks_and_send_permission_are_not_added_by_default():
    run_connect("claude-code")
    settings = json.loads((Path.home() / ".claude/settings.json").read_text())
    assert set(settings["hooks"]) == {"SessionStart", "Stop"}
    assert not {"mcp__lidloop__send_message", "mcp__lidloop"} & set(settings["permissions"]["allow"])


def test_hooks_of_an_older_installation_are_replaced_and_other_hooks_are_kept():
    hooks = [{"command": "exec /old/lidloop hook wake"}, {"command": "lidloop list"}]
    settings = write_home_file(".claude/settings.json", json.dumps({"hooks": {"Stop": [{"hooks": hooks}]}}))
    run_connect("claude-code")
    user_command, lidloop_command = get_hook_commands(settings, "Stop")
    assert user_command == "lidloop list"
    assert "/old/" not in lidloop_command


@pytest.mark.parametrize("text", ["{oops", "[]", '{"hooks": []}', '{"hooks": {"Stop": [3]}}'])
def test_an_invalid_file_prevents_every_edit(text):
    settings = write_home_file(".claude/settings.json", text)
    assert str(settings) in run_connect("claude-code", code=1)
    assert settings.read_text() == text
    assert not (Path.home() / ".claude.json").exists()


def test_a_dry_run_and_a_remove_with_nothing_to_remove_write_no_file():
    assert "+" in run_connect("claude-code", "--dry-run")
    run_connect("claude-code", "--remove")
    run_connect("codex", "--remove")
    assert list(Path.home().iterdir()) == []


def test_a_symlinked_file_is_edited_in_place_and_keeps_its_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path))
    target_path = write_home_file("dotfiles/settings.json", "{}")
    target_path.chmod(0o640)
    (tmp_path / "settings.json").symlink_to(target_path)
    run_connect("claude-code")
    assert get_hook_commands(target_path, "Stop")
    assert target_path.stat().st_mode & 0o777 == 0o640
    assert (tmp_path / ".claude.json").stat().st_mode & 0o777 == 0o600


def test_a_path_with_shell_metacharacters_stays_one_hook_argument(tmp_path, monkeypatch):
    monkeypatch.setenv("LIDLOOP_HOME", home := f"{tmp_path}/it's $(here)")
    run_connect("claude-code")
    (command,) = get_hook_commands(Path.home() / ".claude/settings.json", "Stop")
    assert f"LIDLOOP_HOME={home}" in shlex.split(command)
