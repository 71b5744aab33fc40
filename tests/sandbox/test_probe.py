from lidloop.errors import ErrorCode
from lidloop.sandbox import bubblewrap, probe
from tests.support.errors import raises_error
from tests.support.workspaces import (
    linux_only,
)


async def test_probe_passes_on_this_host(monkeypatch):
    monkeypatch.setattr(probe, "_has_passed", False)
    await probe.check_sandbox()
    assert probe._has_passed


@linux_only
async def test_probe_fails_when_host_files_are_readable(monkeypatch):
    monkeypatch.setattr(probe, "_has_passed", False)
    monkeypatch.setattr(
        bubblewrap, "ISOLATION_OPTIONS", (*bubblewrap.ISOLATION_OPTIONS, "--ro-bind", "/tmp", "/tmp")
    )
    monkeypatch.setattr("tempfile.tempdir", "/tmp")
    with raises_error(ErrorCode.SANDBOX_UNAVAILABLE, "can read host files"):
        await probe.check_sandbox()


@linux_only
async def test_probe_failure_has_apparmor_remedy(monkeypatch, tmp_path):
    (tmp_path / "sysctl").write_text("1\n")
    monkeypatch.setattr(probe, "_has_passed", False)
    monkeypatch.setattr(probe, "APPARMOR_SYSCTL_FILE", tmp_path / "sysctl")
    monkeypatch.setattr(bubblewrap, "ISOLATION_OPTIONS", ("--no-such-option",))
    with raises_error(
        ErrorCode.SANDBOX_UNAVAILABLE, r"(?s)no-such-option.*Ubuntu 24.04.*userns.*apparmor_parser"
    ):
        await probe.check_sandbox()
