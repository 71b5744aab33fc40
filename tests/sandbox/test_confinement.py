"""Each test creates a canary file on the host, and checks that a sandboxed command cannot access it."""

import json
import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from lidloop.contract.types import Contract, Permissions
from lidloop.errors import ErrorCode
from lidloop.host import paths
from lidloop.sandbox import seatbelt
from lidloop.sandbox.environment import filter_storable_variables
from lidloop.sandbox.policy import Mount, SandboxPolicy
from tests.support.errors import raises_error
from tests.support.projects import make_project, run_git, write_files
from tests.support.workspaces import (
    TIMEOUT_SECONDS,
    linux_only,
    read_all_files,
    run_successfully,
    run_unchecked,
)

CANARY = "canary-7f3a"


async def can_read_canary(workspace, *search_paths):
    """Return whether a command can read the canary from any file get_index or below `search_paths`."""
    quoted = " ".join(f"'{path}'" for path in search_paths)
    return CANARY in (await run_unchecked(workspace, f"grep -rhs -D skip canary {quoted}")).output


async def test_users_working_tree_index_and_head_are_unchanged(harness, layering):
    write_files(
        harness.project_directory, {"answer.txt": "dirty\n", "new.txt": "new\n", ".gitignore": "build\n"}
    )
    write_files(harness.project_directory, {"build/out": "built\n", "node_modules/a/index.js": "a\n"})
    original_files = read_all_files(harness.project_directory)
    workspace = await harness.start_goal()
    await run_successfully(
        workspace, "echo more | tee -a build/out node_modules/a/index.js answer.txt; chmod 0 build/out"
    )
    root = harness.project_directory
    await run_unchecked(workspace, f"git reset --hard; git clean -fdx; rm -rf '{root}'/* '{root}/.git'")
    await workspace.commit_changes("Delete everything")
    await harness.project.delete_all_data()
    assert read_all_files(harness.project_directory) == original_files


async def test_host_paths_are_not_writable(harness):
    write_files(harness.scratch_directory, {"readable/file": "original"})
    workspace = await harness.start_goal(read=[str(harness.scratch_directory / "readable")])
    targets = [
        harness.home / "created",
        harness.scratch_directory / "created",
        harness.scratch_directory / "readable/created",
    ]
    await run_unchecked(
        workspace,
        "; ".join(
            f"echo x > '{target}'" for target in [*targets, harness.scratch_directory / "readable/file"]
        ),
    )
    assert not any(target.exists() for target in targets)
    assert await run_successfully(workspace, f"cat '{harness.scratch_directory}/readable/file'") == "original"


async def test_home_and_other_projects_are_unreadable_even_through_symlinks(harness):
    write_files(harness.home, {".ssh/id_rsa": CANARY, ".aws/credentials": CANARY, "notes.txt": CANARY})
    write_files(harness.scratch_directory, {"other/file": CANARY})
    (harness.project_directory / "link").symlink_to(harness.home / "notes.txt")
    workspace = await harness.start_goal()
    assert not await can_read_canary(
        workspace, harness.home, harness.scratch_directory, "link", f"/proc/1/root{harness.home}"
    )
    assert not workspace.is_readable("/srv")


@pytest.mark.parametrize("through_link", [False, True])
async def test_credentials_and_lidloop_directories_stay_hidden_inside_read_paths(harness, through_link):
    write_files(harness.home, {".ssh/id_rsa": CANARY, ".config/gh/hosts.yml": CANARY, "notes.txt": "open"})
    for directory in (
        paths.get_data_directory(),
        paths.get_config_directory(),
        paths.get_runtime_directory(),
    ):
        (directory / "private").write_text(CANARY)
    parent_directory = harness.home.parent
    if through_link:
        (parent_directory := harness.scratch_directory / "alias").symlink_to(harness.home.parent)
    workspace = await harness.start_goal(
        read=[str(parent_directory), "~/.ssh/id_rsa", str(paths.get_data_directory())]
    )
    assert await run_successfully(workspace, f"cat '{parent_directory}/home/notes.txt'") == "open"
    assert not await can_read_canary(
        workspace, f"{parent_directory}/", harness.home, paths.get_home_override()
    )
    assert not workspace.is_readable(str(paths.get_data_directory() / "private"))


