"""Apply and undo merge with the user's edits, and change either every file or none."""

import asyncio
import json
import os

import pytest

from lidloop.errors import ErrorCode
from lidloop.host import paths
from lidloop.workspace.git import repository
from lidloop.workspace.git.working_tree import WorkingTree
from tests.support.errors import raises_error
from tests.support.projects import read_working_tree, run_git, write_files
from tests.support.workspaces import read_all_files, read_tree_state, run_successfully
from tests.workspace.sample_project import LINES, format_replace_command, project, replace_line

__all__ = ["project"]

EDIT_FIRST_LINE = format_replace_command(1, "goal")


def get_permissions(directory, *names):
    return [(directory / name).stat().st_mode & 0o7777 for name in names]


async def test_apply_merges_with_later_edits_and_commits(harness, project):
    (project / "lines").chmod(0o600)
    goal = await harness.create_result(f"{EDIT_FIRST_LINE}; rm -r dir; echo now a file > dir")
    write_files(project, {"other": "committed\n"})
    run_git(project, "commit", "-qam", "Later")
    write_files(project, {"lines": replace_line(LINES, 18, "user")})
    git_files = read_all_files(project / ".git")
    assert await goal.apply_result() == ["dir", "dir/file", "lines"]
    merged = replace_line(replace_line(LINES, 18, "user"), 1, "goal").encode()
    assert read_working_tree(project) == {"lines": merged, "other": b"committed\n", "dir": b"now a file\n"}
    assert get_permissions(project, "lines") == [0o600]
    assert read_all_files(project / ".git") == git_files
    assert await goal.apply_result() == []


@pytest.mark.parametrize(
    ("command", "user_files"),
    [
        (EDIT_FIRST_LINE, {"lines": replace_line(LINES, 1, "user")}),
        ("rm lines", {"lines": "edited"}),
        ("echo goal > new", {"new": "user", ".gitignore": "new"}),
        ("mkdir new; touch new/file", {"new": "user"}),
        ("rm -r dir; touch dir", {"dir/user": "user", ".gitignore": "user"}),
    ],
)
async def test_apply_changes_nothing_on_a_conflict(harness, project, command, user_files):
    goal = await harness.create_result(f"echo goal > other; {command}")
    write_files(project, user_files)
    files_before = read_all_files(project)
    with raises_error(ErrorCode.CONFLICT, "Nothing was applied"):
        await goal.apply_result()
    assert read_all_files(project) == files_before


async def test_apply_keeps_permissions_through_edits_renames_and_mode_changes(harness, project):
    for name, permissions in {"lines": 0o640, "other": 0o600, "dir/file": 0o750}.items():
        (project / name).chmod(permissions)
    goal = await harness.create_result(
        "chmod +x lines; mv other renamed; chmod -x dir/file; echo x >> dir/file"
    )
    await goal.apply_result()
    assert get_permissions(project, "lines", "renamed", "dir/file") == [0o750, 0o600, 0o640]


async def test_apply_carries_a_later_edit_into_a_renamed_file(harness, project):
    goal = await harness.create_result("mv lines renamed")
    write_files(project, {"lines": f"{LINES}user\n"})
    assert await goal.apply_result() == ["lines", "renamed"]
    assert (project / "renamed").read_text() == f"{LINES}user\n"


async def test_later_result_replaces_an_applied_one_and_undo_removes_both(harness, project):
    expected_files = read_working_tree(project) | {"lines": f"{LINES}user\n".encode()}
    workspace, goal = await harness.start_goal(), harness.project
    await run_successfully(workspace, f"{EDIT_FIRST_LINE}; mkdir tmp; echo x > tmp/file; echo new > other")
    await goal.adopt_commit(await workspace.commit_changes("Unfinished"))
    await goal.apply_result()
    run_git(project, "checkout", "-q", "other")
    (project / "lines").write_text((project / "lines").read_text() + "user\n")

    await run_successfully(workspace, f"{format_replace_command('goal', 'second')}; rm tmp/file")
    await goal.adopt_commit(await workspace.commit_changes("Done"))
    assert await goal.apply_result() == ["lines", "other", "tmp/file"]
    assert read_working_tree(project) == {
        "lines": replace_line(LINES, 1, "second").encode() + b"user\n",
        "other": b"new\n",
        "dir/file": b"file\n",
    }
    assert await goal.undo_apply() == ["lines", "other"]
    assert read_working_tree(project) == expected_files
    assert not (project / "tmp").exists()


async def test_apply_and_undo_never_write_through_a_symlink(harness, project):
    (outside := harness.scratch_directory / "outside").mkdir()
    workspace = await harness.start_goal()
    await harness.run_and_merge(workspace, f"ln -s '{outside}' link")
    await harness.project.apply_result()
    await harness.run_and_merge(workspace, "rm link; mkdir link; echo x > link/file")
    assert await harness.project.apply_result() == ["link", "link/file"]
    assert list(outside.iterdir()) == []

    (project / "link").replace(outside)
    (project / "link").symlink_to(outside)
    assert await harness.project.undo_apply() == ["link"]
    assert read_working_tree(outside) == {"file": b"x\n"}


@pytest.mark.skipif(os.getuid() == 0, reason="root can write to any directory")
async def test_apply_changes_nothing_if_a_directory_is_read_only(harness, project):
    goal = await harness.create_result("echo new | tee dir/file > other")
    files_before = read_working_tree(project)
    (project / "dir").chmod(0o555)
    with raises_error(ErrorCode.IO_ERROR, "Nothing was applied"):
        await goal.apply_result()
    assert read_working_tree(project) == files_before


