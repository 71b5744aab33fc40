"""Creating workspaces, running `setup` in them and committing their changes."""

import subprocess
import sys
from pathlib import Path

import pytest

from lidloop.errors import ErrorCode
from lidloop.host import paths
from lidloop.sandbox import bubblewrap
from lidloop.workspace.git.repository import MAX_FILE_BYTES
from tests.support.errors import raises_error
from tests.support.projects import make_project, write_files
from tests.support.workspaces import linux_only, run_successfully, run_unchecked


async def test_workspace_has_the_snapshot_despite_later_edits(harness):
    write_files(
        harness.project_directory,
        {"answer.txt": "dirty", "new/file": "new", ".gitignore": "out", "out/x": "built"},
    )
    (harness.project_directory / "README.md").unlink()
    start_commit = await harness.load_project().take_snapshot()
    write_files(harness.project_directory, {"answer.txt": "later", "later": "later"})
    assert await harness.load_project().take_snapshot() == start_commit
    output = await run_successfully(
        await harness.open_workspace("solo"), "ls; cat answer.txt new/file out/x; git status --short"
    )
    assert output.split() == ["answer.txt", "new", "out", "dirtynewbuilt"]


async def test_session_can_use_git_without_affecting_the_result(harness):
    workspace = await harness.start_goal()
    await harness.run_and_merge(
        workspace, "mkdir d; git mv README.md d; git commit -qm One; git mv d e; git checkout -qb side"
    )
    assert await run_successfully(workspace, "git log --format=%s") == "One\nStart"
    assert await harness.list_changed_paths() == ["README.md", "e/README.md"]


@pytest.mark.parametrize(
    "corrupting_command",
    [
        "rm -rf .git",
        "rm -rf .git; echo 'gitdir: /nowhere' > .git",
        pytest.param("echo junk > /.lidloop/staging/index; chmod 0 /.lidloop/staging", marks=linux_only),
        pytest.param("rm /.lidloop/staging/index; touch /.lidloop/staging/index.lock", marks=linux_only),
    ],
)
async def test_work_is_committed_after_the_session_corrupts_git(harness, corrupting_command):
    await harness.run_and_merge(await harness.start_goal(), f"echo 42 > answer.txt; {corrupting_command}")
    assert await harness.list_changed_paths() == ["answer.txt"]


async def test_files_of_a_new_nested_repository_are_committed(harness):
    await harness.run_and_merge(
        await harness.start_goal(), "git init -q 'a b'; git init -q 'a b/c'; echo 1 | tee 'a b/x' 'a b/c/y'"
    )
    assert await harness.list_changed_paths() == ["a b/c/y", "a b/x"]


async def test_commit_without_changes_returns_the_head(harness):
    workspace = await harness.start_goal()
    await run_successfully(workspace, "mkdir __pycache__; touch __pycache__/x answer.txt .env")
    assert await workspace.commit_changes("Nothing") == harness.project.start_commit


async def test_modified_file_is_detected_with_the_same_size_and_timestamp(harness):
    workspace, start_commit = await harness.start_goal(), harness.project.start_commit
    await run_successfully(workspace, "touch added README.md")
    assert await workspace.list_modified_paths(start_commit) == []
    await run_successfully(
        workspace, "cp -p answer.txt old; echo 42 > answer.txt; touch -r old answer.txt; rm README.md"
    )
    await run_successfully(workspace, "git commit -qam Hidden")
    assert await workspace.list_modified_paths(start_commit) == ["README.md", "answer.txt"]


async def test_programs_added_to_dependency_directories_are_not_committed(harness):
    await harness.run_and_merge(
        await harness.start_goal(), "echo '!.venv' > .gitignore; mkdir -p .venv/bin; touch .venv/bin/pytest"
    )
    assert await harness.list_changed_paths() == [".gitignore"]


async def test_oversized_file_is_provided_uncommitted_and_a_new_one_is_rejected(harness):
    with (harness.project_directory / "data [1].bin").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    workspace = await harness.start_goal()
    output = await run_successfully(workspace, "wc -c < data*; git ls-files data*; git status -s")
    assert output == str(MAX_FILE_BYTES + 1)
    await run_successfully(workspace, "dd if=/dev/null of='a dump' bs=1048576 seek=500000")
    with raises_error(ErrorCode.LIMIT_EXCEEDED, r"^a dump "):
        await workspace.commit_changes("Too much")
    await harness.run_and_merge(workspace, "rm 'a dump'; touch small")
    assert await harness.list_changed_paths() == ["small"]
    await harness.project.delete_all_data()


@pytest.mark.parametrize("command", ["chmod 0 .", "cd ..; rm -r part"])
async def test_workspace_recovers_from_a_locked_or_deleted_project_directory(harness, command):
    write_files(harness.project_directory, {"part/file": ""})
    workspace = await harness.start_goal(directory=harness.project_directory / "part")
    await run_successfully(workspace, command)
    await workspace.close()
    await harness.run_and_merge(workspace, "echo new > file")
    assert await harness.list_changed_paths() == ["file"]


