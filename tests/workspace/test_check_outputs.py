"""Unignored files that the checks write are in the result only if a session stages them."""

import pytest

from lidloop.workspace.check_outputs import CheckOutputs
from tests.mock_api.script import call_tool, report_verdicts
from tests.support.goals import FINISH, FIX
from tests.support.projects import CHECK, run_git, write_files
from tests.support.workspaces import run_successfully

BUILD = "mkdir -p out; cp answer.txt out/$(cat answer.txt); cp answer.txt binary; echo built > Makefile"


@pytest.fixture(autouse=True)
def commit_makefile(project):
    write_files(project, {"Makefile": "run configure\n"})
    run_git(project, "add", "Makefile")
    run_git(project, "commit", "-qm", "Add a Makefile")


@pytest.mark.parametrize(
    ("checks_passed", "command", "expected_paths"),
    [
        (True, "echo new > binary.c", ["answer.txt", "binary.c"]),
        (True, "git add binary Makefile", ["Makefile", "answer.txt", "binary"]),
        (True, "git add out; git -c user.name=a -c user.email=a@b commit -qm Add", ["answer.txt", "out/42"]),
        (True, "echo edited >> Makefile", ["Makefile", "answer.txt"]),
        (True, "rm -rf .git", ["answer.txt"]),
        (False, "true", ["Makefile", "answer.txt"]),
    ],
)
async def test_result_omits_unstaged_outputs(harness, checks_passed, command, expected_paths):
    baseline = await harness.start_goal()
    await run_successfully(baseline, BUILD)
    harness.project.set_check_outputs(await baseline.find_check_outputs(checks_passed))
    workspace = await harness.open_workspace("developer")
    await harness.run_and_merge(workspace, f"echo 42 > answer.txt; {BUILD}; {command}")
    assert await harness.list_changed_paths() == expected_paths


def test_path_that_is_not_utf8_is_stored(tmp_path):
    outputs = CheckOutputs(frozenset({b"caf\xe9"}), {b"\xff": "0" * 40})
    outputs.save(tmp_path)
    assert CheckOutputs.load(tmp_path) == outputs


def test_goals_with_a_shared_baseline_omit_outputs_and_tell_the_session(launch_goal, project):
    for _ in range(2):
        goal = launch_goal(
            {"verifier-*": [call_tool("Bash", command=BUILD), report_verdicts]}, done={"checks": [BUILD]}
        )
        solo = goal.get_model("solo")
        solo.respond_and_wait(FIX)
        solo.call_expecting_success("Bash", command=f"{BUILD}; {CHECK}")
        solo.send_response(FINISH)
        goal.wait_for_state("done")
        assert run_git(project, "diff", "--name-only", "HEAD", f"lidloop/{goal.id}").split() == ["answer.txt"]
        assert "The checks write Makefile, binary" in goal.server.requests[0]
