"""A workspace has the user's git identity, history, tags and submodules, without withheld files."""

import pytest

from lidloop.host import paths
from lidloop.workspace.git import history
from tests.support.projects import make_project, run_git, write_files
from tests.support.workspaces import read_all_files, run_successfully

CANARY = "canary-7f3a"
PRIVATE_KEY = f"-----BEGIN PRIVATE KEY-----\n{'A' * 64}\n{CANARY}\n"


def commit_files(directory, files, message="Change"):
    write_files(directory, files)
    run_git(directory, "add", "-A")
    run_git(directory, "commit", "-qm", message)


async def assert_same_output(workspace, directory, *commands):
    for command in commands:
        assert (
            await run_successfully(workspace, f"git {command}")
            == run_git(directory, *command.split()).strip()
        )


async def test_git_answers_as_in_the_users_repository(harness):
    directory = harness.project_directory
    run_git(directory, "tag", "-am", "Release", "v1.0")
    commit_files(directory, {"answer.txt": "40\n"})
    run_git(directory, "checkout", "-qb", "topic/a")
    commit_files(directory, {"new": "new\n"})
    run_git(directory, "checkout", "-q", "main")
    commit_files(directory, {"later": "later\n"})
    run_git(directory, "checkout", "-q", "topic/a")
    run_git(directory, "remote", "add", "origin", "https://example.invalid/a.git")
    workspace = await harness.start_goal()
    await assert_same_output(
        workspace, directory, "describe --dirty", "log -p", "status", "blame answer.txt", "diff main...HEAD",
        "remote -v", "tag -n",
    )  # fmt: skip
    await run_successfully(workspace, "git fsck --no-dangling && git clone -q . /tmp/clone")

    await harness.run_and_merge(workspace, "echo 42 > answer.txt")
    output = await run_successfully(await harness.open_workspace("gate"), "git status -s; git describe")
    assert output.startswith("v1.0-3-g")


async def test_scratch_repository_has_the_users_identity_and_settings(harness):
    config = "[user]\nname = A B\nemail = a@example.invalid\n[init]\ndefaultBranch = trunk\n"
    config += f"[github]\ntoken = {CANARY}"
    write_files(harness.home, {".gitconfig": config})
    run_git(harness.project_directory, "remote", "add", "origin", f"https://me:{CANARY}@example.invalid/a")
    workspace = await harness.start_goal()
    command = "git init -q /tmp/s; cd /tmp/s; git commit -q --allow-empty -m A; git log --format='%an %ae %D'"
    assert await run_successfully(workspace, command) == "A B a@example.invalid HEAD -> trunk"
    assert CANARY not in await run_successfully(workspace, "git config --list")


async def test_withheld_files_cannot_be_read_from_any_commit(harness):
    directory, padding = harness.project_directory, "".join(f"LINE_{number}=x\n" for number in range(200))
    secrets = {".env": f"{padding}{CANARY}", "private/plan": CANARY + "1", ".npmrc": f"_authToken={CANARY}"}
    commit_files(directory, secrets | {"old.pem": PRIVATE_KEY, "a/prod.env": CANARY + "2", "empty.env": ""})
    run_git(directory, "rm", "-q", "old.pem")
    run_git(directory, "mv", "a/prod.env", "a/prod.env.example")
    commit_files(
        directory, {".npmrc": "fund=false\n", ".env.example": padding, "tests/.env": "A=1", "e.py": ""}
    )
    commit_files(directory, {"a/prod.env.example": "KEY=", "tests/.env": "A=2"})
    run_git(directory, "checkout", "-qb", "other")
    commit_files(directory, {"unmerged": CANARY + "3"})
    run_git(directory, "tag", "unmerged")
    run_git(directory, "checkout", "-q", "main")
    run_git(directory, "gc", "-q")  # stores .env.example as a delta of .env
    original_files = read_all_files(directory)

    workspace = await harness.start_goal(deny=["Read(private/**)"])
    command = "git log --all -p; git --no-replace-objects cat-file --batch-all-objects --batch | tr -d '\\0'"
    assert await run_successfully(workspace, f"({command}) | grep -ac {CANARY} || true") == "0"
    assert "withholds" in await run_successfully(workspace, "git log -p && git cat-file -p HEAD~3:.env")
    command = "git status -s; git cat-file -p HEAD~2:tests/.env; git cat-file -p HEAD:e.py; git tag"
    assert await run_successfully(workspace, command) == "A=1"
    await run_successfully(
        workspace, "echo 42 > answer.txt; git stash -q; git stash pop -q; git commit -qam A"
    )
    assert read_all_files(directory) == original_files


