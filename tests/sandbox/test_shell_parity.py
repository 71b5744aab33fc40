"""A command sees the variables, settings and caches of the user's shell, without their credentials."""

import os
from pathlib import Path

import pytest

from lidloop.contract.types import Contract
from lidloop.host import paths
from lidloop.sandbox import bubblewrap
from lidloop.sandbox.command import CommandResult
from lidloop.sandbox.environment import DEFAULT_VARIABLES, filter_storable_variables
from lidloop.sandbox.proxy_selection import ProxySelector
from tests.support.projects import write_files
from tests.support.workspaces import linux_only, read_all_files, run_successfully

CANARY = "canary-7f3a"


@linux_only
async def test_variables_are_those_of_the_shell(harness):
    shell = {"TERM": "xterm", "FORCE_COLOR": "1", "CI": "1", "USER": "me", "LC_ALL": "C", "NODE_ENV": "test"}
    shell["SHELL"] = "/bin/sh"
    harness.environment |= shell
    output = await run_successfully(await harness.start_goal(), "env")
    variables = dict(line.split("=", 1) for line in output.splitlines())
    assert variables.items() >= (shell | {"HOME": str(harness.home)}).items()
    added_names = {name for name in variables if name not in harness.environment and "LIDLOOP" not in name}
    assert added_names == {"PWD", "OLDPWD", "SHLVL", "_", *DEFAULT_VARIABLES}


@linux_only
async def test_directory_that_the_user_cannot_enter_gives_a_permission_error(harness, monkeypatch):
    is_accessible = os.access  # root can enter every directory, so the test denies one
    monkeypatch.setattr(os, "access", lambda path, mode: str(path) != "/srv" and is_accessible(path, mode))
    if not Path("/srv").is_dir():
        pytest.skip("no /srv")
    output = await run_successfully(await harness.start_goal(), "! LC_ALL=C ls /srv")
    assert output.endswith("Permission denied")


def test_toolchain_variables_with_credentials_are_not_stored():
    settings = {"PYTEST_ADDOPTS": "-q", "CARGO_TARGET_DIR": "/t", "UV_PYTHON": "3.15", "GOFLAGS": "-race"}
    secrets = dict.fromkeys(
        ("CARGO_REGISTRY_TOKEN", "UV_INDEX_X_PASSWORD", "POETRY_PYPI_TOKEN_PYPI", "YARN_NPM_AUTH_IDENT"), "x"
    ) | {"MAVEN_OPTS": "-Dhttp.proxyPassword=x", "GOOGLE_API": "x", "NODE_AUTH": "x"}
    assert filter_storable_variables(Contract("Any", "/"), settings | secrets) == settings


def test_proxy_is_used_for_downloads_and_after_a_name_resolution_failure():
    selector = ProxySelector(["localhost:5432"])
    assert selector.prepare_command("pip install x") == "pip install x"
    assert not selector.record_result("go test", CommandResult(1, "FAIL"))
    assert selector.prepare_command("go test").startswith("unset HTTP_PROXY")
    assert selector.record_result("go test", CommandResult(1, "dial tcp: lookup example.invalid"))
    assert selector.prepare_command("go test") == "go test"
    assert ProxySelector(["example.invalid"]).prepare_command("go test") == "go test"


@linux_only
async def test_caches_are_copy_on_write(harness):
    if not await bubblewrap.can_overlay(paths.get_data_directory()):
        pytest.skip("no overlays on this file system")
    names = (
        ".cache/uv", ".cache/pre-commit", ".cache/pypoetry/virtualenvs", ".cache/ccache", ".cache/go-build",
        ".cache/node/corepack", ".local/share/pnpm/store", ".yarn/berry", ".m2/repository", "go/pkg/mod",
        ".gradle/caches", "../elsewhere/cargo/registry",
    )  # fmt: skip
    write_files(harness.home, {f"{name}/entry": "old" for name in names})
    write_files(harness.home, {"../elsewhere/cargo/credentials.toml": CANARY})
    harness.environment["CARGO_HOME"] = str(harness.home.parent / "elsewhere/cargo")
    original_files = read_all_files(harness.home)
    files = " ".join(f"~/{name}/entry" for name in names)
    command = f"cat {files}; echo new | tee {files}; test ! -e $CARGO_HOME/credentials.toml"
    assert await run_successfully(await harness.start_goal(), command) == "old" * len(names) + "new"
    assert read_all_files(harness.home) == original_files


async def test_settings_are_copied_without_credentials(harness):
    maven_settings = f"""<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0">
        <servers><server><password>{CANARY}</password></server></servers>
        <mirrors><mirror><id>visible</id></mirror></mirrors>
        <profiles><profile><properties><gpg>{CANARY}</gpg></properties></profile></profiles></settings>"""
    files = {
        ".m2/settings.xml": maven_settings,
        ".gradle/gradle.properties": f"signing={CANARY}\norg.gradle.jvmargs=visible\n",
        ".yarnrc.yml": f"npmAuthToken: {CANARY}\nnodeLinker: visible\n",
        ".config/pypoetry/config.toml": "visible = true\n",
    }
    write_files(harness.home, files | {".config/pypoetry/auth.toml": CANARY})
    output = await run_successfully(await harness.start_goal(), "find ~ -type f -exec cat {} +")
    assert output.count("visible") == len(files)
    assert CANARY not in output


async def test_program_that_is_linked_from_the_home_bin_directory_runs(harness):
    write_files(harness.home, {"apps/tool/bin/tool": "#!/bin/sh\necho works", "apps/notes": CANARY})
    (harness.home / "apps/tool/bin/tool").chmod(0o755)
    (harness.home / ".local/bin").mkdir(parents=True)
    (harness.home / ".local/bin/tool").symlink_to(harness.home / "apps/tool/bin/tool")
    harness.environment["PATH"] += f":{harness.home}/.local/bin"
    command = f"tool && ! cat '{harness.home}/apps/notes' 2>&-"
    assert await run_successfully(await harness.start_goal(), command) == "works"