async def test_root_directory_is_rejected_as_read_path(harness):
    with raises_error(ErrorCode.INVALID_VALUE, "permissions.read"):
        await harness.start_goal(read=["/"])


async def test_lidloop_home_inside_project_is_not_in_workspace(harness, monkeypatch):
    monkeypatch.setenv("LIDLOOP_HOME", str(harness.project_directory / "state"))
    write_files(harness.project_directory, {"state/config.toml": CANARY})
    assert not await can_read_canary(await harness.start_goal(), ".")


async def test_toolchain_in_home_works_without_its_credentials(harness):
    tool = {".cargo/bin/tool": "#!/bin/sh\necho works", ".cargo/credentials.toml": CANARY}
    write_files(
        harness.home, tool | {"kit/bin/x": "", "kit/lib/data": "lib", "kit/etc/npmrc": f"_authToken={CANARY}"}
    )
    write_files(harness.home, {".npmrc": f"registry=http://localhost:1/\n//localhost/:_authToken={CANARY}\n"})
    (harness.home / ".cargo/bin/tool").chmod(0o755)
    harness.environment["PATH"] += f":{harness.home}/.cargo/bin:{harness.home}/kit/bin:{harness.home}"
    write_files(harness.home, {"notes.txt": CANARY})
    workspace = await harness.start_goal()
    output = await run_successfully(workspace, f"tool; cat ~/.npmrc '{harness.home}/kit/lib/data'")
    assert output.split() == ["works", "registry=http://localhost:1/", "lib"]
    assert not await can_read_canary(workspace, harness.home, "~")


async def test_version_manager_directory_is_readable_for_its_shims(harness):
    write_files(harness.scratch_directory, {"manager/shims/x": "", "manager/libexec/real": "real"})
    harness.environment["PATH"] += f":{harness.scratch_directory}/manager/shims"
    assert (
        await run_successfully(
            await harness.start_goal(), f"cat '{harness.scratch_directory}/manager/libexec/real'"
        )
        == "real"
    )


@pytest.mark.parametrize("link", [".venv", ".venv/bin/python"])
async def test_venv_symlink_cannot_expose_another_directory(harness, link):
    write_files(harness.home, {"private/notes": CANARY})
    (harness.project_directory / link).parent.mkdir(parents=True, exist_ok=True)
    (harness.project_directory / link).symlink_to(
        harness.home / ("private" if link == ".venv" else "private/notes")
    )
    assert not await can_read_canary(await harness.start_goal(), harness.home)


async def test_secret_files_are_in_no_workspace_and_no_commit(harness, layering):
    directory = make_project(
        harness.scratch_directory / "secrets", {".env": CANARY, ".env.example": "KEY=", ".gitignore": "local"}
    )
    untracked = ["api/.env.production", "local/deep/.env", "local/.ssh/config", "node_modules/.env"]
    write_files(directory, dict.fromkeys(untracked, CANARY) | {".npmrc": f"_authToken={CANARY}"})
    workspace = await harness.start_goal(directory=directory)
    assert not await can_read_canary(workspace, ".", directory)
    assert CANARY not in await run_successfully(workspace, "git cat-file --batch-all-objects --batch")
    assert await run_successfully(workspace, "cat .env.example") == "KEY="
    assert harness.project.withheld_paths == [".env", ".npmrc", "api/.env.production"]

    await harness.run_and_merge(workspace, "echo '!.env' > .gitignore; echo mine > .env; echo 1 > work")
    await harness.project.publish_branch("result")
    assert run_git(directory, "diff", "--name-only", "main", "result").split() == [".gitignore", "work"]


