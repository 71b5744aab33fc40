"""The branch has the goal's own changes and nothing private, in every commit."""

import json
import shutil

import pytest

from lidloop.errors import ErrorCode
from lidloop.host import paths
from lidloop.workspace.git.publish import Publication
from lidloop.workspace.git.snapshot_branches import find_snapshot_branches
from tests.support.errors import raises_error
from tests.support.projects import make_project, read_working_tree, run_git, write_files
from tests.support.workspaces import read_all_files, run_successfully
from tests.workspace.sample_project import LINES, format_replace_command, project, replace_line

__all__ = ["project"]

BASE_SUBJECT = "Add the uncommitted changes that the result depends on"
PRIVATE = "private-7f3a\n"


def read_log(directory, revisions="main..result"):
    """Return the subject and the changed paths of each commit, oldest first, on one line."""
    options = ["--reverse", "--format=%s:", "--name-status", "--no-renames"]
    return " ".join(run_git(directory, "log", *options, revisions).split())


def assert_private_text_is_unreachable(directory):
    assert PRIVATE not in run_git(directory, "log", "--all", "-p", "--text")


def add_submodule(harness):
    library = make_project(harness.scratch_directory / "library", {"code": "code\n", ".gitignore": "built"})
    options = ["-c", "protocol.file.allow=always", "submodule", "add", "-q"]
    run_git(harness.project_directory, *options, str(library), "lib")
    run_git(harness.project_directory, "commit", "-qm", "Add the library")


def convert_to_format_1(harness, published_tips=None):
    """Remove from the goal's snapshot what format 1 did not record, and return the reloaded `Project`."""
    directory = paths.get_data_directory() / "goal"
    snapshot = json.loads((directory / "snapshot").read_text())
    del snapshot["git_settings"], snapshot["all_ignore_rules"]
    (directory / "snapshot").write_text(json.dumps(snapshot))
    if published_tips:
        (directory / "published").write_text(json.dumps(published_tips))
    return harness.load_project()


def create_format_1_branch(directory, branch):
    """Create `branch` with a snapshot commit of the working tree, as format 1 did, and return its tip."""
    run_git(directory, "add", "--all")
    tree = run_git(directory, "write-tree").strip()
    run_git(directory, "reset", "-q")
    identity = ["-c", "user.name=Lidloop", "-c", "user.email=lidloop@localhost"]
    message = "Uncommitted work at the start"
    tip = run_git(directory, *identity, "commit-tree", "-p", "HEAD", "-m", message, tree).strip()
    run_git(directory, "branch", branch, tip)
    return tip


async def test_uncommitted_work_that_the_goal_did_not_change_is_in_no_commit(harness, project):
    write_files(project, dict.fromkeys(["other", "notes.md", "credentials.json", "staged"], PRIVATE))
    run_git(project, "add", "staged")
    run_git(project, "rm", "-q", "dir/file")
    files_before = read_all_files(project)
    await harness.create_result("chmod +x lines; ln -s lines link")
    await harness.project.delete_workspaces()
    publication = await harness.load_project().publish_branch("result")
    uncommitted_paths = ["credentials.json", "dir/file", "notes.md", "other", "staged"]
    assert publication == Publication("result", [], [], uncommitted_paths)
    assert read_log(project) == "Work: M lines A link"
    assert_private_text_is_unreachable(project)
    assert files_before.items() <= read_all_files(project).items()
    refs = run_git(project, "for-each-ref", "--format=%(refname)").split()
    assert refs == ["refs/heads/main", "refs/heads/result"]
    run_git(project, "fsck", "--strict")


async def test_change_that_is_only_staged_is_neither_published_nor_reported(harness, project):
    write_files(project, {"lines": PRIVATE, "other": PRIVATE})
    run_git(project, "add", ".")
    write_files(project, {"lines": LINES, "other": "other\n"})
    goal = await harness.create_result("echo more >> lines")
    assert await goal.publish_branch("result") == Publication("result", [], [], [])
    assert_private_text_is_unreachable(project)


@pytest.mark.parametrize("index_flag", [None, "--skip-worktree", "--assume-unchanged"])
async def test_uncommitted_work_in_a_changed_file_is_a_separate_commit(harness, project, index_flag):
    if index_flag:
        run_git(project, "update-index", index_flag, "lines", "other")
    write_files(project, {"lines": replace_line(LINES, 18, "user"), "other": PRIVATE})
    goal = await harness.create_result(format_replace_command(1, "goal"))
    assert await goal.publish_branch("result") == Publication("result", [], ["lines"], ["other"])
    assert read_log(project) == f"{BASE_SUBJECT}: M lines Work: M lines"
    diff = await goal.get_diff(goal.start_commit, goal.result_commit)
    assert (
        run_git(project, "diff", "--full-index", "result~", "result").split("@@", 1)[1]
        == diff.split("@@", 1)[1]
    )


