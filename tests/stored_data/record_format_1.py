"""Record format_1.tar.xz: a data directory and its project, as release 67efc68 stores them.

This script imports that release's modules and test helpers, and none of the current ones. Check the release
out, run its `./start --help` with Python 3.11 to 3.13 to build `.venv`, and then, from that checkout:

    .venv/bin/python /path/to/record_format_1.py /path/to/format_1.tar.xz

It records under ROOT with the made-up ENVIRONMENT, so the archive describes no real machine. The archive's
`manifest.json` gives the ids, the root and the server URL, which a reader needs to relocate the data.
"""

import json
import os
import re
import shutil
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path.cwd()))

from lidloop.standin.script import call, report, say, think
from lidloop.wire import control, peers
from lidloop.wire.client import Client

from lidloop.host import paths
from tests.support import team
from tests.support.broker import Broker
from tests.support.goals import WAIT, Goal
from tests.support.isolation import isolated
from tests.support.projects import CHECK, FILES, make_project, write_files

ROOT = Path("/tmp/lidloop-format-1")
ENVIRONMENT = {"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "TZ": "UTC"}
CONFIG = """\
[model]
price = {input = 2, output = 9}

[permissions]
deny = ["Bash(git push:*)"]
"""
USER_FILES = {
    ".gitconfig": "[user]\nname = Test\nemail = test@example.invalid\n",
    ".claude/agents/restricted.md": (
        "---\nname: restricted\ndescription: The user's limits\ndisallowedTools: Bash(sort:*)\n---\nWork."
    ),
}
PROJECT_FILES = FILES | {
    ".gitignore": ".env\n",
    "CLAUDE.md": "End every file with a newline.\n",
    "deps.lock": "1\n",
    "private/customers.txt": "No session may read this.\n",
    ".claude/agents/broken.md": "---\nname: broken\ntools: [\n---\nNever loaded.",
    ".claude/agents/restricted.md": (
        "---\nname: restricted\ndescription: Cannot edit or search\nmodel: haiku\neffort: low\nmaxTurns: 90\n"
        "autoCompactWindow: 20000\ncolor: blue\npermissionMode: plan\n"
        "tools: Read, Write, Edit, Bash\ndisallowedTools: Edit, Bash(wc:*)\n---\nChange little."
    ),
}


def answer_request(goal, session, command, **answer):
    """Have `command` refused, raise the request as a checkpoint, and answer it."""
    request_id = re.search(r"request (r\d+)", session.refused("Bash", command=command))[1]
    goal.model("coordinator").do("Checkpoint", question=f"May we run {command}?", request=request_id)
    goal.answer(goal.until_checkpoint(), **answer)


def record_done_goal(goal):
    """A solo goal that exhausts its budget once, uses a subagent, passes the gate and is applied."""
    goal.launch(
        outcome="The README names the question",
        setup=["echo 2 > deps.lock"],
        done={"checks": ["grep question README.md"], "criteria": ["The README is one line"]},
        budget={"time": "1s"},
        permissions={"write": ["README.md"]},
        team={"developers": 0, "checkpoints": ["plan"]},
    )
    goal.until_state("paused", "budget")
    goal.do(control.Extend, seconds=3600)
    solo = goal.model("solo")
    solo.send(think("The plan comes first.") + call("Plan", text="Rewrite the README"))
    goal.answer(goal.until_checkpoint(), note="Keep it short")
    solo.do("Agent", description="Read the README", prompt="Say what the README holds")
    solo.do("Write", file_path="README.md", content="A project with one question.\n")
    solo.send(call("Finish", status="done", summary="The README names the question."))
    goal.until_state("done")
    goal.do(control.Apply)


def record_paused_goal(goal):
    """A team goal with an accepted, a working, a handed-over and a queued task."""
    goal.launch(
        constraints=["Add no dependency"],
        done={"checks": [CHECK], "criteria": ["The docs give the answer"], "timeout": "5m", "protect": []},
        budget={"time": "3h", "tokens": "4M", "cost": 15},
        permissions={
            "write": ["answer.txt", "docs/"],
            "secrets": ["EXAMPLE_TOKEN"],
            "peers": ["editor"],
            "allow": ["Bash(ls:*)"],
            "ask": ["Bash(touch:*)"],
            "deny": ["Bash(rm:*)", "Read(/private/**)"],
        },
        team={"developers": 2},
        compaction={"window": "60k"},
    )
    coordinator = goal.model("coordinator")
    coordinator.do("Plan", text="Write the docs, then fix the answer")
    coordinator.do("Note", text="The docs are Markdown", kind="decision")
    goal.do(control.Tell, "Write the answer in words")
    goal.do(control.Withdraw, 1)
    goal.do(control.Tell, "Write the answer in digits")
    team.deliver(goal, team.assign(goal, "Write the docs"), {"docs/answer.md": "It is 42.\n"})

    restricted = team.assign(goal, "Fix the answer", role="restricted", paths=["answer.txt"])
    team.hand_over(goal, restricted, {"answer.txt": "43\n"})
    team.resolve(goal, "t2", "rework", "43 is one too many")
    restricted.do("Write", file_path="answer.txt", content="42\n")
    answer_request(goal, restricted, "touch /tmp/for-the-goal", scope="goal")
    answer_request(goal, restricted, "touch /tmp/once", scope="once")
    restricted.do("Bash", command="touch /tmp/once")
    answer_request(goal, restricted, "touch /tmp/denied", approve=False)
    step = 0
    while not goal.events("compaction"):
        step += 1
        restricted.reply(say(f"Step {step}. " + "Long text. " * 600) + call("Bash", command=f"echo {step}"))
    restricted.do("Bash", command="sleep 600", run_in_background=True)

    team.hand_over(goal, team.assign(goal, "Write an index"), {"docs/index.md": "See answer.md.\n"})
    team.verify(goal, "t3")
    coordinator.do("Assign", title="Write a changelog", instructions="One line", after=["t2"])
    coordinator.do("SendMessage", to="editor", message="Is the index needed?")
    coordinator.do("Checkpoint", question="Which title?", options=["Answer", "Result"])
    coordinator.send(WAIT)
    goal.until_waiting("coordinator")
    goal.do(control.Pause)


def record_peers(broker, project, paused_goal_id):
    """Store unread messages, a muted peer and a proposal. Return the proposal's checkpoint id."""
    with Client(paths.peers_endpoint(), start=False) as client:
        client.call(peers.Send("ci", "editor", "The build is green", "key-1"))
        client.call(peers.Send("editor", f"{paused_goal_id}/coordinator", "The index is needed", "key-2"))
        client.call(peers.Send("noisy", "editor", "Hello", "key-3"))
        broker.call(control.Mute("noisy"))
        table = {"outcome": "The answer is 42", "done": {"checks": [CHECK]}, "team": {"developers": 0}}
        table["permissions"] = {"deny": ["Bash(curl:*)"]}
        return client.call(peers.Propose("editor", table, str(project), ENVIRONMENT)).id


def record_data():
    environment = isolated(ROOT)
    os.environ.update(environment)
    write_files(ROOT / "home", USER_FILES)
    project = make_project(ROOT / "project", PROJECT_FILES)
    write_files(project, {".env": "EXAMPLE=made-up\n"})
    broker = Broker(environment)
    broker.configure(CONFIG)
    done = Goal(broker, project, {"solo.1": say("It holds one line."), "verifier-*": [say("Hm."), report]})
    tampering = [call("Bash", command="echo changed >> docs/index.md"), report]
    paused = Goal(broker, project, {"verifier-2": tampering, "summary": say("answer.txt now holds 42.")})
    try:
        broker.start()
        with Client(paths.peers_endpoint(), start=False) as client:
            client.call(peers.Join("editor", about="Edits the docs"))
            client.call(peers.Leave("editor"))
        record_done_goal(done)
        record_paused_goal(paused)
        proposal_id = record_peers(broker, project, paused.id)
    except BaseException:
        print(done.story(), paused.story(), sep="\n")
        raise
    finally:
        broker.close()
        done.close()
        paused.close()
    return {
        "root": str(ROOT),
        "urls": [done.server.url, paused.server.url],
        "done_goal": done.id,
        "paused_goal": paused.id,
        "proposal": proposal_id,
    }


def anonymize_member(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    member.mtime = int(member.mtime)
    return member


def write_archive(archive_path, manifest):
    data_directory = ROOT / "lidloop/data"
    (ROOT / "manifest.json").write_text(json.dumps(manifest, indent=2))
    (data_directory / "broker.log").unlink(missing_ok=True)
    (data_directory / "store.ballast").unlink()  # reserved disk space, which the broker allocates again
    (data_directory / "runner").unlink()  # a copy of the host's shell, which the broker makes again
    for directory in (ROOT / "project/.git/hooks", *data_directory.glob("goals/*/work/trash")):
        shutil.rmtree(directory, ignore_errors=True)

    with closing(sqlite3.connect(data_directory / "store.db")) as database:
        database.execute("VACUUM")
    with tarfile.open(archive_path, "w:xz") as archive:
        for path in sorted(ROOT.iterdir()):
            archive.add(path, path.name, filter=anonymize_member)


def main():
    archive_path = Path(sys.argv[1]).resolve()
    os.environ.clear()
    os.environ.update(ENVIRONMENT)
    (ROOT / "lidloop").mkdir(parents=True)
    try:
        write_archive(archive_path, record_data())
    finally:
        shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