async def test_workspace_keeps_its_work_until_it_is_discarded(harness, layering):
    write_files(harness.project_directory, {"node_modules/a": "a"})
    await run_successfully(
        await harness.start_goal(),
        "echo 42 > answer.txt; echo b > node_modules/b; mkdir locked; chmod 0 locked",
    )
    await harness.project.close()
    harness.load_project()
    command = "cat answer.txt node_modules/*"
    assert await run_successfully(await harness.open_workspace("solo"), command) == "42\nab"
    await harness.project.discard_workspace("solo")
    assert await run_successfully(await harness.open_workspace("solo"), command) == "41\na"


async def test_new_workspace_has_setup_output_but_no_session_output(harness, layering):
    write_files(
        harness.project_directory, {".gitignore": "out\n*.so", "out/users": "", "node_modules/users": ""}
    )
    path_template = "out/{0} node_modules/{0} ~/{0} {0}.so"
    workspace = await harness.start_goal(
        setup=[f"for f in {path_template.format('setup')}; do echo setup > $f; done"]
    )
    await workspace.run_setup(is_first_run=True)
    await harness.run_and_merge(
        workspace,
        f"echo session | tee -a answer.txt {path_template.format('session')} {path_template.format('setup')}",
    )
    gate = await harness.open_workspace("gate")
    search_command = "grep -rl session . ~ --exclude-dir=.git | grep -v 'answer.txt$' || true"
    assert await run_successfully(gate, search_command) == ""
    output = await run_successfully(gate, f"cat {path_template.format('setup')} out/users node_modules/users")
    assert output == "\n".join(["setup"] * 4)


async def test_setup_reruns_only_in_a_new_sandbox_or_after_a_lock_file_change(harness):
    workspace = await harness.start_goal(setup=["true"])
    run_counts = [len(await workspace.run_setup())]
    for command in ("echo 42 > answer.txt", "mkdir web; echo {} > web/package-lock.json", "true"):
        await run_successfully(workspace, command)
        run_counts.append(len(await workspace.run_setup()))
    await workspace.close()
    assert [*run_counts, len(await workspace.run_setup())] == [1, 0, 1, 0, 1]


async def test_setup_stops_at_its_first_failure(harness):
    workspace = await harness.start_goal(setup=["true", "exit 5", "touch never"])
    assert [
        (command, result.exit_code) for command, result in await workspace.run_setup(is_first_run=True)
    ] == [
        ("true", 0),
        ("exit 5", 5),
    ]


async def test_failed_setup_is_retried_only_after_a_dependency_change(harness):
    write_files(harness.project_directory, {"api/requirements.txt": "wrong"})
    workspace = await harness.start_goal(setup=["grep right api/requirements.txt"])
    assert [len(await workspace.run_setup()) for _ in range(2)] == [1, 0]
    await run_successfully(workspace, "echo right > api/requirements.txt")
    assert [result.exit_code for _, result in await workspace.run_setup()] == [0]


async def test_ignored_build_directory_can_be_deleted_and_recreated(harness, layering):
    write_files(harness.project_directory, {".gitignore": "build", "build/old": ""})
    command = "rm -rf build && mkdir build && touch build/new && ls build"
    assert await run_successfully(await harness.start_goal(), command) == "new"


async def test_setup_can_delete_a_dependency_directory(harness):
    write_files(harness.project_directory, {"node_modules/old": ""})
    workspace = await harness.start_goal(
        setup=["rm -rf node_modules && mkdir node_modules && touch node_modules/new"]
    )
    assert [result.exit_code for _, result in await workspace.run_setup(is_first_run=True)] == [0]
    assert await run_successfully(await harness.open_workspace("gate"), "ls node_modules") == "new"


@linux_only
async def test_dependencies_are_not_copied(harness):
    if not await bubblewrap.can_overlay(paths.get_data_directory()):
        pytest.skip("no overlays on this file system")
    write_files(harness.project_directory, {"node_modules/a/index.js": "a"})
    assert await run_successfully(await harness.start_goal(), "cat node_modules/a/index.js") == "a"
    assert list(paths.get_data_directory().glob("goal/c*/**/index.js")) == []


@pytest.mark.parametrize("is_sandboxed", [True, False])
async def test_editable_install_imports_the_workspace_code(harness, layering, is_sandboxed):
    directory = make_project(
        harness.scratch_directory / "editable", {"src/thing.py": "VALUE = 1\n", ".gitignore": ".venv"}
    )
    subprocess.run(
        [Path(sys.executable).resolve(), "-m", "venv", "--without-pip", directory / ".venv"], check=True
    )
    [site_packages] = directory.glob(".venv/lib/*/site-packages")
    (site_packages / "thing.pth").write_text(f"{directory}/src\n")
    script = directory / ".venv/bin/check"
    script.write_text(f"#!{directory}/.venv/bin/python\nimport thing\nraise SystemExit(thing.VALUE != 1)\n")
    script.chmod(0o755)

    workspace = await harness.start_goal(directory=directory, sandbox=is_sandboxed)
    await run_successfully(workspace, "check")
    await harness.run_and_merge(workspace, "echo 'VALUE = 22' > src/thing.py")
    assert (await run_unchecked(await harness.open_workspace("gate"), "check")).exit_code == 1