@pytest.mark.parametrize(
    ("private_path", "goal_commands", "expected_log"),
    [
        ("notes", ["rm notes; touch new"], "Work: A new"),
        ("other", ["rm other"], "Work: D other"),
        ("other", ["echo other > other; touch new"], "Work: A new"),
        ("notes", ["echo x >> notes", "rm notes; touch new"], "Work: A new"),
        ("other", ["echo x >> other", "rm other"], "Work: D other"),
        ("other", ["cp other copy; echo x >> other", "mv copy other; touch new"], "Work: A new"),
    ],
)
async def test_uncommitted_work_that_the_result_does_not_depend_on_is_in_no_commit(
    harness, project, private_path, goal_commands, expected_log
):
    write_files(project, {private_path: PRIVATE})
    workspace = await harness.start_goal()
    for command in goal_commands:
        await harness.run_and_merge(workspace, command)
    assert (await harness.project.publish_branch("result")).base_paths == []
    assert read_log(project) == expected_log
    assert_private_text_is_unreachable(project)


async def test_renamed_untracked_file_is_reported_as_uncommitted_work(harness, project):
    write_files(project, {"notes": "notes\n"})
    goal = await harness.create_result("mv notes dir/notes")
    assert (await goal.publish_branch("result")).base_paths == ["notes"]
    assert read_log(project) == f"{BASE_SUBJECT}: A notes Work: A dir/notes D notes"


async def test_goal_can_swap_files_directories_and_links(harness, project):
    command = "rm -r dir other lines; echo x > dir; mkdir other; echo y > other/file; ln -s dir lines"
    await (await harness.create_result(command)).publish_branch("result")
    assert read_log(project) == "Work: A dir D dir/file T lines D other A other/file"


async def test_uncommitted_swap_is_published_only_if_the_result_depends_on_it(harness, project):
    shutil.rmtree(project / "dir")
    (project / "other").unlink()
    write_files(project, {"dir": PRIVATE, "other/private": PRIVATE})
    goal = await harness.create_result("rm dir; touch other/new")
    publication = await goal.publish_branch("result")
    assert publication == Publication("result", [], ["other"], ["dir/file", "other/private"])
    assert read_log(project) == f"{BASE_SUBJECT}: D other Work: A other/new"


@pytest.mark.parametrize(
    "variables",
    [
        {"XDG_CONFIG_HOME": "{}"},
        {"GIT_CONFIG_GLOBAL": "{}/gitconfig"},
        {"GIT_CONFIG_SYSTEM": "{}/gitconfig"},
        {
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": "core.excludesFile",
            "GIT_CONFIG_VALUE_0": "{}/git/ignore",
        },
        {"GIT_CONFIG_PARAMETERS": "'core.excludesFile={}/git/ignore'"},
    ],
    ids=lambda variables: next(iter(variables)),
)
@pytest.mark.parametrize("is_format_1", [False, True])
async def test_files_that_the_shells_git_ignores_are_in_no_commit(harness, project, variables, is_format_1):
    config = harness.scratch_directory / "config"
    write_files(
        config, {"git/ignore": "*.secret\n", "gitconfig": f"[core]\nexcludesFile = {config}/git/ignore"}
    )
    write_files(project, {"old.secret": PRIVATE})
    shell_environment = {name: value.format(config) for name, value in variables.items()}
    if not is_format_1:
        harness.environment |= shell_environment
    goal = await harness.create_result("cat old.secret > new.secret; echo x >> old.secret; touch new")
    if is_format_1:
        await convert_to_format_1(harness).upgrade_snapshot(shell_environment)
        goal = harness.load_project()
    publication = await goal.publish_branch("result")
    assert publication.off_branch_paths == (["new.secret", "old.secret"] if is_format_1 else [])
    assert read_log(project) == "Work: A new"


async def test_exclude_file_with_a_byte_order_mark_applies_to_new_files(harness, project):
    write_files(project, {".git/info/exclude": "\ufeff*.secret\r\n"})
    write_files(harness.home, {".config/git/ignore": "*.log"})
    await harness.create_result("touch new new.log new.secret")
    assert await harness.list_changed_paths() == ["new"]


