import os
import socket
import stat
import subprocess

import pytest

from lidloop.errors import ErrorCode
from lidloop.host import paths
from tests.support.errors import raises_error


@pytest.fixture
def fallback_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LIDLOOP_HOME", str(tmp_path / ("deep/" * 40)))
    directory = paths.get_runtime_directory()
    yield directory
    subprocess.run(["rm", "-rf", directory], check=True)


def test_lidloop_home_contains_the_config_and_the_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LIDLOOP_HOME", "here")
    assert paths.get_config_path() == tmp_path / "here/config.toml"
    assert paths.get_log_path().is_relative_to(tmp_path / "here")


def test_directory_modes_are_reset_to_0700():
    for get_directory in (paths.get_data_directory, paths.get_runtime_directory):
        get_directory().chmod(0o755)
        assert stat.S_IMODE(get_directory().stat().st_mode) == 0o700


def test_a_socket_can_be_bound_under_a_long_home_path(fallback_directory):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(paths.get_control_endpoint().removeprefix("ipc://"))
    assert (fallback_directory / "control").is_socket()


def test_a_symlink_at_the_fallback_runtime_directory_is_rejected(fallback_directory, tmp_path):
    fallback_directory.rmdir()
    fallback_directory.symlink_to(tmp_path)
    with raises_error(ErrorCode.IO_ERROR, "is a symbolic link"):
        paths.get_runtime_directory()


def test_a_directory_of_another_user_is_rejected(monkeypatch):
    other_uid = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_uid)
    with raises_error(ErrorCode.IO_ERROR, "another user"):
        paths.get_data_directory()


def test_the_socket_path_ignores_xdg_variables_and_tmpdir(fallback_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("LIDLOOP_HOME")
    monkeypatch.setenv("HOME", str(fallback_directory))
    expected_endpoint = paths.get_control_endpoint()
    for name in ("XDG_RUNTIME_DIR", "XDG_DATA_HOME", "XDG_STATE_HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    assert paths.get_control_endpoint() == expected_endpoint


def test_an_uncreatable_home_raises_with_a_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LIDLOOP_HOME", str(tmp_path / "file"))
    with raises_error(ErrorCode.IO_ERROR, "set LIDLOOP_HOME"):
        paths.get_data_directory()


def test_the_lidloop_command_does_not_import_a_projects_modules(tmp_path):
    (tmp_path / "click.py").write_text("raise SystemExit('the project ran')")
    result = subprocess.run(
        [*paths.get_lidloop_command(), "--version"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert result.stdout.startswith("lidloop "), result.stderr
