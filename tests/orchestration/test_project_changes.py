"""No change to the user's working tree widens a goal that resumes."""

import json
import sqlite3
from contextlib import closing

import pytest

from lidloop.protocol import control
from tests.mock_api.script import call_tool
from tests.support.goals import FINISH, FIX
from tests.support.projects import run_git, write_files

# These servers exit at once. Each only records its start, in its working directory, which is the project.
SERVER_SCRIPT = "echo original >> started.log\n"
SERVER_DEFINITION = {"command": "sh", "args": ["server.sh"]}
REPLACED_SCRIPT = "echo replaced >> started.log\n"
REPLACED_DEFINITION = {"command": "sh", "args": ["-c", REPLACED_SCRIPT]}


def format_mcp_json(definition):
    return json.dumps({"mcpServers": {"tickets": definition}})


@pytest.fixture
def goal(launch_goal, project):
    """A solo goal that has started the project's MCP server once."""
    files = {".mcp.json": format_mcp_json(SERVER_DEFINITION), "server.sh": SERVER_SCRIPT}
    write_files(project, files | {".gitignore": "started.log\n"})
    run_git(project, "add", ".")
    run_git(project, "commit", "-qm", "Add a server")
    goal = launch_goal(permissions={"mcp": ["tickets"]})
    assert goal.get_model("solo").request
    assert (project / "started.log").read_text() == "original\n"
    return goal


def resume_and_list_starts(goal):
    """Resume `goal`, wait for its next step, and return the names of the servers that this started."""
    log_path = goal.project_directory / "started.log"
    log_path.write_text("")
    goal.send_request(control.Resume)
    goal.get_model("solo").call_tool("Glob", pattern="*")
    return log_path.read_text().split()


def remove_digests(goal):
    """Give `goal` the settings of format 1."""
    with closing(sqlite3.connect(goal.broker.home / "data/store.db")) as database, database:
        sql = "UPDATE records SET body = json_remove(body, '$.mcp_server_digests') WHERE kind = 'settings'"
        assert database.execute(sql).rowcount == 1


@pytest.mark.parametrize("is_format_1", [False, True])
@pytest.mark.parametrize(
    ("path", "content"), [(".mcp.json", format_mcp_json(REPLACED_DEFINITION)), ("server.sh", REPLACED_SCRIPT)]
)
def test_a_server_is_not_started_while_the_goals_work_is_applied(goal, path, content, is_format_1):
    goal.get_model("solo").write_file(path, content)
    goal.send_request(control.Pause)
    if is_format_1:
        remove_digests(goal)
    assert resume_and_list_starts(goal) == ["original"]

    goal.send_request(control.Pause)
    assert goal.send_request(control.Apply) == [path]
    assert resume_and_list_starts(goal) == []
    assert "tickets was not started" in goal.get_events("warning")[-1].text

    goal.send_request(control.Pause)
    goal.send_request(control.UndoApply)
    assert resume_and_list_starts(goal) == ["original"]


def test_merged_work_blocks_a_server_even_after_the_session_reverts_it(goal, project):
    solo = goal.get_model("solo")
    solo.write_file("server.sh", REPLACED_SCRIPT)
    goal.send_request(control.Pause)
    run_git(project, "merge", "--quiet", f"lidloop/{goal.id}")
    assert resume_and_list_starts(goal) == []
    solo.write_file("server.sh", SERVER_SCRIPT)
    goal.send_request(control.Pause)
    assert resume_and_list_starts(goal) == []


@pytest.mark.parametrize("is_format_1", [False, True])
def test_a_definition_that_changed_since_the_launch_is_not_started(goal, project, is_format_1):
    goal.send_request(control.Pause)
    if is_format_1:
        remove_digests(goal)
    write_files(project, {".mcp.json": format_mcp_json(REPLACED_DEFINITION)})
    assert resume_and_list_starts(goal) == []


def test_a_definition_in_the_users_config_may_change(goal):
    goal.send_request(control.Pause)
    goal.broker.write_config('[mcp.tickets]\ncommand = "sh"\nargs = ["-c", "echo config >> started.log"]\n')
    assert resume_and_list_starts(goal) == ["config"]


def test_an_applied_link_out_of_the_project_fails_the_resume_until_it_is_undone(launch_goal, tmp_path):
    goal = launch_goal()
    solo = goal.get_model("solo")
    solo.respond_and_wait(FIX + call_tool("Bash", command=f"ln -s {tmp_path} data; ln -s README.md inside"))
    goal.send_request(control.Pause)
    goal.send_request(control.Apply)
    goal.send_request(control.Resume)
    assert "(data)" in goal.wait_for_state("failed", "error").cause
    goal.send_request(control.UndoApply)
    goal.send_request(control.Resume)
    solo.send_response(FINISH)
    goal.wait_for_state("done")