async def test_commits_have_the_launching_shells_identity_and_a_trailer(harness, project):
    write_files(harness.home, {".gitconfig": "[user]\nname = Config Name\nemail = config@example.invalid\n"})
    write_files(project, {"other": "edited\n"})
    credential = {"GIT_CONFIG_KEY_0": "http.extraHeader", "GIT_CONFIG_VALUE_0": PRIVATE.strip()}
    harness.environment |= {"GIT_AUTHOR_NAME": "Shell Name", "GIT_CONFIG_COUNT": "1"} | credential
    await harness.create_result("echo more >> other")
    assert PRIVATE.strip() not in (paths.get_data_directory() / "goal/snapshot").read_text()
    harness.environment = {"HOME": str(harness.home)}
    await harness.load_project().publish_branch("result")
    log = run_git(project, "log", "--format=%an <%ae>, %cn, %(trailers:separator=;)", "main..result")
    assert log == "Shell Name <config@example.invalid>, Config Name, Generated-by: Lidloop\n" * 2


async def test_adopted_commit_replaces_the_earlier_result_on_the_branch(harness, project):
    workspace = await harness.start_goal()
    for command, message in (("touch first", "First"), ("mv first second", "Second")):
        await run_successfully(workspace, command)
        await harness.project.adopt_commit(await workspace.commit_changes(message))
        await harness.project.publish_branch("result")
    assert read_log(project) == "Second: A second"


@pytest.mark.parametrize("has_user_commit", [True, False])
async def test_branch_that_is_checked_out_or_has_user_commits_is_not_updated(
    harness, project, has_user_commit
):
    workspace = await harness.start_goal()
    await harness.run_and_merge(workspace, "touch first")
    await harness.project.publish_branch("result")
    run_git(project, "checkout", "-q", "result")
    await harness.project.publish_branch("result")
    if has_user_commit:
        run_git(project, "commit", "-q", "--allow-empty", "-m", "Mine")
        run_git(project, "checkout", "-q", "main")
    tip = run_git(project, "rev-parse", "result")
    await harness.run_and_merge(workspace, "touch second")
    with raises_error(ErrorCode.CONFLICT, "branch result"):
        await harness.project.publish_branch("result")
    assert run_git(project, "rev-parse", "result") == tip


async def test_format_1_branch_is_never_rewritten_or_extended(harness, project):
    write_files(project, {"notes.md": "notes\n"})
    old_tip = create_format_1_branch(project, "result")
    await harness.create_result("touch new")
    publication = await convert_to_format_1(harness, [old_tip]).publish_branch("result")
    assert publication == Publication("result-2", [], [], ["notes.md"])
    assert run_git(project, "rev-parse", "result").strip() == old_tip
    assert read_log(project, "main..result-2") == "Work: A new"


async def test_find_snapshot_branches_names_only_format_1_branches_with_uncommitted_work(harness, project):
    create_format_1_branch(project, "lidloop/clean")
    write_files(project, {"other": "edited\n"})
    create_format_1_branch(project, "lidloop/old")
    await (await harness.create_result("echo more >> other")).publish_branch("lidloop/new")
    directories = [project, project / "dir", harness.home, project / "absent"]
    assert await find_snapshot_branches(directories) == [(str(project), "lidloop/old")]


async def test_submodule_changes_are_off_the_branch_until_applied(harness, project):
    add_submodule(harness)
    write_files(project, {"lib/built": "built\n"})
    goal = await harness.create_result("cat lib/code lib/built > other; echo more >> lib/code")
    assert await goal.publish_branch("result") == Publication("result", ["lib/code"], [], [])
    assert read_log(project) == "Work: M other"
    assert await goal.list_undelivered_paths("result") == ["lib/code"]
    assert await goal.apply_result() == ["lib/code", "other"]
    assert (project / "other").read_text() == "code\nbuilt\n"
    assert await goal.list_undelivered_paths("result") == []


@pytest.mark.parametrize("is_initialized", [True, False])
async def test_result_that_is_only_in_a_submodule_gets_no_branch(harness, project, is_initialized):
    add_submodule(harness)
    if not is_initialized:
        run_git(project, "submodule", "deinit", "-q", "lib")
    goal = await harness.create_result("mkdir -p lib; touch lib/new")
    assert await goal.publish_branch("result") == Publication(None, ["lib/new"], [], [])
    assert run_git(project, "branch", "--list", "result") == ""


async def test_uncommitted_work_in_a_submodule_is_reported(harness, project):
    add_submodule(harness)
    write_files(project, {"lib/code": "edited\n"})
    goal = await harness.create_result("touch new")
    assert (await goal.publish_branch("result")).uncommitted_paths == ["lib"]