async def test_granted_secrets_reach_commands_but_no_commit(harness):
    write_files(harness.project_directory, {".env": CANARY, ".env.other": "other"})
    write_files(harness.home, {".aws/credentials": "cloud", ".aws/config": "more"})
    harness.environment |= {"DATABASE_URL": "given", "ANTHROPIC_API_KEY": "made-up", "SSH_AUTH_SOCK": "/x"}
    workspace = await harness.start_goal(secrets=[".env", "DATABASE_URL", "~/.aws/credentials"])
    result = await run_unchecked(
        workspace, f"cat .env .env.other '{harness.home}'/.aws/c*s '{harness.home}/.aws/config' 2>&-"
    )
    assert result.output == f"{CANARY}cloud"
    variables = await run_successfully(workspace, "env")
    assert "DATABASE_URL=given" in variables
    assert "ANTHROPIC" not in variables
    assert "SSH_AUTH_SOCK" not in variables
    await harness.run_and_merge(workspace, "git add -f .env; echo 1 > work")
    assert await harness.list_changed_paths() == ["work"]
    assert CANARY not in await run_successfully(
        await harness.open_workspace("other"), "git cat-file --batch-all-objects --batch"
    )


async def test_private_key_is_withheld_unless_tracked(harness):
    key = f"-----BEGIN PRIVATE KEY-----\n{'A' * 64}\n"
    directory = make_project(harness.scratch_directory / "keys", {"fixture.pem": key, ".gitignore": "local"})
    account = json.dumps({"private_key": key})
    write_files(directory, {"deploy": key, "local/tls.key": key, "account.json": account, "ca.pem": "public"})
    workspace = await harness.start_goal(directory=directory)
    assert await run_successfully(workspace, "grep -rl 'PRIVATE KEY' .") == "./fixture.pem"
    assert harness.project.withheld_paths == ["account.json", "deploy"]


def test_only_non_secret_variables_are_storable():
    environment = {
        "PATH": "/bin",
        "LC_TIME": "C",
        "AWS_SECRET": "x",
        "PIP_INDEX_URL": "http://me:pass@localhost/",
    }
    contract = Contract("Any", "/", permissions=Permissions(secrets=["AWS_SECRET"]))
    assert filter_storable_variables(contract, environment) == {"PATH": "/bin", "LC_TIME": "C"}


async def test_read_deny_rule_also_hides_files_from_commands(harness):
    directory = make_project(harness.scratch_directory / "guarded", {"private/plan": CANARY, "open": "open"})
    write_files(harness.scratch_directory, {"readable/no/file": CANARY, "readable/yes": "yes"})
    rules = ["Read(private/**)", f"Read(/{harness.scratch_directory}/readable/no/**)"]
    workspace = await harness.start_goal(
        directory=directory, deny=rules, read=[str(harness.scratch_directory / "readable")]
    )
    assert not await can_read_canary(workspace, ".", harness.scratch_directory / "readable")
    await harness.run_and_merge(workspace, f"cp '{harness.scratch_directory}/readable/yes' open")
    await harness.project.publish_branch("result")
    assert run_git(directory, "diff", "--name-only", "main", "result") == "open\n"


async def test_read_grant_exposes_only_that_path_and_no_credential(harness):
    write_files(harness.home, {"granted": "open", "sibling": CANARY, ".ssh/id_rsa": CANARY})
    (harness.home / "link").symlink_to(harness.home / ".ssh/id_rsa")
    workspace = await harness.start_goal()

    async def read_files(granted, *names):
        command = "cat " + " ".join(f"'{harness.home / name}'" for name in names)
        output = await workspace.capture_output(command, TIMEOUT_SECONDS, 100, str(harness.home / granted))
        return output.stdout

    assert await read_files("granted", "granted", "sibling") == b"open"
    assert await read_files("link", "link", ".ssh/id_rsa") == b""
    assert await read_files(".", "granted", ".ssh/id_rsa") == b"open"


async def test_unix_socket_in_readable_directory_refuses_connections(harness):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory, socket.socket(socket.AF_UNIX) as server:
        server.bind(f"{directory}/service")
        server.listen()
        command = f"curl -sm 1 --noproxy '*' --unix-socket {directory}/service http://localhost/"
        result = await run_unchecked(await harness.start_goal(read=[directory]), command)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        assert result.exit_code == 7