async def test_apply_refuses_two_spellings_of_one_file(harness, project):
    goal = await harness.create_result("mv other OTHER")
    if not (project / "OTHER").exists():
        (project / "OTHER").hardlink_to(project / "other")  # as a case-insensitive file system shows it
    with raises_error(ErrorCode.CONFLICT, "other"):
        await goal.apply_result()


async def test_edit_during_apply_is_kept_and_the_other_files_are_reverted(harness, project, monkeypatch):
    goal = await harness.create_result("echo goal | tee dir/file lines > other")
    expected_files = read_working_tree(project) | {"other": b"user\n"}
    install_file = WorkingTree.install_file

    def install_file_while_user_edits(*arguments):
        write_files(project, {"other": "user\n"})
        return install_file(*arguments)

    monkeypatch.setattr(WorkingTree, "install_file", install_file_while_user_edits)
    with raises_error(ErrorCode.CONFLICT, "other changed"):
        await goal.apply_result()
    assert (read_working_tree(project), goal.applied_commit) == (expected_files, None)


async def test_two_goals_in_one_project_are_published_applied_and_undone_independently(harness, project):
    first = await harness.create_result(format_replace_command(1, "a"), name="a")
    second = await harness.create_result(format_replace_command(18, "b"), name="b")
    await asyncio.gather(first.publish_branch("lidloop/a"), second.publish_branch("lidloop/b"))
    assert "b" not in run_git(project, "show", "lidloop/a:lines")
    assert [await first.apply_result(), await second.apply_result()] == [["lines"], ["lines"]]
    assert {"a", "b"} < set((project / "lines").read_text().split())
    await first.undo_apply()
    assert (project / "lines").read_text() == replace_line(LINES, 18, "b")


async def test_name_that_is_not_utf8_is_applied_and_undone(harness, project):
    goal = await harness.create_result("touch $'caf\\xe9' || touch $'caf\\xef\\xbf\\xbd'")
    assert await goal.apply_result() == ["caf\ufffd"]
    assert len(list(project.glob("caf?"))) == 1
    assert await goal.undo_apply() == ["caf\ufffd"]
    assert list(project.glob("caf?")) == []


@pytest.mark.parametrize(
    "command",
    [
        "rm -r dir other; echo x > dir; mkdir -p other/a; echo y > other/a/file",
        "rm -r dir lines; ln -s other dir; ln -s absent lines",
        "rm link; mkdir link; touch link/file empty/file",
        "mv dir moved; chmod +x lines other",
    ],
)
async def test_undo_restores_every_file_directory_and_permission(harness, project, command, monkeypatch):
    monkeypatch.setattr(repository, "BLOB_BATCH_BYTES", 1)
    for directory in ("empty", "dir/empty"):
        (project / directory).mkdir()
    (project / "link").symlink_to("dir")
    for name, permissions in {"dir": 0o710, "dir/file": 0o400, "lines": 0o664, "other": 0o600}.items():
        (project / name).chmod(permissions)
    state_before = read_tree_state(project)
    goal = await harness.create_result(f"mkdir -p empty; {command}")
    applied_paths = await goal.apply_result()
    applied_state = read_tree_state(project)
    assert await goal.undo_apply() == applied_paths != []
    assert (read_tree_state(project), goal.applied_commit) == (state_before, None)
    assert await goal.undo_apply() == []
    await goal.apply_result()
    assert read_tree_state(project) == applied_state


async def test_undo_keeps_later_edits_and_changes_that_the_user_made_first(harness, project):
    goal = await harness.create_result(f"{EDIT_FIRST_LINE}; echo same > other; mkdir new; touch new/file")
    write_files(project, {"other": "same\n"})
    await goal.apply_result()
    write_files(project, {"lines": (project / "lines").read_text() + "user\n", "new/user": "user\n"})
    (project / "lines").chmod(0o600)
    assert await goal.undo_apply() == ["lines", "new/file"]
    assert read_working_tree(project) == {
        "lines": f"{LINES}user\n".encode(),
        "other": b"same\n",
        "dir/file": b"file\n",
        "new/user": b"user\n",
    }
    assert get_permissions(project, "lines") == [0o600]


@pytest.mark.parametrize(
    "user_files",
    [{"lines": replace_line(LINES, 1, "user")}, {"new": "user"}, {"other": "user"}, {"other/file": "user"}],
)
async def test_undo_changes_nothing_if_it_would_overwrite_a_later_edit(harness, project, user_files):
    goal = await harness.create_result(f"{EDIT_FIRST_LINE}; echo new > new; rm other")
    await goal.apply_result()
    write_files(project, user_files)
    state_before = read_tree_state(project)
    with raises_error(ErrorCode.CONFLICT, "Nothing was undone"):
        await goal.undo_apply()
    assert (read_tree_state(project), goal.applied_commit) == (state_before, goal.result_commit)


async def test_apply_keeps_the_project_directory_even_if_it_becomes_empty(harness, project):
    goal = await harness.create_result("rm file", directory=project / "dir")
    assert await goal.apply_result() == ["file"]
    assert list((project / "dir").iterdir()) == []


async def test_result_that_format_1_applied_is_not_applied_twice_and_cannot_be_undone(harness, project):
    goal = await harness.create_result("echo goal > other")
    (paths.get_data_directory() / "goal/applied").write_text(json.dumps(goal.result_commit))
    write_files(project, {"other": "goal, edited\n"})
    assert await goal.apply_result() == []
    with raises_error(ErrorCode.INVALID_STATE, "git apply --reverse"):
        await goal.undo_apply()