@pytest.mark.parametrize(
    ("git_commands", "expected_paths"),
    [
        ([], []),
        (["branch -D result"], ["new"]),
        (["branch -m result renamed"], []),
        (["merge -q result", "branch -d result"], []),
        (["merge -q --squash result", "commit -qm Squashed", "branch -D result"], []),
    ],
)
async def test_work_is_undelivered_only_if_no_ref_and_no_file_has_it(
    harness, project, git_commands, expected_paths
):
    goal = await harness.create_result("echo new > new")
    await goal.publish_branch("result")
    for command in git_commands:
        run_git(project, *command.split())
    assert await goal.list_undelivered_paths("result") == expected_paths


async def test_work_is_undelivered_if_the_project_was_deleted(harness, project):
    goal = await harness.create_result("echo new > new")
    await goal.publish_branch("result")
    await goal.apply_result()
    shutil.rmtree(project)
    assert await goal.list_undelivered_paths("result") == ["new"]


async def test_linked_worktree_gets_a_branch_on_its_own_head(harness, project):
    run_git(
        project, "worktree", "add", "-q", "-b", "side", str(worktree := harness.scratch_directory / "side")
    )
    goal = await harness.create_result("git status; echo new > other", directory=worktree)
    await goal.publish_branch("result")
    assert read_log(project, "side..result") == "Work: M other"


@pytest.mark.parametrize("files", [{}, {"file": "old", "notes": PRIVATE}])
@pytest.mark.parametrize("has_git", [True, False])
async def test_project_needs_no_commit_no_identity_and_no_git(harness, has_git, files):
    (directory := harness.scratch_directory / "new").mkdir()
    write_files(directory, files)
    if has_git:
        run_git(directory, "init", "-q")
    goal = await harness.create_result("echo new > file", directory=directory)
    assert bool(await goal.publish_branch("result")) is has_git
    if has_git:
        assert run_git(directory, "show", "result:file") == "new\n"
        assert_private_text_is_unreachable(directory)
    assert await goal.apply_result() == ["file"]
    assert read_working_tree(directory) == {name: text.encode() for name, text in files.items()} | {
        "file": b"new\n"
    }
    assert (directory / ".git").exists() is has_git


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
@pytest.mark.parametrize(
    ("attributes", "autocrlf", "expected_size"),
    [("* text eol=crlf", "false", 2), ("", "true", 2), ("", "false", 3), ("* filter=double", "false", 6)],
)
async def test_branch_stores_files_as_the_users_git_does(
    harness, attributes, autocrlf, expected_size, object_format
):
    (directory := harness.scratch_directory / "crlf").mkdir()
    run_git(directory, "init", "-q", "-b", "main", f"--object-format={object_format}")
    run_git(directory, "config", "core.autocrlf", autocrlf)
    run_git(directory, "config", "filter.double.clean", "sed p")
    write_files(directory, {".git/info/attributes": attributes})
    make_project(directory, {"file": "a\r\n", "same": "s\r\n"})
    (directory / "same").touch()  # so that git's cached status is stale
    goal = await harness.create_result("tr a b < file > new; mv new file", directory=directory)
    assert await goal.publish_branch("result") == Publication("result", [], [], [])
    assert read_log(directory) == "Work: M file"
    assert int(run_git(directory, "cat-file", "-s", "result:file")) == expected_size
    await goal.apply_result()
    assert (directory / "file").read_bytes() == b"b\r\n"


async def test_file_that_is_committed_with_crlf_keeps_it_under_text_auto(harness):
    directory = make_project(harness.scratch_directory / "crlf", {"file": "a\r\n"})
    write_files(directory, {".git/info/attributes": "* text=auto", "file": "a\r\nb\r\n"})
    await (await harness.create_result(r"printf 'c\r\n' >> file", directory=directory)).publish_branch(
        "result"
    )
    assert (
        run_git(directory, "log", "--format=", "--numstat", "main..result").split() == ["1", "0", "file"] * 2
    )


async def test_executable_bit_is_not_uncommitted_work_if_git_ignores_it(harness, project):
    run_git(project, "config", "core.fileMode", "false")
    for name in ("lines", "other"):
        (project / name).chmod(0o755)
    goal = await harness.create_result("echo more >> lines")
    assert await goal.publish_branch("result") == Publication("result", [], [], [])
    assert run_git(project, "ls-tree", "result", "lines").startswith("100644")