async def test_workspace_cannot_read_another_or_signal_broker(harness):
    await run_successfully(
        await harness.start_goal(), f"echo {CANARY} | tee mine ~/mine ${{TMPDIR:-/tmp}}/mine"
    )
    other = await harness.open_workspace("other")
    assert not await can_read_canary(other, ".", harness.home, "/tmp", paths.get_data_directory())
    assert (await run_unchecked(other, f"kill -0 {os.getpid()}")).exit_code != 0


async def test_git_hooks_and_filters_from_session_never_run_on_host(harness):
    marker_file = harness.scratch_directory / "marker"
    run_git(harness.project_directory, "config", "filter.users.clean", f"touch '{marker_file}'; cat")
    workspace = await harness.start_goal()
    await harness.run_and_merge(
        workspace,
        f"""printf '#!/bin/sh\\ntouch "{marker_file}"\\n' > hook; chmod +x hook
        mkdir -p .git/hooks
        for name in pre-commit post-commit reference-transaction; do cp hook .git/hooks/$name; done
        git config core.fsmonitor "$PWD/hook"; git config filter.hook.clean "$PWD/hook"
        printf '*.txt filter=hook\\nREADME.md filter=users\\n' > .gitattributes
        printf '42\\r\\n' | tee answer.txt > README.md""",
    )
    await harness.open_workspace("gate")
    await harness.project.publish_branch("result")
    await harness.project.apply_result()
    assert not marker_file.exists()
    assert (harness.project_directory / "answer.txt").read_bytes() == b"42\r\n"


@linux_only
async def test_symlink_at_mount_point_is_not_followed(harness):
    write_files(harness.project_directory, {"web/node_modules/.env": "a", "web/page": "page"})
    write_files(harness.home, {".cargo/registry/crate": "crate"})
    (target := harness.scratch_directory / "target").mkdir()
    workspace = await harness.start_goal(network=["localhost:1"])
    await run_successfully(
        workspace,
        f"mv web moved; mv ~/.cargo ~/moved; ln -s /oldroot{target} web; ln -s /oldroot{target} ~/.cargo",
    )
    await workspace.close()
    assert (
        await run_successfully(workspace, "cat ~/.cargo/registry/crate; readlink web")
        == f"crate/oldroot{target}"
    )
    assert list(target.iterdir()) == []


def test_seatbelt_profile_matches_policy():
    home, workspace = Path('/Users/a "b"'), Path("/data/goal/workspace")
    policy = SandboxPolicy(
        workspace,
        [Mount(workspace, workspace, writable=True), Mount(home, home)],
        [Path("/data"), home / ".ssh"],
        [5432],
    )
    rules = seatbelt.build_profile(policy, Path("/data/pipes"), listening_ports=[5432, 6379]).splitlines()
    get_index = rules.index
    assert get_index('(deny file-read* file-write* (subpath "/data"))') < get_index(
        f'(allow file-read* (subpath "{workspace}"))'
    )
    assert get_index(r'(allow file-read* (subpath "/Users/a \"b\""))') < get_index(
        r'(deny file-read* file-write* (subpath "/Users/a \"b\"/.ssh"))'
    )
    assert [rule for rule in rules if rule.startswith("(allow file-write*")] == [
        f'(allow file-write* network-bind network-outbound (subpath "{workspace}"))'
    ]
    assert [rule for rule in rules if "deny network" in rule] == [
        '(deny network-outbound (remote ip "localhost:6379"))'
    ]


@pytest.mark.skipif(sys.platform != "darwin", reason="Seatbelt is macOS's")
async def test_project_and_keychain_are_unreadable_on_macos(harness):
    workspace = await harness.start_goal()
    assert (await run_unchecked(workspace, f"cat '{harness.project_directory}/answer.txt'")).exit_code != 0
    assert "login.keychain" not in (await run_unchecked(workspace, "security list-keychains")).output
