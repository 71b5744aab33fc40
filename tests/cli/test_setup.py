"""The setup commands, and the start-up of the CLI."""

import json
import os
import sys
from pathlib import Path

import pexpect
import pytest

from tests.host.gnome_keyring import start_keyring_daemon
from tests.host.private_bus import PrivateBus
from tests.support.isolation import API_KEY
from tests.support.projects import write_files


def test_login_validates_and_stores_a_key_without_showing_it_and_logout_deletes_it(
    cli, prepare_goal, tmp_path
):
    server_environment = prepare_goal().environment | {"ANTHROPIC_API_KEY": ""}
    with PrivateBus(tmp_path) as bus:
        start_keyring_daemon(bus, tmp_path, os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)})
        backend = {"PYTHON_KEYRING_BACKEND": "keyring.backends.SecretService.Keyring"}
        desktop_environment = server_environment | bus.environment | backend

        def is_key_stored():
            findings = json.loads(
                cli.broker.run_cli("doctor", "--json", environment=desktop_environment).stdout
            )
            return next(finding["ok"] for finding in findings if finding["name"] == "key")

        cli("login", input="wrong-key\n", environment=desktop_environment, code=1)
        assert not is_key_stored()
        child = cli.start_in_terminal("login", environment=desktop_environment)
        child.expect_exact("API key for http://127.0.0.1")
        child.waitnoecho()
        child.sendline(API_KEY)
        child.expect(pexpect.EOF)
        assert "is in the keyring" in child.before
        assert API_KEY not in child.before
        assert is_key_stored()
        cli("logout", environment=desktop_environment)
        assert not is_key_stored()


def test_login_without_a_keyring_reports_that_the_key_was_not_stored(cli, prepare_goal):
    assert "not stored" in cli("login", input=API_KEY, environment=prepare_goal().environment, code=1).stderr


def test_roles_lists_effective_tools_and_names_invalid_files(cli, project):
    reader_role = "---\nname: reader\ndescription: Reads\ntools: Read\nmodel: haiku\n---\nRead."
    write_files(project / ".lidloop/roles", {"reader.md": reader_role, "broken.json": "{"})
    result = cli("roles", "--json")
    roles = {role["name"]: role for role in json.loads(result.stdout)}
    assert roles["reader"]["model"] == "haiku"
    assert {"Read", "SendMessage"} <= set(roles["reader"]["tools"])
    assert "Bash" not in roles["reader"]["tools"] + roles["coordinator"]["tools"]
    assert "broken.json" in result.stderr
    assert "reader.md" in cli("roles").stdout


def test_autostart_is_turned_on_and_off(cli):
    assert [cli.run_json("autostart", switch)["enabled"] for switch in ("on", "off")] == [True, False]


@pytest.mark.skipif(sys.platform != "linux", reason="macOS always has a display, and an old bash")
class TestOnLinux:
    def test_lidloop_without_a_display_suggests_the_demo(self, cli):
        assert "lidloop demo" in cli(code=1, environment={"QT_QPA_PLATFORM": ""}).stderr

    def test_tab_completes_commands_and_ids(self, goal_with_checkpoint):
        environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "TERM": "dumb",
        }
        with pexpect.spawn("bash", ["--norc"], env=environment, encoding="utf-8", timeout=60) as bash:
            bash.sendline('eval "$(lidloop completion bash)"; echo ready$?')
            bash.expect_exact("ready0")
            bash.send("lidloop paus\t\t")
            assert bash.expect_exact(goal_with_checkpoint.id) == 0
            bash.send("\x15lidloop approve \t")
            assert bash.expect_exact(goal_with_checkpoint.wait_for_checkpoint().id) == 0


def test_quick_commands_import_no_heavy_library(cli, finished_goal):
    cli("inbox", "--as", "light")
    for arguments in (["list"], ["show", finished_goal.id], ["send", "light", "Hi", "--as", "light"]):
        import_log = cli(*arguments, environment={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        imported_modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
        assert "click" in imported_modules
        assert not imported_modules & {
            "rich",
            "asyncio",
            "anthropic",
            "keyring",
            "yaml",
            "psutil",
            "mcp",
            "PySide6",
        }
