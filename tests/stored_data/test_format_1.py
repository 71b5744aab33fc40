"""A data directory written by release 67efc68 opens whole. record_format_1.py describes its content."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from lidloop import Peer
from lidloop.contract.types import BudgetAmounts
from lidloop.goal.records import GoalInternalState, GoalSettings, Grant, PermissionRequest, VerifierAssignment
from lidloop.messaging.external_peers import ExternalPeer
from lidloop.protocol import control, peers, records
from lidloop.sandbox.bubblewrap import can_overlay
from lidloop.session.transcript import ContextRange, RequestPrefix
from lidloop.workspace.git.snapshot import Snapshot
from tests.mock_api.script import emit_text
from tests.support.broker import BrokerHarness
from tests.support.goals import FINISH, SOLVE, WAIT
from tests.support.isolation import create_isolated_environment
from tests.support.projects import run_git
from tests.support.reviews import continue_goal, finish_goal
from tests.support.team import get_task, resolve_task, verify_task

ARCHIVE_PATH = Path(__file__).with_name("format_1.tar.xz")
RECORD_TYPES = {
    "background": list[str],
    "checkpoint": records.Checkpoint,
    "correction": records.Correction,
    "errand": VerifierAssignment,  # format 1 stored these keys for subagents too
    "evidence": records.Evidence,
    "frame": RequestPrefix,
    "goal": records.Goal,
    "grant": Grant,
    "handover": str,
    "heard": dict[int, bool],
    "marks": GoalInternalState,
    "note": records.Note,
    "notice": records.Notification,
    "outsider": ExternalPeer,
    "plan": str,
    "proposal": control.Launch,
    "refusal": PermissionRequest,
    "resolution": str,
    "session": records.Session,
    "settings": GoalSettings,
    "span": ContextRange,
    "task": records.Task,
}


class StoredData:
    """The archive, extracted to `root`, with the recorded paths replaced by their new locations."""

    def __init__(self, root):
        with tarfile.open(ARCHIVE_PATH) as archive:
            archive.extractall(root, filter="tar")
        self.root = root
        self.manifest = json.loads((root / "manifest.json").read_text())
        self.snapshot_paths = sorted(root.glob("lidloop/data/goals/*/work/snapshot"))
        self.replace_text(self.manifest["root"], str(root))

    def execute(self, sql, *parameters):
        with closing(sqlite3.connect(self.root / "lidloop/data/store.db")) as database, database:
            return database.execute(sql, parameters).fetchall()

    def replace_text(self, old, new):
        # A request prefix must stay as it is, because thinking blocks are signed against it.
        self.execute("UPDATE records SET body = replace(body, ?, ?) WHERE kind != 'frame'", old, new)
        for path in self.snapshot_paths:
            path.write_text(path.read_text().replace(old, new))


@pytest.fixture
async def stored_data(tmp_path_factory):
    data = StoredData(tmp_path_factory.mktemp("stored"))
    if not await can_overlay(data.root):
        data.replace_text('"overlay":true', '"overlay":false')
    return data


@pytest.fixture
def own_broker(stored_data):
    """A broker that has opened the stored data."""
    broker = BrokerHarness(create_isolated_environment(stored_data.root))
    try:
        yield broker.start()
    finally:
        broker.close()


@pytest.fixture
def open_goal(stored_data, prepare_goal):
    """A function that returns the harness of a stored goal, whose requests go to a new mock API server."""

    def open_goal(goal_id, scripts=None):
        goal = prepare_goal(scripts, stored_data.root / "project")
        goal.id = goal_id
        for url in stored_data.manifest["urls"]:
            stored_data.replace_text(url, goal.server.url)
        return goal

    return open_goal


def select_stored_keys(value, stored):
    """Return `value` without the object keys, at any depth, that `stored` lacks."""
    if isinstance(value, dict) and isinstance(stored, dict):
        return {key: select_stored_keys(value[key], stored[key]) for key in value if key in stored}
    if isinstance(value, list) and isinstance(stored, list) and len(value) == len(stored):
        return list(map(select_stored_keys, value, stored, strict=True))
    return value


def assert_round_trip(text, record_type):
    encoded = msgspec.json.encode(msgspec.json.decode(text, type=record_type))
    stored = json.loads(text)
    assert select_stored_keys(json.loads(encoded), stored) == stored


def test_every_record_reencodes_with_its_stored_keys_and_values(stored_data):
    rows = stored_data.execute("SELECT kind, id, body FROM records")
    assert {kind for kind, _, _ in rows} == RECORD_TYPES.keys()
    for kind, _, body in rows:
        assert_round_trip(body, RECORD_TYPES[kind])
    assert len(stored_data.snapshot_paths) == 2
    for path in stored_data.snapshot_paths:
        assert_round_trip(path.read_text(), Snapshot)


def test_every_event_is_listed_with_its_stored_data(stored_data, own_broker, broker):
    rows = stored_data.execute("SELECT seq, goal, session, kind, text, data FROM events ORDER BY seq")
    logs = [["--outside"], [stored_data.manifest["done_goal"]], [stored_data.manifest["paused_goal"]]]
    lines = [line for log in logs for line in broker.run_cli("log", *log, "--json").stdout.splitlines()]
    events = {event["seq"]: event for event in map(json.loads, lines)}
    assert len(rows) > 200
    for seq, goal_id, session, kind, text, data in rows:
        stored = {
            "goal": goal_id,
            "session": session,
            "kind": kind,
            "text": text,
            "data": json.loads(data),
        }
        assert select_stored_keys(events[seq], stored) == stored


def test_the_done_goal_keeps_its_result_evidence_cost_and_transcripts(stored_data, own_broker, open_goal):
    goal = open_goal(stored_data.manifest["done_goal"])
    detail = goal.get_detail()
    assert (detail.state, detail.detail, detail.applied) == ("done", "The README names the question.", True)
    assert (detail.plan, detail.budget.seconds) == ("Rewrite the README", 3601)
    assert [(checkpoint.state, checkpoint.note) for checkpoint in detail.checkpoints] == [
        ("approved", "Keep it short")
    ]
    assert [evidence.passed for evidence in detail.evidence] == [False, True, True]
    assert goal.read_result_file("README.md") == "A project with one question.\n"
    assert "+A project with one question." in goal.send_request(control.GetDiff)
    assert "grep question README.md exits 0" in goal.send_request(control.GetReport)
    cost = goal.send_request(control.GetCost)
    assert {spend.name for spend in cost.by_session} == {"solo", "solo.1", "verifier-1"}
    assert sum(spend.tokens for spend in cost.by_session) == detail.spent.tokens > 0
    assert "It holds one line." in goal.send_request(control.GetTranscript, "solo.1")[-1].text
    assert "done" in [notification.kind for notification in goal.broker.call(control.ClaimNotifications())]


def test_the_paused_goal_keeps_its_contract_tasks_corrections_and_checkpoints(
    stored_data, own_broker, open_goal
):
    detail = open_goal(stored_data.manifest["paused_goal"]).get_detail()
    assert (detail.state, detail.reason, detail.tasks_done, detail.tasks_total) == ("paused", "user", 1, 4)
    assert detail.project_directory == str(stored_data.root / "project")
    assert detail.budget == BudgetAmounts(3 * 3600, 4_000_000, 15)
    assert detail.contract.constraints == ["Add no dependency"]
    assert detail.contract.permissions.deny == ["Bash(git push:*)", "Bash(rm:*)", "Read(/private/**)"]
    assert [(task.state, task.role, task.paths, task.dependencies) for task in detail.tasks] == [
        ("accepted", "developer", None, []),
        ("working", "restricted", ["answer.txt"], []),
        ("handed_over", "developer", None, []),
        ("queued", "developer", None, ["t2"]),
    ]
    assert [(correction.text, correction.withdrawn) for correction in detail.corrections] == [
        ("Write the answer in words", True),
        ("Write the answer in digits", False),
    ]
    assert [note.text for note in detail.notes] == ["The docs are Markdown"]
    assert [checkpoint.state for checkpoint in detail.checkpoints] == [
        "approved",
        "approved",
        "denied",
        "open",
    ]
    assert detail.sessions[0].waiting_for == "editor"


def test_external_peers_keep_their_unread_messages_and_mute_state(stored_data, own_broker, broker):
    states = {peer.name: peer.state for peer in broker.call(peers.Peers())}
    assert (states["ci"], states["noisy"]) == ("offline", "muted")
    with Peer("editor") as editor:
        texts = [editor.receive(timeout=0).text for _ in range(3)]
    assert texts == ["Is the index needed?", "The build is green", "Hello"]


def test_the_stored_proposal_starts_with_its_contract_when_approved(stored_data, own_broker, open_goal):
    [(body,)] = stored_data.execute("SELECT body FROM records WHERE kind = 'proposal'")
    goal = open_goal(json.loads(body)["id"], SOLVE)
    goal.broker.call(control.Answer(stored_data.manifest["proposal"], True, environment=goal.environment))
    assert "Bash(curl:*)" in goal.wait_for_state("done").contract.permissions.deny


def test_the_paused_goal_resumes_under_its_restrictions_and_reaches_done(stored_data, own_broker, open_goal):
    goal = open_goal(stored_data.manifest["paused_goal"], {"t4": WAIT})
    old_branch = f"lidloop/{goal.id}"
    old_tip = run_git(goal.project_directory, "rev-parse", old_branch)
    goal.send_request(control.Resume, goal.environment)
    coordinator, restricted = goal.get_model("coordinator"), goal.get_model("t2")

    assert "The index is needed" in coordinator.request
    for expected in ("answer.txt now holds 42.", "Write the answer in digits", "43 is one too many"):
        assert expected in restricted.request
    assert "Step 1. " not in restricted.request  # the summary replaced it
    assert "sleep 600" in restricted.request.latest_user_text
    assert "42" in restricted.call_expecting_success("Bash", command="cat answer.txt")

    restricted.call_expecting_success("Bash", command="touch /tmp/for-the-goal")
    for command in ("touch /tmp/once", "touch /tmp/denied"):
        assert "request r" in restricted.call_expecting_error("Bash", command=command)
    for command in ("rm answer.txt", "wc answer.txt", "sort answer.txt", "cat private/customers.txt"):
        restricted.call_expecting_error("Bash", command=command)
    restricted.call_expecting_error("Write", file_path="docs/other.md", content="Outside the task's paths\n")
    restricted.call_expecting_error("Edit", file_path="answer.txt", old_string="42", new_string="43")
    restricted.call_expecting_error("Grep", pattern="42")
    # The only verifier of t3 modified a tracked file, so its report is void.
    coordinator.call_expecting_error("Resolve", task="t3", verdict="accept", reason="It is verified.")

    restricted.send_response(emit_text("It is 42."))
    goal.wait_until(lambda _: get_task(goal, "t2").state == "handed_over")
    for task_id in ("t3", "t2"):
        verify_task(goal, task_id)
        resolve_task(goal, task_id)
    resolve_task(goal, "t4", "cancel")
    goal.answer_checkpoint(goal.wait_for_checkpoint(), option=1)
    coordinator.send_response(FINISH)
    verdicts = goal.wait_for_state("done").evidence[-1].verdicts
    assert [verdict.id for verdict in verdicts] == ["outcome", "constraint-1", "criterion-1", "correction-2"]
    assert goal.get_detail().branch == f"{old_branch}-2"
    assert run_git(goal.project_directory, "show", f"{old_branch}-2:answer.txt") == "42\n"
    assert run_git(goal.project_directory, "rev-parse", old_branch) == old_tip
    assert goal.send_request(control.Apply) == ["answer.txt", "docs/answer.md", "docs/index.md"]


def test_the_done_goal_continues_on_a_new_branch_with_its_transcript(stored_data, own_broker, open_goal):
    goal = open_goal(stored_data.manifest["done_goal"])
    assert goal.get_detail().review == "applied"
    continue_goal(goal, "Add a line")
    solo = goal.get_model("solo")
    assert "It holds one line." in solo.request
    solo.call_expecting_error("Write", file_path="notes.txt", content="Outside the contract's paths\n")
    solo.call_expecting_success("Bash", command="echo Another line. >> README.md")
    branch = finish_goal(goal, None).branch
    assert branch == f"lidloop/{goal.id}-2"
    expected = "A project with one question.\nAnother line.\n"
    assert run_git(goal.project_directory, "show", f"{branch}:README.md") == expected
    assert goal.send_request(control.Apply) == ["README.md"]
    assert (goal.project_directory / "README.md").read_text() == expected
