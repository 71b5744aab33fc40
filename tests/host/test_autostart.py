import plistlib
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lidloop.errors import ErrorCode
from lidloop.host import autostart, paths
from tests.support.errors import raises_error
from tests.support.polling import wait_until


def list_installed_files():
    return sorted(str(path.relative_to(Path.home())) for path in Path.home().rglob("lidloop*"))


def requires_program(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


@pytest.fixture
def set_init_system(monkeypatch, tmp_path):
    def set_init_system(kind):
        monkeypatch.setattr(sys, "platform", "darwin" if kind == "launchd" else "linux")
        monkeypatch.setattr(
            autostart, "SYSTEMD_RUNTIME_DIRECTORY", tmp_path / ("" if kind == "systemd" else "absent")
        )

    return set_init_system


@pytest.mark.parametrize(
    ("kind", "expected_files"),
    [
        ("xdg", [".config/autostart/lidloop-broker.desktop", ".config/autostart/lidloop-tray.desktop"]),
        ("launchd", ["Library/LaunchAgents/lidloop.broker.plist", "Library/LaunchAgents/lidloop.tray.plist"]),
        (
            "systemd",
            [
                ".config/autostart/lidloop-tray.desktop",
                ".config/systemd/user/default.target.wants/lidloop.service",
                ".config/systemd/user/lidloop.service",
            ],
        ),
    ],
)
def test_enable_writes_the_entries_and_disable_removes_them(set_init_system, kind, expected_files):
    set_init_system(kind)
    assert not autostart.is_enabled()
    autostart.enable()
    autostart.enable()
    assert (autostart.is_enabled(), list_installed_files()) == (True, expected_files)
    autostart.disable()
    assert (autostart.is_enabled(), list_installed_files()) == (False, [])


def test_a_failed_enable_leaves_no_entry(set_init_system):
    set_init_system("systemd")
    (Path.home() / ".config").mkdir()
    (Path.home() / ".config/autostart").touch()
    with raises_error(ErrorCode.IO_ERROR, "autostart"):
        autostart.enable()
    assert (autostart.is_enabled(), list_installed_files()) == (False, [])


def test_an_entry_for_a_moved_installation_counts_as_disabled(monkeypatch):
    autostart.enable()
    monkeypatch.setattr(sys, "executable", "/moved/python")
    assert not autostart.is_enabled()


def test_the_launch_agent_runs_the_broker_with_lidloop_home(set_init_system):
    set_init_system("launchd")
    autostart.enable()
    agent = plistlib.loads((Path.home() / "Library/LaunchAgents/lidloop.broker.plist").read_bytes())
    home = f"LIDLOOP_HOME={paths.get_home_override()}"
    assert agent["ProgramArguments"] == ["/usr/bin/env", home, *paths.get_lidloop_command(), "broker", "run"]
    assert agent["RunAtLoad"]


@pytest.fixture
def recording_program(tmp_path, monkeypatch):
    """A replacement for `lidloop` that records its arguments. Its path needs every kind of quoting."""
    directory = tmp_path / 'a b"$c%d\\e`f'
    directory.mkdir()
    program = directory / "lidloop"
    program.write_text(f'#!/bin/sh\necho "$LIDLOOP_HOME" "$@" > {tmp_path}/ran\n')
    program.chmod(0o755)
    monkeypatch.setenv("LIDLOOP_HOME", str(directory))
    monkeypatch.setattr(paths, "get_lidloop_command", lambda: [str(program)])
    return program


@requires_program("gio")
@requires_program("desktop-file-validate")
def test_gio_launches_the_desktop_entry(set_init_system, recording_program, tmp_path, monkeypatch):
    set_init_system("xdg")
    autostart.enable()
    entry_path = Path.home() / ".config/autostart/lidloop-broker.desktop"
    subprocess.run(["desktop-file-validate", entry_path], check=True)
    monkeypatch.delenv("LIDLOOP_HOME")
    subprocess.run(["gio", "launch", entry_path], check=True)
    command_line = wait_until(lambda: (tmp_path / "ran").exists() and (tmp_path / "ran").read_text())
    assert command_line.endswith(" broker run\n") and 'a b"$c%d' in command_line


@requires_program("systemd-analyze")
def test_systemd_analyze_accepts_the_unit(set_init_system, recording_program, tmp_path, monkeypatch):
    set_init_system("systemd")
    autostart.enable()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    unit_path = Path.home() / ".config/systemd/user/lidloop.service"
    result = subprocess.run(
        ["systemd-analyze", "--user", "verify", unit_path], capture_output=True, text=True
    )
    assert result.returncode == 0 and "lidloop.service" not in result.stderr, result.stderr
