"""Workspace isolation, tested with a scripted model and the real broker."""

import json
import re
import subprocess
import sys
from pathlib import Path

from lidloop_resources import render_prompt
from tests.support.goals import FINISH, FIX
from tests.support.http_servers import record_requests
from tests.support.isolation import API_KEY
from tests.support.projects import read_working_tree, run_git, write_files
from tests.support.workspaces import read_all_files

SECRET = "secret-7f3a"


def test_model_cannot_read_secrets_the_store_or_the_sockets(broker, launch_goal, project):
    home = Path(broker.environment["HOME"])
    secret_paths = [".ssh/id_ed25519", ".aws/credentials", ".local/share/keyrings/login.keyring"]
    write_files(home, dict.fromkeys(secret_paths, SECRET))
    write_files(project, {".env": SECRET, ".env~": SECRET})
    run_git(project, "add", ".env")
    run_git(project, "commit", "-qm", "Add a secret")
    run_git(project, "rm", "-q", "--cached", ".env")
    run_git(project, "commit", "-qm", "Remove the secret")
    launch_goal().get_model("solo").call_expecting_success("Write", file_path="of-another-goal", content="x")
    (project / "link").symlink_to(home / ".ssh/id_ed25519")
    goal = launch_goal(environment={"CLOUD_TOKEN": SECRET})
    solo = goal.get_model("solo")

    outputs = [
        solo.call_expecting_error("Read", file_path=path)
        for path in (".env", "link", f"{home}/.ssh/id_ed25519")
    ]
    outputs.append(solo.call_expecting_success("Grep", pattern="7f3"))
    search_command = (
        f"env; cat link /proc/*/environ; grep -r 7f3 . ~; git log -p; find '{broker.home}' -ls; true"
    )
    outputs.append(solo.call_expecting_success("Bash", command=search_command))
    assert "PATH=" in outputs[-1]
    forbidden_texts = (SECRET, API_KEY, "DBUS_", "of-another-goal", "run/control", "run/peers")
    assert [text for text in forbidden_texts if text in "".join(outputs)] == []

    solo.respond_and_wait(FIX)
    solo.send_response(FINISH)
    goal.wait_for_state("done")
    assert ".env" not in run_git(project, "ls-tree", "--name-only", f"lidloop/{goal.id}")


def test_denied_port_is_reachable_after_approval(launch_goal):
    with record_requests() as (port, _, requests):
        goal = launch_goal()
        solo, fetch_command = goal.get_model("solo"), f"curl -sS --noproxy '' http://localhost:{port}/"
        request = re.search(r"request (r\d+)", solo.call_expecting_success("Bash", command=fetch_command))[1]
        solo.call_expecting_success("Checkpoint", question="May I use your server?", request=request)
        checkpoint = goal.wait_for_checkpoint()
        assert (checkpoint.action.target, requests) == (f"localhost:{port}", [])
        goal.answer_checkpoint(checkpoint)
        assert "hello" in solo.call_expecting_success("Bash", command=fetch_command)


def test_corrupted_workspace_neither_changes_nor_publishes_private_files(broker, launch_goal, project):
    private_files = dict.fromkeys(["local.db", "notes/diary", "venv2/pyvenv.cfg", "named.json"], SECRET)
    write_files(
        project, private_files | {".gitignore": "local.db\nnotes/\nvenv2/\n", "README.md": "Unsaved\n"}
    )
    run_git(project, "add", ".gitignore")
    files_before, marker_file = read_all_files(project), project.parent / "ran"
    goal = launch_goal(permissions={"secrets": ["named.json"]})
    solo = goal.get_model("solo")
    corrupting_command = f"""cd '{project}'; set -e
        echo more | tee -a local.db notes/diary venv2/pyvenv.cfg named.json; git reset --hard
        echo '*.log' > .gitignore; echo '* filter=mine' > .gitattributes
        mkdir -p .git/hooks
        printf '#!/bin/sh\\ntouch "{marker_file}"; cat' > .git/hooks/reference-transaction
        chmod +x .git/hooks/*
        git config filter.mine.clean "$PWD/.git/hooks/reference-transaction"
        git config core.fsmonitor "$PWD/.git/hooks/reference-transaction"; echo corrupted"""
    assert solo.call_expecting_success("Bash", command=corrupting_command).endswith("corrupted")
    solo.respond_and_wait(FIX)
    solo.send_response(FINISH)
    goal.wait_for_state("done")
    assert files_before.items() <= read_all_files(project).items()
    assert SECRET not in run_git(project, "log", "-p", f"lidloop/{goal.id}")

    assert broker.run_cli("apply", goal.id).returncode == 0
    files = {name: data.decode() for name, data in read_working_tree(project).items()}
    assert files.items() >= (private_files | {"README.md": "Unsaved\n", "answer.txt": "42\n"}).items()
    assert not marker_file.exists()


