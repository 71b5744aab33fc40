"""Finding the project, and merging and comparing the work of its workspaces."""

import asyncio

import pytest

from lidloop.errors import ErrorCode
from lidloop_resources import render_prompt
from tests.support.errors import raises_error
from tests.support.projects import make_project, run_git, write_files
from tests.support.workspaces import run_successfully
from tests.workspace.sample_project import format_replace_command, project

__all__ = ["project"]


async def test_concurrent_merges_succeed_and_a_repeated_merge_changes_nothing(harness):
    workspaces = [await harness.start_goal(), await harness.open_workspace("t2")]
    for workspace, line in zip(workspaces, (1, 18), strict=True):
        await run_successfully(workspace, format_replace_command(line, "changed"))
    commits = [await workspace.commit_changes("Work") for workspace in workspaces]
    conflicts = await asyncio.gather(*(harness.project.merge_commit(commit, "Merge") for commit in commits))
    assert conflicts == [[], []]
    result_commit = harness.project.result_commit
    assert await harness.load_project().merge_commit(commits[0], "Again") == []
    assert harness.project.result_commit == result_commit
    assert await run_successfully(await harness.open_workspace("gate"), "grep -c changed lines") == "2"


async def test_conflicting_merge_changes_nothing_until_the_markers_are_resolved(harness):
    first, second = await harness.start_goal(), await harness.open_workspace("t2")
    await harness.run_and_merge(first, f"{format_replace_command(1, 'first')}; rm other")
    result_commit = harness.project.result_commit
    await run_successfully(second, format_replace_command(1, "second"))
    assert await harness.project.merge_commit(await second.commit_changes("Second"), "Second") == ["lines"]
    assert await second.merge_latest_result() == ["lines"]
    output = await run_successfully(second, "ls; git status --short; grep -c -e first -e second lines")
    assert output == "dir\nlines\n2"
    assert await harness.project.merge_commit(await second.commit_changes("Markers"), "Markers") == ["lines"]
    assert harness.project.result_commit == result_commit

    await harness.run_and_merge(second, "grep -v -e '^[<=>]' -e first lines > new; mv new lines")
    assert await first.merge_latest_result() == []
    assert await run_successfully(first, "sed -n 2p lines") == "second"


async def test_diff_is_limited_by_literal_paths_and_by_size(harness):
    goal = await harness.create_result("echo new > other; seq 9999 > '*'")
    commits = goal.start_commit, goal.result_commit
    diff = await goal.get_diff(*commits)
    assert "+new" in diff
    assert "+new" not in await goal.get_diff(*commits, ["*"])
    marker = render_prompt("workspace.cut", count=len(diff) - 100)
    assert await goal.get_diff(*commits, max_bytes=100) == f"{diff[:100]}\n{marker}"


async def test_patch_reproduces_binary_and_non_utf8_files(harness, project):
    goal = await harness.create_result(r"printf '\0\377' > binary; printf 'caf\351\r\n' > other")
    patch = harness.scratch_directory / "patch"
    await goal.write_patch(goal.start_commit, goal.result_commit, patch)
    run_git(project, "apply", "--whitespace=nowarn", str(patch))
    assert [(project / name).read_bytes() for name in ("binary", "other")] == [b"\0\xff", b"caf\xe9\r\n"]


async def test_revert_paths_restores_modified_and_deleted_files_and_drops_added_ones(harness):
    goal = await harness.create_result("echo x | tee lines added kept; rm other")
    commit = await goal.revert_paths(goal.result_commit, ["lines", "added", "other"])
    assert await goal.list_changed_paths(goal.start_commit, commit) == ["kept"]


async def test_find_modified_paths_compares_the_working_tree_with_the_snapshot(harness, project):
    await harness.load_project().take_snapshot()
    write_files(project, {"other": "edited\n", "added": ""})
    (project / "dir/file").unlink()
    paths = ["lines", "other", "added", "dir/file", "absent"]
    assert await harness.project.find_modified_paths(paths) == ["other", "added", "dir/file"]


async def test_subdirectory_project_reads_the_whole_repository_and_delivers_only_itself(harness, project):
    write_files(project, {"notes": "private\n"})
    goal = await harness.create_result("cat ../other >> file; echo x > ../lines", directory=project / "dir")
    assert await harness.list_changed_paths() == ["file"]
    assert "+++ b/file\n" in await goal.get_diff(goal.start_commit, goal.result_commit, ["file"])
    assert (await goal.publish_branch("result")).uncommitted_paths == ["../notes"]
    assert run_git(project, "diff", "--name-only", "main", "result") == "dir/file\n"
    assert await goal.apply_result() == ["file"]
    assert (project / "dir/file").read_text() == "file\nother\n"


@pytest.mark.parametrize("git_files", [{"inner/.git": "gitdir: ../gone"}, {"inner/.git/stray": ""}])
async def test_submodule_without_its_repository_still_has_its_files(harness, project, git_files):
    run_git(project, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},inner")
    run_git(project, "commit", "-qm", "Add a submodule")
    write_files(project, {"inner/file": "there"} | git_files)
    assert await run_successfully(await harness.start_goal(), "cat inner/file") == "there"


@pytest.mark.parametrize("ignore_rule", ["", "*"])
async def test_enclosing_dotfiles_or_ignoring_repository_is_not_used(harness, project, ignore_rule):
    root = project if ignore_rule else make_project(harness.home, {".profile": "private"})
    write_files(root, {".gitignore": ignore_rule, "code/file": "file"})
    workspace = await harness.start_goal(directory=root / "code")
    assert await run_successfully(workspace, "git ls-files :/") == "file"
    assert await harness.project.publish_branch("result") is None


async def test_home_directory_is_rejected_as_a_project(harness):
    with raises_error(ErrorCode.INVALID_VALUE, "keys and settings"):
        await harness.start_goal(directory=harness.home)


async def test_unusual_names_and_bytes_are_published_and_applied_unchanged(harness, layering):
    directory = make_project(harness.scratch_directory / "Mes idées, v1: l'été $x", {"à b.txt": "x"})
    write_files(directory, {"node_modules/a": "a"})
    names = ["new\nline", '-"quo\\ted"', "日本 語"]
    for name in names:
        (directory / name).write_bytes(b"\0\xff\r\n")
    command = 'for f in ./*; do cat node_modules/a >> "$f"; done; true'
    goal = await harness.create_result(command, name="go al:é,'", directory=directory)
    await goal.publish_branch("result")
    assert sorted(await goal.apply_result()) == sorted([*names, "à b.txt"])
    assert [(directory / name).read_bytes() for name in names] == [b"\0\xff\r\na"] * 3
    run_git(directory, "add", "--", *names, "à b.txt")
    assert run_git(directory, "diff", "--cached", "result") == ""