async def test_uncommitted_changes_and_merged_results_leave_a_clean_status(harness):
    write_files(harness.project_directory, {"README.md": "edited\n"})
    workspace = await harness.start_goal()
    await harness.run_and_merge(await harness.open_workspace("other"), "echo 42 > answer.txt")
    await workspace.merge_latest_result()
    output = await run_successfully(
        workspace, "git status -s; git log --format= --name-only -2; git rev-list --count @"
    )
    assert output.split() == ["answer.txt", "README.md", "3"]


async def test_submodules_have_their_own_history(harness):
    directory = harness.project_directory
    library = make_project(harness.scratch_directory / "library", {"code": "code\n", ".env": CANARY})
    run_git(library, "rm", "-q", ".env")
    commit_files(library, {})
    run_git(library, "tag", "-am", "Release", "v2")
    for path in ("vendor/used", "vendor/unused"):
        run_git(directory, "-c", "protocol.file.allow=always", "submodule", "-q", "add", library, path)
    commit_files(directory, {})
    run_git(directory, "submodule", "-q", "deinit", "vendor/unused")
    workspace = await harness.start_goal()
    await assert_same_output(
        workspace, directory, "submodule status", "status", "-C vendor/used describe", "log"
    )
    command = "git submodule update --init vendor/used; git -C vendor/used log -p"
    assert CANARY not in await run_successfully(workspace, command)

    await harness.run_and_merge(workspace, "echo more | tee vendor/used/new >> vendor/used/code")
    assert await harness.list_changed_paths() == ["vendor/used/code", "vendor/used/new"]
    gate = await harness.open_workspace("gate")
    assert (
        await run_successfully(
            gate, "git status -s; git submodule -q update vendor/used; cat vendor/used/new"
        )
        == "more"
    )


@pytest.mark.parametrize("option", ["--depth=2", "--filter=blob:none", "--filter=tree:0"])
async def test_incomplete_clone_is_used_without_a_download(harness, option):
    for number in range(3):
        commit_files(harness.project_directory, {"answer.txt": str(number), ".env": str(number)})
    run_git(harness.project_directory, "config", "uploadpack.allowFilter", "true")
    run_git(harness.scratch_directory, "clone", "-q", option, f"file://{harness.project_directory}", "clone")
    directory = harness.scratch_directory / "clone"
    original_files = read_all_files(directory)
    workspace = await harness.start_goal(directory=directory)
    assert run_git(directory, "rev-parse", "HEAD").strip() in await run_successfully(workspace, "git log")
    assert read_all_files(directory) == original_files


async def test_history_over_the_limit_is_shallow(harness, monkeypatch):
    monkeypatch.setattr(history, "COMMIT_LIMITS", (2,))
    for number in range(3):
        commit_files(harness.project_directory, {"answer.txt": str(number)})
    command = "git fsck --no-dangling && git rev-list --count HEAD"
    assert await run_successfully(await harness.start_goal(), command) == "2"


async def test_goals_share_a_pack_unless_their_deny_rules_differ(harness):
    commit_files(harness.project_directory, {"plan": CANARY})
    await harness.start_goal(name="goals/first/work")
    first_project = harness.project
    second = await harness.start_goal(name="goals/second/work")
    third = await harness.start_goal(name="goals/third/work", deny=["Read(plan)"])
    packs = sorted(paths.get_data_directory().glob("goals/*/work/repository/history/objects/pack/*.pack"))
    assert [pack.stat().st_nlink for pack in packs] == [2, 2, 1]
    await first_project.delete_all_data()
    assert CANARY in await run_successfully(second, "git log -p")
    assert CANARY not in await run_successfully(third, "git log -p")