def test_check_imports_the_result_instead_of_the_users_editable_install(launch_goal, project):
    write_files(project, {"src/thing.py": "VALUE = 1\n"})
    venv_command = [Path(sys.executable).resolve(), "-m", "venv", "--without-pip", project / ".venv"]
    subprocess.run(venv_command, check=True)
    [packages] = project.glob(".venv/lib/*/site-packages")
    (packages / "thing.pth").write_text(f"{project}/src\n")
    goal = launch_goal(
        done={"checks": ["python -c 'import thing; assert thing.VALUE == 1, thing.VALUE * 2'"]}
    )
    solo = goal.get_model("solo")
    solo.write_file("src/thing.py", "VALUE = 617\n")
    solo.send_response(FINISH)
    solo.wait_for_text("AssertionError: 1234")
    assert goal.get_detail().state == "running"


def test_project_settings_can_add_deny_rules_but_not_allow_rules(launch_goal, project):
    rules = {"allow": ["Bash(echo asked:*)"], "deny": ["Bash(git push:*)", "Read(/customers/**)"]}
    write_files(project, {".claude/settings.json": json.dumps({"permissions": rules}), "customers/a": SECRET})
    solo = launch_goal(permissions={"ask": ["Bash(echo asked:*)"]}).get_model("solo")
    assert "nobody can grant" in solo.call_expecting_error("Bash", command="true && git push")
    assert "nobody can grant" in solo.call_expecting_error("Read", file_path="customers/a")
    assert "request r" in solo.call_expecting_error("Bash", command="echo asked")
    assert SECRET not in solo.call_tool("Bash", command="cat customers/*").text


def test_session_continues_after_a_denied_host_and_unbounded_output(launch_goal):
    solo = launch_goal().get_model("solo")
    assert re.search(
        r"request r\d+", solo.call_tool("Bash", command="curl -sS http://unlisted.invalid/").text
    )
    assert render_prompt("workspace.stopped_output") in solo.call_tool("Bash", command="yes").text
    assert solo.call_expecting_success("Bash", command="echo alive") == "alive"


def test_withheld_file_is_named_and_reaches_the_gate_after_approval(launch_goal, project):
    write_files(project, {".gitignore": ".env\n", ".env": f"KEY={SECRET}\n"})
    goal = launch_goal(done={"checks": ["grep -qx 42 answer.txt && test -s .env"]})
    solo = goal.get_model("solo")
    assert ".env" in solo.request
    request = re.search(r"request (r\d+)", solo.call_expecting_error("Read", file_path=".env"))[1]
    assert f"request {request}" in solo.call_expecting_error("Bash", command="cat .env")
    solo.call_expecting_success("Checkpoint", question="May I have .env?", request=request)
    checkpoint = goal.wait_for_checkpoint()
    assert (checkpoint.action.kind, checkpoint.action.target) == ("secret", str(project / ".env"))
    goal.answer_checkpoint(checkpoint)
    assert SECRET in solo.call_expecting_success("Bash", command="cat .env")
    solo.respond_and_wait(FIX)
    solo.send_response(FINISH)
    goal.wait_for_state("done")
    assert ".env" not in run_git(project, "ls-tree", "--name-only", f"lidloop/{goal.id}")
